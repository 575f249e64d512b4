"""The gradient of a layer's input, dz W. Each row of dz is brought to the scale of its largest group."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.history import Cotangents, exponents, for_boxes
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Block, Box, Stage, Sums, Tiles, Window, span
from pallas_kernels.ptx import Lanes, Ref


class _Inputs(NamedTuple):
    dz: Sequence[Ref]
    group_inv_scales: Ref
    row_inv_scales: Ref
    w: Sequence[Ref]
    w_inv_scales: Ref


@functools.partial(jax.jit, static_argnames=("dtype", "layer"))
def input_gradient(
    dz: Cotangents, w: Float[Array, "ensemble directions rows input"], dtype: DTypeLike, layer: Layer
) -> Float[Array, "ensemble _ _ input"]:
    (ensemble, directions, _, width), options = w.shape, layer.options
    rows, k = layer.batch * layer.steps, dz.terms[0].shape[1]
    tile_rows = rows_for(options.device, options.terms, (ensemble, rows, width), k, TILE_N // options.terms)
    tiles = tiles_for(options.device, tile_rows, pl.cdiv(k, TILE_K) * TILE_K, options.terms, (False, True))
    slots = options.cell.slots
    tiles = dataclasses.replace(tiles, boxes=((tiles.stage_k // (slots * GROUP), tile_rows),))
    order = tiles.order(ensemble * pl.cdiv(rows, tile_rows), pl.cdiv(width, TILE_N))

    w_terms, w_inv_scale = scaling.split(w, (1, 2), options.terms)

    def as_columns_of_dz(term: Array) -> Array:
        term = term.reshape(ensemble * directions, -1, layer.hidden, width)
        if None in (blocks := options.cell.input_blocks):
            term = jnp.stack([jnp.zeros_like(term[:, 0]) if each is None else term[:, each] for each in blocks], 1)
        term = jnp.pad(term, ((0, 0), (0, 0), (0, layer.stored_hidden - layer.hidden), (0, -width % TILE_N)))
        return term.reshape(len(term), slots, -1, 2, term.shape[3]).swapaxes(1, 2).reshape(ensemble, k, -1)

    largest = _largest(dz.inv_scales).reshape(1, -1)
    w_inv_scale = jnp.pad(w_inv_scale, ((0, 0), (0, -width % TILE_N)))
    terms = [term.reshape(ensemble, rows, k) for term in dz.terms]
    inputs = _Inputs(terms, for_boxes(dz.inv_scales), largest, list(map(as_columns_of_dz, w_terms)), w_inv_scale)
    out = jax.ShapeDtypeStruct((ensemble * rows, width), dtype)
    launch = tiles.launch(functools.partial(_kernel, tiles, order), "lstm_dx", order.blocks, out)
    return launch(inputs).reshape(*layer.sequence_shape, width)


def _largest(inv_scales: Float[Array, "ensemble groups rows"]) -> Float[Array, "ensemble rows"]:
    """XLA takes a maximum of some arrays in a third of the time of one along a short leading axis."""
    parts = jnp.split(inv_scales, math.gcd(inv_scales.shape[1], 8), axis=1)
    return functools.reduce(jnp.maximum, parts).astype(jnp.float32).max(axis=1)


def _kernel(tiles: Tiles, order: Order, inputs: _Inputs, out: Ref, scratch: Any) -> None:
    """The order has each member's rows below the last one's."""
    ensemble, rows, _ = inputs.dz[0].shape

    def locate(n: Number) -> tuple[Number, Number, Number]:
        row, column = order.locate(n)
        member, row = divide(row, order.rows // ensemble)
        return member, row * tiles.rows, column

    def windows(n: Number) -> tuple[Window, Window, Box]:
        member, first, column = locate(n)
        box = Box(inputs.group_inv_scales, member, lambda k: (divide(k, tiles.stage_k // tiles.boxes[0][0])[0], first))
        return Window(inputs.dz, first, matrix=member), Window(inputs.w, column * TILE_N, matrix=member), box

    def finish(n: Number, multiply: Callable[..., Sums]) -> None:
        member, first, column = locate(n)
        inside = [member * rows + jnp.minimum(first + each, rows - 1) for each in tiles.thread_rows()]
        largest = [scaling.exponent(*ptx.load(inputs.row_inv_scales, 0, row)) for row in inside]
        sums = multiply(rescale=_ToRowScale(tiles, largest))
        sums *= tiles.stretch(tiles.load_vector(inputs.w_inv_scales.at[member, span(column, TILE_N)], 1), 1)
        start = column * TILE_N + 2 * (ptx.thread_index() & 3)
        for row, exponent, values in zip(tiles.thread_rows(), largest, ptx.from_tile(sums), strict=True):
            inv_scales = [scaling.power_of_two(exponent)]
            ptx.store_sums(out, member * rows + first + row, start, values, inv_scales, first + row < rows)

    tiles.run(scratch, order.count(), windows, finish)


class _ToRowScale:
    """A `Rescale` with no state. `largest` is the exponent of each of the thread's rows' largest inverse scale."""

    def __init__(self, tiles: Tiles, largest: Sequence[Lanes]) -> None:
        self._tiles, self._rows, self._largest = tiles, tiles.thread_rows(), largest

    def begin(self) -> None:
        return None

    def stage(self, stage: Stage, state: None, use: Callable[[int, Block], None]) -> None:
        def factor(group: int, n: int) -> Lanes:
            word = stage.read(0, (group * self._tiles.rows + self._rows[n]) >> 1)
            own, _ = exponents(word >> 16 * (self._rows[0] & 1))
            return ptx.pack([scaling.power_of_two(own - self._largest[n])] * 2)[0]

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
