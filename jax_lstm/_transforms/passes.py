"""The forward and backward passes: the only callers of the kernels.

Whether the scan takes their place is settled on each shard and below `vmap`, so it needs no communication and stays
a real branch.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import pallas_kernels
from jax_lstm._transforms.axes import Pass
from jax_lstm._transforms.fallback import scan_backward, scan_forward, unless_stalled
from jax_lstm._transforms.launch import Inputs, Launch, Outputs, Tape
from jax_lstm._transforms.platforms import by_platform, on_gpu
from jax_lstm._transforms.vmap import map_parts, mappable


def forward(launch: Launch, inputs: Inputs, *, save: bool) -> tuple[Outputs, Tape]:
    """The final carry and the output, and a tape that is empty unless `save` is set."""
    axes = launch.input_axes, (launch.output_axes, launch.tape_axes)
    return mappable(Pass(functools.partial(_forward, launch.unmapped, save), *axes, launch.groups), inputs)


def backward(launch: Launch, inputs: Inputs, y: Float[Array, "_ _ output"], tape: Tape, cotangents: Outputs) -> Inputs:
    """The inputs' cotangents, from those of the outputs."""
    axes = (launch.input_axes, launch.row_axis, launch.tape_axes, launch.output_axes), launch.gradient_axes
    run = Pass(functools.partial(_backward, launch.unmapped), *axes, launch.groups)
    return mappable(run, (inputs, y, tape, cotangents))


def _forward_kernels(launch: Launch, save: bool, inputs: Inputs) -> pallas_kernels.Forward:
    x, weights, carry, lengths, resets = inputs
    return pallas_kernels.forward(
        weights, on_gpu(x), carry, lengths, resets, options=launch.options, out_dtype=launch.out_dtype, save=save
    )


def _backward_kernels(
    launch: Launch, inputs: Inputs, y: Array, tape: Tape, cotangents: Outputs, parts: int
) -> tuple[Inputs, Array | None]:
    (x, weights, carry, lengths, resets), (dcarry, dy) = inputs, cotangents
    dweights, dx, dcarry, stalled = pallas_kernels.backward(
        weights, x, carry, lengths, resets, y, tape.saved, dy, dcarry, options=launch.options, parts=parts
    )
    return Inputs(dx, dweights, carry and tuple(dcarry), None, None), stalled


def _forward(launch: Launch, save: bool, inputs: Inputs, _parts: int) -> tuple[Outputs, Tape]:
    scan = jax.vmap(functools.partial(scan_forward, launch))

    def kernels() -> tuple[Outputs, Tape]:
        result = _forward_kernels(launch, save, inputs)
        outputs = unless_stalled([result.stalled], (tuple(result.carry), result.y), scan, inputs)
        # The geometry depends on a shard's batch, and the tape's structure must not.
        stalled, (ensemble, _, batch, hidden) = result.stalled, result.carry[-1].shape
        if stalled is None and pallas_kernels.may_stall(hidden, launch.options):
            stalled = jnp.zeros((ensemble, batch), bool)
        return outputs, Tape(result.saved, stalled if save else None)

    def elsewhere() -> tuple[Outputs, Tape]:
        unread = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(kernels)[1])
        return scan(inputs), unread

    return by_platform(launch, kernels, elsewhere)


def _backward(launch: Launch, arguments: tuple[Inputs, Array, Tape, Outputs], parts: int) -> Inputs:
    inputs, y, tape, cotangents = arguments
    axes = (launch.input_axes, launch.output_axes), launch.gradient_axes
    scan = jax.vmap(map_parts(functools.partial(scan_backward, launch), *axes, parts))

    def kernels() -> Inputs:
        (dcarry, dy), forward_stalled = cotangents, tape.stalled
        if tape.stalled is not None and parts == 1 and not _forward_can_stall(launch, inputs):
            # Only a tape cut from a larger launch's can be flagged. Its gradients must not pass for true ones.
            dcarry = tuple(jnp.where(tape.stalled[:, None, :, None], jnp.nan, state) for state in dcarry)
            forward_stalled = None
        gradients, stalled = _backward_kernels(launch, inputs, y, tape, (dcarry, dy), parts)
        return unless_stalled([forward_stalled, stalled], gradients, scan, (inputs, cotangents))

    return by_platform(launch, kernels, lambda: scan((inputs, cotangents)))


def _forward_can_stall(launch: Launch, inputs: Inputs) -> bool:
    return jax.eval_shape(functools.partial(_forward_kernels, launch, True), inputs).stalled is not None
