"""One layer on the kernels, with its gradient."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_lstm import _passes
from jax_lstm._batching import align
from jax_lstm._passes import Inputs, Launch, Tape
from jax_lstm._weights import Carry, LayerWeights

type Outputs = tuple[Carry, Float[Array, "_ _ output"]]


@functools.partial(jax.jit, static_argnames="launch")
def fused_layer(
    layer: LayerWeights,
    x: Float[Array, "_ _ input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    *,
    launch: Launch,
) -> Outputs:
    """Run a layer on the kernels. Being jitted, layers of the same shapes are traced and lowered once."""
    w, r, b, carry = jax.tree.map(lambda array: array.astype(jnp.float32), (layer.w, layer.r, layer.b, carry))
    return _layer(launch, align(launch.input_axes, Inputs(x, w, r, b, carry, seq_lengths, resets)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(launch: Launch, inputs: Inputs) -> Outputs:
    carry, y, _ = _passes.forward(launch, inputs, save=False)
    return carry, y


def _layer_forward(launch: Launch, inputs: Inputs) -> tuple[Outputs, tuple[Inputs, Float[Array, "_ _ output"], Tape]]:
    carry, y, tape = _passes.forward(launch, inputs, save=True)
    return (carry, y), (inputs, y, tape)


def _layer_backward(
    launch: Launch, residuals: tuple[Inputs, Float[Array, "_ _ output"], Tape], cotangents: Outputs
) -> tuple[Inputs]:
    inputs, y, tape = residuals
    dz, db, dcarry = _passes.backward(launch, inputs, tape, *cotangents)

    precision = jax.lax.Precision.HIGHEST if launch.options.highest else jax.lax.Precision.DEFAULT

    def product(subscripts: str, operand: Float[Array, "..."], like: Float[Array, "..."]) -> Float[Array, "..."]:
        sharding = jax.typeof(like).sharding
        out_sharding = sharding if sharding.mesh.explicit_axes else None
        result = jnp.einsum(subscripts, dz, operand.astype(dz.dtype), precision=precision, out_sharding=out_sharding)
        return result.astype(like.dtype)

    x = inputs.x
    if inputs.lengths is not None:
        # dz is zero in the padding, but zero times NaN is not.
        x = jnp.where(_steps_left(launch, inputs)[..., None] > 0, x, 0)
    gradients = Inputs(
        x=product("abdg,dgi->abi", inputs.w, like=inputs.x),
        w=product("abdg,abi->dgi", x, like=inputs.w),
        r=product("abdg,abdh->dgh", _previous_h(launch, inputs, y), like=inputs.r),
        b=db.sum(axis=1),
        carry=None if inputs.carry is None else dcarry,
        lengths=None,
        resets=None,
    )
    return (gradients,)


_layer.defvjp(_layer_forward, _layer_backward)


def _steps_left(launch: Launch, inputs: Inputs) -> Int[Array, "_ _"]:
    """How many real steps a row has from each step on, broadcastable to the two leading axes of `x`."""
    steps = inputs.x.shape[launch.time_axis]
    lengths = jnp.full(1, steps, jnp.int32) if inputs.lengths is None else inputs.lengths
    time = jnp.arange(steps, dtype=jnp.int32)
    return jnp.expand_dims(lengths, launch.time_axis) - jnp.expand_dims(time, launch.row_axis)


def _previous_h(launch: Launch, inputs: Inputs, y: Float[Array, "_ _ output"]) -> Float[Array, "_ _ directions hidden"]:
    """The h that each step started from."""
    time_axis, steps = launch.time_axis, y.shape[launch.time_axis]

    def neighbour(array: Array, offset: int) -> Array:
        """`array` at `t + offset`, and zero beyond its ends."""
        # One pad with a negative width would do, but XLA partitions that wrongly when time is sharded.
        ahead, behind = max(offset, 0), max(-offset, 0)
        padding = [(behind, ahead) if axis == time_axis else (0, 0) for axis in range(array.ndim)]
        return jnp.pad(jax.lax.slice_in_dim(array, ahead, steps - behind, axis=time_axis), padding)

    directions = []
    outputs = jnp.split(y.astype(jnp.float32), len(launch.options.reverse), axis=-1)
    for direction, (reverse, output) in enumerate(zip(launch.options.reverse, outputs, strict=True)):
        h = neighbour(output, 1 if reverse else -1)
        if inputs.resets is not None and reverse:
            # A reset lies just before its step, so the reverse direction crosses it on the way to the step before.
            h = jnp.where(neighbour(inputs.resets, 1)[..., None], 0, h)
        if inputs.carry is not None:
            time = jnp.expand_dims(jnp.arange(steps), launch.row_axis)
            first = _steps_left(launch, inputs) == 1 if reverse else time == 0
            h = jnp.where(first[..., None], jnp.expand_dims(inputs.carry[1][direction], time_axis), h)
        if inputs.resets is not None and not reverse:
            h = jnp.where(inputs.resets[..., None], 0, h)
        directions.append(h)
    return jnp.stack(directions, axis=2)
