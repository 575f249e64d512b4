"""A recurrence as a layer of the kernels: its cell, its arguments, and the way back from its results."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import stop_gradient_p
from jaxtyping import Array, Bool, Float, Shaped

from jax_lstm._compiler.all_steps import AllSteps
from jax_lstm._compiler.gates import Signed, Sum, merge_gates
from jax_lstm._compiler.graph import Body, Node, Value, is_float
from jax_lstm._compiler.groups import Group
from jax_lstm._compiler.indices import Index, product_axes, take
from jax_lstm._compiler.recurrence import Recurrence, read_recurrence
from jax_lstm._compiler.step import Function, Step
from jax_lstm._compiler.terms import Apply, Constant, Matrix, Operand, State, Term, heads, substitute, term
from jax_lstm._compiler.vector import Resets, carry_vector, find_resets
from jax_lstm._core.arguments import needs_float32
from jax_lstm._core.dispatch import Kernels
from jax_lstm._transforms import Launch, fused_layer
from jax_lstm._transforms.mesh_types import vary_like
from pallas_kernels import Arguments, Cell, Gate, Operands, Weights


@dataclasses.dataclass(frozen=True)
class Layer:
    """A group of carries, ready for the kernels."""

    group: Group
    recurrence: Recurrence
    resets: Resets | None

    @classmethod
    def of(cls, body: Body, group: Group) -> "Layer":
        """Raises a `Refusal` if the group does not fit."""
        recurrence, resets = find_resets(read_recurrence(body, group))
        return cls(group, merge_gates(carry_vector(recurrence)), resets)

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
        states = list(self.recurrence.states.values())
        return list(dict.fromkeys(self.recurrence.results[len(states) :])) or states[-1:]

    @functools.cached_property
    def cell(self) -> Cell:
        states = self.recurrence.states
        results = [*states.values(), *(each for each in self.outputs if each not in states.values())]
        inputs = [*self.gates, *states, *(each for kind in self.operands for each in kind)]
        has_input = [bool(gate.projections) for gate in self.gates]
        has_input[0] |= not any(has_input)
        return Cell(
            Step(Function.of(inputs, substitute(results, _without_gradient))),
            tuple(Gate(input, bool(gate.recurrent)) for input, gate in zip(has_input, self.gates, strict=True)),
            len(states),
            Operands(*map(len, self.operands)),
            tuple(len(results) - 1 - results[::-1].index(each) for each in self.outputs),
        )

    @property
    def highest(self) -> bool:
        return any(_is_highest(matrix.node) for gate in self.gates for matrix in _matrices(gate))

    def run(self, steps: AllSteps, choice: Kernels) -> None:
        """Tells `steps` the group's final carries, and the values that the rest of the step reads."""
        recurrence, options = self.recurrence, choice.options
        dtypes = {value.dtype for value in recurrence.outputs}
        out_dtype = dtypes.pop() if len(dtypes) == 1 and all(map(is_float, dtypes)) else jnp.dtype(jnp.float32)
        arguments = _Gatherer(self, steps).arguments(options.time_major)
        with jax.disable_jit(False), jax.named_scope(choice.scope):
            (states, ys), _ = fused_layer(arguments, launch=Launch(options, out_dtype, choice.portable))
        ys = dict(zip(self.outputs, (y if options.time_major else y.swapaxes(0, 1) for y in ys), strict=True))
        for value, parts in recurrence.outputs.items():
            steps.known[value] = _assemble(value, {index: ys[each] for index, each in parts.items()})
        finals = {state: _join_heads(final) for state, final in zip(recurrence.states, states, strict=True)}
        for carry in self.group:
            pieces = {state.index: final for state, final in finals.items() if state.carry == carry and state.index}
            steps.final[carry] = _assemble(steps.body.old[carry], pieces)


class _Gatherer:
    """Takes a layer's arguments from the arrays that are known before the loop."""

    def __init__(self, layer: Layer, steps: AllSteps) -> None:
        self._layer, self._steps = layer, steps
        self._rows, self._heads, self._hidden = layer.recurrence.shape

    def arguments(self, time_major: bool) -> Arguments:
        layer = self._layer
        inputs = list(dict.fromkeys(each.x for gate in layer.gates for _, each in gate.projections))
        x, (unit, row, step, element) = self._x(inputs), (tuple(map(self._operand, kind)) for kind in layer.operands)
        carry, resets = self._initial_states(), None
        if layer.resets:
            resets, carry = self._resets(layer.resets, carry)
        if not time_major:
            x, step, element, resets = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, step, element, resets))
        row, carry = jax.tree.map(self._split_heads, (row, carry))
        return Arguments(x, self._weights(inputs), carry, Operands(unit, row, step, element), resets=resets)

    def _x(self, inputs: Sequence[Operand]) -> Float[Array, "time rows features"]:
        """Without any input, the kernels get one of zeros."""
        steps, parts = self._steps, []
        for x in inputs:
            array = steps.apart_from(self._layer.group, x.value)
            parts.append(take(array, x.index.positions.reshape(self._rows, -1), leading=1))
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(jnp.float32) for part in parts]
        return jnp.concatenate(parts, axis=2) if parts else jnp.zeros((steps.length, self._rows, 1), jnp.float32)

    def _weights(self, inputs: Sequence[Operand]) -> Weights:
        layer = self._layer

        def recurrent(gate: Sum) -> Float[Array, "heads hidden hidden"]:
            return _total((sign, self._matrix(each.matrix)) for sign, each in gate.recurrent)

        def projection(gate: Sum, x: Operand) -> Float[Array, "heads hidden features"]:
            parts = [(sign, self._matrix(each.matrix)) for sign, each in gate.projections if each.x == x]
            matrix, (_, inputs, features) = _total(parts) if parts else None, x.index.positions.shape
            if matrix is None:
                return zeros(inputs * features)
            if inputs == 1:
                return matrix
            own = jnp.eye(inputs, dtype=jnp.float32)[:, None, :, None]  # each head reads its own part of x
            return (matrix[:, :, None] * own).reshape(self._heads, self._hidden, -1)

        def zeros(*shape: int) -> Array:
            return jnp.zeros((self._heads, self._hidden, *shape), jnp.float32)

        with_input = [layer.gates[n] for n in layer.cell.input_gates]
        w = [jnp.concatenate([projection(gate, x) for x in inputs] or [zeros(1)], axis=2) for gate in with_input]
        r = [recurrent(layer.gates[n]) for n in layer.cell.recurrent_gates]
        b = [self._bias(gate.biases) if gate.biases else zeros() for gate in layer.gates]
        return Weights(jnp.concatenate(w, axis=1), jnp.concatenate(r, axis=1), (jnp.concatenate(b, axis=1),))

    def _matrix(self, matrix: Matrix) -> Float[Array, "heads hidden columns"]:
        array = self._steps[matrix.node.inputs[matrix.side]].astype(jnp.float32)
        batch, free, summed = product_axes(matrix.node, matrix.side)
        lines = take(array.transpose(summed + batch + free), matrix.lines.positions, leading=len(summed))
        return take(jnp.moveaxis(lines, (-2, -1), (0, 1)), matrix.columns.positions, leading=2)

    def _bias(self, biases: Signed[Constant | Operand]) -> Float[Array, "heads hidden"]:
        shape = self._heads, self._hidden
        return _total(
            (sign, jnp.full(shape, each.value, jnp.float32) if isinstance(each, Constant) else self._operand(each))
            for sign, each in biases
        )

    def _operand(self, operand: Operand) -> Float[Array, "..."]:
        """As `Arguments` has it, but with time first and a row's heads joined."""
        positions = operand.index.positions
        narrow = {"unit": positions[0], "step": positions[:, 0, 0]}.get(operand.kind, positions.reshape(self._rows, -1))
        array = take(self._steps[operand.value], narrow, leading=operand.value.varies).astype(jnp.float32)
        return self._steps.next(array) if operand.ahead else array

    def _initial_states(self) -> tuple[Float[Array, "rows units"], ...]:
        steps, recurrence = self._steps, self._layer.recurrence
        known: dict[Any, Array] = {}

        def for_units(array: Any, index: Index) -> Float[Array, "rows units"]:
            return take(jnp.asarray(array), index.positions.reshape(self._rows, -1)).astype(jnp.float32)

        for state in recurrence.states:
            if state.carry is not None and state.index:
                known[state] = for_units(steps.init[state.carry], state.index)
        if State() in recurrence.states:
            for each in heads([recurrence.vector], Operand):
                array = steps[each.value]
                known[each] = for_units(steps.first(array) if each.value.varies else array, each.index)
            (known[State()],) = Function.of(list(known), [recurrence.vector])(*vary_like(*[list(known.values())] * 2))
        return tuple(known[state] for state in recurrence.states)

    def _resets(self, resets: Resets, carry: Sequence[Array]) -> tuple[Bool[Array, "time rows"], tuple[Array, ...]]:
        """In reverse, the kernels' flag stands on the step before, so the first step has none."""
        flags = self._operand(resets.flag) == resets.when
        if not self._steps.reverse:
            return flags, tuple(carry)
        return jnp.roll(flags, 1, axis=0), tuple(jnp.where(flags[-1, :, None], 0, state) for state in carry)

    def _split_heads(self, array: Float[Array, "rows units"]) -> Float[Array, "heads rows hidden"]:
        return array.reshape(self._rows, self._heads, self._hidden).swapaxes(0, 1)


def _join_heads(array: Float[Array, "heads rows hidden"]) -> Float[Array, "rows units"]:
    return array.swapaxes(0, 1).reshape(array.shape[1], -1)


def _assemble(value: Value, parts: dict[Index, Float[Array, "*time rows units"]]) -> Shaped[Array, "..."]:
    """A value from the parts that make it up."""
    joined = jnp.concatenate(list(parts.values()), axis=-1)
    positions = np.concatenate([index.positions.reshape(joined.shape[-2], -1) for index in parts], axis=1)
    inverse = np.empty(math.prod(value.shape), int)
    inverse[positions.ravel()] = np.arange(positions.size)
    return take(joined, inverse.reshape(value.shape), leading=joined.ndim - 2).astype(value.dtype)


def _total(parts: Iterable[tuple[int, Array]]) -> Array:
    return functools.reduce(operator.add, (part if sign > 0 else -part for sign, part in parts))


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
