"""A layer's backward pass: the recurrence, any redo, and the gradients of the input and of the weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import operand_gradients
from pallas_kernels.cell import Operands, derivative
from pallas_kernels.forward_pass import Saved
from pallas_kernels.geometry import Geometry
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Arguments, Carry, Layer, Options, in_32_bits
from pallas_kernels.matmul.history import Cotangents
from pallas_kernels.matmul.input_gradient import input_gradient
from pallas_kernels.matmul.shut_gates import lost_sequences
from pallas_kernels.matmul.weights_gradient import weights_gradient
from pallas_kernels.plan import plan
from pallas_kernels.recurrence import constants, spin
from pallas_kernels.recurrence.backward import Inputs, Outputs, StepInputs, backward_loop
from pallas_kernels.recurrence.constants import Constants
from pallas_kernels.recurrence.dispatch import RUNNERS
from pallas_kernels.recurrence.launch import Work
from pallas_kernels.recurrence.masking import Lengths, last_h_is_in_output
from pallas_kernels.recurrence.reads import StepInput, StepValues, step_words
from pallas_kernels.recurrence.redo.backward import redo_backward
from pallas_kernels.timeline import every_step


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
    """Pulls the cotangents of a layer's outputs and last carry back to its arguments.

    The weights and the units' operands get an axis after the ensemble's, with a sum over each of the batch's `parts`.
    """
    layer = Layer.of(arguments, options, lambda *sizes: geometry or plan(*sizes, options, "backward"))
    lengths, dh = arguments.lengths, None
    if lengths is not None and last_h_is_in_output(layer, True, dys[0].dtype):
        dcarry, dh = dcarry[:-1], dcarry[-1]
        dys = _add_at_last_step(layer, dys[0], dh, lengths), *dys[1:]

    work, shapes = recurrence(layer, arguments, saved, [dy.reshape(-1, dy.shape[3]) for dy in dys], dcarry)
    out, report = RUNNERS[type(layer.geometry)].launch(work, "lstm_backward", shapes)
    gradients, _ = finish(layer, arguments, saved, work.inputs, out, report, parts)
    if dh is None or lengths is None or gradients.carry is None:
        return gradients
    *others, dh0 = gradients.carry
    return gradients._replace(carry=(*others, jnp.where(lengths[:, None, :, None] == 0, dh, dh0)))


def recurrence(
    layer: Layer, arguments: Arguments, saved: Saved, dys: Sequence[Any], dcarry: Carry
) -> tuple[Work, Outputs]:
    """The work of the loop over the steps, and the shapes of its outputs. The `dys` are matrices."""
    cell, schedule = layer.options.cell, RUNNERS[type(layer.geometry)].backward
    shapes = *[layer.per_sequence()] * 2, *[layer.per_step(layer.hidden, jnp.float32)] * 2
    doperands = ([shape] * len(kind) for shape, kind in zip(shapes, derivative(cell).moving_operands, strict=True))
    outputs = Outputs(Cotangents.shapes(layer), [layer.per_sequence()] * cell.states, Operands(*doperands))
    inputs = inputs_of(layer, arguments, saved, dys, dcarry)
    needs = schedule.needs(layer, arguments.weights.r, step_words(inputs.per_step))
    return Work(bind(backward_loop, schedule), layer, needs, inputs, constants.table_words(layer, True)), outputs


def inputs_of(layer: Layer, arguments: Arguments, saved: Saved, dys: Sequence[Any], dcarry: Carry) -> Inputs:
    def by_step(array: Array, each: int = 1) -> StepInput:
        return StepInput(array.reshape(-1, array.shape[3]), 2 * each)

    if layer.hidden % 2:  # a thread copies whole words, which odd rows of 16-bit elements would not align
        dys = [dy.astype(jnp.float32) for dy in dys]
    gates, values = by_step(saved.gates, layer.options.cell.slots), StepValues.of(layer, arguments)
    per_step = StepInputs(list(map(by_step, saved.states)), [StepInput(dy, 2) for dy in dys], gates, values)
    states = [state.reshape(-1, layer.hidden) for state in dcarry]
    return Inputs(per_step, Lengths.of(layer, arguments.lengths), states, Constants.of(arguments))


@functools.partial(jax.jit, static_argnames=("layer", "parts"))  # a stack's layers share a trace
def finish(
    layer: Layer,
    arguments: Arguments,
    saved: Saved,
    inputs: Inputs,
    out: Outputs,
    report: spin.Report | None,
    parts: int,
    dx: Float[Array, "rows input"] | None = None,
    stale: Int[Array, "ensemble batch"] | None = None,
) -> tuple[Arguments, Int[Array, "ensemble batch"]]:
    """After the recurrence, which may have made `dx`: the gradients, and which sequences were redone for them."""
    (x, weights, *_), coded = arguments, saved.redone.reshape(layer.ensemble, -1)
    wanted = coded if stale is None else coded | stale
    if out.dz.gate_sizes is not None:
        read = saved.operands.inv_scales(layer, arguments)
        wanted = lost_sequences(layer, out.dz.gate_sizes, read, wanted, parts)
    target = jax.ShapeDtypeStruct((layer.ensemble * layer.rows, x.shape[3]), x.dtype) if dx is None else dx
    out, (redone, mended) = redo_backward(layer, weights, inputs, coded, wanted, out, target, report)
    inv_scales = out.dz.scales_by_rows(layer)
    if dx is None:
        mended = input_gradient(out.dz, inv_scales, weights.w, mended, redone, layer)
    dweights = weights_gradient(out.dz, inv_scales, saved.operands, redone, arguments, parts, layer)

    dstates = tuple(state.reshape(layer.carry_shape) for state in out.dcarry)
    moving = derivative(layer.options.cell).moving_operands
    doperands = operand_gradients.add_up(layer, arguments.operands, moving, out.doperands, parts)
    return Arguments(mended.reshape(x.shape), dweights, dstates, doperands), redone


def _add_at_last_step(layer: Layer, dy: Array, dh: Array, lengths: Int[Array, "ensemble batch"]) -> Array:
    """The output's cotangent with the final h's. XLA drops this where either is zero."""
    timeline, step = every_step(layer, lengths)
    dh = jnp.expand_dims(dh.swapaxes(1, 2), layer.time_axis)
    return dy + jnp.where((step == timeline.last_step)[..., None], dh, 0.0).reshape(dy.shape)
