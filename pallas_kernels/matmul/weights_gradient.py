"""The gradients of a layer's weights: dz transposed, times the x and the h that the steps read."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx
from pallas_kernels.cell.description import Blocks
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import AnyRows, bind
from pallas_kernels.layer import Arguments, Layer, Weights
from pallas_kernels.matmul.chips import rescaled_shape, tiles_for
from pallas_kernels.matmul.history import Cotangents, CutSums, StepOperands
from pallas_kernels.matmul.operands import first_row
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.shut_gates import add_redone
from pallas_kernels.matmul.step_scales import Place, StepScales, ToLargestStep
from pallas_kernels.matmul.tiles import TILE_K, Box, Either, Sums, Tiles, Window
from pallas_kernels.ptx import Lanes, Ref

_LONGEST_CHAIN = 512  # stages that the tensor cores add up, rounding towards zero
_TILE_STAGES = 8  # what a tile's store costs in stages, and again its part in the sum of the cuts
_SHORT_CUT = 2048  # rows: a longer sum counts as several tiles, since it can be cut


class _Inputs(NamedTuple):
    """Each part of each member's batch is a *set* of rows, whose sum is cut into several."""

    dz: Any
    x: Any
    h: Any
    scales: StepScales


def weights_gradient(
    dz: Cotangents,
    dz_inv_scales: Float[Array, "ensemble groups rows"],
    operands: StepOperands,
    redone: Int[Array, "ensemble batch"],
    arguments: Arguments,
    parts: int,
    layer: Layer,
) -> Weights:
    """With a sum for each of the equal `parts` of the batch."""
    device, terms, slots, hidden = layer.options.device, layer.options.terms, layer.options.cell.slots, layer.hidden
    widths, sets, rows = (arguments.x.shape[3], hidden), layer.ensemble * parts, layer.rows // parts
    shape = sets * layer.directions * pl.cdiv(rows, _SHORT_CUT), slots * hidden
    tile_rows, columns = rescaled_shape(device, terms, shape, widths, rows)
    tiles = tiles_for(device, tile_rows, TILE_K, terms, (True, True), columns=columns)
    tiles = dataclasses.replace(tiles, boxes=StepScales.box_shapes(tiles, slots * GROUP))
    (row_tiles, column_tiles), stages = _tile_counts(layer, tiles, widths), pl.cdiv(rows, TILE_K)
    cuts = _cuts(stages, sets * layer.directions * row_tiles * column_tiles, tiles.workers)

    def by_sets(array: Array) -> Float[Array, "sets rows columns"]:
        """Only the parts of a batch that is time-major have to be moved."""
        outer = layer.steps if layer.options.time_major else 1
        return array.reshape(layer.ensemble, outer, parts, rows // outer, -1).swapaxes(1, 2).reshape(sets, rows, -1)

    read = inv_scales = operands.inv_scales(layer, arguments)
    if dz.gate_sizes is not None:
        read = jnp.where(jnp.expand_dims(redone, (layer.time_axis, 3)) != 0, 0.0, read)
    scales = StepScales.of(*(by_sets(each).swapaxes(1, 2) for each in (dz_inv_scales.swapaxes(1, 2), read)))
    inputs = _Inputs._make((*map(AnyRows, jax.tree.map(by_sets, (dz.terms, operands.x, operands.h))), scales))
    shapes = *(each.shape[2:] for each in arguments.weights[:2]), (column_tiles * slots, hidden)
    out = CutSums(*(jax.ShapeDtypeStruct((cuts * sets * layer.directions * m, n), jnp.float32) for m, n in shapes))
    kernel = tiles.kernel("lstm_dw", bind(_kernel, parts), tiles.workers)
    out = layer.without_team.launch(kernel, inputs, AnyRows(out), cuts, pl.cdiv(stages, cuts) * TILE_K)
    if dz.gate_sizes is not None:
        out = add_redone(layer, dz, operands, inv_scales, redone, out, parts, cuts, column_tiles)

    w, r, biases = (each.reshape(cuts, layer.ensemble, parts, layer.directions, -1, each.shape[1]) for each in out)
    biases = lax.collapse(biases.reshape(*biases.shape[:4], -1, slots, hidden).sum(axis=(0, 4)), 3)
    *pieces, _ = jnp.split(biases, np.cumsum([piece.shape[2] for piece in arguments.weights.b]), axis=3)
    return Weights(w.sum(axis=0), r.sum(axis=0), tuple(pieces))


def _tile_counts(layer: Layer, tiles: Tiles, widths: Sequence[int]) -> tuple[int, int]:
    """A direction's rows and columns of tiles."""
    gates = layer.options.cell.slots * layer.stored_hidden
    return pl.cdiv(gates, tiles.rows), sum(pl.cdiv(width, tiles.columns) for width in widths)


def _cuts(stages: int, count: int, workers: int) -> int:
    """Into how many sums to cut each of `count` tiles, so that the workers end soonest."""

    def cost(cuts: int) -> float:
        adding = (cuts > 1) * (cuts + 1) * count / workers * _TILE_STAGES
        return pl.cdiv(cuts * count, workers) * (pl.cdiv(stages, cuts) + _TILE_STAGES) + adding

    fewest = pl.cdiv(stages, _LONGEST_CHAIN)
    return min(range(fewest, fewest + min(stages, workers)), key=cost)


def _kernel(
    parts: int, tiles: Tiles, scratch: Any, layer: Layer, inputs: _Inputs, out: CutSums, cuts: Number, k: int
) -> None:
    """The order's rows go by cut, set and direction. The columns of x come first."""
    tiles, cell, slots = dataclasses.replace(tiles, k=k), layer.options.cell, layer.options.cell.slots
    gates, sets, steps = slots * layer.stored_hidden, layer.ensemble * parts, layer.batch // parts * layer.steps
    row_tiles, column_tiles = _tile_counts(layer, tiles, [out.w.shape[1], layer.hidden])
    order = tiles.order(cuts * (sets * layer.directions * row_tiles), column_tiles)
    x_tiles = pl.cdiv(out.w.shape[1], tiles.columns)

    def locate(n: Number) -> tuple[Number, Number, Number, Place]:
        """A tile's matrix in the results, its direction and its first column of that direction's dz."""
        row, column = order.locate(n)
        matrix, row = divide(row, row_tiles)
        cut, direction = divide(matrix, layer.directions)
        cut, weight_set = divide(cut, sets)
        group = divide(direction * gates + row * tiles.rows, slots * GROUP)[0]
        place = Place(weight_set, steps + (cut - cuts) * k, group, column, jnp.int32(column >= x_tiles))
        return matrix, direction, row * tiles.rows, place

    def windows(n: Number) -> tuple[Window, Either, Box, Box]:
        _, direction, first, place = locate(n)
        where, h_start = (place.step, place.weight_set), direction * layer.stored_hidden - x_tiles * tiles.columns
        x, h = (
            Window(terms, start + place.column * tiles.columns, *where)
            for terms, start in ((inputs.x, 0), (inputs.h, h_start))
        )
        dz = Window(inputs.dz, direction * gates + first, *where)
        return dz, Either(place.operand == 0, x, h), *inputs.scales.boxes(place, direction, layer.directions, steps)

    def finish(n: Number, multiply: Callable[..., Sums]) -> None:
        matrix, _, first, place = locate(n)
        column = place.column

        def own() -> tuple[list[Lanes], Lanes, Lanes]:
            """The thread's units, gate and pair of columns. They are found anew, since the product has no registers."""
            one = ptx.opaque_one()
            rows = [one * first + each for each in tiles.thread_rows()]
            units = [2 * divide(each, 2 * slots)[0] + (each & 1) for each in rows]
            return units, (rows[0] >> 1) & (slots - 1), (one * ptx.thread_index()) & 3

        def store_biases(biases: Sequence[Lanes]) -> None:
            units, gate, pair = own()
            row = (matrix * column_tiles + column) * slots + gate
            for unit, bias in zip(units, biases, strict=True):
                ptx.store(out.biases, row, unit, [bias], (unit < layer.hidden) & (pair == 0))

        rescale = ToLargestStep(tiles, inputs.scales, place, column_tiles, store_biases)
        sums = list(zip(ptx.from_tile(multiply(rescale=rescale)), rescale.undo(), strict=True))

        def store(target: Ref, blocks: Blocks, column: Number) -> None:
            units, gate, pair = own()
            start, count = first_row(gate, blocks, layer.hidden), (slots - blocks.count(None)) * layer.hidden
            for unit, row in zip(units, sums, strict=True):
                exists = (unit < layer.hidden) & (start >= 0)
                ptx.store_sums(target, matrix * count + start + unit, column * tiles.columns + 2 * pair, *row, exists)

        lax.cond(
            column < x_tiles,
            lambda: store(out.w, cell.input_blocks, column),
            lambda: store(out.r, cell.recurrent_blocks, column - x_tiles),
        )

    tiles.run(scratch, order.count(), windows, finish)
