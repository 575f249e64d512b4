"""The forward and backward passes: the only callers of the kernels."""

import functools

import jax
import jax.numpy as jnp

import pallas_kernels
from jax_lstm._transforms.axes import Pass
from jax_lstm._transforms.fallback import scan_backward, scan_forward
from jax_lstm._transforms.launch import Inputs, Launch, Outputs, Tape
from jax_lstm._transforms.platforms import by_platform, on_gpu
from jax_lstm._transforms.vmap import map_parts, mappable


def forward(launch: Launch, inputs: Inputs, *, save: bool) -> tuple[Outputs, Tape]:
    """The final carry and the output, and a tape that is empty unless `save` is set."""
    axes = launch.input_axes, (launch.output_axes, launch.row_axis)
    return mappable(Pass(functools.partial(_forward, launch.unmapped, save), *axes, launch.groups), inputs)


def backward(launch: Launch, inputs: Inputs, tape: Tape, cotangents: Outputs) -> Inputs:
    """The inputs' cotangents, from those of the outputs."""
    axes = (launch.input_axes, launch.row_axis, launch.output_axes), launch.gradient_axes
    run = Pass(functools.partial(_backward, launch.unmapped), *axes, launch.groups)
    return mappable(run, (inputs, tape, cotangents))


def _forward_kernels(launch: Launch, save: bool, inputs: Inputs) -> tuple[Outputs, Tape]:
    x, weights, carry, lengths, resets = inputs
    run = functools.partial(pallas_kernels.forward, save=save, handover=launch.handover)
    y, carry, saved, _ = (pallas_kernels.single_step.forward if launch.single_step else run)(
        weights, on_gpu(x), carry, lengths, resets, options=launch.options, out_dtype=launch.out_dtype
    )
    return (tuple(carry), y), saved


def _backward_kernels(launch: Launch, inputs: Inputs, tape: Tape, cotangents: Outputs, parts: int) -> Inputs:
    (x, weights, carry, lengths, resets), (dcarry, dy) = inputs, cotangents
    dweights, dx, dcarry, _ = pallas_kernels.backward(
        weights, x, carry, lengths, resets, tape, on_gpu(dy), dcarry, options=launch.options, parts=parts
    )
    return Inputs(dx, dweights, carry and tuple(dcarry), None, None)


def _forward(launch: Launch, save: bool, inputs: Inputs, _parts: int) -> tuple[Outputs, Tape]:
    kernels = functools.partial(_forward_kernels, launch, save, inputs)

    def elsewhere() -> tuple[Outputs, Tape]:
        unread = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(kernels)[1])
        return jax.vmap(functools.partial(scan_forward, launch))(inputs), unread

    return by_platform(launch, kernels, elsewhere)


def _backward(launch: Launch, arguments: tuple[Inputs, Tape, Outputs], parts: int) -> Inputs:
    inputs, _, cotangents = arguments
    axes = (launch.input_axes, launch.output_axes), launch.gradient_axes
    scan = jax.vmap(map_parts(functools.partial(scan_backward, launch), *axes, parts))
    return by_platform(launch, lambda: _backward_kernels(launch, *arguments, parts), lambda: scan((inputs, cotangents)))
