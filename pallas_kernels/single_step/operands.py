"""The operands of a single step: `[x h]` and `[W R]`, with a scale for each half of each row."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.cells import GATES
from pallas_kernels.cells.cell import Blocks
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Options, Weights
from pallas_kernels.matmul.operands import convert_row, first_row, pick
from pallas_kernels.matmul.tiles import PARAMS, TILE_K, TILE_N
from pallas_kernels.ptx import VECTOR, WARP, WARPGROUP, Lanes, Ref

TILE_UNITS = TILE_N // GATES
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
        ratio: The scale of R over that of W, or zero for a gate that has no input.
        affine: For each unit, each gate's inverse scale of R and then each gate's bias, times their gains.
    """

    terms: Sequence[Float[Array, "columns k"]]
    ratio: Float[Array, "columns 1"]
    affine: Float[Array, "units 8"]


def prepare(
    sizes: Sizes,
    weights: Weights,
    x: Float[Array, "sequences input"],
    h: Float[Array, "carries hidden"],
    resets: Int[Array, "carries 1"] | None,
) -> tuple[Left, Right]:
    """Both in one launch, in which a warp converts a row."""
    (x_half, h_half), cell, directions = sizes.halves, sizes.options.cell, len(sizes.options.reverse)
    rows, columns = sizes.row_tiles * sizes.tile_rows, sizes.column_tiles * TILE_N
    left_blocks, right_blocks = (sizes.sets * count * WARP // WARPGROUP for count in (rows, columns))

    def make_left(x: Ref, h: Ref, resets: Ref, out: Any, target: Lanes, lane: Lanes) -> None:
        weight_set, sequence = divide(target, rows)
        x_row, h_row = (first * sizes.batch + sequence for first in (divide(weight_set, directions)[0], weight_set))
        exists = sequence < sizes.batch
        linked = keeps_carry(resets, h_row, exists)
        x_inv_scale = convert_row(x, x_row, exists, out.terms, target, lane, WARP, x_half)
        h_inv_scale = convert_row(h, h_row, linked, out.terms, target, lane, WARP, h_half, cell.h_bound)
        ptx.store(out.x_inv_scale, target, 0, [x_inv_scale], lane == 0)
        ptx.store(out.h_scale, target, 0, [scaling.invert(h_inv_scale)], lane == 0)

    def make_right(w: Ref, r: Ref, b: Ref, out: Any, target: Lanes, lane: Lanes) -> None:
        weight_set, column = divide(target, columns)
        unit, gate = _unit_and_gate(column)

        def locate(matrix: Ref, blocks: Blocks) -> tuple[Lanes, Lanes]:
            first = first_row(gate, blocks, sizes.hidden)
            return weight_set * (matrix.shape[0] // sizes.sets) + first + unit, (unit < sizes.hidden) & (first >= 0)

        w_row, has_input = locate(w, cell.input_rows)
        (bias,), gain = ptx.load(b, w_row, 0, when=has_input), pick(gate, cell.gains, jnp.float32)
        w_inv_scale = convert_row(w, w_row, has_input, out.terms, target, lane, WARP, x_half)
        r_inv_scale = convert_row(r, *locate(r, cell.recurrent_rows), out.terms, target, lane, WARP, h_half, _LEAST_R)
        ratio = jnp.where(has_input, w_inv_scale * scaling.invert(r_inv_scale), 0.0)
        ptx.store(out.ratio, target, 0, [ratio], lane == 0)
        unit += weight_set * (columns // GATES)
        ptx.store(out.affine, unit, gate, [gain * r_inv_scale, gain * bias], lane == 0, [0, GATES])

    def kernel(x: Ref, h: Ref, resets: Ref, w: Ref, r: Ref, b: Ref, left: Any, right: Any) -> None:
        block, (warp, lane) = lax.axis_index("block"), divide(ptx.thread_index(), WARP)
        row = block * (WARPGROUP // WARP) + warp
        pl.when(block < left_blocks)(lambda: make_left(x, h, resets, left, row, lane))
        pl.when(block >= left_blocks)(lambda: make_right(w, r, b, right, row - sizes.sets * rows, lane))

    def terms(count: int) -> Any:
        return [jax.ShapeDtypeStruct((sizes.sets * count, h_half.stop), jnp.float16)] * sizes.options.terms

    def floats(count: int, each: int = 1) -> Any:
        return jax.ShapeDtypeStruct((sizes.sets * count, each), jnp.float32)

    left = Left(terms(rows), floats(rows), floats(rows))
    right = Right(terms(columns), floats(columns), floats(columns // GATES, 2 * GATES))
    return plgpu.kernel(
        kernel,
        out_type=(left, right),
        grid=(left_blocks + right_blocks,),
        grid_names=("block",),
        kernel_name="lstm_single_operands",
        compiler_params=PARAMS,
    )(
        x,
        h,
        resets,
        weights.w.reshape(-1, sizes.width),
        weights.r.reshape(-1, sizes.hidden),
        weights.b.reshape(-1, 1),
    )


def keeps_carry(resets: Ref | None, row: Lanes, exists: Lanes) -> Lanes:
    """Whether the step starts from a row of the carry, and not from zeros."""
    return exists if resets is None else exists & (ptx.load(resets, row, 0, when=exists)[0] == 0)


def _unit_and_gate(column: Lanes) -> tuple[Lanes, Lanes]:
    """A thread has two of every eight columns. In order, they are the gates of `VECTOR` adjacent units."""
    eights, within = divide(column, 8)
    thread, second = divide(within, 2)
    units, gate = divide(2 * eights + second, GATES)
    quads, unit = divide(units, VECTOR)
    return quads * QUAD_UNITS + thread * VECTOR + unit, gate
