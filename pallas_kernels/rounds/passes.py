"""A layer's passes: a sweep, and around it the large products, which XLA does for all steps at once."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import operand_gradients
from pallas_kernels.cell import Operands
from pallas_kernels.forward_pass import Forward
from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import ALONE, Neighbours
from pallas_kernels.layer import Arguments, Carry, Layer, Options, Weights, in_32_bits
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.rounds import steps
from pallas_kernels.rounds.launch import launch_sweep
from pallas_kernels.rounds.plan import plan
from pallas_kernels.rounds.steps import Tape
from pallas_kernels.rounds.streams import Inputs, Outputs, Stream
from pallas_kernels.rounds.sweep import Traced


class Saved(NamedTuple):
    """For every step, what the backward one reads and the vectors that R multiplied. The padding is zeros."""

    tape: Tape[Float[Array, "ensemble _ _ columns"] | None]
    vectors: Sequence[Float[Array, "ensemble _ _ units"]]


@functools.partial(jax.jit, static_argnames=("options", "out_dtype", "save", "geometry"), inline=True)
@in_32_bits
def forward(
    arguments: Arguments,
    neighbours: Neighbours = ALONE,
    *,
    options: Options,
    out_dtype: DTypeLike,
    save: bool,
    geometry: Geometry | None = None,
) -> Forward[Saved]:
    """As `forward_pass.forward`. It takes and gives no handover."""
    task: Any = "saving" if save else "forward"
    layer, cell = Layer.of(arguments, options, lambda *sizes: geometry or plan(*sizes, options, task)), options.cell
    assert cell.rounds and neighbours == ALONE
    sweep, hidden = steps.forward_sweep(cell, layer.hidden, save, arguments.resets is not None), layer.hidden
    _, given, (results, tape) = sweep.step

    projected = _product(options, "eabi,edgi->eabdg", _live_x(layer, arguments), arguments.weights.w)
    carry = arguments.carry or [jnp.zeros(layer.carry_shape, jnp.float32)] * cell.states
    own = (
        [_by_step(projected, given.projected, hidden)],
        [_by_unit(jnp.concatenate(arguments.weights.b, 2), given.biases)],
    )
    inputs = _inputs(layer, arguments, sweep.step, *own, _each(carry, given.states))

    saved = None
    if save:
        kinds = zip(tape, steps.kept(cell, hidden), _tape_widths(layer), strict=True)
        on_tape = Tape(*(_written(layer, [kind[n] for n in kept], width) for kind, kept, width in kinds))
        saved = on_tape, [_written(layer, [n], hidden) for n in cell.rounds.vectors]
    ys = [_written(layer, [n], hidden) for n in cell.outputs]
    outputs = Outputs((ys, saved), _per_sequence(layer, results[: cell.states]))
    out, stalled = launch_sweep(sweep, False, layer, arguments.weights.r, inputs, outputs)

    ys, saved = _arrays(out.steps, (*layer.sequence_shape, -1))
    return Forward(
        tuple(y.astype(out_dtype) for y in ys),
        tuple(_arrays(out.carry, layer.carry_shape)),
        saved and Saved(*saved),
        None,
        jnp.full((layer.ensemble, layer.batch), stalled, jnp.int32),
    )


@functools.partial(jax.jit, static_argnames=("options", "parts", "geometry"), inline=True)
@in_32_bits
def backward(
    arguments: Arguments,
    saved: Saved,
    dys: Sequence[Float[Array, "ensemble _ _ output"]],
    dcarry: Carry,
    *,
    options: Options,
    parts: int = 1,
    geometry: Geometry | None = None,
) -> Arguments:
    """As `backward_pass.backward`."""
    layer = Layer.of(arguments, options, lambda *sizes: geometry or plan(*sizes, options, "backward"))
    sweep, hidden = steps.backward_sweep(options.cell, layer.hidden, arguments.resets is not None), layer.hidden
    _, given, cotangents = sweep.step

    kinds = zip(saved.tape, given.tape, steps.kept(options.cell, hidden), _tape_widths(layer), strict=True)
    by_step = [_by_step(array, [kind[n] for n in kept], width) for array, kind, kept, width in kinds if kept]
    by_step += (_by_step(dy, [n], hidden) for dy, n in zip(dys, given.dys, strict=True))
    following = jnp.broadcast_to(
        jnp.arange(hidden, dtype=jnp.float32)[::-1], (layer.ensemble, layer.directions, hidden)
    )
    inputs = _inputs(
        layer, arguments, sweep.step, by_step, [_by_unit(following, [given.following])], _each(dcarry, given.dstates)
    )

    moving = Operands(
        *([n for n, each in enumerate(kind) if not sweep.step.is_zero(each)] for kind in cotangents.operands)
    )
    unit, row, *varying = (
        [kind[n] for n in numbers] for kind, numbers in zip(cotangents.operands, moving, strict=True)
    )
    outputs = Outputs(
        (
            _written(layer, cotangents.tape.gates, hidden),
            [[_written(layer, [n], hidden) for n in kind] for kind in varying],
        ),
        _per_sequence(layer, cotangents.tape.states),
        [_per_sequence(layer, kind) for kind in (unit, row)],
    )
    out, _ = launch_sweep(sweep, True, layer, arguments.weights.r, inputs, outputs)

    dz, varying = _arrays(out.steps, (layer.ensemble * layer.batch * layer.steps, -1))
    by_unit = Operands(*_arrays(out.sums, (-1, hidden)), *varying)
    dx, dweights = _pull_back_products(layer, arguments, saved.vectors, dz, parts)
    doperands = operand_gradients.add_up(layer, arguments.operands, moving, by_unit, parts)
    return Arguments(dx, dweights, tuple(_arrays(out.carry, layer.carry_shape)), doperands)


def _pull_back_products(
    layer: Layer, arguments: Arguments, vectors: Sequence[Array], dz: Float[Array, "rows columns"], parts: int
) -> tuple[Array, Weights]:
    """The gradients of x and of the weights. A part of the batch is `p`, within a time-major batch's steps `a`."""
    cell, (w, _, biases, _) = layer.options.cell, arguments.weights
    product = functools.partial(_product, layer.options)
    assert cell.rounds
    outer = layer.steps if layer.options.time_major else 1
    shape = layer.ensemble, outer, parts, layer.batch * layer.steps // (outer * parts)
    dz = dz.reshape(*shape, layer.directions, -1)
    by_gate = jnp.split(dz, len(cell.gates), axis=5)

    def of(gates: Sequence[int]) -> Array:
        return jnp.concatenate([by_gate[n] for n in gates], axis=5)

    blocks: dict[tuple[int, int], Array] = {}
    for number, vector in zip(cell.rounds.vectors, vectors, strict=True):
        own = [each for each in cell.rounds.products if each[1] == number]
        dr = product(
            "eapbdg,eapbdh->epdgh", of([gate for gate, _ in own]), vector.reshape(*shape, layer.directions, -1)
        )
        blocks |= zip(own, jnp.split(dr, len(own), axis=3), strict=True)
    *dbiases, _ = jnp.split(dz.sum((1, 3)), list(itertools.accumulate(each.shape[2] for each in biases)), axis=3)
    dw = product("eapbdg,eapbi->epdgi", of(cell.input_gates), _live_x(layer, arguments).reshape(*shape, -1))
    dx = product("eapbdg,edgi->eapbi", of(cell.input_gates), w).reshape(arguments.x.shape).astype(arguments.x.dtype)
    return dx, Weights(dw, jnp.concatenate([blocks[each] for each in cell.rounds.products], axis=3), tuple(dbiases))


def _product(options: Options, spec: str, *arrays: Array) -> Array:
    return jnp.einsum(spec, *arrays, precision=lax.Precision.HIGHEST if options.highest else lax.Precision.DEFAULT)


def _live_x(layer: Layer, arguments: Arguments) -> Float[Array, "ensemble _ _ input"]:
    """As float32, and with zeros past the lengths."""
    x = arguments.x.astype(jnp.float32)
    if arguments.lengths is None:
        return x
    time = lax.broadcasted_iota(jnp.int32, x.shape, layer.time_axis)
    return jnp.where(time < jnp.expand_dims(arguments.lengths, (layer.time_axis, 3)), x, 0.0)


def _inputs(
    layer: Layer, arguments: Arguments, step: Traced, by_step: list[Stream], by_unit: list[Stream], carry: list[Stream]
) -> Inputs:
    """A pass's own streams, with those of the operands and the resets. What its step does not read is left out."""
    operands, numbers = arguments.operands, step.arguments.operands
    by_step = by_step + [_by_step(each, [n], 1) for each, n in zip(operands.step, numbers.step, strict=True)]
    by_step += (_by_step(each, [n], layer.hidden) for each, n in zip(operands.element, numbers.element, strict=True))
    resets = [] if arguments.resets is None else [_by_step(arguments.resets, step.arguments.reset, 1)]
    kinds = by_step, resets, by_unit + _each(operands.unit, numbers.unit), _each(operands.row, numbers.row)
    by_step, resets, by_unit, rows = ([each for each in kind if any(map(step.is_read, each.numbers))] for kind in kinds)
    return Inputs(by_step, resets, by_unit, rows, carry, Lengths.of(layer, arguments.lengths))


def _tape_widths(layer: Layer) -> Tape[int]:
    return Tape(layer.hidden, 1, layer.hidden)


def _by_step(array: Any, numbers: Sequence[int], width: int) -> Stream:
    return Stream(array.astype(jnp.float32).reshape(math.prod(array.shape[:3]), -1), tuple(numbers), width)


def _by_unit(array: Array, numbers: Sequence[int]) -> Stream:
    return Stream(array.reshape(-1, array.shape[-1]), tuple(numbers), array.shape[-1] // len(numbers))


def _each(arrays: Sequence[Array], numbers: Sequence[int]) -> list[Stream]:
    return [_by_unit(array, [n]) for array, n in zip(arrays, numbers, strict=True)]


def _written(layer: Layer, numbers: Sequence[int], width: int) -> Any:
    return Stream(layer.per_step(len(numbers) * width, jnp.float32), tuple(numbers), width) if numbers else None


def _per_sequence(layer: Layer, numbers: Sequence[int]) -> list[Stream]:
    return [Stream(layer.per_sequence(), (n,), layer.hidden) for n in numbers]


def _arrays(tree: Any, shape: Sequence[int]) -> Any:
    return jax.tree.map(lambda each: each.matrix.reshape(shape), tree, is_leaf=lambda node: isinstance(node, Stream))
