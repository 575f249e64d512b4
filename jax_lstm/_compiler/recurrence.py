"""Follows one unit of a group through the step.

The group's first recurrent product says what the rows, the heads and the units are. Reading its vector leads to some
states, reading their new values to the products and to more states, and so on until nothing new is found.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jaxtyping import Bool, Int

from jax_lstm._compiler import terms
from jax_lstm._compiler.graph import CUSTOM_RULES, Body, Node, Value, ancestors, is_float
from jax_lstm._compiler.groups import Group, cycle, earlier_cycles, is_product, recurrent_products
from jax_lstm._compiler.indices import (
    HEADS,
    ROWS,
    UNITS,
    Index,
    is_constant,
    line_positions,
    numbered,
    product_axes,
    product_lines,
)
from jax_lstm._compiler.source import Refusal, refusal
from jax_lstm._compiler.terms import FLOAT, Apply, Cast, Matrix, Operand, Projection, Recurrent, State, Term
from jax_lstm._compiler.unitwise import ELEMENTWISE, UNITS_APART, Reader, check_dtype
from jax_lstm._core.dispatch import KERNEL_DTYPES
from pallas_kernels.cell import MOST_STATES

_ONE_ROUND = "run one round of products a step: each gate multiplies the same vector by a square matrix"
_SUMS = ("add", "add_any", "sub", "neg", "convert_element_type")


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """What a unit does in a step.

    Attributes:
        shape: The rows, the heads and a head's units.
        vector: What the recurrent weights multiply.
        states: The new value of each.
        outputs: The values that the rest of the step reads, each in the parts that make it up.
    """

    shape: tuple[int, ...]
    vector: Term
    states: dict[State, Term]
    outputs: dict[Value, dict[Index, Term]]

    @property
    def results(self) -> list[Term]:
        return [*self.states.values(), *(each for parts in self.outputs.values() for each in parts.values())]

    def with_results(self, results: Sequence[Term]) -> "Recurrence":
        rest = iter(results)
        states = {state: next(rest) for state in self.states}
        outputs = {value: {index: next(rest) for index in parts} for value, parts in self.outputs.items()}
        return dataclasses.replace(self, states=states, outputs=outputs)


def read_recurrence(body: Body, group: Group) -> Recurrence:
    reader = _GroupReader(body, group)
    states: dict[State, Term] = {}
    while pending := [state for state in reader.states if state not in states] or reader.unseen_carries():
        for state in pending:
            assert state.carry is not None and state.index
            states[state] = terms.cast(reader.read(body.new[state.carry], state.index), FLOAT)
    reader.check_states()
    return Recurrence(reader.shape, reader.vector, states, reader.outputs())


class _GroupReader(Reader):
    def __init__(self, body: Body, group: Group) -> None:
        self._opaque = earlier_cycles(body, group)
        super().__init__(self._opaque)
        self._body, self._group, self.states = body, group, dict[State, None]()
        self._has_state = functools.cache(self._has_state)  # type: ignore[method-assign]
        self._first = first = recurrent_products(body, group)[0]
        self._reading = [first]
        if not is_product(first):
            raise refusal(first.source, "has a recurrent product inside", "take products that stand in the step itself")
        side = self._vector_side(first)
        heads = math.prod(first.inputs[side].shape[axis] for axis in product_axes(first, side)[0])
        positions = line_positions(first, side)
        positions = positions.reshape(heads, -1, positions.shape[1]).swapaxes(0, 1)
        index = Index(positions[..., self._state_columns(first, side, positions)])
        # A vector that is broadcast to a matrix for each gate has one head, not several equal ones.
        if is_constant(self.origin(first.inputs[side], index)[1].positions, HEADS):
            index = Index(index.positions[:, :1])
        self.shape, self.vector = index.positions.shape, self._read_vector(first.inputs[side], index)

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
        if is_product(value.node) and value.carries & self._group:
            return self._product(value.node, index)
        return super().operation(value, index)

    def unseen_carries(self) -> list[State]:
        """Those that the vector does not depend on. They are taken to lie as a state of the same shape does."""
        old, seen = self._body.old, {state.carry: state.index for state in self.states}
        shapes = {old[n].shape: index for n, index in seen.items() if n is not None}
        unseen = [
            State(n, shapes[old[n].shape]) for n in sorted(self._group) if n not in seen and old[n].shape in shapes
        ]
        for state in unseen:
            self._add_state(state)
        return unseen

    def check_states(self) -> None:
        for carry in self._group:
            value = self._body.old[carry]
            if not _cover(value, [state.index for state in self.states if state.carry == carry and state.index]):
                problem = f"reaches only a part of the carry of shape {value.shape}"
                raise refusal(self._first.source, problem, "need every state to have one element for each unit")

    def outputs(self) -> dict[Value, dict[Index, Term]]:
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
        known = [each.index.positions for each in self.states if each.carry == state.carry and each.index]
        if np.bincount(np.ravel([*known, state.index.positions])).max() > 1:
            raise refusal(self._mover().source, "moves a state's elements between units or rows", UNITS_APART)
        if len(self.states) == MOST_STATES - 1:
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
        columns = self._has_state(node.inputs[side]).ravel()[positions]
        if not is_constant(columns, ROWS, HEADS) or not columns.any():
            raise refusal(node.source, "has states in some rows of its vector and not in others", _ONE_ROUND)
        return columns[0, 0]

    def _has_state(self, value: Value) -> Bool[np.ndarray, "..."]:
        node, has_state = value.node, np.bool(bool(value.carries & self._group))
        if node and has_state and (moved := self.rearrangement(node)):
            flags = np.concatenate([self._has_state(each).ravel() for each in moved.data])
            return flags[moved.origins[node.outputs.index(value)]].reshape(value.shape)
        if node and has_state and (node.name in ELEMENTWISE or _keeps_shape(node)):
            has_state = functools.reduce(np.logical_or, map(self._has_state, node.inputs))
        return np.broadcast_to(has_state, value.shape)

    def _read_vector(self, value: Value, index: Index) -> Term:
        """The product rounds its vector anyway."""
        vector = self.read(value, index)
        while isinstance(vector.head, Cast) and vector.dtype == vector.arguments[0].dtype:
            vector = vector.arguments[0]
        return vector

    def _product(self, node: Node, index: Index) -> Term:
        side = self._vector_side(node)
        vector = node.inputs[side]
        if any(map(is_product, ancestors([vector], lambda value: value.carries & self._group))):
            raise refusal(node.source, "waits for another product of the same step", _ONE_ROUND)
        lines, matrix_lines = product_lines(node, side, index), product_lines(node, 1 - side, index)
        if not (is_constant(lines, UNITS) and is_constant(matrix_lines, ROWS)):
            raise refusal(node.source, "combines the rows of a state, or moves its units between them", _ONE_ROUND)
        positions = line_positions(node, side)[lines[..., 0]]
        states = self._state_columns(node, side, positions)
        if states.sum() != self.shape[UNITS] or self._read_vector(vector, Index(positions[..., states])) != self.vector:
            raise refusal(node.source, "multiplies another vector than the step's first product", _ONE_ROUND)

        def matrix(columns: np.ndarray) -> Matrix:
            return Matrix(node, 1 - side, Index(matrix_lines[0]), Index(np.flatnonzero(columns)))

        product = terms.term(Recurrent(matrix(states)))
        if states.all():
            return product
        x = self._x(vector, positions[..., ~states])
        return terms.term(Apply(lax.add_p), terms.term(Projection(matrix(~states), x)), product)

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


def _keeps_shape(node: Node) -> bool:
    """Whether it may be an activation with a rule of its own. Reading it will tell."""
    return node.name in CUSTOM_RULES and all(each.shape in ((), node.outputs[0].shape) for each in node.inputs)


def _cover(value: Value, parts: Sequence[Index]) -> bool:
    """Whether the parts hold every element of a value."""
    return bool(parts) and bool(
        np.bincount(np.ravel([each.positions for each in parts]), minlength=value.aval.size).all()
    )
