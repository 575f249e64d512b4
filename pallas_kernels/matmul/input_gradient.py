"""The gradient of a layer's input, dz W. Each row of dz is brought to the scale of its largest group."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.kernel import AnyRows
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.chips import rescaled_shape, tiles_for
from pallas_kernels.matmul.history import Cotangents, box_corner, for_boxes, groups_of, largest_group
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import TILE_K, Block, Box, Stage, Sums, Tiles, Window, span
from pallas_kernels.ptx import Lanes, Ref


class _Inputs(NamedTuple):
    """A row's inverse scale is negative if it was redone."""

    dz: Any
    group_inv_scales: Ref
    row_inv_scales: Ref
    w: Sequence[Ref]
    w_inv_scales: Ref


def input_gradient(
    dz: Cotangents,
    inv_scales: Float[Array, "ensemble groups rows"],
    w: Float[Array, "ensemble directions rows input"],
    dx: Float[Array, "steps input"],
    redone: Int[Array, "ensemble batch"],
    layer: Layer,
) -> Float[Array, "steps input"]:
    """Completes `dx`, which has the rows of the sequences that were `redone`."""
    (ensemble, directions, _, width), options, slots = w.shape, layer.options, layer.options.cell.slots
    k = dz.terms[0].shape[1]
    rows, columns = rescaled_shape(options.device, options.terms, (ensemble, layer.rows), [width], k)
    tiles = tiles_for(options.device, rows, pl.cdiv(k, TILE_K) * TILE_K, options.terms, (False, True), columns=columns)
    tiles = dataclasses.replace(tiles, boxes=((tiles.stage_k // (slots * GROUP), rows),))

    w_terms, w_inv_scale = scaling.split(w, (1, 2), options.terms)

    def as_columns_of_dz(term: Array) -> Array:
        term = term.reshape(ensemble * directions, -1, layer.hidden, width)
        if None in (blocks := options.cell.input_blocks):
            term = jnp.stack([jnp.zeros_like(term[:, 0]) if each is None else term[:, each] for each in blocks], 1)
        term = jnp.pad(term, ((0, 0), (0, 0), (0, layer.stored_hidden - layer.hidden), (0, -width % columns)))
        return term.reshape(len(term), slots, -1, 2, term.shape[3]).swapaxes(1, 2).reshape(ensemble, k, -1)

    largest = largest_group(inv_scales).reshape(layer.sequence_shape)
    largest = jnp.where(jnp.expand_dims(redone, layer.time_axis) != 0, -1.0, largest).reshape(-1, 1)
    terms = [term.reshape(ensemble, layer.rows, k) for term in dz.terms]
    weights = list(map(as_columns_of_dz, w_terms)), jnp.pad(w_inv_scale, ((0, 0), (0, -width % columns)))
    inputs = _Inputs._make((*map(AnyRows, (terms, for_boxes(inv_scales), largest)), *weights))
    return layer.without_team.launch(tiles.kernel("lstm_dx", _kernel, tiles.workers), inputs, AnyRows(dx))


def _kernel(tiles: Tiles, scratch: Any, layer: Layer, inputs: _Inputs, out: Ref) -> None:
    """In the order's rows, the members alternate."""
    rows, row_tiles = layer.rows, divide_up(layer.rows, tiles.rows)
    order = tiles.order(layer.ensemble * row_tiles, pl.cdiv(out.shape[1], tiles.columns))

    def locate(n: Number) -> tuple[Number, Number, Number]:
        row, column = order.locate(n)
        row, member = divide(row, layer.ensemble)
        return member, rows + (row - row_tiles) * tiles.rows, column

    def windows(n: Number) -> tuple[Window, Window, Box]:
        (member, first, column), group_columns = locate(n), layer.options.cell.slots * GROUP
        corner = functools.partial(box_corner, groups_of(layer), rows)
        box = Box(inputs.group_inv_scales, member, lambda k: corner(divide(k, group_columns)[0], first))
        return Window(inputs.dz, first, matrix=member), Window(inputs.w, column * tiles.columns, matrix=member), box

    def finish(n: Number, multiply: Callable[..., Sums]) -> None:
        member, first, column = locate(n)
        inside = (member * rows + jnp.maximum(first + each, 0) for each in tiles.thread_rows())
        largest = [ptx.load(inputs.row_inv_scales, row, 0)[0] for row in inside]
        sums = multiply(rescale=_ToRowScale(tiles, list(map(scaling.invert, largest))))
        sums *= tiles.stretch(tiles.load_vector(inputs.w_inv_scales.at[member, span(column, tiles.columns)], 1), 1)
        start = column * tiles.columns + 2 * (ptx.thread_index() & 3)
        for row, inv_scale, values in zip(tiles.thread_rows(), largest, ptx.from_tile(sums), strict=True):
            stores = (first + row >= 0) & (inv_scale >= 0)
            ptx.store_sums(out, member * rows + first + row, start, values, [inv_scale], stores)

    tiles.run(scratch, order.count(), windows, finish)


class _ToRowScale:
    """A `Rescale` with no state. `scales` has that of the largest group in each of the thread's rows."""

    def __init__(self, tiles: Tiles, scales: Sequence[Lanes]) -> None:
        self._tiles, self._rows, self._scales = tiles, tiles.thread_rows(), scales

    def begin(self) -> None:
        return None

    def stage(self, stage: Stage, state: None, use: Callable[[int, Block], None]) -> None:
        def factor(group: int, n: int) -> Lanes:
            """A group past the last has zeros, and another row's scale. Its factor must stay finite."""
            word = stage.read(0, (group * self._tiles.rows + self._rows[n]) >> 1)
            own, _ = ptx.unpack([word >> 16 * (self._rows[0] & 1)], jnp.bfloat16)
            return ptx.pack([jnp.minimum(own * self._scales[n], 1.0)] * 2)[0]

        groups, eighths = self._tiles.boxes[0][0], self._tiles.stage_k // 8
        factors = [
            [[factor(group, n), factor(group, n + 1)] for group in range(groups)] for n in range(0, len(self._rows), 2)
        ]
        for n, terms in enumerate(stage.blocks):
            by_eighth = [factors[n][eighth * groups // eighths] for eighth in range(eighths)]
            by_fragment = [first + second for first, second in itertools.batched(by_eighth, 2)]
            use(n, [list(map(ptx.multiply_packed, term, by_fragment)) for term in terms])

    def end(self, state: None) -> None:
        """Nothing is left."""
