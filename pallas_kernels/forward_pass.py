"""A layer's forward pass: the projection, the recurrence, and the redo of any sequence that needs one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import ALONE, Handover, Neighbours
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Arguments, Carry, Layer, Options, in_32_bits
from pallas_kernels.matmul import operands
from pallas_kernels.matmul.history import StepOperands
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.projection import Projected, project
from pallas_kernels.matmul.small_rows import Rows, rescale
from pallas_kernels.plan import plan
from pallas_kernels.ptx import WARP
from pallas_kernels.recurrence import constants, spin
from pallas_kernels.recurrence.check import Evidence
from pallas_kernels.recurrence.constants import Constants
from pallas_kernels.recurrence.dispatch import RUNNERS
from pallas_kernels.recurrence.forward import Inputs, Outputs, forward_loop
from pallas_kernels.recurrence.launch import Work
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import ForwardInputs, StepValues
from pallas_kernels.recurrence.redo.forward import redo_forward
from pallas_kernels.recurrence.registers import fusion
from pallas_kernels.recurrence.registers.forward import ProjectingForward
from pallas_kernels.recurrence.registers.input_ring import Unprojected
from pallas_kernels.recurrence.tape import Tape


class Saved(NamedTuple):
    """What the backward pass needs. The padding of the gates and the states is garbage."""

    gates: Float[Array, "ensemble _ _ columns"]
    states: tuple[Float[Array, "ensemble _ _ units"], ...]
    operands: StepOperands
    redone: Int[Array, "ensemble _ _"]


class Forward[Kept](NamedTuple):
    """A layer's results. `redone` is not zero for the sequences that were."""

    ys: tuple[Float[Array, "ensemble _ _ output"], ...]
    carry: Carry
    saved: Kept | None
    handover: Handover | None
    redone: Int[Array, "ensemble batch"]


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
    """Runs one layer for each member of an ensemble. `save` keeps what `backward` needs."""
    task: Any = "saving" if save else "forward"
    layer = Layer.of(arguments, options, lambda *sizes: geometry or plan(*sizes, options, task))
    width, values = arguments.x.shape[3], StepValues.of(layer, arguments)
    per_step: ForwardInputs | Unprojected
    if fusion.pays(layer, width):
        columns = pl.cdiv(layer.directions * layer.stored_hidden * options.cell.slots, WARP) * WARP
        prepared = operands.prepare(layer, arguments, neighbours, columns, operands.stored_width(width))
        per_step = Unprojected(prepared.x, prepared.w, values.resets and values.resets.matrix)
        projected = Projected(None, None, prepared)
    else:
        projected = project(layer, arguments, neighbours)
        per_step = ForwardInputs.of(layer, projected, values)
    work, shapes = recurrence(layer, arguments, per_step, out_dtype, neighbours.next_w is not None, save)
    out, report = RUNNERS[type(layer.geometry)].launch(work, "lstm_forward", shapes)
    return finish(layer, arguments, neighbours, projected, out, report, out_dtype)


def recurrence(
    layer: Layer,
    arguments: Arguments,
    per_step: ForwardInputs | Unprojected,
    out_dtype: DTypeLike,
    hands_over: bool,
    save: bool,
) -> tuple[Work, Outputs]:
    """The work of the loop over the steps, and the shapes of its outputs."""
    cell = layer.options.cell
    schedule = ProjectingForward if isinstance(per_step, Unprojected) else RUNNERS[type(layer.geometry)].forward
    carry = arguments.carry and [state.reshape(-1, layer.hidden) for state in arguments.carry]
    resets = StepValues.of(layer, arguments).resets if carry else None
    lengths = Lengths.of(layer, arguments.lengths)
    inputs = Inputs(per_step, lengths, carry, Constants.of(arguments), resets and resets.matrix)
    outputs = Outputs(
        [layer.per_step(layer.hidden, jnp.float16 if hands_over else out_dtype)] * len(cell.outputs),
        [layer.per_sequence()] * cell.states,
        Tape.shapes(layer) if save else None,
        layer.per_sequence(),
    )
    body, needs = (
        bind(forward_loop, schedule, hands_over),
        schedule.needs(layer, arguments.weights.r, per_step.step_words),
    )
    return Work(body, layer, needs, inputs, constants.table_words(layer, False)), outputs


def finish(
    layer: Layer,
    arguments: Arguments,
    neighbours: Neighbours,
    projected: Projected,
    out: Outputs,
    report: spin.Report | None,
    out_dtype: DTypeLike,
    stale: Int[Array, "ensemble batch"] | None = None,
) -> Forward[Saved]:
    """After the recurrence: redoes the sequences that need it, and the `stale` ones."""
    (x, w, measured), options = projected.operands, layer.options
    halved = None if projected.inv_scales is None else projected
    has_float16_gates = halved or (out.tape and options.stores_float16)
    biases = [each.reshape(-1, 1) for each in arguments.weights.b if has_float16_gates]
    evidence = Evidence(x.inv_scale, w.inv_scale, measured, biases, stale)
    out, redone = redo_forward(layer, arguments, neighbours, evidence, out, report, halved)

    def by_step(matrix: Array) -> Array:
        return matrix.reshape(*layer.sequence_shape, -1)

    ys, handover, saved = tuple(map(by_step, out.ys)), None, None
    sequences = jnp.expand_dims(redone.sequences, layer.time_axis)
    if neighbours.next_w is not None:
        handover = Handover(ys[0], by_step(redone.y_inv_scale), by_step(redone.y), sequences[..., None])
        ys = (handover.values.astype(out_dtype),)
    if out.tape:
        gates, states, _ = jax.tree.map(by_step, out.tape)
        h_inv_scale = jnp.where(sequences[..., None] != 0, by_step(redone.h_inv_scale), 1 / options.h_scale)
        read = _step_operands(layer, x, neighbours.handed is not None, out.tape.h, h_inv_scale)
        saved = Saved(gates, tuple(states), read, sequences)
    return Forward(
        ys, tuple(state.reshape(layer.carry_shape) for state in out.carry), saved, handover, redone.sequences
    )


@functools.partial(jax.jit, static_argnames=("layer", "is_handed"))
def _step_operands(
    layer: Layer, x: Operand, is_handed: bool, h: Sequence[Array], h_inv_scale: Float[Array, "ensemble _ _ directions"]
) -> StepOperands:
    """An x that was handed over is an h too."""
    rows = [Rows([term.reshape(-1, layer.stored_hidden) for term in h], layer.hidden)]
    own, *handed = rescale(layer, rows + [Rows(x.terms, x.terms[0].shape[1])] * is_handed)
    if handed:
        x = Operand(handed[0].terms, x.inv_scale * handed[0].inv_scale)
    x, own = jax.tree.map(lambda matrix: matrix.reshape(*layer.sequence_shape, -1), (x, own))
    return StepOperands(tuple(x.terms), x.inv_scale[..., 0], tuple(own.terms), h_inv_scale * own.inv_scale)
