"""The forward and backward passes: the only callers of the kernels."""

import functools

import jax
import jax.numpy as jnp

import pallas_kernels
from jax_lstm._transforms.axes import Pass
from jax_lstm._transforms.bits import from_bits, to_bits
from jax_lstm._transforms.fallback import scan_backward, scan_forward
from jax_lstm._transforms.launch import Handover, Inputs, Launch, Outputs, Tape
from jax_lstm._transforms.platforms import by_platform, on_gpu
from jax_lstm._transforms.vmap import map_parts, mappable
from pallas_kernels import Arguments, Neighbours


def forward(launch: Launch, inputs: Inputs, *, save: bool) -> tuple[Outputs, Handover, Tape]:
    """The final carry and the outputs, any handover, and a tape that is empty unless `save` is set."""
    axes = launch.input_axes, (launch.output_axes, launch.row_axis, launch.row_axis)
    return mappable(Pass(functools.partial(_forward, launch.unmapped, save), *axes, launch.groups), inputs)


def backward(launch: Launch, arguments: Arguments, tape: Tape, cotangents: Outputs) -> Arguments:
    """The arguments' cotangents, from those of the outputs."""
    axes = (launch.argument_axes, launch.row_axis, launch.output_axes), launch.gradient_axes
    run = Pass(functools.partial(_backward, launch.unmapped), *axes, launch.groups)
    return mappable(run, (arguments, tape, cotangents))


def _forward_kernels(launch: Launch, save: bool, inputs: Inputs) -> tuple[Outputs, Handover, Tape]:
    arguments, weights = inputs.arguments, inputs.arguments.weights
    arguments = arguments._replace(weights=weights._replace(r=on_gpu(weights.r)))
    run = functools.partial(pallas_kernels.forward, neighbours=Neighbours(*from_bits(inputs[1:])), save=save)
    ys, carry, saved, handover, _ = (pallas_kernels.single_step.forward if launch.single_step else run)(
        arguments, options=launch.options, out_dtype=launch.out_dtype
    )
    return (carry, ys), to_bits(handover), saved


def _backward_kernels(launch: Launch, arguments: Arguments, tape: Tape, cotangents: Outputs, parts: int) -> Arguments:
    dcarry, (dy, *dys) = cotangents
    gradients = pallas_kernels.backward(
        arguments, tape, (on_gpu(dy), *dys), dcarry, options=launch.options, parts=parts
    )
    return gradients._replace(carry=arguments.carry and gradients.carry)


def _forward(launch: Launch, save: bool, inputs: Inputs, _parts: int) -> tuple[Outputs, Handover, Tape]:
    kernels = functools.partial(_forward_kernels, launch, save, inputs)

    def elsewhere() -> tuple[Outputs, Handover, Tape]:
        handover, tape = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(kernels)[1:])
        return jax.vmap(functools.partial(scan_forward, launch))(inputs.arguments), handover, tape

    return by_platform(launch, kernels, elsewhere)


def _backward(launch: Launch, inputs: tuple[Arguments, Tape, Outputs], parts: int) -> Arguments:
    arguments, _, cotangents = inputs
    axes = (launch.argument_axes, launch.output_axes), launch.gradient_axes
    scan = jax.vmap(map_parts(functools.partial(scan_backward, launch), *axes, parts))
    return by_platform(launch, lambda: _backward_kernels(launch, *inputs, parts), lambda: scan((arguments, cotangents)))
