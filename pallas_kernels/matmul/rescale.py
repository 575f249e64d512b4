"""Makes the operands of the gradients' products, in one pass over a layer's steps.

A product needs one scale along its contraction. For the input's gradient that is a row of cotangents, so
their groups are brought to the row's scale. The weights' gradient sums over the rows, so what a step read
is multiplied by that scale, relative to the largest row's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.cells import GATES
from pallas_kernels.geometry import GROUP, whole_groups
from pallas_kernels.indexing import divide
from pallas_kernels.matmul import tiles
from pallas_kernels.matmul.operands import PIECE, load_piece
from pallas_kernels.matmul.row_table import NOWHERE, RowTable
from pallas_kernels.ptx import WARP, WARPGROUP, Lanes, Ref, splat

_AT_ONCE = 4  # the pieces that a thread loads before it stores any


class Sources(NamedTuple):
    """The backward recurrence's results, and what the steps read."""

    dz: Sequence[Float[Array, "steps gates"]]
    dz_inv_scale: Float[Array, "steps groups"]
    x: Float[Array, "steps input"]
    y: Float[Array, "steps output"]
    h0: Float[Array, "carries hidden"] | None


class Widths(NamedTuple):
    """Columns of the operands, in whole tiles: a direction's gates, the input with a one after it, a direction's h."""

    gates: int
    x: int
    h: int

    @classmethod
    def of(cls, width: int, hidden: int, tile_rows: int) -> "Widths":
        """The gates are the rows of the weights' tiles, and the others their columns."""
        sizes = (GATES * hidden, max(tile_rows, tiles.TILE_N)), (width + 1, tiles.TILE_N), (hidden, tiles.TILE_N)
        return cls(*(pl.cdiv(size, tile) * tile for size, tile in sizes))


def rescale(rows: RowTable, sources: Sources, widths: Widths) -> tuple[Sequence[Array], Sequence[Array]]:
    """The terms of the cotangents, and those of the input, the one and each direction's previous h."""
    count, directions = rows.previous.shape

    def terms(columns: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((count, columns), jnp.float16)] * len(sources.dz)

    return plgpu.kernel(
        functools.partial(_kernel, widths),
        out_type=(terms(directions * widths.gates), terms(widths.x + directions * widths.h)),
        grid=(count * WARP // WARPGROUP,),
        grid_names=("block",),
        kernel_name="lstm_rescale",
        compiler_params=tiles.PARAMS,
    )(rows, sources)


def _kernel(widths: Widths, rows: Any, sources: Any, dz_out: Sequence[Ref], read_out: Sequence[Ref]) -> None:
    """A warp makes a row."""
    warp, lane = divide(ptx.thread_index(), WARP)
    row, directions = lax.axis_index("block") * (WARPGROUP // WARP) + warp, rows.previous.shape[1]
    (source,), previous, (dz_scale,), (x_scale,), (one_scale,), (h_scale,) = (
        ptx.load(r, row, 0, range(r.shape[1])) for r in rows
    )
    hidden, real = sources.y.shape[1] // directions, source != NOWHERE

    def cotangents(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        direction, within = divide(column, widths.gates)
        exists, at = real & (within < GATES * hidden), direction * (GATES * whole_groups(hidden)) + within
        exists &= direction < directions
        (inv_scale,) = ptx.load(sources.dz_inv_scale, source, divide(at, GATES * GROUP)[0], when=exists)
        terms = [ptx.load(term, source, at, width=PIECE, when=exists) for term in sources.dz]
        return lambda: [ptx.pack(ptx.unpack(words), scales=[inv_scale * dz_scale]) for words in terms]

    def inputs(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        width, values = sources.x.shape[1], load_piece(sources.x, source, column, real)
        values = [value * x_scale for value in values]
        values[width % PIECE] = jnp.where(column == width - width % PIECE, one_scale, values[width % PIECE])
        return lambda: scaling.to_terms(values, [splat(1, jnp.float32)], len(read_out))

    def states(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        direction, unit = divide(column, widths.h)
        before = jnp.where(direction == 0, previous[0], jnp.where(direction < directions, previous[-1], NOWHERE))
        values = load_piece(sources.y, before, unit, before > NOWHERE, direction * hidden, hidden)
        if sources.h0 is not None:
            first = load_piece(sources.h0, NOWHERE - 1 - before, unit, before < NOWHERE)
            values = [value + other for value, other in zip(values, first, strict=True)]
        return lambda: scaling.to_terms(values, [h_scale], len(read_out))

    def fill(terms: Sequence[Ref], first: int, columns: int, start: Callable[[Lanes], Callable[[], Any]]) -> None:
        pieces = min(_AT_ONCE, pl.cdiv(columns, WARP * PIECE))

        def convert(number: Any, _: None) -> None:
            at = [((number * pieces + piece) * WARP + lane) * PIECE for piece in range(pieces)]
            for column, finish in zip(at, list(map(start, at)), strict=True):
                for term, words in zip(terms, finish(), strict=True):
                    ptx.store(term, row, first + column, words, column < columns)

        lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(columns, pieces * WARP * PIECE)), convert, None)

    fill(dz_out, 0, directions * widths.gates, cotangents)
    fill(read_out, 0, widths.x, inputs)
    fill(read_out, widths.x, directions * widths.h, states)
