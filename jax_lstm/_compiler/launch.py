"""Runs a layer: gathers the kernels' arguments, and puts their results back in the step's shapes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jax_lstm._compiler.all_steps import AllSteps
from jax_lstm._compiler.gates import Signed, Sum
from jax_lstm._compiler.graph import Value, is_float
from jax_lstm._compiler.indices import Index, product_axes, take
from jax_lstm._compiler.layer import Layer
from jax_lstm._compiler.step import Function
from jax_lstm._compiler.terms import Constant, Matrix, Operand, State, Term, heads
from jax_lstm._compiler.vector import Resets
from jax_lstm._core.dispatch import Kernels
from jax_lstm._transforms import Launch, fused_layer
from jax_lstm._transforms.launch import Outputs
from jax_lstm._transforms.mesh_types import vary_like
from pallas_kernels import Arguments, Operands, Weights


def run_layer(layer: Layer, steps: AllSteps, choice: Kernels) -> None:
    """Tells `steps` the group's final carries, and the values that the rest of the step reads."""
    recurrence, options = layer.recurrence, choice.options
    dtypes = {value.dtype for value in recurrence.outputs}
    out_dtype = dtypes.pop() if len(dtypes) == 1 and all(map(is_float, dtypes)) else jnp.dtype(jnp.float32)

    def launch(arguments: Arguments) -> Outputs:
        with jax.disable_jit(False), jax.named_scope(choice.scope):
            return fused_layer(arguments, launch=Launch(options, out_dtype, choice.portable))[0]

    arguments = _Gatherer(layer, steps).arguments(options.time_major)
    states, ys = _as_ensemble(launch, arguments) if layer.is_ensemble else launch(arguments)
    outputs = dict(zip(layer.outputs, (y if options.time_major else y.swapaxes(0, 1) for y in ys), strict=True))
    for value, parts in recurrence.outputs.items():
        steps.known[value] = _assemble(value, {index: outputs[each] for index, each in parts.items()})
    finals = {state: _join_heads(final) for state, final in zip(recurrence.states, states, strict=True)}
    for carry in layer.group:
        pieces = {state.index: final for state, final in finals.items() if state.carry == carry and state.index}
        steps.final[carry] = _assemble(steps.body.old[carry], pieces)


def _as_ensemble(launch: Callable[[Arguments], Outputs], arguments: Arguments) -> Outputs:
    """Runs each head as a layer of one direction. x has an axis of heads."""
    x, weights, carry, (unit, row, step, element), _, resets = arguments

    def one_head(x: Array, element: tuple[Array, ...], others: Any) -> Outputs:
        weights, carry, unit, row = jax.tree.map(lambda array: array[None], others)
        return launch(Arguments(x, weights, carry, Operands(unit, row, step, element), resets=resets))

    element = tuple(each.reshape(*x.shape[:3], -1) for each in element)
    states, ys = jax.vmap(one_head, (2, 2, 0), (0, 2))(x, element, (weights, carry, unit, row))
    return tuple(state[:, 0] for state in states), tuple(y.reshape(*y.shape[:2], -1) for y in ys)


class _Gatherer:
    """Takes a layer's arguments from the arrays that are known before the loop."""

    def __init__(self, layer: Layer, steps: AllSteps) -> None:
        self._layer, self._steps = layer, steps
        self._rows, self._heads, self._hidden = layer.recurrence.shape

    def arguments(self, time_major: bool) -> Arguments:
        layer = self._layer
        unit, row, step, element = (tuple(map(self._operand, kind)) for kind in layer.operands)
        x, carry, resets = self._x(), self._initial_states(), None
        if layer.resets:
            resets, carry = self._resets(layer.resets, carry)
        if not time_major:
            x, step, element, resets = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, step, element, resets))
        row, carry = jax.tree.map(self._split_heads, (row, carry))
        return Arguments(x, self._weights(), carry, Operands(unit, row, step, element), resets=resets)

    def _x(self) -> Float[Array, "time rows *heads features"]:
        """Without any input, the kernels get one of zeros."""
        layer, steps = self._layer, self._steps
        shape, parts = (self._rows, self._heads if layer.is_ensemble else 1), []
        for x in layer.inputs:
            positions = np.broadcast_to(x.index.positions, (*shape, x.index.positions.shape[-1]))
            array = steps.apart_from(layer.group, x.value)
            parts.append(take(array, positions if layer.is_ensemble else positions[:, 0], leading=1))
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(jnp.float32) for part in parts]
        if not parts:
            return jnp.zeros((steps.length, *shape[: 1 + layer.is_ensemble], 1), jnp.float32)
        return jnp.concatenate(parts, axis=-1)

    def _weights(self) -> Weights:
        layer, inputs = self._layer, self._layer.inputs

        def recurrent(gate: Sum, vector: Term) -> Float[Array, "heads hidden hidden"]:
            return _total(
                (sign, square(self._matrix(each.matrix))) for sign, each in gate.recurrent if each.vector is vector
            )

        def square(matrix: Array) -> Array:
            missing = self._hidden - matrix.shape[2]
            return jnp.pad(matrix, ((0, 0), (0, 0), (0, missing))) if missing else matrix

        def projection(gate: Sum, x: Operand) -> Float[Array, "heads hidden features"]:
            parts = [(sign, self._matrix(each.matrix)) for sign, each in gate.projections if each.x == x]
            return _total(parts) if parts else zeros(x.index.positions.shape[-1])

        def zeros(*shape: int) -> Array:
            return jnp.zeros((self._heads, self._hidden, *shape), jnp.float32)

        with_input = [layer.gates[n] for n in layer.cell.input_gates]
        w = [jnp.concatenate([projection(gate, x) for x in inputs] or [zeros(1)], axis=2) for gate in with_input]
        r = [recurrent(gate, vector) for gate in layer.gates for vector in gate.vectors]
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
        if recurrence.vector and State() in recurrence.states:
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
    inverse[positions.ravel()[::-1]] = np.arange(positions.size)[::-1]  # the first of several copies
    return take(joined, inverse.reshape(value.shape), leading=joined.ndim - 2).astype(value.dtype)


def _total(parts: Iterable[tuple[int, Array]]) -> Array:
    return functools.reduce(operator.add, (part if sign > 0 else -part for sign, part in parts))
