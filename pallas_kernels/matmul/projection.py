"""The input projection, x W + b for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.cells import GATES
from pallas_kernels.geometry import whole_groups
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Options
from pallas_kernels.matmul import operands, tiles
from pallas_kernels.matmul.chips import tiles_for
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Tiles, Window, span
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
    product = tiles_for(device, tile_rows, pl.cdiv(width, TILE_K) * TILE_K, terms, dtype=dtype, store_bound=True)
    row_tiles = pl.cdiv(rows, tile_rows)
    workers = min(row_tiles, max(1, product.workers // (ensemble * column_tiles)))
    left, right, bias = operands.prepare(
        w, b, x, (row_tiles * tile_rows, columns, product.k), hidden, options.cell, terms
    )

    values = jax.ShapeDtypeStruct((left.inv_scale.size, columns), dtype)
    scales = [jax.ShapeDtypeStruct((column_tiles, left.inv_scale.size), jnp.float32)] * halve
    kernel = functools.partial(_kernel, product, row_tiles, workers)
    values, scales = product.launch(kernel, "lstm_projection", ensemble * workers * column_tiles, (values, scales))(
        left.terms, right.terms, left.inv_scale.ravel(), right.inv_scale.ravel(), bias.ravel()
    )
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
    scratch: Any,
) -> None:
    """A block keeps one tile of a member's columns, and alternates at its rows with the other `workers`."""
    column_tiles = out.shape[1] // TILE_N
    worker, column_tile = divide(lax.axis_index("block"), column_tiles)  # neighbours share their rows of x
    member, worker = divide(worker, workers)
    w_rows = span(member * column_tiles + column_tile, TILE_N)
    w_inv_scale, bias = (product.hold_vector(vector.at[w_rows], 1) for vector in (w_inv_scales, biases))

    def x_rows(tile: tiles.Number) -> Any:
        return span(member * row_tiles + tile * workers + worker, product.rows)

    def windows(tile: tiles.Number) -> tuple[Window, Window]:
        return Window(x, x_rows(tile).start), Window(w, w_rows.start)

    def finish(tile: tiles.Number, multiply: Callable[[], tiles.Sums]) -> None:
        x_inv_scale = product.load_vector(x_inv_scales.at[x_rows(tile)], 0)
        gates = multiply() * product.stretch(x_inv_scale, 0)
        gates = gates * product.stretch(w_inv_scale(), 1) + product.stretch(bias(), 1)
        for inv_scales in out_scales:
            largest = jnp.minimum(jnp.abs(gates).max(axis=1), _SATURATED)
            scale, inv_scales[column_tile, x_rows(tile)] = scaling.scales(largest)
            gates = gates * product.stretch(scale, 0)
        product.store(scratch, out.at[x_rows(tile), span(column_tile, TILE_N)], gates)

    product.run(scratch, tiles.share(row_tiles, worker, workers), windows, finish)
