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
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling, tiles
from pallas_kernels.assembly import WARP, WARPGROUP, Lanes, Ref, spread
from pallas_kernels.geometry import GATES, GROUP, whole_groups
from pallas_kernels.operands import PIECE, load_piece
from pallas_kernels.team import divide

NOWHERE = -1
_AT_ONCE = 4  # the pieces that a thread loads before it stores any


class Rows(NamedTuple):
    """For each row of the operands: where its step lies, if anywhere, and the factors for its parts.

    `previous` is, for each direction, the row of the output that the step started from. Rows of the
    initial h count downwards from `NOWHERE - 1`.
    """

    source: Int[Array, "rows 1"]
    previous: Int[Array, "rows directions"]
    dz_up: Float[Array, "rows 1"]
    x_up: Float[Array, "rows 1"]
    one_up: Float[Array, "rows 1"]
    h_up: Float[Array, "rows 1"]


class Sources(NamedTuple):
    """The backward recurrence's results, and what the steps read."""

    dz: Sequence[Float[Array, "steps gates"]]
    dz_down: Float[Array, "steps groups"]
    x: Float[Array, "steps input"]
    y: Float[Array, "steps output"]
    h0: Float[Array, "carries hidden"] | None


class Widths(NamedTuple):
    """Columns of the operands, in whole tiles: a direction's gates, the input with a one after it, a direction's h."""

    gates: int
    x: int
    h: int

    @classmethod
    def of(cls, width: int, hidden: int) -> "Widths":
        return cls(*(pl.cdiv(size, tiles.COLUMNS) * tiles.COLUMNS for size in (GATES * hidden, width + 1, hidden)))


def rescale(rows: Rows, sources: Sources, widths: Widths) -> tuple[Sequence[Array], Sequence[Array]]:
    """The planes of the cotangents, and those of the input, the one and each direction's previous h."""
    count, directions = rows.previous.shape

    def planes(columns: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((count, columns), jnp.float16)] * len(sources.dz)

    return plgpu.kernel(
        functools.partial(_kernel, widths),
        out_type=(planes(directions * widths.gates), planes(widths.x + directions * widths.h)),
        grid=(count * WARP // WARPGROUP,),
        grid_names=("block",),
        kernel_name="lstm_rescale",
        compiler_params=tiles.PARAMS,
    )(rows, sources)


def _kernel(widths: Widths, rows: Any, sources: Any, dz_out: Sequence[Ref], read_out: Sequence[Ref]) -> None:
    """A warp makes a row."""
    warp, lane = divide(ptx.thread_index(), WARP)
    row, directions = lax.axis_index("block") * (WARPGROUP // WARP) + warp, rows.previous.shape[1]
    (source,), previous, (dz_up,), (x_up,), (one_up,), (h_up,) = (ptx.load(r, row, 0, range(r.shape[1])) for r in rows)
    hidden, real = sources.y.shape[1] // directions, source != NOWHERE

    def cotangents(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        direction, within = divide(column, widths.gates)
        exists, at = real & (within < GATES * hidden), direction * (GATES * whole_groups(hidden)) + within
        exists &= direction < directions
        (down,) = ptx.load(sources.dz_down, source, divide(at, GATES * GROUP)[0], when=exists)
        planes = [ptx.load(plane, source, at, width=PIECE, when=exists) for plane in sources.dz]
        return lambda: [ptx.pack(ptx.unpack(words), scales=[down * dz_up]) for words in planes]

    def inputs(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        width, values = sources.x.shape[1], load_piece(sources.x, source, column, real)
        values = [value * x_up for value in values]
        values[width % PIECE] = jnp.where(column == width - width % PIECE, one_up, values[width % PIECE])
        return lambda: scaling.to_planes(values, [spread(1, jnp.float32)], len(read_out))

    def states(column: Lanes) -> Callable[[], list[list[Lanes]]]:
        direction, unit = divide(column, widths.h)
        before = jnp.where(direction == 0, previous[0], jnp.where(direction < directions, previous[-1], NOWHERE))
        values = load_piece(sources.y, before, unit, before > NOWHERE, direction * hidden, hidden)
        if sources.h0 is not None:
            first = load_piece(sources.h0, NOWHERE - 1 - before, unit, before < NOWHERE)
            values = [value + other for value, other in zip(values, first, strict=True)]
        return lambda: scaling.to_planes(values, [h_up], len(read_out))

    def fill(planes: Sequence[Ref], first: int, columns: int, start: Callable[[Lanes], Callable[[], Any]]) -> None:
        pieces = min(_AT_ONCE, pl.cdiv(columns, WARP * PIECE))

        def lap(number: Any, _: None) -> None:
            at = [((number * pieces + piece) * WARP + lane) * PIECE for piece in range(pieces)]
            for column, finish in zip(at, list(map(start, at)), strict=True):
                for plane, words in zip(planes, finish(), strict=True):
                    ptx.store(plane, row, first + column, words, column < columns)

        lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(columns, pieces * WARP * PIECE)), lap, None)

    fill(dz_out, 0, directions * widths.gates, cotangents)
    fill(read_out, 0, widths.x, inputs)
    fill(read_out, widths.x, directions * widths.h, states)
