"""The input projection, x W + b for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import operands, ptx, scaling, tiles
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import GATES, Device, whole_groups
from pallas_kernels.masking import Step, Track
from pallas_kernels.schedule import Locate
from pallas_kernels.team import divide
from pallas_kernels.tiles import COLUMNS, DEPTH, Tiles, span

_HALVE_FROM = 24 << 20  # bytes of float32 gates that would no longer stay in the L2 cache
_SATURATED = 2.0**24  # a halved gate past this may become infinite, and takes no precision from its neighbours


class Gates(NamedTuple):
    """The input's share of the pre-activations: for each member its rows, padded to whole tiles.

    Column `(direction * whole_groups(hidden) + unit) * 4 + gate`.
    Float16 values come with a scale for each row of each tile.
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

    first_scale = padding + divide(column.column + column.distance, COLUMNS)[0] * gates.shape[0]
    return column, functools.partial(from_row, padding), functools.partial(from_row, first_scale)


def decode(words: Sequence[Lanes], scales: Sequence[Lanes] | None) -> list[Sequence[Lanes]]:
    """The four gates of each cell, from their words and the cells' scales."""
    if scales is None:
        return list(batched(words, GATES))
    return [
        [gate * scale for gate in gates] for gates, scale in zip(batched(ptx.unpack(words), GATES), scales, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("highest", "device"))
def project(
    w: Float[Array, "members directions gates input"],
    b: Float[Array, "members directions gates"],
    x: Float[Array, "members rows input"],
    highest: bool,
    device: Device,
) -> tuple[Gates, Float[Array, "members rows"]]:
    """Projects any number of rows of any width. Also returns the scale that each row of x was found to have."""
    members, rows, width = x.shape
    column_tiles = pl.cdiv(b.shape[1] * GATES * whole_groups(b.shape[2] // GATES), COLUMNS)
    columns, planes = column_tiles * COLUMNS, 2 if highest else 1
    halve = not highest and 4 * members * rows * columns >= _HALVE_FROM
    dtype, tile_rows = (jnp.dtype(jnp.float16), 128) if halve else (jnp.dtype(jnp.float32), 64)
    resident = 1 if highest else 2  # two blocks on a multiprocessor hide each other's stores
    room = tiles.SHARED_BYTES // resident - tile_rows * COLUMNS * dtype.itemsize
    product, row_tiles = Tiles(tile_rows, pl.cdiv(width, DEPTH), planes, room), pl.cdiv(rows, tile_rows)
    workers = min(row_tiles, max(1, resident * device.multiprocessors // (members * column_tiles)))
    left, right, bias = operands.prepare(w, b, x, (row_tiles * tile_rows, columns, product.steps * DEPTH), planes)

    values = jax.ShapeDtypeStruct((left.down.size, columns), dtype)
    scales = [jax.ShapeDtypeStruct((column_tiles, left.down.size), jnp.float32)] * halve
    values, scales = plgpu.kernel(
        functools.partial(_kernel, product, row_tiles, workers),
        out_type=(values, scales),
        scratch_types=[product.stages(), tiles.swizzled((tile_rows, COLUMNS), dtype)],
        grid=(members * workers * column_tiles,),
        grid_names=("block",),
        kernel_name="lstm_projection",
        compiler_params=tiles.PARAMS,
    )(left.planes, right.planes, left.down.ravel(), right.down.ravel(), bias.ravel())
    return Gates(values, scales[0].reshape(-1, 1) if halve else None), left.down.reshape(members, -1)[:, :rows]


def _kernel(
    product: Tiles,
    row_tiles: int,
    workers: int,
    x: Sequence[Ref],
    w: Sequence[Ref],
    x_downs: Ref,
    w_downs: Ref,
    biases: Ref,
    out: Ref,
    out_scales: Sequence[Ref],
    stages: tiles.Stages,
    out_tile: Ref,
) -> None:
    """A block keeps one tile of a member's columns, and takes turns at its rows with the other `workers`."""
    column_tiles = out.shape[1] // COLUMNS
    worker, column_tile = divide(lax.axis_index("block"), column_tiles)  # neighbours share their rows of x
    member, worker = divide(worker, workers)
    w_rows = span(member * column_tiles + column_tile, COLUMNS)
    w_down, bias = (tiles.load_vector(vector.at[w_rows], 1) for vector in (w_downs, biases))

    def x_rows(tile: tiles.Number) -> Any:
        return span(member * row_tiles + tile * workers + worker, product.rows)

    def windows(tile: tiles.Number, step: tiles.Number) -> list[Ref]:
        stage = span(step, DEPTH)
        return [plane.at[x_rows(tile), stage] for plane in x] + [plane.at[w_rows, stage] for plane in w]

    def finish(tile: tiles.Number, multiply: Callable[[], tiles.Sums]) -> None:
        x_down = tiles.load_vector(x_downs.at[x_rows(tile)], 0)
        gates = multiply() * product.stretch(x_down, 0) * product.stretch(w_down, 1) + product.stretch(bias, 1)
        for downs in out_scales:
            largest = jnp.minimum(jnp.abs(gates).max(axis=1), _SATURATED)
            up, downs[column_tile, x_rows(tile)] = scaling.scales(largest)
            gates = gates * product.stretch(up, 0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_tile[...] = gates.astype(out_tile.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile, out.at[x_rows(tile), span(column_tile, COLUMNS)])

    product.run(stages, tiles.share(row_tiles, worker, workers), windows, finish)
    plgpu.wait_smem_to_gmem(0)
