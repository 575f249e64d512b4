"""The input projection, x W + b for every step at once, in tiles on the tensor cores."""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import operands, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import GATES, Device, whole_groups
from pallas_kernels.masking import Step, Track
from pallas_kernels.schedule import Locate
from pallas_kernels.team import divide

_COLUMNS = 128  # of a tile
_DEPTH = 64  # of a pipeline stage: one 128-byte swizzled row of float16
_SHARED_BYTES = 220 << 10  # of a multiprocessor, less the barriers and the padding of its blocks
_HALVE_FROM = 24 << 20  # bytes of float32 gates that would no longer stay in the L2 cache
_SATURATED = 2.0**24  # a halved gate past this may become infinite, and takes no precision from its neighbours
_SUMS = plgpu.Layout.WGMMA


class Gates(NamedTuple):
    """The input's share of the pre-activations: for each member its rows, padded to whole tiles.

    Column `(direction * whole_groups(hidden) + unit) * 4 + gate`. Float16 values come with a scale for each row of each tile.
    """

    values: Float[Array, "rows columns"]
    scales: Float[Array, "scales 1"] | None


def locate(track: Track, gates: Ref) -> tuple[ptx.Near, Locate, Locate]:
    """The column of a track's first gate, and the rows of its gates and of their scales."""
    layer = track.layer
    column = track.column(layer.stored_hidden, GATES)
    padding = track.timeline.place.member * (gates.shape[0] // layer.members - layer.batch * layer.steps)

    def from_row(first: Any, step: Step) -> tuple[Lanes, Lanes]:
        row, exists = track.locate(step)
        return first + row, exists

    first_scale = padding + divide(column.column + column.distance, _COLUMNS)[0] * gates.shape[0]
    return column, functools.partial(from_row, padding), functools.partial(from_row, first_scale)


def decode(words: Sequence[Lanes], scales: Sequence[Lanes] | None) -> list[Sequence[Lanes]]:
    """The four gates of each cell, from their words and the cells' scales."""
    if scales is None:
        return list(batched(words, GATES))
    return [[gate * scale for gate in gates] for gates, scale in zip(batched(ptx.unpack(words), GATES), scales)]


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """A block keeps one tile of columns, and takes every `workers`-th tile of rows."""

    rows: int
    row_tiles: int
    column_tiles: int
    steps: int
    stages: int
    workers: int


@functools.partial(jax.jit, static_argnames=("highest", "device"))
def project(
    w: Float[Array, "members directions gates input"],
    b: Float[Array, "members directions gates"],
    x: Float[Array, "members rows input"],
    highest: bool,
    device: Device,
) -> Gates:
    """Projects any number of rows of any width."""
    members, rows, width = x.shape
    column_tiles = pl.cdiv(b.shape[1] * GATES * whole_groups(b.shape[2] // GATES), _COLUMNS)
    columns, planes = column_tiles * _COLUMNS, 2 if highest else 1
    halve = not highest and 4 * members * rows * columns >= _HALVE_FROM
    dtype, tile_rows = (jnp.dtype(jnp.float16), 128) if halve else (jnp.dtype(jnp.float32), 64)
    resident = 1 if highest else 2  # two blocks on a multiprocessor hide each other's stores
    room = _SHARED_BYTES // resident - tile_rows * _COLUMNS * dtype.itemsize
    row_tiles = pl.cdiv(rows, tile_rows)
    tiling = _Tiling(
        tile_rows,
        row_tiles,
        column_tiles,
        steps=pl.cdiv(width, _DEPTH),
        stages=room // (planes * (tile_rows + _COLUMNS) * _DEPTH * 2),
        workers=min(row_tiles, max(1, resident * device.multiprocessors // (members * column_tiles))),
    )
    left, right, bias = operands.prepare(w, b, x, (row_tiles * tile_rows, columns, tiling.steps * _DEPTH), planes)

    def staged(size: int) -> list[Any]:
        return [plgpu.SMEM((tiling.stages, size, _DEPTH), jnp.float16, transforms=_swizzled(jnp.float16))] * planes

    values = jax.ShapeDtypeStruct((left.down.size, columns), dtype)
    scales = [jax.ShapeDtypeStruct((column_tiles, left.down.size), jnp.float32)] * halve
    values, scales = plgpu.kernel(
        functools.partial(_kernel, tiling),
        out_type=(values, scales),
        scratch_types=[
            staged(tile_rows),
            staged(_COLUMNS),
            plgpu.SMEM((tile_rows, _COLUMNS), dtype, transforms=_swizzled(dtype)),
            plgpu.Barrier(num_arrivals=2 * planes, num_barriers=tiling.stages),
        ],
        grid=(members * tiling.workers * column_tiles,),
        grid_names=("block",),
        kernel_name="lstm_projection",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(left.planes, right.planes, left.down.ravel(), right.down.ravel(), bias.ravel())
    return Gates(values, scales[0].reshape(-1, 1) if halve else None)


def _kernel(
    tiling: _Tiling,
    x_gmem: Sequence[Ref],
    w_gmem: Sequence[Ref],
    x_down_gmem: Ref,
    w_down_gmem: Ref,
    bias_gmem: Ref,
    out_gmem: Ref,
    scales_gmem: Sequence[Ref],
    x_smem: Sequence[Ref],
    w_smem: Sequence[Ref],
    out_smem: Ref,
    barriers: Ref,
) -> None:
    worker, column_tile = divide(lax.axis_index("block"), tiling.column_tiles)  # neighbours share their rows of x
    member, worker = divide(worker, tiling.workers)
    tiles = divide(tiling.row_tiles - worker + tiling.workers - 1, tiling.workers)[0]
    w_rows = pl.ds((member * tiling.column_tiles + column_tile) * _COLUMNS, _COLUMNS)
    accumulator = plgpu.ACC(out_smem.shape, jnp.float32)

    def x_rows(tile: Any) -> Any:
        return pl.ds((member * tiling.row_tiles + tile * tiling.workers + worker) * tiling.rows, tiling.rows)

    def fetch(turn: Any) -> None:
        """The pipeline counts its turns across tiles, so the next tile arrives while this one is stored."""
        (tile, step), stage = divide(turn, tiling.steps), divide(turn, tiling.stages)[1]

        @pl.when(tile < tiles)
        def _() -> None:
            for gmem, smem, rows in zip([*x_gmem, *w_gmem], [*x_smem, *w_smem], [x_rows(tile)] * len(x_gmem) + [w_rows] * len(w_gmem)):
                plgpu.copy_gmem_to_smem(gmem.at[rows, pl.ds(step * _DEPTH, _DEPTH)], smem.at[stage], barriers.at[stage])

    def multiply(acc: Ref, turn: Any) -> None:
        stage = divide(turn, tiling.stages)[1]
        plgpu.barrier_wait(barriers.at[stage])
        for left, right in [(0, 0)] if len(x_smem) == 1 else [(1, 0), (0, 1), (0, 0)]:
            plgpu.wgmma(acc, x_smem[left].at[stage], w_smem[right].at[stage].transpose((1, 0)))
        plgpu.wgmma_wait(0)
        fetch(turn + tiling.stages)

    def product(first: Any, steps: int) -> Array:
        def run(acc: Ref) -> Array:
            lax.fori_loop(jnp.int32(0), jnp.int32(steps), lambda step, _: multiply(acc, first + step), None)
            return acc[...]

        return pl.run_scoped(run, accumulator)

    def stretch(vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, out_smem.shape, (axis,)), _SUMS)

    def run_tile(tile: Any, _: None) -> None:
        x_down = plgpu.load(x_down_gmem.at[x_rows(tile)], layout=_SUMS.reduce(1), optimized=False)
        first = tile * tiling.steps
        if len(x_smem) == 1:
            sums = product(first, tiling.steps)
        else:  # the tensor cores round their sums towards zero, so float32's precision needs those short
            zeros = plgpu.layout_cast(jnp.zeros(out_smem.shape, jnp.float32), _SUMS)
            sums = lax.fori_loop(first, first + tiling.steps, lambda turn, total: total + product(turn, 1), zeros)
        gates = sums * stretch(x_down, 0) * stretch(w_down, 1) + stretch(bias, 1)
        for gmem in scales_gmem:
            up, gmem[column_tile, x_rows(tile)] = scaling.scales(jnp.minimum(jnp.abs(gates).max(axis=1), _SATURATED))
            gates = gates * stretch(up, 0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_smem[...] = gates.astype(out_smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[x_rows(tile), pl.ds(column_tile * _COLUMNS, _COLUMNS)])

    lax.fori_loop(jnp.int32(0), jnp.int32(tiling.stages), lambda turn, _: fetch(turn), None)
    w_down, bias = (plgpu.load(v.at[w_rows], layout=_SUMS.reduce(0), optimized=False) for v in (w_down_gmem, bias_gmem))
    lax.fori_loop(jnp.int32(0), tiles, run_tile, None)
    plgpu.wait_smem_to_gmem(0)


def _swizzled(dtype: Any) -> tuple[Any, Any]:
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)
