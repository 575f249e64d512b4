"""One layer as a `lax.scan`: the path that runs on every device and has every kind of cell."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jax_lstm._core.explicit_axes import shard_by_rows
from jax_lstm._core.on_arrays import Units, cell_on_arrays
from jax_lstm._core.weights import Carry, state_dtype
from pallas_kernels import Arguments, Cell, Operands


class _Read(NamedTuple):
    """What a step reads: its projected input, its operands, which rows are real, and which start a segment."""

    projected: Float[Array, "*time batch gates"]
    step: Sequence[Float[Array, "*time batch 1"]]
    element: Sequence[Float[Array, "*time batch hidden"]]
    real: Bool[Array, "*time batch 1"] | None
    start: Bool[Array, "*time batch 1"] | None


@functools.partial(jax.jit, static_argnames=("cell", "reverse", "time_major", "highest", "out_dtype"))
def scan_layer(
    arguments: Arguments,
    proj: Float[Array, "directions h hidden"] | None = None,
    *,
    cell: Cell,
    reverse: tuple[bool, ...],
    time_major: bool,
    highest: bool,
    out_dtype: DTypeLike,
) -> tuple[Carry, tuple[Float[Array, "batch time output"], ...]]:
    """Runs one layer over at least one step, with all its directions in one loop. `proj` multiplies each new h."""
    carry_dtype, (lengths, resets) = state_dtype(arguments.x.dtype), arguments[4:]
    dtype = state_dtype(*(array.dtype for array in jax.tree.leaves((arguments[:2], proj))))
    x, weights, carry, (unit, row, *by_step), proj = jax.tree.map(lambda a: a.astype(dtype), (*arguments[:4], proj))
    precision = lax.Precision.HIGHEST if highest else None
    if not time_major:
        x, resets, by_step = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, resets, by_step))
    hidden = weights.w.shape[1] // len(cell.input_gates)
    if carry is None:
        sizes = *[hidden] * (cell.states - 1), weights.r.shape[2]
        carry = tuple(jnp.zeros((len(reverse), x.shape[1], size), dtype) for size in sizes)
    arrays = x, (carry, row, by_step, resets), lengths, (weights, unit, proj)
    x, (carry, row, by_step, resets), lengths, (weights, unit, proj) = shard_by_rows(arrays, (1, 1, 0, None))

    real = None
    if lengths is not None:
        real = jnp.arange(x.shape[0], dtype=lengths.dtype)[:, None] < lengths[None]
        x = jnp.where(real[..., None], x, 0)
        resets = None if resets is None else resets & real

    def direction_reads(direction: int) -> _Read:
        flip, columns = (
            functools.partial(_flip, reverse=reverse[direction]),
            slice(direction * hidden, (direction + 1) * hidden),
        )
        projected = jnp.einsum("tbi,gi->tbg", flip(x), weights.w[direction], precision=precision)
        flags = by_step[0], real, None if resets is None else _starts(resets, reverse[direction])
        step, is_real, start = jax.tree.map(lambda array: flip(array)[..., None], flags)
        return _Read(projected, step, [flip(each[..., columns]) for each in by_step[1]], is_real, start)

    # The directions are stacked a step at a time: stacking whole sequences would copy the largest array.
    reads, run_cell = list(map(direction_reads, range(len(reverse)))), cell_on_arrays(cell, weights, proj, precision)

    def step(carry: Carry, directions: list[_Read]) -> tuple[Carry, list[Units]]:
        projected, *varying, real, start = jax.tree.map(lambda *arrays: jnp.stack(arrays), *directions)
        if start is not None:
            carry = tuple(jnp.where(start, 0, state) for state in carry)
        results = run_cell(projected, carry, Operands([each[:, None] for each in unit], row, *varying))
        new, ys = tuple(results[: cell.states]), [results[n] for n in cell.outputs]
        if real is None:
            return new, ys
        return jax.tree.map(functools.partial(jnp.where, real), new, carry), [jnp.where(real, y, 0) for y in ys]

    after_first, ys = step(carry, jax.tree.map(lambda array: array[0], reads))
    if x.shape[0] == 1:
        carry, ys = after_first, [y[None] for y in ys]
    else:
        # Under `shard_map`, a loop's carry must vary from the start over the mesh axes that a step makes it vary over.
        carry = jax.tree.map(lambda state, like: state + jnp.zeros_like(like), carry, after_first)
        carry, ys = lax.scan(step, carry, reads)

    ys = [jnp.concatenate([_flip(y[:, d], back) for d, back in enumerate(reverse)], axis=-1) for y in ys]
    carry = tuple(state.astype(carry_dtype) for state in carry)
    return carry, tuple((y if time_major else y.swapaxes(0, 1)).astype(out_dtype) for y in ys)


def _flip(sequence: Array, reverse: bool) -> Array:
    return jnp.flip(sequence, 0) if reverse else sequence


def _starts(resets: Bool[Array, "time batch"], reverse: bool) -> Bool[Array, "time batch"]:
    """Where a direction enters a new segment: running backwards, that is one step before each reset."""
    return jnp.pad(resets[1:], ((0, 1), (0, 0))) if reverse else resets
