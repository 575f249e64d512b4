"""For one round, the kernels multiply their last state by R. This makes the step's vector that state."""

import dataclasses

from jax_lstm._compiler.recurrence import Recurrence
from jax_lstm._compiler.terms import (
    Cast,
    Constant,
    Operand,
    Projection,
    State,
    Term,
    Total,
    heads,
    primitive_name,
    substitute,
    term,
)
from pallas_kernels.cell import MOST_STATES


@dataclasses.dataclass(frozen=True)
class Resets:
    """A step starts from zeros where the flag is `when`."""

    flag: Operand
    when: bool


def as_one_round(recurrence: Recurrence) -> tuple[Recurrence, Resets | None] | None:
    """The step as a product with its last state, if that is all that its units exchange."""
    if len(recurrence.sent) > 1 or heads(recurrence.results, Total) or len(recurrence.states) >= MOST_STATES:
        return None
    (vector,) = recurrence.sent.values()
    recurrence, resets = _find_resets(dataclasses.replace(recurrence, sent={}, vector=vector))
    return _carry_vector(recurrence), resets


def _find_resets(recurrence: Recurrence) -> tuple[Recurrence, Resets | None]:
    """If the step reads each state only as `where(flag, 0, state)`, the kernels' own resets do that.

    They zero the vector too, so it has to be one of those states.
    """
    assert recurrence.vector
    resets = _as_reset(recurrence.vector)
    if resets is None:
        return recurrence, None
    everything = [recurrence.vector, *recurrence.results]
    if heads(substitute(everything, lambda each: term(None) if _as_reset(each) == resets else None), State):
        return recurrence, None
    vector, *results = substitute(everything, lambda each: _kept(each) if _as_reset(each) == resets else None)
    return dataclasses.replace(recurrence.with_results(results), vector=vector), resets


def _carry_vector(recurrence: Recurrence) -> Recurrence:
    """Puts the vector's state last. A vector that is computed becomes a state, which each step computes for the next.

    `vector` is then still that computation, which gives the state's first value.
    """
    vector, states = recurrence.vector, dict(recurrence.states)
    assert vector
    if isinstance(vector.head, State):
        states[vector.head] = states.pop(vector.head)
        return dataclasses.replace(recurrence, states=states)

    def ahead(each: Term) -> Term | None:
        if isinstance(each.head, Operand) and each.head.value.varies:
            return term(dataclasses.replace(each.head, ahead=True))
        return carried.states.get(each.head)

    carried = recurrence.with_results(substitute(recurrence.results, {vector: term(State())}.get))
    (first,) = substitute([vector], lambda each: term(each.head.whole) if isinstance(each.head, Projection) else None)
    return dataclasses.replace(carried, vector=first, states=carried.states | {State(): substitute([first], ahead)[0]})


def _as_reset(value: Term) -> Resets | None:
    if primitive_name(value) != "select_n" or len(value.arguments) != 3:
        return None
    flag, *cases = value.arguments
    zeros = [isinstance(each.head, Constant) and each.head.value == 0 for each in cases]
    if not (any(zeros) and isinstance(_kept(value).head, State) and isinstance(flag.head, Cast)):
        return None
    operand = flag.arguments[0].head
    is_flag = isinstance(operand, Operand) and operand.kind == "step" and operand.value.dtype == bool
    return Resets(operand, when=zeros[1]) if is_flag else None


def _kept(select: Term) -> Term:
    return select.arguments[1 + isinstance(select.arguments[1].head, Constant)]
