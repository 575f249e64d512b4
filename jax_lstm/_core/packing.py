"""Moves steps within their rows, for `mask` and for `keep_order=False`.

A mask is run as lengths: each row's true steps move to its front, and their outputs move back. The skipped steps become
the row's padding, which the layers neither read nor give a non-zero output.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._core.explicit_axes import shard_by_rows

# What XLA may assume of a row's positions. No scatter then needs atomics, the gather's transpose included.
_PERMUTATION: dict[str, Any] = {"unique_indices": True, "mode": "promise_in_bounds", "wrap_negative_indices": False}


class Packed(NamedTuple):
    """`positions` says where in its row each step went. It is `None` if none can move."""

    x: Float[Array, "batch time input"]
    seq_lengths: Int[Array, " batch"]
    resets: Bool[Array, "batch time"] | None
    positions: Int[Array, "batch time"] | None


@functools.partial(jax.jit, static_argnames="batch_axis")
def pack(
    x: Float[Array, "batch time input"],
    mask: Bool[Array, "batch time"],
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "batch time"] | None,
    batch_axis: int,
) -> Packed:
    axes = batch_axis, batch_axis, 0, batch_axis
    out_axes = Packed(batch_axis, 0, batch_axis, batch_axis)  # type: ignore[arg-type]
    return jax.vmap(_pack_row, axes, out_axes)(*shard_by_rows((x, mask, seq_lengths, resets), axes))


@functools.partial(jax.jit, static_argnames="batch_axis")
def unpack(
    y: Float[Array, "batch time output"], positions: Int[Array, "batch time"], batch_axis: int
) -> Float[Array, "batch time output"]:
    return jax.vmap(lambda y, positions: y.at[positions].get(**_PERMUTATION), batch_axis, batch_axis)(
        *shard_by_rows((y, positions), (batch_axis, batch_axis))
    )


@functools.partial(jax.jit, static_argnames="batch_axis")
def last_step_first(
    y: Float[Array, "batch time output"], seq_lengths: Int[Array, " batch"] | None, batch_axis: int
) -> Float[Array, "batch time output"]:
    """Reverses each row within its length, so that the padding stays at the end."""
    axes = batch_axis, 0
    return jax.vmap(_reverse_row, axes, batch_axis)(*shard_by_rows((y, seq_lengths), axes))


def _reverse_row(y: Array, length: Array | None) -> Array:
    if length is None:
        return jnp.flip(y, 0)
    times = jnp.arange(y.shape[0], dtype=jnp.int32)
    return y.at[jnp.where(times < length, length - 1 - times, times)].get(**_PERMUTATION)


def _pack_row(x: Array, mask: Array, length: Array | None, resets: Array | None) -> Packed:
    times = jnp.arange(mask.shape[0], dtype=jnp.int32)
    if length is not None:
        mask &= times < length
    counts = jnp.cumsum(mask.astype(jnp.int32))
    if mask.shape == (1,):
        return Packed(x, counts[0], resets, None)
    positions = jnp.where(mask, counts - 1, counts[-1] + times - counts)
    x, resets = jax.tree.map(lambda steps: jnp.zeros_like(steps).at[positions].set(steps, **_PERMUTATION), (x, resets))
    return Packed(x, counts[-1], resets, positions)
