"""A group of carries as a cell of the kernels."""

import dataclasses
import functools

from jax import lax
from jax.extend.core.primitives import stop_gradient_p

from jax_lstm._compiler import terms
from jax_lstm._compiler.gates import Sum, merge_gates
from jax_lstm._compiler.graph import Body, Node
from jax_lstm._compiler.groups import Group
from jax_lstm._compiler.indices import HEADS
from jax_lstm._compiler.moments import merge_moments
from jax_lstm._compiler.recurrence import Recurrence, read_recurrence
from jax_lstm._compiler.step import CellStep, Function
from jax_lstm._compiler.terms import Apply, Matrix, Operand, Term, heads, substitute, term
from jax_lstm._compiler.vector import Resets, as_one_round
from jax_lstm._core.arguments import needs_float32
from pallas_kernels import Cell, Gate, Operands, Rounds, Total
from pallas_kernels.cell import MOST_GATES

_MOST_DIRECTIONS = 16  # each is traced by itself


@dataclasses.dataclass(frozen=True)
class Layer:
    """A group of carries, ready for the kernels."""

    group: Group
    recurrence: Recurrence
    resets: Resets | None

    @classmethod
    def of(cls, body: Body, group: Group) -> "Layer":
        """Raises a `Refusal` if the group does not fit."""
        recurrence = read_recurrence(body, group)
        if one_round := as_one_round(recurrence):
            layer = cls(group, merge_gates(one_round[0]), one_round[1])
            if len(layer.gates) <= MOST_GATES:
                return layer
        return cls(group, merge_gates(merge_moments(recurrence)), None)

    @functools.cached_property
    def gates(self) -> list[Sum]:
        """In the order of their weights, so that XLA can join the slices again."""
        return sorted(heads(self.recurrence.results, Sum), key=lambda gate: _matrices(gate)[0].lines.positions.flat[0])

    @functools.cached_property
    def operands(self) -> Operands[list[Operand]]:
        found = heads(self.recurrence.results, Operand)
        return Operands(*([each for each in found if each.kind == kind] for kind in Operands._fields))

    @functools.cached_property
    def outputs(self) -> list[Term]:
        """The kernels always keep one."""
        return list(dict.fromkeys(self.recurrence.kept)) or list(self.recurrence.states.values())[-1:]

    @functools.cached_property
    def cell(self) -> Cell:
        states = self.recurrence.states
        others = dict.fromkeys([*self.outputs, *self.recurrence.sent.values()])
        results = [*states.values(), *(each for each in others if each not in states.values())]
        numbers = {each: number for number, each in enumerate(results)}
        sent = {key: numbers[each] for key, each in self.recurrence.sent.items()}
        products = tuple((n, sent[key]) for n, gate in enumerate(self.gates) for key in gate.vectors if sent)
        summed = dict.fromkeys(each.with_moment(each.moment and "mean") for each in heads(results, terms.Total))
        totals = tuple(
            Total(tuple(map(sent.__getitem__, each.summands)), each.left_out, bool(each.moment)) for each in summed
        )
        received = [value for each in summed for value in [each, each.with_moment("spread")][: 1 + bool(each.moment)]]
        inputs = [*self.gates, *received, *states, *(each for kind in self.operands for each in kind)]
        has_input = [bool(gate.projections) for gate in self.gates]
        has_input[0] |= not any(has_input)
        return Cell(
            CellStep(Function.of(inputs, substitute(results, _without_gradient))),
            tuple(Gate(input, bool(gate.recurrent)) for input, gate in zip(has_input, self.gates, strict=True)),
            len(states),
            Operands(*map(len, self.operands)),
            tuple(numbers[each] for each in self.outputs),
            None if self.recurrence.vector else Rounds(products, totals),
        )

    @functools.cached_property
    def inputs(self) -> list[Operand]:
        return list(dict.fromkeys(each.x for gate in self.gates for _, each in gate.projections))

    @property
    def is_ensemble(self) -> bool:
        """Whether the heads run as separate layers under `vmap`. As directions of one, they have to share their x."""
        own_inputs = any(x.index.positions.shape[HEADS] > 1 for x in self.inputs)
        return own_inputs or self.recurrence.shape[HEADS] > _MOST_DIRECTIONS

    @property
    def highest(self) -> bool:
        return any(_is_highest(matrix.node) for gate in self.gates for matrix in _matrices(gate))


def _matrices(gate: Sum) -> list[Matrix]:
    return [*(each.matrix for _, each in gate.projections), *(each.matrix for _, each in gate.recurrent)]


def _without_gradient(value: Term) -> Term | None:
    """Spares the kernels the cotangents of an operand that passes none on, such as a mask."""
    if isinstance(value.head, Operand) and not value.head.value.differentiable:
        return term(Apply(stop_gradient_p), value)
    return None


def _is_highest(product: Node) -> bool:
    precision = product.params["precision"]
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST in precision
    return needs_float32(getattr(precision, "name", precision))
