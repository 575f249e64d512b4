"""Follows one unit of a group through the step.

The group's recurrent products say what the rows, the heads and the units are. Reading the first one's vector leads to
some states, reading their new values to the products and to more states, and so on until nothing new is found.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Int

from jax_lstm._compiler import terms
from jax_lstm._compiler.graph import Body, Node, Value, ancestors, is_float
from jax_lstm._compiler.groups import Group, cycle, earlier_cycles, is_product, recurrent_products
from jax_lstm._compiler.indices import (
    HEADS,
    ROWS,
    UNITS,
    Index,
    distinct,
    is_constant,
    line_positions,
    numbered,
    product_axes,
    product_lines,
)
from jax_lstm._compiler.pieces import MOST_PIECES, Run, Sources
from jax_lstm._compiler.source import Refusal, refusal
from jax_lstm._compiler.terms import FLOAT, Apply, Cast, Matrix, Operand, Projection, Recurrent, State, Term, Total
from jax_lstm._compiler.unitwise import ELEMENTWISE, UNITS_APART, Reader, check_dtype
from jax_lstm._core.dispatch import KERNEL_DTYPES
from pallas_kernels.cell import MOST_GATES

_ROWS_APART = "multiply each row's vector by a matrix that is the same for all rows"
_MOST_STATES = 8
_SUMS = ("add", "add_any", "sub", "neg", "convert_element_type")


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """What a unit does in a step.

    Attributes:
        shape: The rows, the heads and a head's units.
        states: The new value of each.
        outputs: The values that the rest of the step reads, each in the parts that make it up.
        sent: What its products multiply and its totals add up. The keys stay the terms as they were first read.
        vector: For a step of one round, what is sent. It is then no result.
    """

    shape: tuple[int, ...]
    states: dict[State, Term]
    outputs: dict[Value, dict[Index, Term]]
    sent: dict[Term, Term]
    vector: Term | None = None

    @property
    def kept(self) -> list[Term]:
        return [each for parts in self.outputs.values() for each in parts.values()]

    @property
    def results(self) -> list[Term]:
        return [*self.states.values(), *self.kept, *self.sent.values()]

    def with_results(self, results: Sequence[Term]) -> "Recurrence":
        rest = iter(results)
        states = {state: next(rest) for state in self.states}
        outputs = {value: {index: next(rest) for index in parts} for value, parts in self.outputs.items()}
        return dataclasses.replace(self, states=states, outputs=outputs, sent={key: next(rest) for key in self.sent})

    def without_unused(self) -> "Recurrence":
        """With all that the states and the outputs need in `sent`, and nothing else."""
        sent: dict[Term, Term] = {}
        pending = [*self.states.values(), *self.kept]
        while pending:
            keys = (key for each in terms.walk(pending) for key in terms.sent_by(each.head) if key not in sent)
            found = {key: self.sent.get(key, key) for key in keys}
            sent, pending = sent | found, list(found.values())
        return dataclasses.replace(self, sent=sent)


def read_recurrence(body: Body, group: Group) -> Recurrence:
    """Of the ways to cut the step's vectors into pieces, the one that leaves the fewest weights."""
    refusals, products = list[Refusal](), recurrent_products(body, group)
    for by_heads in (True, False):
        found = []
        for units in _GroupReader(body, group).widths(products):
            try:
                found.append(_GroupReader(body, group).read_all(by_heads, units))
            except Refusal as error:
                refusals.append(error)
        if found:
            return min(found, key=lambda each: len(terms.heads(each.results, Recurrent)) * each.shape[UNITS] ** 2)
    raise refusals[0]


class _GroupReader(Reader):
    def __init__(self, body: Body, group: Group) -> None:
        self._opaque = earlier_cycles(body, group)
        super().__init__(self._opaque)
        self._body, self._group, self.states = body, group, dict[State, None]()
        self._sources = Sources(group, self.rearrangement)
        self._first = first = recurrent_products(body, group)[0]
        self._reading = [first]
        if not is_product(first):
            raise refusal(first.source, "has a recurrent product inside", "take products that stand in the step itself")

    def widths(self, products: Sequence[Node]) -> list[int]:
        """Those that the units might have: the widths of the vectors that are multiplied, the first one's first."""
        found: list[int] = []
        for node in filter(is_product, products):
            side = self._vector_side(node)
            found += (
                len(run)
                for run in self._sources.runs(node.inputs[side], line_positions(node, side)[0])
                if run.has_state
            )
        return [width for width in dict.fromkeys(found) if width * MOST_PIECES >= max(found)] or [1]

    def read_all(self, by_heads: bool, units: int) -> Recurrence:
        """Unless it goes `by_heads`, the first product's batch axes are taken for gates with a vector each."""
        first, side = self._first, self._vector_side(self._first)
        heads = math.prod(first.inputs[side].shape[axis] for axis in product_axes(first, side)[0])
        positions = line_positions(first, side)
        positions = positions.reshape(heads, -1, positions.shape[1]).swapaxes(0, 1)
        columns = self._state_columns(first, side, positions[:, :1])
        # A vector that is broadcast to a matrix for each gate has one head, not several equal ones.
        if not by_heads or is_constant(
            self.origin(first.inputs[side], Index(positions[..., columns]))[1].positions, HEADS
        ):
            positions = positions[:, :1]
        self.shape = *positions.shape[:2], units
        self._vectors(first, side, positions)

        states: dict[State, Term] = {}
        while pending := [state for state in self.states if state not in states] or self._unseen_carries():
            for state in pending:
                assert state.carry is not None and state.index
                states[state] = terms.cast(self.read(self._body.new[state.carry], state.index), FLOAT)
        self._check_states()
        return Recurrence(self.shape, states, self._outputs(), {}).without_unused()

    def input(self, value: Value, index: Index) -> Term | None:
        if not value.carries & self._group:
            return self._outside(value, index)
        if value.node:
            return None
        self._add_state(state := State(self._body.old.index(value), index))
        return terms.leaf(state, value.dtype)

    def read(self, value: Value, index: Index) -> Term:
        self._reading.append(value.node or self._reading[-1])
        try:
            return super().read(value, index)
        finally:
            self._reading.pop()

    def operation(self, value: Value, index: Index) -> Term:
        assert value.node
        if not value.carries & self._group:
            return super().operation(value, index)
        if is_product(value.node):
            return self._product(value.node, index)
        if value.node.name == "reduce_sum" and self._is_over_units(value.node, index):
            return self._total(value.node, index)
        if value.node.nonlinear and distinct(index).size < index.positions.size:
            problem = "has a derivative rule that is not linear, and fewer elements than the step has units"
            raise refusal(value.node.source, problem, "take such a rule on a whole state")
        return super().operation(value, index)

    def _unseen_carries(self) -> list[State]:
        """Those that the vector does not depend on. They are taken to lie as a state of the same shape does."""
        old, seen = self._body.old, {state.carry for state in self.states}
        alike = {old[n].shape: n for n in seen if n is not None}
        unseen = [
            State(n, state.index)
            for n in sorted(self._group - seen)
            for state in self.states
            if state.carry == alike.get(old[n].shape, -1)
        ]
        for state in unseen:
            self._add_state(state)
        return unseen

    def _check_states(self) -> None:
        for carry in self._group:
            value = self._body.old[carry]
            if not _cover(value, [state.index for state in self.states if state.carry == carry and state.index]):
                problem = f"reaches only a part of the carry of shape {value.shape}"
                raise refusal(self._first.source, problem, "need every state to have one element for each unit")

    def _outputs(self) -> dict[Value, dict[Index, Term]]:
        """What is needed after the loop. A value that the units do not make up is computed again there."""
        parts: dict[Value, dict[Index, Term]] = {}
        for state in self.states:
            assert state.carry is not None and state.index
            self.read(self._body.old[state.carry], state.index)
        for (value, index), each in self.terms.items():
            if value.carries & self._group and index.positions.shape == self.shape:
                parts.setdefault(value, {})[index] = terms.cast(each, FLOAT)

        @functools.cache
        def is_output(value: Value) -> bool:
            return value in parts and _cover(value, list(parts[value]))

        needed = [*self._body.ys, *(value for n, value in enumerate(self._body.new) if n not in self._group)]
        after = ancestors(needed, lambda value: value.carries & self._group and not is_output(value))
        return {
            value: parts[value] for value in (*needed, *(v for node in after for v in node.inputs)) if is_output(value)
        }

    def _add_state(self, state: State) -> None:
        if state in self.states:
            return
        assert state.carry is not None and state.index
        value, source = self._body.old[state.carry], self._reading[-1].source
        known = [distinct(each.index) for each in self.states if each.carry == state.carry and each.index]
        if np.bincount(np.concatenate([*known, distinct(state.index)])).max() > 1:
            raise refusal(self._mover().source, "moves a state's elements between units or rows", UNITS_APART)
        if len(self.states) == _MOST_STATES:
            raise refusal(source, f"reads a state beyond the first {len(self.states)}", "keep no more than that")
        if value.dtype not in (*KERNEL_DTYPES, np.bool):
            raise refusal(source, f"reads a state of {value.dtype}", "take float32, bfloat16, float16 and bool")
        self.states[state] = None

    def _mover(self) -> Node:
        """The likeliest cause of a state that is read out of place."""
        movers = [node for node in cycle(self._body, self._group) if self.rearrangement(node)]
        unusual = [node for node in movers if node.name in ("rev", "gather", "concatenate")]
        return next((node for node in reversed(self._reading) if node in movers), (unusual or [self._first])[0])

    def _vector_side(self, node: Node) -> int:
        side = 0 if node.inputs[0].carries & self._group else 1
        if node.inputs[1 - side].varies:
            raise refusal(
                node.source, "multiplies a state by a matrix that changes from step to step", "need a fixed one"
            )
        for value in (*node.inputs, *node.outputs):
            check_dtype(node, value)
            if not is_float(value.dtype):
                raise refusal(node.source, f"multiplies {value.dtype}", "multiply floats")
        return side

    def _state_columns(self, node: Node, side: int, positions: Int[np.ndarray, "rows heads summed"]) -> np.ndarray:
        """Which columns of a product's vector are states. The others are inputs, as in `concatenate([x, h])`."""
        columns = self._sources.of(node.inputs[side]).ravel()[positions] != 0
        if not is_constant(columns, ROWS, HEADS) or not columns.any():
            raise refusal(node.source, "has states in some rows of its vector and not in others", _ROWS_APART)
        return columns[0, 0]

    def _pieces(self, node: Node, runs: Sequence[Run], positions: np.ndarray) -> list[tuple[np.ndarray, Index]]:
        """Each piece's columns, and its elements. The last one fills up any further units."""
        units = self.shape[UNITS]
        pieces = [np.array(run.columns[start : start + units]) for run in runs for start in range(0, len(run), units)]
        if len(pieces) > MOST_PIECES:
            problem = f"reads {positions.shape[-1]} elements of a row, in {len(pieces)} pieces of up to {units}"
            raise refusal(node.source, problem, f"take {MOST_PIECES} pieces")
        return [(each, Index(positions[..., np.pad(each, (0, units - len(each)), "edge")])) for each in pieces]

    def _vectors(self, node: Node, side: int, positions: np.ndarray) -> list[tuple[np.ndarray, Term]]:
        """The pieces of a product's vector that depend on the states."""
        value = node.inputs[side]
        runs = [run for run in self._sources.runs(value, positions[0, 0]) if run.has_state]
        return [(columns, self._read_vector(value, index)) for columns, index in self._pieces(node, runs, positions)]

    def _read_vector(self, value: Value, index: Index) -> Term:
        """The product rounds its vector anyway."""
        vector = self.read(value, index)
        while isinstance(vector.head, Cast) and vector.dtype == vector.arguments[0].dtype:
            vector = vector.arguments[0]
        return terms.cast(vector, FLOAT)

    def _product(self, node: Node, index: Index) -> Term:
        side = self._vector_side(node)
        vector = node.inputs[side]
        lines, matrix_lines = product_lines(node, side, index), product_lines(node, 1 - side, index)
        if not (is_constant(lines, UNITS) and is_constant(matrix_lines, ROWS)):
            raise refusal(node.source, "combines the rows of a state, or moves its units between them", _ROWS_APART)
        positions = line_positions(node, side)[lines[..., 0]]
        states = self._state_columns(node, side, positions)

        def matrix(columns: np.ndarray) -> Matrix:
            return Matrix(node, 1 - side, Index(matrix_lines[0]), Index(columns))

        parts: list[Any] = [Recurrent(matrix(columns), each) for columns, each in self._vectors(node, side, positions)]
        if not states.all():
            parts.insert(0, Projection(matrix(np.flatnonzero(~states)), self._x(vector, positions[..., ~states])))
        return functools.reduce(functools.partial(terms.term, Apply(lax.add_p)), map(terms.term, parts))

    def _is_over_units(self, node: Node, index: Index) -> bool:
        """With a single unit, a short sum is one of stacked gates."""
        is_long = node.inputs[0].aval.size > MOST_GATES * node.outputs[0].aval.size
        return (
            is_constant(index.positions, UNITS)
            and (self.shape[UNITS] > 1 or is_long)
            and is_float(node.outputs[0].dtype)
        )

    def _total(self, node: Node, index: Index) -> Term:
        (value,), axes = node.inputs, node.params["axes"]
        check_dtype(node, value)
        lines = np.moveaxis(numbered(value.shape), axes, range(-len(axes), 0)).reshape(node.outputs[0].aval.size, -1)
        positions = lines[index.positions[..., 0]]
        if np.bincount(positions.ravel()).max() > 1:
            raise refusal(node.source, "combines several rows or heads of a state", UNITS_APART)
        pieces = self._pieces(node, self._sources.runs(value, positions[0, 0]), positions)
        summands = tuple(terms.cast(self.read(value, each), FLOAT) for _, each in pieces)
        return terms.term(Total(summands, tuple(self.shape[UNITS] - len(columns) for columns, _ in pieces)))

    def _x(self, value: Value, positions: Int[np.ndarray, "rows heads features"]) -> Operand:
        value, index = self.origin(value, Index(positions))
        return Operand(value, Index(index.positions[:, :1]) if is_constant(index.positions, HEADS) else index)

    def _outside(self, value: Value, index: Index) -> Term:
        """A value that is known before the loop. It is read further only where the kernels then load less."""
        operand, node = Operand(value, index), None if value.node in self._opaque else value.node
        if node and is_product(node) and (projection := self._projection(node, operand)):
            return terms.term(projection)
        if node and node.name in ELEMENTWISE and (value.literal or operand.kind == "element"):
            with contextlib.suppress(Refusal):
                opened = self.operation(value, index)
                if terms.heads([opened], Projection):
                    if node.name in _SUMS and is_float(value.dtype):
                        return opened
                elif all(each.kind != "element" for each in terms.heads([opened], Operand)):
                    return opened
        if not is_float(value.dtype) and value.dtype != np.bool and not self._selects(value):
            problem = f"takes an array of {value.dtype} from outside the loop"
            raise refusal(self._reading[-2].source, problem, "take it once it is cast to a float")
        return terms.leaf(operand, value.dtype)

    def _selects(self, value: Value) -> bool:
        """Whether an integer only picks one of a few cases, so that a float holds it exactly."""
        return self._reading[-2].name == "select_n" and is_float(self._reading[-2].outputs[0].dtype)

    def _projection(self, node: Node, whole: Operand) -> Projection | None:
        side = 0 if node.inputs[0].varies else 1
        x, weights = node.inputs[side], node.inputs[1 - side]
        if weights.varies or not x.varies or any(each.dtype not in KERNEL_DTYPES for each in node.inputs):
            return None
        lines, matrix_lines = product_lines(node, side, whole.index), product_lines(node, 1 - side, whole.index)
        if whole.kind == "step" or not (is_constant(lines, UNITS) and is_constant(matrix_lines, ROWS)):
            return None
        positions = line_positions(node, side)[lines[..., 0]]
        matrix = Matrix(node, 1 - side, Index(matrix_lines[0]), Index(numbered(positions.shape[-1:])))
        return Projection(matrix, self._x(x, positions), whole)


def _cover(value: Value, parts: Sequence[Index]) -> bool:
    """Whether the parts hold every element of a value."""
    return bool(parts) and bool(
        np.bincount(np.ravel([each.positions for each in parts]), minlength=value.aval.size).all()
    )
