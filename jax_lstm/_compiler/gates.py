"""Merges each sum of an input's product, a recurrent product and constants into one gate."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

from jax import lax

from jax_lstm._compiler.recurrence import Recurrence
from jax_lstm._compiler.terms import (
    FLOAT,
    Apply,
    Constant,
    Operand,
    Projection,
    Recurrent,
    Term,
    heads,
    primitive_name,
    term,
    walk,
)
from pallas_kernels.cell import MOST_GATES

type Signed[T] = tuple[tuple[int, T], ...]

_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,)}


@dataclasses.dataclass(frozen=True)
class Sum:
    """A gate, as what it adds up."""

    recurrent: Signed[Recurrent]
    projections: Signed[Projection]
    biases: Signed[Constant | Operand]

    @property
    def vectors(self) -> list[Term]:
        """The gate has a block of the recurrent weights for each."""
        return list(dict.fromkeys(each.vector for _, each in self.recurrent))


def merge_gates(recurrence: Recurrence) -> Recurrence:
    """No product is left. An input's product for which there is no gate becomes an operand."""
    results = recurrence.results
    uses = collections.Counter([*results, *(argument for each in walk(results) for argument in each.arguments)])
    spare_gates = MOST_GATES - len(heads(results, Recurrent))

    @functools.cache
    def is_shared(value: Term) -> bool:
        """A recurrent product that has several uses is one gate for them all."""
        return uses[value] > 1 and bool(heads([value], Recurrent))

    def summands(value: Term, sign: int = 1) -> Iterator[tuple[int, Term]]:
        signs = _SIGNS.get(primitive_name(value) or "") if value.dtype == FLOAT else None
        if not signs:
            yield sign, value
        for inner, argument in zip(signs or (), value.arguments, strict=False):
            yield from [(sign * inner, argument)] if is_shared(argument) else summands(argument, sign * inner)

    @functools.cache
    def merge(value: Term) -> Term:
        nonlocal spare_gates
        recurrent, projections, biases, rest = [], [], [], []
        for sign, each in summands(value):
            if isinstance(each.head, Recurrent) and (each is value or not is_shared(each)):
                recurrent.append((sign, each.head))
            elif isinstance(each.head, Projection):
                projections.append((sign, each.head))
            elif isinstance(each.head, Constant) or (isinstance(each.head, Operand) and each.head.kind == "unit"):
                biases.append((sign, each.head))
            else:
                rest.append((sign, each))
        if recurrent or (projections and spare_gates > 0):
            spare_gates -= not recurrent
            total = term(Sum(tuple(recurrent), tuple(projections), tuple(biases)))
            for sign, each in rest:
                total = term(Apply(lax.add_p if sign > 0 else lax.sub_p), total, merge(each))
            return total
        if isinstance(value.head, Projection):
            return term(value.head.whole)
        return term(value.head, *map(merge, value.arguments), dtype=value.dtype)

    return recurrence.with_results(list(map(merge, results)))
