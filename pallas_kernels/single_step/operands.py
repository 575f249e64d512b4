"""The operands of a single step: `[x h]` and `[W R]`, with a scale for each half of each row."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.cell import MOST_GATES
from pallas_kernels.cell.description import Blocks
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Options, Weights
from pallas_kernels.matmul.operands import convert_row, first_row, operand_type
from pallas_kernels.matmul.rows import Row, RowJob, for_each_row
from pallas_kernels.matmul.tiles import TILE_K, TILE_N
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref

TILE_UNITS = TILE_N // MOST_GATES
QUAD_UNITS = 4 * VECTOR  # those of four adjacent threads, of which each has one access's
_LEAST_R = 2.0**-50  # with a smaller R, the input's sums could overflow when they take its scale


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Each direction of each member is a *set*, with its own weights and its own rows in whole tiles."""

    sets: int
    batch: int
    width: int
    hidden: int
    tile_rows: int
    options: Options

    @property
    def row_tiles(self) -> int:
        return pl.cdiv(self.batch, self.tile_rows)

    @property
    def column_tiles(self) -> int:
        return pl.cdiv(self.hidden, TILE_UNITS)

    @property
    def halves(self) -> tuple[range, range]:
        """The input's part of the contraction, and h's."""
        first, second = (pl.cdiv(size, TILE_K) * TILE_K for size in (self.width, self.hidden))
        return range(first), range(first, first + second)


class Left(NamedTuple):
    """A row for each sequence of each set. h is zero after a reset."""

    terms: Sequence[Float[Array, "rows k"]]
    x_inv_scale: Float[Array, "rows 1"]
    h_scale: Float[Array, "rows 1"]


class Right(NamedTuple):
    """A row for each column of the sums.

    Attributes:
        ratio: The scale of R over that of W.
    """

    terms: Sequence[Float[Array, "columns k"]]
    ratio: Float[Array, "columns 1"]
    w_inv_scale: Float[Array, "columns 1"]
    r_inv_scale: Float[Array, "columns 1"]


def prepare(
    sizes: Sizes,
    weights: Weights,
    x: Float[Array, "sequences input"],
    h: Float[Array, "carries hidden"],
    resets: Int[Array, "carries 1"] | None,
) -> tuple[Left, Right, Float[Array, "sequences 1"]]:
    """Both in one launch, in which a warp converts a row. The last has the inverse scales of x, row by row."""
    rows, columns = sizes.row_tiles * sizes.tile_rows, sizes.column_tiles * TILE_N

    (left_terms, by_row), (right_terms, by_column) = (
        operand_type(sizes.sets * count, sizes.halves[1].stop, sizes.options.terms) for count in (rows, columns)
    )
    out_type = (
        Left(left_terms, by_row, by_row),
        Right(right_terms, *[by_column] * 3),
        operand_type(len(x), 1, 1).inv_scale,
    )
    jobs = (
        RowJob(bind(_make_left, sizes), sizes.sets * rows, WARP),
        RowJob(bind(_make_right, sizes), sizes.sets * columns, WARP),
    )
    inputs = x, h, resets, weights.w.reshape(-1, sizes.width), weights.r.reshape(-1, sizes.hidden)
    return for_each_row(jobs, "lstm_single_operands", inputs, out_type)


def _make_left(sizes: Sizes, refs: Any, outputs: Any, row: Row) -> None:
    (target, _, lane, _), (x_half, h_half), directions = row, sizes.halves, len(sizes.options.reverse)
    (x, h, resets, *_), (out, _, by_row), (weight_set, sequence) = (
        refs,
        outputs,
        divide(target, sizes.row_tiles * sizes.tile_rows),
    )
    member, direction = divide(weight_set, directions)
    x_row, h_row, exists = (
        member * sizes.batch + sequence,
        weight_set * sizes.batch + sequence,
        sequence < sizes.batch,
    )
    linked, least = keeps_carry(resets, h_row, exists), 2.0**scaling.TOP / sizes.options.h_scale
    x_inv_scale = convert_row(x, x_row, exists, out.terms, target, lane, WARP, x_half)
    h_inv_scale = convert_row(h, h_row, linked, out.terms, target, lane, WARP, h_half, least)
    ptx.store(out.x_inv_scale, target, 0, [x_inv_scale], lane == 0)
    ptx.store(out.h_scale, target, 0, [scaling.invert(h_inv_scale)], lane == 0)
    ptx.store(by_row, x_row, 0, [x_inv_scale], exists & (lane == 0) & (direction == 0))


def _make_right(sizes: Sizes, refs: Any, outputs: Any, row: Row) -> None:
    (target, _, lane, _), (x_half, h_half), cell = row, sizes.halves, sizes.options.cell
    (*_, w, r), out, (weight_set, column) = refs, outputs[1], divide(target, sizes.column_tiles * TILE_N)
    unit, gate = _unit_and_gate(column)

    def locate(matrix: Ref, blocks: Blocks) -> tuple[Lanes, Lanes]:
        first = first_row(gate, blocks, sizes.hidden)
        return weight_set * (matrix.shape[0] // sizes.sets) + first + unit, (unit < sizes.hidden) & (first >= 0)

    w_inv_scale = convert_row(w, *locate(w, cell.input_blocks), out.terms, target, lane, WARP, x_half)
    r_inv_scale = convert_row(r, *locate(r, cell.recurrent_blocks), out.terms, target, lane, WARP, h_half, _LEAST_R)
    ptx.store(out.ratio, target, 0, [w_inv_scale * scaling.invert(r_inv_scale)], lane == 0)
    ptx.store(out.w_inv_scale, target, 0, [w_inv_scale], lane == 0)
    ptx.store(out.r_inv_scale, target, 0, [r_inv_scale], lane == 0)


def keeps_carry(resets: Ref | None, row: Lanes, exists: Lanes) -> Lanes:
    """Whether the step starts from a row of the carry, and not from zeros."""
    return exists if resets is None else exists & (ptx.load(resets, row, 0, when=exists)[0] == 0)


def _unit_and_gate(column: Lanes) -> tuple[Lanes, Lanes]:
    """A thread has two of every eight columns. In order, they are the gates of `VECTOR` adjacent units."""
    eights, within = divide(column, 8)
    thread, second = divide(within, 2)
    units, gate = divide(2 * eights + second, MOST_GATES)
    quads, unit = divide(units, VECTOR)
    return quads * QUAD_UNITS + thread * VECTOR + unit, gate
