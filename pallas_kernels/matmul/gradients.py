"""The gradients of a layer's input and weights: two large products of the gates' cotangents."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.cells.cell import GATES, Blocks, to_blocks, to_gates
from pallas_kernels.device import Device
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer, Weights
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.rescale import Sources, Widths, rescale
from pallas_kernels.matmul.row_table import ONE_SCALE, History, Sets, row_table
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Sums, Window, span

_LONGEST_CHAIN = 512  # stages that the tensor cores add up, rounding towards zero
_TILE_STAGES = 8  # what a tile's store costs, in stages
_SHORT_CUT = 2048  # rows: a longer sum counts as several tiles, since it can be cut


@functools.partial(jax.jit, static_argnames=("parts", "layer"))
def gradients(
    w: Float[Array, "ensemble directions rows input"],
    history: History,
    dz: Sequence[Float[Array, "steps columns"]],
    dz_inv_scale: Float[Array, "steps groups"],
    parts: int,
    layer: Layer,
) -> tuple[Weights, Float[Array, "ensemble _ _ input"]]:
    """From the terms and scales that the backward recurrence wrote. The weights get a sum for each part."""
    (ensemble, directions, _, width), hidden = w.shape, layer.hidden
    cell, device = layer.options.cell, layer.options.device
    terms, count = len(dz), ensemble * parts
    rows, gates = len(dz_inv_scale) // count, GATES * hidden
    dx_rows = rows_for(device, terms, (count, rows, width), directions * gates, TILE_N // terms)
    dw_shape = count * directions * pl.cdiv(rows, _SHORT_CUT), gates, width + hidden
    dw_rows = rows_for(device, terms, dw_shape, rows, TILE_N // terms)
    widths = Widths.of(width, hidden, dw_rows)
    weight_tiles = count * (directions * widths.gates // dw_rows) * ((widths.x + widths.h) // TILE_N)
    cuts = _cuts(pl.cdiv(rows, TILE_K), weight_tiles, tiles_for(device, dw_rows, TILE_K, terms).workers)
    granule = math.lcm(cuts * TILE_K, dx_rows)
    sets = Sets(layer, parts, pl.cdiv(rows, granule) * granule, cuts)

    table, inv_scales = row_table(sets, history, dz_inv_scale)
    x, y, h0 = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (history.x, history.y, history.h0))
    dz, read = rescale(table, Sources(dz, dz_inv_scale, x, y, h0), widths)

    w = to_gates(w.reshape(ensemble, directions, -1, hidden, width), cell.input_rows, axis=2)
    dx = _by_input(dz, inv_scales.rows.ravel(), w, widths, dx_rows, device).reshape(count, sets.rows, -1)
    sums = _by_weights(dz, read, sets, widths, dw_rows, device)
    sums = sums.reshape(ensemble * parts, cuts, directions, -1, GATES, 2, widths.x + widths.h).sum(axis=1)
    sums = sums.swapaxes(2, 3).reshape(ensemble * parts, directions, GATES, -1, widths.x + widths.h)[:, :, :, :hidden]

    def gradient(rows: Blocks, start: int, count: int, inv_scale: Any) -> Array:
        blocks = to_blocks(sums[..., start : start + count], rows, axis=2).reshape(ensemble * parts, -1)
        return (blocks * inv_scale * inv_scales.top).reshape(ensemble, parts, directions, -1, count)

    def bias(rows: Blocks) -> Array:
        return gradient(rows, width, 1, 1 / ONE_SCALE)[..., 0]

    apart = itertools.count()  # the biases of gates that have no input
    extra = tuple(next(apart) if block is None else None for block in cell.input_rows)
    dweights = Weights(
        gradient(cell.input_rows, 0, width, inv_scales.x),
        gradient(cell.recurrent_rows, widths.x, hidden, inv_scales.h),
        bias(cell.input_rows),
        bias(extra) if None in cell.input_rows else None,
    )
    return dweights, sets.restore(dx[..., :width]).astype(history.x.dtype)


def _cuts(stages: int, count: int, workers: int) -> int:
    """Into how many sums to cut each of `count` tiles, so that the workers end soonest."""
    fewest = pl.cdiv(stages, _LONGEST_CHAIN)
    options = range(fewest, fewest + min(stages, workers))
    return min(options, key=lambda cuts: pl.cdiv(cuts * count, workers) * (pl.cdiv(stages, cuts) + _TILE_STAGES))


def _by_input(
    dz: Sequence[Float[Array, "rows k"]],
    inv_scale: Float[Array, " rows"],
    w: Float[Array, "ensemble directions 4 hidden input"],
    widths: Widths,
    tile_rows: int,
    device: Device,
) -> Float[Array, "rows padded"]:
    """dz W. The rows of W are put in the order of dz's columns: pairs of units, gate by gate."""
    (ensemble, directions, _, hidden, width), (rows, k) = w.shape, dz[0].shape
    padding = (0, 0), (0, 0), (0, widths.gates // GATES - hidden), (0, -width % TILE_N)
    w = jnp.pad(w.reshape(ensemble * directions, GATES, -1, width), padding)
    w = w.reshape(ensemble * directions, GATES, -1, 2, w.shape[-1]).swapaxes(1, 2).reshape(ensemble, k, -1)
    w_terms, w_inv_scale = scaling.split(w, 1, len(dz))
    w_terms = [term.reshape(ensemble * k, -1) for term in w_terms]
    product = tiles_for(device, tile_rows, k, len(dz), (False, True))

    def member(row: Number) -> Number:
        return divide(row, rows // (ensemble * tile_rows))[0]

    def windows(refs: Any, row: Number, column: Number) -> tuple[Window, Window]:
        dz, w, _, _ = refs
        return Window(dz, row * tile_rows), Window(w, column * TILE_N, member(row) * k)

    def unscale(refs: Any, row: Number, column: Number, sums: Sums) -> Sums:
        _, _, by_row, by_column = refs
        sums *= product.stretch(product.load_vector(by_column.at[member(row), span(column, TILE_N)], 1), 1)
        return sums * product.stretch(product.load_vector(by_row.at[span(row, tile_rows)], 0), 0)

    return product.matrix("lstm_dx", (rows, w.shape[2]), (dz, w_terms, inv_scale, w_inv_scale), windows, unscale)


def _by_weights(
    dz: Sequence[Float[Array, "rows gates"]],
    read: Sequence[Float[Array, "rows read"]],
    sets: Sets,
    widths: Widths,
    tile_rows: int,
    device: Device,
) -> Float[Array, "sums columns"]:
    """For each cut of each set, dz transposed times the input, the one and its own direction's h."""
    (rows, gates), k = dz[0].shape, sets.rows // sets.cuts

    def windows(refs: Any, row: Number, column: Number) -> tuple[Window, Window]:
        (dz, read), (cut, row) = refs, divide(row, gates // tile_rows)
        direction = divide(row, widths.gates // tile_rows)[0]
        column += jnp.where(column < widths.x // TILE_N, 0, direction * (widths.h // TILE_N))
        return Window(dz, row * tile_rows, cut * k), Window(read, column * TILE_N, cut * k)

    product = tiles_for(device, tile_rows, k, len(dz), (True, True))
    return product.matrix(
        "lstm_dw", (rows // k * gates, widths.x + widths.h), (dz, read), windows, lambda *given: given[-1]
    )
