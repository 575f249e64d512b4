"""Finds each sum of squared distances from a mean. The kernels give it with that mean, which saves a round."""

import math

from jax import lax

from jax_lstm._compiler.indices import UNITS
from jax_lstm._compiler.recurrence import Recurrence
from jax_lstm._compiler.terms import Apply, Constant, Term, Total, constant, heads, primitive_name, substitute, term


def merge_moments(recurrence: Recurrence) -> Recurrence:
    units = recurrence.shape[UNITS]
    spreads = {each: of for each in heads(recurrence.results, Total) if (of := _spread_of(each, units))}

    def replacement(value: Term) -> Term | None:
        if value.head in spreads:
            return term(spreads[value.head].with_moment("spread"))
        if (total := _mean_of(value, units)) in spreads.values():
            return term(total.with_moment("mean")) if total else None
        if value.head in spreads.values():
            mean = term(value.head.with_moment("mean"))
            return term(Apply(lax.mul_p, (("out_dtype", None),)), mean, constant(_count(value.head, units)))
        return None

    return recurrence.with_results(substitute(recurrence.results, replacement)).without_unused()


def _count(total: Total, units: int) -> int:
    return sum(units - each for each in total.left_out)


def _mean_of(value: Term, units: int) -> Total | None:
    """The total that a term divides by its count, if it does."""
    power = {"div": 1, "mul": -1}.get(primitive_name(value) or "")
    if not power:
        return None
    total, factor = (each.head for each in value.arguments)
    if not (isinstance(total, Total) and isinstance(factor, Constant)):
        return None
    return total if math.isclose(factor.value, _count(total, units) ** power, rel_tol=1e-7) else None


def _spread_of(total: Total, units: int) -> Total | None:
    """The total from whose mean this one's summands are the squared distances, if they are."""
    distances = list(map(_root, total.summands))
    pairs = [each.arguments for each in distances if each and primitive_name(each) == "sub"]
    if len(pairs) < len(distances):
        return None
    of = Total(tuple(value for value, _ in pairs), total.left_out)
    return of if all(_mean_of(mean, units) == of for _, mean in pairs) else None


def _root(value: Term) -> Term | None:
    """What a term is the square of."""
    name = primitive_name(value)
    is_square = name == "square" or (name == "integer_pow" and dict(value.head.params)["y"] == 2)
    return value.arguments[0] if is_square or (name == "mul" and len(set(value.arguments)) == 1) else None
