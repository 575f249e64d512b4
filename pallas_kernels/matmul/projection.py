"""The input projection, x W for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import whole_groups
from pallas_kernels.handover import Neighbours
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Arguments, Options
from pallas_kernels.matmul import operands, tiles
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.operands import Prepared
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Tiles, Window, span
from pallas_kernels.ptx import Ref

_L2_SHARE = 0.48  # float32 gates that take more of the cache would not stay in it
_STEP_SHARE = 1 / 512  # with fewer, a cluster's step takes longer to unpack them than it saves on their bytes


class Projected(NamedTuple):
    """The input's share of the gates: for each member its rows, padded to whole tiles.

    Column `(direction * whole_groups(hidden) + unit) * slots + gate`. Float16 gates come with an inverse scale for
    each row of each tile.
    """

    gates: Float[Array, "rows columns"]
    inv_scales: Float[Array, "scales 1"] | None
    operands: Prepared


@functools.partial(jax.jit, static_argnames="options")
def project(arguments: Arguments, neighbours: Neighbours, options: Options) -> Projected:
    """Projects any number of rows of any width."""
    device, terms, slots, (x, weights, *_) = options.device, options.terms, options.cell.slots, arguments
    (ensemble, directions, _, hidden), rows, width = weights.r.shape, x.shape[1] * x.shape[2], x.shape[3]
    column_tiles = pl.cdiv(directions * slots * whole_groups(hidden), TILE_N)
    columns = column_tiles * TILE_N
    gate_bytes, steps = 4 * ensemble * rows * columns, x.shape[1 if options.time_major else 2]
    least_share = max(_L2_SHARE, steps * _STEP_SHARE * (device.max_cluster > 1))
    halve = options.stores_float16 and slots > 1 and gate_bytes >= least_share * device.l2_bytes
    dtype, tile_rows = (jnp.dtype(jnp.float16), 128) if halve else (jnp.dtype(jnp.float32), 64)
    tile_rows = rows_for(device, terms, (ensemble, rows, columns), width, tile_rows)
    product = tiles_for(device, tile_rows, pl.cdiv(width, TILE_K) * TILE_K, terms, dtype=dtype, store_bound=True)
    row_tiles = pl.cdiv(rows, tile_rows)
    order = product.order(row_tiles, ensemble * column_tiles)
    left, right, _ = prepared = operands.prepare(arguments, neighbours, columns, product.k, options)
    x_terms, padded = [term.reshape(ensemble, rows, -1) for term in left.terms], ensemble * row_tiles * tile_rows

    values = jax.ShapeDtypeStruct((padded, columns), dtype)
    scales = [jax.ShapeDtypeStruct((column_tiles, padded), jnp.float32)] * halve
    kernel = functools.partial(_kernel, product, order)
    values, scales = product.launch(kernel, "lstm_projection", order.blocks, (values, scales))(
        x_terms, right.terms, left.inv_scale, right.inv_scale.ravel()
    )
    return Projected(values, scales[0].reshape(-1, 1) if halve else None, prepared)


def _kernel(
    product: Tiles,
    order: Order,
    x: Sequence[Ref],
    w: Sequence[Ref],
    x_inv_scales: Ref,
    w_inv_scales: Ref,
    out: Ref,
    out_scales: Sequence[Ref],
    scratch: Any,
) -> None:
    """The order has each member's columns beside the last one's."""

    def locate(tile: Number) -> tuple[Number, Number, Number]:
        """Its member, and which of that one's rows and columns of tiles it has."""
        row, column = order.locate(tile)
        member, column = divide(column, out.shape[1] // TILE_N)
        return member, row, column

    def w_rows(tile: Number | int) -> Any:
        return span(order.locate(tile)[1], TILE_N)

    w_inv_scale = product.hold_vector(lambda tile: w_inv_scales.at[w_rows(tile)])

    def windows(tile: Number) -> tuple[Window, Window]:
        member, row, _ = locate(tile)
        return Window(x, row * product.rows, matrix=member), Window(w, w_rows(tile).start)

    def finish(tile: Number, multiply: Callable[[], tiles.Sums]) -> None:
        (member, row, column), rows = locate(tile), x[0].shape[1]
        x_rows = span(member * order.rows + row, product.rows)
        inside = (member * rows + jnp.minimum(row * product.rows + each, rows - 1) for each in product.thread_rows())
        x_inv_scale = [ptx.load(x_inv_scales, each, 0)[0] for each in inside]
        gates = multiply() * product.by_rows(x_inv_scale) * product.stretch(w_inv_scale(tile), 1)
        for inv_scales in out_scales:
            scale, product.own(inv_scales.at[column, x_rows])[...] = scaling.scales(jnp.abs(gates).max(axis=1))
            gates = gates * product.stretch(scale, 0)
        product.store(scratch, out.at[x_rows, span(column, TILE_N)], gates)

    product.run(scratch, order.count(), windows, finish)
