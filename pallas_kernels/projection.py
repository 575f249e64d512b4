"""The input projection, x W + b for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import operands, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.team import divide

_COLUMNS = 128  # of a tile
_DEPTH = 64  # of a pipeline stage: one 128-byte swizzled row of float16
_STAGE_BYTES = 96 << 10  # of all stages, so that two blocks share a multiprocessor and hide each other's stores
_HALVE_FROM = 24 << 20  # bytes of float32 gates that would no longer stay in the L2 cache
_SATURATED = 2.0**24  # a halved gate past this may become infinite, and takes no precision from its neighbours
_SUMS = plgpu.Layout.WGMMA


class Gates(NamedTuple):
    """The input's share of the pre-activations: for each member its rows, padded to whole tiles.

    Column `(direction * hidden + unit) * 4 + gate`. Float16 values come with a scale for each row of each tile.
    """

    values: Float[Array, "rows columns"]
    scales: Float[Array, "scales 1"] | None


def first_scale(column: Lanes, rows: int) -> Lanes:
    """Where the scales of a column's rows start."""
    return divide(column, _COLUMNS)[0] * rows


def decode(words: Sequence[Lanes], scale: Sequence[Lanes] | None) -> Sequence[Lanes]:
    """A unit's four gates, from their words and the word of their scale."""
    return words if scale is None else [value * scale[0] for value in ptx.unpack(words)]


@functools.partial(jax.jit, static_argnames="highest")
def project(
    w: Float[Array, "members directions gates input"],
    b: Float[Array, "members directions gates"],
    x: Float[Array, "members rows input"],
    highest: bool,
) -> Gates:
    """Projects any number of rows of any width."""
    members, rows, width = x.shape
    tile_rows = 64 if highest or rows <= 4096 else 128  # few rows fill more multiprocessors in small tiles
    tiles = pl.cdiv(rows, tile_rows), pl.cdiv(b[0].size, _COLUMNS), pl.cdiv(width, _DEPTH)
    padded = tiles[0] * tile_rows, tiles[1] * _COLUMNS, tiles[2] * _DEPTH
    halve = not highest and 4 * members * padded[0] * padded[1] >= _HALVE_FROM
    left, right, bias = operands.prepare(w, b, x, padded, 2 if highest else 1)

    values = jax.ShapeDtypeStruct((members * padded[0], padded[1]), jnp.float16 if halve else jnp.float32)
    scales = jax.ShapeDtypeStruct((tiles[1], members * padded[0]), jnp.float32)
    out = plgpu.kernel(
        functools.partial(_kernel, tile_rows, tiles),
        out_type=[values, scales] if halve else [values],
        grid=(members * tiles[0] * tiles[1],),
        grid_names=("tile",),
        kernel_name="lstm_projection",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(left.planes, right.planes, left.down.ravel(), right.down.ravel(), bias.ravel())
    return Gates(out[0], out[1].reshape(-1, 1) if halve else None)


def _kernel(
    tile_rows: int,
    tiles: tuple[int, int, int],
    x_gmem: Sequence[Ref],
    w_gmem: Sequence[Ref],
    x_down_gmem: Ref,
    w_down_gmem: Ref,
    bias_gmem: Ref,
    out_gmem: Ref,
    scales_gmem: Ref | None = None,
) -> None:
    row_tile, column_tile = divide(lax.axis_index("tile"), tiles[1])  # neighbouring blocks share their rows of x
    w_tile = divide(row_tile, tiles[0])[0] * tiles[1] + column_tile
    sums = _multiply(x_gmem, w_gmem, row_tile, w_tile, tile_rows, tiles[2])

    def stretch(vector: Any, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, sums.shape, (axis,)), _SUMS)

    def along(axis: int, gmem: Ref, tile: Any) -> Array:
        part = gmem.at[pl.ds(tile * sums.shape[axis], sums.shape[axis])]
        return stretch(plgpu.load(part, layout=_SUMS.reduce(1 - axis), optimized=False), axis)

    gates = sums * along(0, x_down_gmem, row_tile) * along(1, w_down_gmem, w_tile) + along(1, bias_gmem, w_tile)
    rows = pl.ds(row_tile * tile_rows, tile_rows)
    if scales_gmem is not None:
        up, down = scaling.scales(jnp.minimum(jnp.abs(gates).max(axis=1), _SATURATED))
        scales_gmem[column_tile, rows] = down
        gates = gates * stretch(up, 0)

    def store(out_smem: Ref) -> None:
        out_smem[...] = gates.astype(out_gmem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[rows, pl.ds(column_tile * _COLUMNS, _COLUMNS)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(store, plgpu.SMEM(sums.shape, out_gmem.dtype, transforms=_swizzled(out_gmem.dtype)))


def _multiply(x_gmem: Sequence[Ref], w_gmem: Sequence[Ref], x_tile: Any, w_tile: Any, rows: int, steps: int) -> Array:
    """One tile of the product of the planes, with copies running ahead of the tensor cores."""
    planes = len(x_gmem)
    stages = min(steps, _STAGE_BYTES // (planes * (rows + _COLUMNS) * _DEPTH * 2))
    accumulator = plgpu.ACC((rows, _COLUMNS), jnp.float32)

    def pipeline(step: Any, **options: Any) -> Any:
        specs = [
            plgpu.BlockSpec((size, _DEPTH), lambda k, tile=tile: (tile, k), transforms=_swizzled(jnp.float16), delay_release=delay)
            for size, tile in [(rows, x_tile)] * planes + [(_COLUMNS, w_tile)] * planes
        ]
        return plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=stages, **options)(*x_gmem, *w_gmem)

    def one_plane(acc: Ref) -> Array:
        def step(_: Any, x_smem: Ref, w_smem: Ref) -> None:
            plgpu.wgmma(acc, x_smem, w_smem.transpose((1, 0)))
            plgpu.wgmma_wait(delay)

        pipeline(step)
        return acc[...]

    def two_planes(_: Any, x_high: Ref, x_low: Ref, w_high: Ref, w_low: Ref, total: Array) -> Array:
        def stage(acc: Ref) -> Array:  # the tensor cores round sums towards zero: keep theirs short, the large last
            for x_smem, w_smem in (x_low, w_high), (x_high, w_low), (x_high, w_high):
                plgpu.wgmma(acc, x_smem, w_smem.transpose((1, 0)))
            return acc[...]

        return total + pl.run_scoped(stage, accumulator)

    delay = int(planes == 1 and steps > 1)
    if planes == 1:
        return pl.run_scoped(one_plane, accumulator)
    return pipeline(two_planes, init_carry=plgpu.layout_cast(jnp.zeros(accumulator.shape, jnp.float32), _SUMS))


def _swizzled(dtype: Any) -> tuple[Any, Any]:
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)
