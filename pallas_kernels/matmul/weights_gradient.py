"""The gradients of a layer's weights: dz transposed, times the x and the h that the steps read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from pallas_kernels import ptx
from pallas_kernels.cell.description import Blocks
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Arguments, Layer, Weights
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.history import Cotangents, StepOperands
from pallas_kernels.matmul.operands import first_row
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.step_scales import Place, StepScales, ToLargestStep
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Box, Either, Sums, Tiles, Window
from pallas_kernels.ptx import Lanes, Ref

_LONGEST_CHAIN = 512  # stages that the tensor cores add up, rounding towards zero
_TILE_STAGES = 8  # what a tile's store costs in stages, and again its part in the sum of the cuts
_SHORT_CUT = 2048  # rows: a longer sum counts as several tiles, since it can be cut


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """Each part of each member's batch is a *set* of rows, whose sum has `cuts`. A direction has `row_tiles`."""

    layer: Layer
    width: int
    cuts: int
    row_tiles: int

    @property
    def x_tiles(self) -> int:
        return pl.cdiv(self.width, TILE_N)

    @property
    def column_tiles(self) -> int:
        return self.x_tiles + pl.cdiv(self.layer.hidden, TILE_N)


class _Inputs(NamedTuple):
    dz: Sequence[Ref]
    x: Sequence[Ref]
    h: Sequence[Ref]
    scales: StepScales


class _Sums(NamedTuple):
    """For each direction of each cut of each set. Each column of tiles has a share of the biases of all gates."""

    w: Ref
    r: Ref
    biases: Ref


class ExactBiases(NamedTuple):
    """Some `sequences` bring their own float32 sums for each gate's bias. The sums of the others are garbage.

    A GRU's `b_hn` needs that: it is an array of its own, and a huge h would hide its gate behind the update gate.
    """

    sequences: Bool[Array, "ensemble _ _"]
    sums: Sequence[Float[Array, "carries hidden"]]

    def totals(self, layer: Layer, parts: int) -> Float[Array, "ensemble parts directions rows"]:
        sums = jnp.concatenate([each.reshape(layer.carry_shape) for each in self.sums], axis=3)
        sums = jnp.where(self.sequences.reshape(layer.ensemble, 1, -1, 1), sums, 0.0)
        return sums.reshape(*sums.shape[:2], parts, -1, sums.shape[3]).sum(3).swapaxes(1, 2)


@functools.partial(jax.jit, static_argnames=("parts", "layer"))
def weights_gradient(
    dz: Cotangents, operands: StepOperands, exact: ExactBiases | None, arguments: Arguments, parts: int, layer: Layer
) -> Weights:
    """With a sum for each of the equal `parts` of the batch."""
    cell, device, terms, hidden = layer.options.cell, layer.options.device, layer.options.terms, layer.hidden
    width, slots = arguments.x.shape[3], cell.slots
    sets, rows = layer.ensemble * parts, layer.batch * layer.steps // parts
    shape = sets * layer.directions * pl.cdiv(rows, _SHORT_CUT), slots * hidden, width + hidden
    tile_rows = rows_for(device, terms, shape, rows, TILE_N // terms)
    sizes = _Sizes(layer, width, 1, pl.cdiv(slots * layer.stored_hidden, tile_rows))
    row_tiles, stages = sets * layer.directions * sizes.row_tiles, pl.cdiv(rows, TILE_K)
    cuts = _cuts(stages, row_tiles * sizes.column_tiles, tiles_for(device, tile_rows, TILE_K, terms).workers)
    tiles = tiles_for(device, tile_rows, pl.cdiv(stages, cuts) * TILE_K, terms, (True, True))
    tiles = dataclasses.replace(tiles, boxes=StepScales.box_shapes(tiles, slots * GROUP))
    order, sizes = tiles.order(cuts * row_tiles, sizes.column_tiles), dataclasses.replace(sizes, cuts=cuts)

    def by_sets(array: Array) -> Float[Array, "sets rows columns"]:
        """Only the parts of a batch that is time-major have to be moved."""
        outer = layer.steps if layer.options.time_major else 1
        return array.reshape(layer.ensemble, outer, parts, rows // outer, -1).swapaxes(1, 2).reshape(sets, rows, -1)

    left, x, h = jax.tree.map(by_sets, (dz.terms, operands.x, operands.h))
    left_out = exact and jnp.broadcast_to(exact.sequences, layer.sequence_shape)
    by_step = dz.inv_scales.swapaxes(1, 2), operands.inv_scales(layer, arguments), left_out
    scales = StepScales.of(*jax.tree.map(lambda each: by_sets(each).swapaxes(1, 2), by_step))
    counts = [each.shape[2] for each in arguments.weights[:2]]
    shapes = (counts[0], width), (counts[1], hidden), (sizes.column_tiles * slots, hidden)
    out = [jax.ShapeDtypeStruct((sets * cuts * layer.directions * m, n), jnp.float32) for m, n in shapes]
    launch = tiles.launch(functools.partial(_kernel, sizes, tiles, order), "lstm_dw", order.blocks, (_Sums(*out),))
    w, r, biases = (
        each.reshape(layer.ensemble, parts, cuts, layer.directions, -1, each.shape[1])
        for each in launch(_Inputs(left, x, h, scales))[0]
    )
    biases = lax.collapse(biases.reshape(*biases.shape[:4], -1, slots, hidden).sum(axis=(2, 4)), 3)
    if exact:
        biases = biases[..., : len(exact.sums) * hidden] + exact.totals(layer, parts)
    *pieces, _ = jnp.split(biases, np.cumsum([piece.shape[2] for piece in arguments.weights.b]), axis=3)
    return Weights(w.sum(axis=2), r.sum(axis=2), tuple(pieces))


def _cuts(stages: int, count: int, workers: int) -> int:
    """Into how many sums to cut each of `count` tiles, so that the workers end soonest."""

    def cost(cuts: int) -> float:
        adding = (cuts > 1) * (cuts + 1) * count / workers * _TILE_STAGES
        return pl.cdiv(cuts * count, workers) * (pl.cdiv(stages, cuts) + _TILE_STAGES) + adding

    fewest = pl.cdiv(stages, _LONGEST_CHAIN)
    return min(range(fewest, fewest + min(stages, workers)), key=cost)


def _kernel(sizes: _Sizes, tiles: Tiles, order: Order, inputs: _Inputs, out: _Sums, scratch: Any) -> None:
    """The order's rows go by set, cut and direction. The columns of x come first."""
    layer, cell = sizes.layer, sizes.layer.options.cell
    slots = cell.slots
    gates = slots * layer.stored_hidden

    def locate(n: Number) -> tuple[Number, Number, Number, Place]:
        """A tile's matrix in the results, its direction and its first column of that direction's dz."""
        row, column = order.locate(n)
        matrix, row = divide(row, sizes.row_tiles)
        cut, direction = divide(matrix, layer.directions)
        weight_set, cut = divide(cut, sizes.cuts)
        group = divide(direction * gates + row * tiles.rows, slots * GROUP)[0]
        place = Place(weight_set, cut * tiles.k, group, column, jnp.int32(column >= sizes.x_tiles))
        return matrix, direction, row * tiles.rows, place

    def windows(n: Number) -> tuple[Window, Either, Box, Box]:
        _, direction, first, place = locate(n)
        steps, h_start = (place.step, place.weight_set), direction * layer.stored_hidden - sizes.x_tiles * TILE_N
        x, h = (
            Window(terms, start + place.column * TILE_N, *steps)
            for terms, start in ((inputs.x, 0), (inputs.h, h_start))
        )
        dz = Window(inputs.dz, direction * gates + first, *steps)
        return dz, Either(place.operand == 0, x, h), *inputs.scales.boxes(place, direction)

    def finish(n: Number, multiply: Callable[..., Sums]) -> None:
        matrix, _, first, place = locate(n)
        rows, pair, column = [first + each for each in tiles.thread_rows()], ptx.thread_index() & 3, place.column
        units, gate = [2 * divide(each, 2 * slots)[0] + (each & 1) for each in rows], (rows[0] >> 1) & (slots - 1)

        def store_biases(biases: Sequence[Lanes]) -> None:
            row = (matrix * sizes.column_tiles + column) * slots + gate
            for unit, bias in zip(units, biases, strict=True):
                ptx.store(out.biases, row, unit, [bias], (unit < layer.hidden) & (pair == 0))

        rescale = ToLargestStep(tiles, inputs.scales, place, sizes.column_tiles, store_biases)
        sums = list(zip(ptx.from_tile(multiply(rescale=rescale)), rescale.undo(), strict=True))

        def store(target: Ref, blocks: Blocks, column: Number) -> None:
            start, count = first_row(gate, blocks, layer.hidden), (slots - blocks.count(None)) * layer.hidden
            for unit, row in zip(units, sums, strict=True):
                exists = (unit < layer.hidden) & (start >= 0)
                ptx.store_sums(target, matrix * count + start + unit, column * TILE_N + 2 * pair, *row, exists)

        lax.cond(
            column < sizes.x_tiles,
            lambda: store(out.w, cell.input_blocks, column),
            lambda: store(out.r, cell.recurrent_blocks, column - sizes.x_tiles),
        )

    tiles.run(scratch, order.count(), windows, finish)
