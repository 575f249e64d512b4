"""One layer as a `lax.scan`: the path that runs on every device and has every kind of cell."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._activations import STANDARD_ACTIVATIONS
from jax_lstm._config import LSTMConfig
from jax_lstm._weights import Carry, LayerWeights, state_dtype

# What one direction reads at a step: its projected input, which rows are real, and which start a segment.
type _Mask = Bool[Array, "*time batch 1"] | None
type _Step = tuple[Float[Array, "*time batch gates"], _Mask, _Mask]


@functools.partial(jax.jit, static_argnames=("config", "time_major", "highest", "out_dtype"))
def scan_layer(
    layer: LayerWeights,
    config: LSTMConfig,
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
        carry = (jnp.zeros((config.directions, x.shape[1], config.hidden_size), dtype),) * 2
    layer, x, carry, seq_lengths, resets = _shard_by_rows(layer, x, carry, seq_lengths, resets)

    real = None
    if seq_lengths is not None:
        real = jnp.arange(len(x), dtype=seq_lengths.dtype)[:, None] < seq_lengths[None]
        x = jnp.where(real[..., None], x, 0)
        resets = None if resets is None else resets & real

    def direction_steps(w: Float[Array, "gates input"], reverse: bool) -> _Step:
        projected = jnp.einsum("tbi,gi->tbg", _flip(x, reverse), w, precision=precision)
        masks = real, None if resets is None else _starts(resets, reverse)
        is_real, starts = jax.tree.map(lambda mask: _flip(mask, reverse)[..., None], masks)
        return projected, is_real, starts

    # The directions are stacked a step at a time: stacking whole sequences would copy the largest array.
    steps = [direction_steps(w, reverse) for w, reverse in zip(layer.w, config.reverse, strict=True)]
    recurrent = layer.r.mT

    def step(carry: Carry, directions: list[_Step]) -> tuple[Carry, Float[Array, "directions batch hidden"]]:
        projected, real, start = jax.tree.map(lambda *arrays: jnp.stack(arrays), *directions)
        c, h = carry
        if start is not None:
            c, h = jnp.where(start, 0, c), jnp.where(start, 0, h)
        z = projected + jnp.matmul(h, recurrent, precision=precision) + layer.b[:, None]
        new_c, new_h = _cell(config, z, c, layer.p)
        if real is None:
            return (new_c, new_h), new_h
        return (jnp.where(real, new_c, c), jnp.where(real, new_h, h)), jnp.where(real, new_h, 0)

    after_first, y = step(carry, jax.tree.map(lambda array: array[0], steps))
    if len(x) == 1:
        carry, y = after_first, y[None]
    else:
        # Under `shard_map`, a loop's carry must vary from the start over the mesh axes that a step makes it vary over.
        carry = jax.tree.map(lambda state, like: state + jnp.zeros_like(like), carry, after_first)
        carry, y = lax.scan(step, carry, steps)

    y = jnp.concatenate([_flip(y[:, d], reverse) for d, reverse in enumerate(config.reverse)], axis=-1)
    c, h = carry
    return (c.astype(carry_dtype), h.astype(carry_dtype)), (y if time_major else y.swapaxes(0, 1)).astype(out_dtype)


def _shard_by_rows(
    layer: LayerWeights, x: Array, carry: Carry, seq_lengths: Array | None, resets: Array | None
) -> tuple[LayerWeights, Array, Carry, Array | None, Array | None]:
    """With explicit mesh axes, splits every argument as the time-major `x` splits its batch, and in no other way."""
    arguments = layer, x, carry, seq_lengths, resets
    meshes = [mesh for array in jax.tree.leaves(arguments) if (mesh := jax.typeof(array).sharding.mesh).explicit_axes]
    if not meshes:
        return arguments
    rows = jax.typeof(x).sharding.spec[1]
    specs = jax.P(), jax.P(None, rows), jax.P(None, rows), jax.P(rows), jax.P(None, rows)
    return jax.sharding.reshard(arguments, tuple(jax.NamedSharding(meshes[0], spec) for spec in specs))


def _flip(sequence: Array, reverse: bool) -> Array:
    return jnp.flip(sequence, 0) if reverse else sequence


def _starts(resets: Bool[Array, "time batch"], reverse: bool) -> Bool[Array, "time batch"]:
    """Where a direction enters a new segment: running backwards, that is one step before each reset."""
    return jnp.pad(resets[1:], ((0, 1), (0, 0))) if reverse else resets


def _cell(
    config: LSTMConfig,
    z: Float[Array, "directions batch gates"],
    c: Float[Array, "directions batch hidden"],
    peepholes: Float[Array, "directions peepholes"] | None,
) -> Carry:
    """The new `(c, h)` from the pre-activations and the old cell state."""

    def activate(role: int, value: Array) -> Array:
        functions = [triple[role] for triple in config.activations or [STANDARD_ACTIVATIONS]]
        if len(set(functions)) == 1:
            return functions[0](value)
        return jnp.stack([function(value[direction]) for direction, function in enumerate(functions)])

    def clip(value: Array) -> Array:
        return value if config.clip is None else jnp.clip(value, -config.clip, config.clip)

    def gate(value: Array, peephole: int, c: Array) -> Array:
        if peepholes is not None:
            value = value + jnp.split(peepholes[:, None], 3, axis=-1)[peephole] * c
        return activate(0, clip(value))

    z_i, z_f, z_g, z_o = jnp.split(z, 4, axis=-1)
    i = gate(z_i, 0, c)
    f = 1 - i if config.input_forget else gate(z_f, 1, c)
    c = f * c + i * activate(1, clip(z_g))
    return c, gate(z_o, 2, c) * activate(2, c)
