"""The input projection, x W for every step at once, in tiles on the tensor cores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.handover import Neighbours
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.kernel import AnyRows
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul import operands, tiles
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.operands import Prepared
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Tiles, Window, front_padding, span

_L2_SHARE = 0.48  # float32 gates that take more of the cache would not stay in it
_STEP_SHARE = 1 / 512  # with fewer, a cluster's step takes longer to unpack them than it saves on their bytes


class Projected(NamedTuple):
    """The input's share of the gates: for each member its `front_padding`, and its rows.

    Column `(direction * whole_groups(hidden) + unit) * slots + gate`. Float16 gates come with an inverse scale for
    each row of each tile. A recurrence that projects its own input has only the `operands`.
    """

    gates: Float[Array, "rows columns"] | None
    inv_scales: Float[Array, "scales 1"] | None
    operands: Prepared


def _column_tiles(layer: Layer) -> int:
    return pl.cdiv(layer.directions * layer.options.cell.slots * layer.stored_hidden, TILE_N)


def first_rows(layer: Layer, member: Any, column: Any) -> tuple[Any, Any]:
    """What to add to a step's row, for that of its gates and for that of a column's inverse scale."""
    front = front_padding(layer.rows)
    padding = (member + 1) * front
    return padding, padding + divide(column, TILE_N)[0] * (layer.ensemble * (front + layer.rows))


def _projects_to_float16(layer: Layer) -> bool:
    options, device, slots = layer.options, layer.options.device, layer.options.cell.slots
    values = layer.ensemble * layer.rows * _column_tiles(layer) * TILE_N
    least_share = max(_L2_SHARE, layer.steps * _STEP_SHARE * (device.max_cluster > 1))
    return options.stores_float16 and slots > 1 and 4 * values >= least_share * device.l2_bytes


@functools.partial(jax.jit, static_argnames="layer")
def project(layer: Layer, arguments: Arguments, neighbours: Neighbours) -> Projected:
    """Projects any number of rows of any width."""
    options, ensemble, rows, width = layer.options, layer.ensemble, layer.rows, arguments.x.shape[3]
    device, terms, column_tiles = options.device, options.terms, _column_tiles(layer)
    columns, padded = column_tiles * TILE_N, ensemble * (front_padding(rows) + rows)
    halve = _projects_to_float16(layer)
    dtype, tile_rows = (jnp.dtype(jnp.float16), 128) if halve else (jnp.dtype(jnp.float32), 64)
    tile_rows = rows_for(device, terms, (ensemble, rows, columns), width, tile_rows)
    product = tiles_for(device, tile_rows, pl.cdiv(width, TILE_K) * TILE_K, terms, dtype=dtype, store_bound=True)
    left, right, _ = prepared = operands.prepare(layer, arguments, neighbours, columns, product.k)

    x = AnyRows(([term.reshape(ensemble, rows, -1) for term in left.terms], left.inv_scale))
    scales = [jax.ShapeDtypeStruct((column_tiles * padded,), jnp.float32)] * halve
    values, scales = layer.without_team.launch(
        product.kernel("lstm_projection", _kernel, product.blocks(ensemble * column_tiles)),
        (x, right.terms, right.inv_scale.ravel()),
        AnyRows((jax.ShapeDtypeStruct((padded, columns), dtype), scales)),
    )
    return Projected(values, scales[0].reshape(-1, 1) if halve else None, prepared)


def _kernel(product: Tiles, scratch: Any, layer: Layer, operands: Any, results: Any) -> None:
    """The order has each member's columns beside the last one's."""
    ((x, x_inv_scales), w, w_inv_scales), (out, out_scales) = operands, results
    row_tiles, column_tiles = divide_up(layer.rows, product.rows), out.shape[1] // TILE_N
    order = product.order(row_tiles, layer.ensemble * column_tiles)
    stored_tiles = divide(front_padding(layer.rows) + layer.rows, product.rows)[0]

    def locate(tile: Number) -> tuple[Number, Number, Number]:
        """Its member, its row of tiles as a negative number from the end, and its column."""
        row, column = order.locate(tile)
        member, column = divide(column, column_tiles)
        return member, row - row_tiles, column

    def w_rows(tile: Number | int) -> Any:
        return span(order.locate(tile)[1], TILE_N)

    w_inv_scale = product.hold_vector(lambda tile: w_inv_scales.at[w_rows(tile)])

    def windows(tile: Number) -> tuple[Window, Window]:
        member, row, _ = locate(tile)
        return Window(x, layer.rows + row * product.rows, matrix=member), Window(w, w_rows(tile).start)

    def finish(tile: Number, multiply: Callable[[], tiles.Sums]) -> None:
        member, row, column = locate(tile)
        first, stored = layer.rows + row * product.rows, (member + 1) * stored_tiles + row
        inside = (member * layer.rows + jnp.maximum(first + each, 0) for each in product.thread_rows())
        x_inv_scale = [ptx.load(x_inv_scales, each, 0)[0] for each in inside]
        gates = multiply() * product.by_rows(x_inv_scale) * product.stretch(w_inv_scale(tile), 1)
        for inv_scales in out_scales:
            own = product.own(inv_scales.at[span(column * (layer.ensemble * stored_tiles) + stored, product.rows)])
            scale, own[...] = scaling.scales(jnp.abs(gates).max(axis=1))
            gates = gates * product.stretch(scale, 0)
        product.store(scratch, out.at[span(stored, product.rows), span(column, TILE_N)], gates)

    product.run(scratch, order.count(), windows, finish)
