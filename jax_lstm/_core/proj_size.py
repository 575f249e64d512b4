"""A projected LSTM as a plain one on the kernels.

Its h is `proj @ u`, where u is what a plain LSTM calls h. So u follows a plain LSTM with the recurrent weights
`r @ proj`, and one product after the loop gives the output.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._core.config import LSTMConfig
from jax_lstm._core.weights import Carry, LayerWeights
from jax_lstm._transforms import Launch, align, fused_layer


@functools.partial(jax.jit, static_argnames="launch")
def projected_layer(
    layer: LayerWeights,
    x: Float[Array, "_ _ input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    *,
    launch: Launch,
) -> tuple[Carry, Float[Array, "_ _ output"]]:
    """`fused_layer` for a layer that has a `proj`."""
    assert isinstance(launch.config, LSTMConfig)
    product = functools.partial(jnp.einsum, precision="highest" if launch.options.highest else None)
    layer, carry = jax.tree.map(lambda array: array.astype(jnp.float32), (layer, carry))
    arrays = x, layer, carry, seq_lengths, resets
    x, layer, carry, seq_lengths, resets = align(tuple(launch.input_axes), launch.groups, arrays)
    assert layer.proj is not None

    plain = dataclasses.replace(layer, r=product("dgp,dph->dgh", layer.r, layer.proj), proj=None)
    if carry is not None:
        # No u need give the initial h, so it enters as further features of the input, with r as their weights.
        x = jnp.concatenate([x.astype(jnp.float32), *_at_first_steps(carry[1], x, seq_lengths, resets, launch)], -1)
        directions = jnp.arange(len(layer.r))[:, None, None]
        own = [jnp.where(directions == direction, layer.r, 0) for direction in range(len(layer.r))]
        plain = dataclasses.replace(plain, w=jnp.concatenate([layer.w, *own], -1))

    config = dataclasses.replace(launch.config, proj_size=None, initial_carry=None)
    plain_launch = dataclasses.replace(launch, config=config, out_dtype=jnp.dtype(jnp.float32))
    start = None if carry is None else (carry[0], jnp.zeros_like(carry[0]))
    (c, u), us = fused_layer(plain, x, start, seq_lengths, resets, launch=plain_launch)

    h = product("dbh,dph->dbp", u, layer.proj)
    if carry is not None and seq_lengths is not None:
        h = jnp.where(seq_lengths[None, :, None] == 0, carry[1], h)
    y = product("abdh,dph->abdp", us.reshape(*us.shape[:2], len(layer.proj), -1), layer.proj)
    return (c, h), jax.lax.collapse(y, 2).astype(launch.out_dtype)


def _at_first_steps(
    h: Float[Array, "directions batch h"],
    x: Float[Array, "_ _ input"],
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    launch: Launch,
) -> list[Float[Array, "_ _ h"]]:
    """For each direction, its initial h at the step that reads it, and zeros at all others."""
    time_axis = 1 - launch.row_axis
    time = jnp.expand_dims(jnp.arange(x.shape[time_axis], dtype=jnp.int32), launch.row_axis)
    last = x.shape[time_axis] - 1 if seq_lengths is None else jnp.expand_dims(seq_lengths, time_axis) - 1
    reads = {True: time == last, False: time == 0 if resets is None else (time == 0) & ~resets}
    return [
        jnp.where(reads[reverse][..., None], jnp.expand_dims(state, time_axis), 0)
        for state, reverse in zip(h, launch.options.reverse, strict=True)
    ]
