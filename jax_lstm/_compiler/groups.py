"""Sorts a scan's carry into groups. A group's carries feed each other, so they have to advance together."""

import graphlib
from collections.abc import Sequence

from jax.extend.core import Jaxpr, jaxprs_in_params

from jax_lstm._compiler.graph import CUSTOM_RULES, Body, Node, ancestors

type Group = frozenset[int]


def find_groups(body: Body) -> list[Group]:
    reach = _reach(body)
    groups = (frozenset({n, *(other for other in reach[n] if n in reach[other])}) for n in range(len(reach)))
    return list(dict.fromkeys(groups))


def in_order(body: Body, groups: Sequence[Group]) -> list[Group]:
    """Each group after those that it reads."""
    reads = {group: frozenset[int]().union(*(body.new[n].carries for n in group)) - group for group in groups}
    earlier = {group: [other for other in groups if other & reads[group]] for group in groups}
    return list(graphlib.TopologicalSorter(earlier).static_order())


def cycle(body: Body, group: Group) -> list[Node]:
    """The operations that lead from a group's old carries to its new ones."""
    return ancestors((body.new[n] for n in group), lambda value: value.carries & group)


def earlier_cycles(body: Body, group: Group) -> set[Node]:
    """What may run in other loops before this group's. Only the results that the step reads come out of those."""
    return set(cycle(body, frozenset(n for n, reach in enumerate(_reach(body)) if reach.isdisjoint(group)) - group))


def recurrent_products(body: Body, group: Group) -> list[Node]:
    """The operations of its cycle that multiply a state by a fixed matrix, or that may hide such a product."""
    return [node for node in cycle(body, group) if _is_recurrent(node)]


def can_join(body: Body, group: Group, other: Group) -> bool:
    """Whether another group might be further states of this one.

    It feeds itself with no product, has the same shape, and reads this one or is read by it with nothing in between.
    """
    shapes, reach, both = {body.old[n].shape for n in group}, _reach(body), group | other
    if other & group or any(body.old[n].shape not in shapes for n in other) or recurrent_products(body, other):
        return False
    touches = any(reach[n] & other for n in group) or any(reach[n] & group for n in other)
    between = [n for n in frozenset[int]().union(*(reach[n] for n in both)) - both if reach[n] & both]
    return touches and not between and any(reach[n] & other for n in other)


def is_product(node: Node) -> bool:
    """An einsum that sums over nothing is a `dot_general` too."""
    return node.name == "dot_general" and bool(node.params["dimension_numbers"][0][0])


def _is_recurrent(node: Node) -> bool:
    if node.name in (*CUSTOM_RULES, "cond"):
        return any(map(_has_product, jaxprs_in_params(node.params)))
    return is_product(node) and not all(value.varies for value in node.inputs)


def _has_product(jaxpr: Jaxpr) -> bool:
    """Loops are left out: each is looked at by itself."""
    return any(
        each.primitive.name == "dot_general" or any(map(_has_product, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
        if each.primitive.name not in ("scan", "while")
    )


def _reach(body: Body) -> list[Group]:
    """For each carry, those that it depends on after any number of steps."""
    reach = [value.carries for value in body.new]
    for through in range(len(reach)):
        reach = [each | reach[through] if through in each else each for each in reach]
    return reach
