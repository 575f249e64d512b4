"""One layer as a `lax.scan`: the path that runs on every device and has every kind of cell."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._cells import STEPS
from jax_lstm._core.config import Config
from jax_lstm._core.explicit_axes import shard_by_rows
from jax_lstm._core.weights import Carry, LayerWeights, state_dtype

# What one direction reads at a step: its projected input, which rows are real, and which start a segment.
type _Mask = Bool[Array, "*time batch 1"] | None
type _Step = tuple[Float[Array, "*time batch gates"], _Mask, _Mask]


@functools.partial(jax.jit, static_argnames=("config", "time_major", "highest", "out_dtype"))
def scan_layer(
    layer: LayerWeights,
    config: Config,
    x: Float[Array, "batch time input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "batch time"] | None,
    *,
    time_major: bool,
    highest: bool,
    out_dtype: DTypeLike,
) -> tuple[Carry, Float[Array, "batch time output"]]:
    """Runs one layer over at least one step, with all its directions in one loop. No carry means zeros."""
    carry_dtype = state_dtype(x.dtype)
    dtype = state_dtype(x.dtype, *(array.dtype for array in jax.tree.leaves(layer)))
    layer, x, carry = jax.tree.map(lambda array: array.astype(dtype), (layer, x, carry))
    precision = lax.Precision.HIGHEST if highest else None
    if not time_major:
        x, resets = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, resets))
    if carry is None:
        carry = tuple(jnp.zeros((config.directions, x.shape[1], size), dtype) for size in config.state_sizes)
    x, layer, carry, seq_lengths, resets = shard_by_rows((x, layer, carry, seq_lengths, resets), (1, None, 1, 0, 1))

    real = None
    if seq_lengths is not None:
        real = jnp.arange(x.shape[0], dtype=seq_lengths.dtype)[:, None] < seq_lengths[None]
        x = jnp.where(real[..., None], x, 0)
        resets = None if resets is None else resets & real

    def direction_steps(w: Float[Array, "gates input"], reverse: bool) -> _Step:
        projected = jnp.einsum("tbi,gi->tbg", _flip(x, reverse), w, precision=precision)
        masks = real, None if resets is None else _starts(resets, reverse)
        is_real, starts = jax.tree.map(lambda mask: _flip(mask, reverse)[..., None], masks)
        return projected, is_real, starts

    # The directions are stacked a step at a time: stacking whole sequences would copy the largest array.
    steps = [direction_steps(w, reverse) for w, reverse in zip(layer.w, config.reverse, strict=True)]
    cell = STEPS[config.cell](config, layer, precision)

    def step(carry: Carry, directions: list[_Step]) -> tuple[Carry, Float[Array, "directions batch hidden"]]:
        projected, real, start = jax.tree.map(lambda *arrays: jnp.stack(arrays), *directions)
        if start is not None:
            carry = tuple(jnp.where(start, 0, state) for state in carry)
        new = cell(projected, carry)
        if real is None:
            return new, new[-1]
        return jax.tree.map(functools.partial(jnp.where, real), new, carry), jnp.where(real, new[-1], 0)

    after_first, y = step(carry, jax.tree.map(lambda array: array[0], steps))
    if x.shape[0] == 1:
        carry, y = after_first, y[None]
    else:
        # Under `shard_map`, a loop's carry must vary from the start over the mesh axes that a step makes it vary over.
        carry = jax.tree.map(lambda state, like: state + jnp.zeros_like(like), carry, after_first)
        carry, y = lax.scan(step, carry, steps)

    y = jnp.concatenate([_flip(y[:, d], reverse) for d, reverse in enumerate(config.reverse)], axis=-1)
    carry = tuple(state.astype(carry_dtype) for state in carry)
    return carry, (y if time_major else y.swapaxes(0, 1)).astype(out_dtype)


def _flip(sequence: Array, reverse: bool) -> Array:
    return jnp.flip(sequence, 0) if reverse else sequence


def _starts(resets: Bool[Array, "time batch"], reverse: bool) -> Bool[Array, "time batch"]:
    """Where a direction enters a new segment: running backwards, that is one step before each reset."""
    return jnp.pad(resets[1:], ((0, 1), (0, 0))) if reverse else resets
