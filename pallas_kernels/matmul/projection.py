"""The input projection, x W + b for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.cells import GATES
from pallas_kernels.geometry import whole_groups
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Options
from pallas_kernels.matmul import operands, tiles
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Tiles, span
from pallas_kernels.ptx import Ref

_L2_SHARE = 0.48  # float32 gates that take more of the cache would not stay in it
_SATURATED = 2.0**24  # a halved gate past this may become infinite, and takes no precision from its neighbours


class Projected(NamedTuple):
    """The input's share of the gates: for each member its rows, padded to whole tiles.

    Column `(direction * whole_groups(hidden) + unit) * 4 + gate`. Float16 gates come with an inverse scale for
    each row of each tile. `x_inv_scale` is the one that each row of x was found to have.
    """

    gates: Float[Array, "rows columns"]
    inv_scales: Float[Array, "scales 1"] | None
    x_inv_scale: Float[Array, "ensemble rows"]


@functools.partial(jax.jit, static_argnames=("hidden", "options"))
def project(
    w: Float[Array, "ensemble directions rows input"],
    b: Float[Array, "ensemble directions rows"],
    x: Float[Array, "ensemble steps input"],
    hidden: int,
    options: Options,
) -> Projected:
    """Projects any number of rows of any width."""
    device, terms = options.device, options.terms
    ensemble, rows, width = x.shape
    column_tiles = pl.cdiv(b.shape[1] * GATES * whole_groups(hidden), TILE_N)
    columns = column_tiles * TILE_N
    halve = options.stores_float16 and 4 * ensemble * rows * columns >= _L2_SHARE * device.l2_bytes
    dtype, tile_rows = (jnp.dtype(jnp.float16), 128) if halve else (jnp.dtype(jnp.float32), 64)
    resident = 1 if options.highest else 2  # two blocks on a multiprocessor hide each other's stores
    room = device.shared_bytes_each(resident) - tile_rows * TILE_N * dtype.itemsize
    product, row_tiles = Tiles(tile_rows, pl.cdiv(width, TILE_K), terms, room), pl.cdiv(rows, tile_rows)
    workers = min(row_tiles, max(1, resident * device.multiprocessors // (ensemble * column_tiles)))
    left, right, bias = operands.prepare(
        w, b, x, (row_tiles * tile_rows, columns, product.steps * TILE_K), hidden, options.cell, terms
    )

    values = jax.ShapeDtypeStruct((left.inv_scale.size, columns), dtype)
    scales = [jax.ShapeDtypeStruct((column_tiles, left.inv_scale.size), jnp.float32)] * halve
    values, scales = plgpu.kernel(
        functools.partial(_kernel, product, row_tiles, workers),
        out_type=(values, scales),
        scratch_types=[product.stages(), tiles.swizzled((tile_rows, TILE_N), dtype)],
        grid=(ensemble * workers * column_tiles,),
        grid_names=("block",),
        kernel_name="lstm_projection",
        compiler_params=tiles.PARAMS,
    )(left.terms, right.terms, left.inv_scale.ravel(), right.inv_scale.ravel(), bias.ravel())
    return Projected(
        values, scales[0].reshape(-1, 1) if halve else None, left.inv_scale.reshape(ensemble, -1)[:, :rows]
    )


def _kernel(
    product: Tiles,
    row_tiles: int,
    workers: int,
    x: Sequence[Ref],
    w: Sequence[Ref],
    x_inv_scales: Ref,
    w_inv_scales: Ref,
    biases: Ref,
    out: Ref,
    out_scales: Sequence[Ref],
    stages: tiles.Stages,
    out_tile: Ref,
) -> None:
    """A block keeps one tile of a member's columns, and takes turns at its rows with the other `workers`."""
    column_tiles = out.shape[1] // TILE_N
    worker, column_tile = divide(lax.axis_index("block"), column_tiles)  # neighbours share their rows of x
    member, worker = divide(worker, workers)
    w_rows = span(member * column_tiles + column_tile, TILE_N)
    w_inv_scale, bias = (tiles.load_vector(vector.at[w_rows], 1) for vector in (w_inv_scales, biases))

    def x_rows(tile: tiles.Number) -> Any:
        return span(member * row_tiles + tile * workers + worker, product.rows)

    def windows(tile: tiles.Number, step: tiles.Number) -> list[Ref]:
        stage = span(step, TILE_K)
        return [term.at[x_rows(tile), stage] for term in x] + [term.at[w_rows, stage] for term in w]

    def finish(tile: tiles.Number, multiply: Callable[[], tiles.Sums]) -> None:
        x_inv_scale = tiles.load_vector(x_inv_scales.at[x_rows(tile)], 0)
        gates = multiply() * product.stretch(x_inv_scale, 0) * product.stretch(w_inv_scale, 1) + product.stretch(
            bias, 1
        )
        for inv_scales in out_scales:
            largest = jnp.minimum(jnp.abs(gates).max(axis=1), _SATURATED)
            scale, inv_scales[column_tile, x_rows(tile)] = scaling.scales(largest)
            gates = gates * product.stretch(scale, 0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_tile[...] = gates.astype(out_tile.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile, out.at[x_rows(tile), span(column_tile, TILE_N)])

    product.run(stages, tiles.share(row_tiles, worker, workers), windows, finish)
    plgpu.wait_smem_to_gmem(0)
