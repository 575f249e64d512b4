"""Runs what is not on the kernels. Each operation runs once, for all steps, unless it feeds itself through a carry."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jaxtyping import Array, Shaped

from jax_lstm._compiler.graph import Body, Node, Value, ancestors, evaluate, is_float, split_arguments
from jax_lstm._compiler.groups import Group, cycle
from jax_lstm._compiler.source import is_layer

# Under `vmap`, these fail, give other numbers, or run branches that were not taken.
_STEP_BY_STEP = frozenset({"cond", "ffi_call", "pure_callback", "rng_bit_generator", "rng_uniform"})


class AllSteps:
    """The arrays of a scan's values. One that varies has the steps as its first axis, in the order of `xs`."""

    def __init__(self, scan: JaxprEqn, body: Body, arguments: Sequence[Any]) -> None:
        _, self.init, xs = split_arguments(scan, arguments)
        self.body, self.length, self.reverse = body, scan.params["length"], scan.params["reverse"]
        self.known: dict[Value, Any] = dict(zip(body.xs, xs, strict=True))
        self.final: dict[int, Array] = {}
        self._unroll = scan.params["unroll"]

    def __getitem__(self, value: Value) -> Shaped[Array, "..."]:
        return jnp.asarray(evaluate([value], self.known, self._run)[0])

    def stacked(self, value: Value) -> Shaped[Array, "time ..."]:
        return self[value] if value.varies else self._repeat(self[value])

    def apart_from(self, group: Group, value: Value) -> Shaped[Array, "time ..."]:
        """A value of which only the elements will be read that do not depend on the group."""
        self.known |= {self.body.old[n]: self._repeat(lax.stop_gradient(self.init[n])) for n in group}
        array = self.stacked(value)
        self.known = {each: known for each, known in self.known.items() if not each.carries & group}
        return array

    def first(self, array: Shaped[Array, "time ..."]) -> Shaped[Array, "..."]:
        return array[-1 if self.reverse else 0]

    def last(self, array: Shaped[Array, "time ..."]) -> Shaped[Array, "..."]:
        return array[0 if self.reverse else -1]

    def next(self, array: Shaped[Array, "time ..."]) -> Shaped[Array, "time ..."]:
        """At each step, the next one's entry. The last step keeps its own."""
        return jnp.concatenate([array[:1], array[:-1]] if self.reverse else [array[1:], array[-1:]])

    def advance(self, group: Group) -> None:
        """Finds the carries of a group that is not for the kernels, with no loop if there is a closed form."""
        carry = min(group)
        old, new, init = self.body.old[carry], self.body.new[carry], jnp.asarray(self.init[carry])
        increment = _increment(old, new) if len(group) == 1 else None
        if not new.carries & group:
            news = self.stacked(new)
        elif increment and not is_float(old.dtype):
            news = init[None] + lax.cumsum(self._stacked_like(increment, init), reverse=self.reverse)
        elif increment and self._is_total(old, new):
            self.final[carry] = init + self._stacked_like(increment, init).sum(0)
            return
        else:
            self._loop(group)
            return
        self.known[old] = jnp.concatenate([news[1:], init[None]] if self.reverse else [init[None], news[:-1]])
        self.known[new], self.final[carry] = news, self.last(news)

    def _is_total(self, old: Value, new: Value) -> bool:
        """Floats round differently when they are summed in another order, so no step may read such a sum."""
        readers = [each for each in (*self.body.new, *self.body.ys) if each.carries & old.carries]
        return readers == [new] and old.dtype.itemsize >= 4

    def _stacked_like(self, value: Value, like: Array) -> Shaped[Array, "time ..."]:
        return jax.vmap(lambda each: jnp.broadcast_to(each, like.shape))(self.stacked(value))

    def _loop(self, group: Group) -> None:
        body, carries, nodes = self.body, sorted(group), cycle(self.body, group)
        old, new = [body.old[n] for n in carries], [body.new[n] for n in carries]
        inside = {*old, *(value for node in nodes for value in node.outputs)}
        read = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in inside))
        fixed = {value: self[value] for value in read if not value.varies}
        varying = [value for value in read if value.varies]
        needed = [*body.ys, *(value for n, value in enumerate(body.new) if n not in group)]
        needed += [value for node in ancestors(needed, lambda value: value not in inside) for value in node.inputs]
        kept = list(dict.fromkeys(value for value in needed if value in inside))

        def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            known = fixed | dict(zip([*old, *varying], [*carry, *xs], strict=True))
            return evaluate(new, known), evaluate(kept, known)

        init, xs = [self.init[n] for n in carries], [self[value] for value in varying]
        final, ys = lax.scan(step, init, xs, self.length, self.reverse, self._unroll)
        self.final |= zip(carries, final, strict=True)
        self.known |= zip(kept, ys, strict=True)

    def _run(self, node: Node, *arrays: Any) -> list[Any]:
        varying = {n: array for n, array in enumerate(arrays) if node.inputs[n].varies}

        def one_step(slices: dict[int, Any]) -> list[Any]:
            return node(*(slices.get(n, array) for n, array in enumerate(arrays)))

        if not node.outputs[0].varies:
            return node(*arrays)
        varying = varying or dict(enumerate(map(self._repeat, arrays)))
        return lax.map(one_step, varying) if _is_step_by_step(node.equation) else jax.vmap(one_step)(varying)

    def _repeat(self, array: Any) -> Shaped[Array, "time ..."]:
        return lax.broadcast(array, (self.length,))


def _increment(old: Value, new: Value) -> Value | None:
    """What a counter or a running total gains at a step."""
    if not new.node or new.node.name != "add" or old not in new.node.inputs:
        return None
    increment = new.node.inputs[1 - new.node.inputs.index(old)]
    return None if increment.carries & old.carries else increment


def _is_step_by_step(equation: JaxprEqn) -> bool:
    if is_layer(equation):
        return False
    if equation.primitive.name.startswith("random_"):
        return any("rbg" in str(each.aval) for each in (*equation.invars, *equation.outvars))
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive.name in _STEP_BY_STEP or any(map(_is_step_by_step, inner))
