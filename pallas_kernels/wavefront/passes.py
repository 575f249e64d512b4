"""The passes of several layers. Where `vmap` has left no room for a wavefront, they run one after another."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import backward_pass, forward_pass
from pallas_kernels.forward_pass import Forward, Saved
from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import ALONE, Neighbours
from pallas_kernels.layer import Arguments, Carry, Layer, Options, in_32_bits
from pallas_kernels.matmul import operands
from pallas_kernels.matmul.projection import Projected, project
from pallas_kernels.matmul.tiles import front_padding
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import ForwardInputs, StepValues
from pallas_kernels.wavefront import relay
from pallas_kernels.wavefront.launch import launch_stages
from pallas_kernels.wavefront.plan import plan


def _plan(arguments: Arguments, options: Options, task: Any, geometry: Geometry | None) -> Layer | None:
    layer = Layer.of(arguments, options, lambda *_: Geometry())
    sizes = layer.hidden, layer.batch, layer.ensemble, 1 + len(arguments.weights.above), layer.steps
    geometry = geometry or plan(*sizes, options, task)
    return dataclasses.replace(layer, geometry=geometry) if geometry else None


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
) -> Forward[Sequence[Saved]]:
    """As `forward_pass.forward`, for weights that have layers `above`."""
    layer, layers = _plan(arguments, options, "saving" if save else "forward", geometry), arguments.layers
    next_ws = [*(each.w for each in arguments.weights.above), neighbours.next_w]
    dtypes = [*[jnp.dtype(jnp.float32)] * (len(layers) - 1), out_dtype]
    if layer:
        projected, outs, report = _forward_stages(layer, layers, neighbours.handed, next_ws, dtypes, save)

    results: list[Forward[Saved]] = []
    for n, (own, dtype) in enumerate(zip(layers, dtypes, strict=True)):
        beside = Neighbours(results[-1].handover if n else neighbours.handed, next_ws[n])
        own = own._replace(x=results[-1].ys[0]) if n else own
        if not layer:
            results.append(forward_pass.forward(own, beside, options=options, out_dtype=dtype, save=save))
            continue
        if n:  # only the scales of W are needed
            prepared = operands.prepare(layer, own, beside, options.cell.slots * layer.hidden, layer.hidden)
            projected = Projected(None, None, prepared)
        stale = results[-1].redone if n else None
        results.append(forward_pass.finish(layer, own, beside, projected, outs[n], report, dtype, stale))
    carry = jax.tree.map(lambda *states: jnp.concatenate(states, 1), *(each.carry for each in results))
    ys, _, _, handover, redone = results[-1]
    return Forward(ys, carry, [each.saved for each in results if each.saved] or None, handover, redone)


def _forward_stages(
    layer: Layer, layers: Sequence[Arguments], handed: Any, next_ws: Sequence[Any], dtypes: Sequence[Any], save: bool
) -> tuple[Projected, Sequence[Any], Any]:
    """The first layer's projection, each layer's outputs, and the report of any stall."""
    first, stages = project(layer, layers[0], Neighbours(handed, next_ws[0])), list[Any]()
    rows, lengths = layer.ensemble * (front_padding(layer.rows) + layer.rows), Lengths.of(layer, layers[0].lengths)
    for own, next_w, dtype in zip(layers, next_ws, dtypes, strict=True):
        projected = first
        if stages:
            gates: Any = jax.ShapeDtypeStruct((rows, layer.options.cell.slots * layer.hidden), jnp.float32)
            stages.append((relay.forward_work(layer, own.weights.w, stages[-1][1].ys[0], lengths), gates))
            projected = Projected(gates, None, first.operands)
        per_step = ForwardInputs.of(layer, projected, StepValues.of(layer, own))
        stages.append(forward_pass.recurrence(layer, own, per_step, dtype, next_w is not None, save))
    outs, report = launch_stages(stages, "lstm_wavefront_forward")
    return first, outs[::2], report


@functools.partial(jax.jit, static_argnames=("options", "parts", "geometry"), inline=True)
@in_32_bits
def backward(
    arguments: Arguments,
    saved: Sequence[Saved],
    dys: Sequence[Float[Array, "ensemble _ _ output"]],
    dcarry: Carry,
    *,
    options: Options,
    parts: int = 1,
    geometry: Geometry | None = None,
) -> Arguments:
    """As `backward_pass.backward`, for weights that have layers `above`."""
    layer, (first, *others) = _plan(arguments, options, "backward", geometry), arguments.layers
    x = jnp.zeros_like(dys[0], jnp.float32)  # only its type is read
    layers = [first, *(each._replace(x=x) for each in others)]
    dcarries = zip(*(jnp.split(state, len(layers), axis=1) for state in dcarry), strict=True)
    downwards = list(zip(layers, saved, dcarries, strict=True))[::-1]
    if layer:
        gradients = _backward_stages(layer, downwards, dys[0], parts)
    else:
        gradients = []
        for own, tape, dstates in downwards:
            dys = [gradients[-1].x] if gradients else dys
            gradients.append(backward_pass.backward(own, tape, dys, dstates, options=options, parts=parts))
    return Arguments.of_layers(gradients[::-1])


def _backward_stages(layer: Layer, downwards: Sequence[Any], dy: Any, parts: int) -> list[Arguments]:
    """Each layer's gradients. Where a layer was redone, the one below it has read a stale dy."""
    stages, lengths, top_dy = list[Any](), Lengths.of(layer, downwards[0][0].lengths), dy.reshape(-1, layer.hidden)
    dy = top_dy
    for n, (own, tape, dcarry) in enumerate(downwards):
        stages.append(backward_pass.recurrence(layer, own, tape, [dy], dcarry))
        if n < len(downwards) - 1:
            dy = layer.per_step(layer.hidden, jnp.float32)
            stages.append((relay.backward_work(layer, own.weights.w, stages[-1][1].dz, lengths), dy))
    outs, report = launch_stages(stages, "lstm_wavefront_backward")

    gradients, dy, stale = list[Arguments](), top_dy, None
    for (own, tape, dcarry), out, dx in zip(downwards, outs[::2], [*outs[1::2], None], strict=True):
        inputs = backward_pass.inputs_of(layer, own, tape, [dy], dcarry)
        gradient, stale = backward_pass.finish(layer, own, tape, inputs, out, report, parts, dx, stale)
        gradients.append(gradient)
        dy = gradient.x.reshape(-1, gradient.x.shape[3])
    return gradients
