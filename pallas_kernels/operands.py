"""Makes the projection's operands: rows scaled into float16 planes, and padded with zeros to whole tiles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling, tiles
from pallas_kernels.assembly import WARP, WARPGROUP, Lanes, Ref, spread
from pallas_kernels.cell import GAINS
from pallas_kernels.geometry import GATES, whole_groups
from pallas_kernels.team import divide

PIECE = 8  # the elements that a thread takes at once: 16 bytes of float16
_HELD = 4  # the pieces that a thread keeps between finding a row's scale and applying it


class Operand(NamedTuple):
    """A matrix for each member, one below the other. A row's value is the sum of its planes, times `down`."""

    planes: Sequence[Float[Array, "rows depth"]]
    down: Float[Array, "rows 1"]


def prepare(
    w: Float[Array, "members directions gates input"],
    b: Float[Array, "members directions gates"],
    x: Float[Array, "members rows input"],
    padded: tuple[int, int, int],
    planes: int,
) -> tuple[Operand, Operand, Float[Array, "columns 1"]]:
    """x, w and b in one launch, `padded` to the product's rows, columns and depth.

    The rows of w and b are reordered so that the four gates of a unit lie side by side, and take the cell's gains.
    """
    members, rows, width = x.shape
    directions, hidden = w.shape[1], w.shape[2] // GATES
    padded_rows, padded_columns, depth = padded
    lanes = min(WARP, pl.next_power_of_2(depth // PIECE))  # the threads that share a row
    x_blocks, w_blocks = (members * count * lanes // WARPGROUP for count in (padded_rows, padded_columns))

    def kernel(x_gmem: Ref, w_gmem: Ref, b_gmem: Ref, x_out: Operand, w_out: Operand, b_out: Ref) -> None:
        block = lax.axis_index("block")
        line, lane = divide(ptx.thread_index(), lanes)

        @pl.when(block >= w_blocks)
        def _() -> None:
            target = (block - w_blocks) * (WARPGROUP // lanes) + line
            member, row = divide(target, padded_rows)
            down = _convert(x_gmem, member * rows + row, row < rows, x_out.planes, target, lane, lanes)
            ptx.store(x_out.down, target, 0, [down], lane == 0)

        @pl.when(block < w_blocks)
        def _() -> None:
            target = block * (WARPGROUP // lanes) + line
            member, column = divide(target, padded_columns)
            direction, within = divide(column, GATES * whole_groups(hidden))
            unit, gate = divide(within, GATES)
            source = ((member * directions + direction) * GATES + gate) * hidden + unit
            exists = (direction < directions) & (unit < hidden)
            gain = sum(jnp.where(gate == n, spread(each, jnp.float32), 0.0) for n, each in enumerate(GAINS))
            ptx.store(b_out, target, 0, [gain * ptx.load(b_gmem, source, 0, when=exists)[0]], lane == 0)
            down = _convert(w_gmem, source, exists, w_out.planes, target, lane, lanes)
            ptx.store(w_out.down, target, 0, [gain * down], lane == 0)

    def operand(count: int) -> Any:
        plane = jax.ShapeDtypeStruct((members * count, depth), jnp.float16)
        return Operand([plane] * planes, jax.ShapeDtypeStruct((members * count, 1), jnp.float32))  # type: ignore[arg-type, list-item]

    return plgpu.kernel(
        kernel,
        out_type=(operand(padded_rows), operand(padded_columns), operand(padded_columns).down),
        grid=(w_blocks + x_blocks,),
        grid_names=("block",),
        kernel_name="lstm_operands",
        compiler_params=tiles.PARAMS,
    )(x.reshape(-1, width), w.reshape(-1, width), b.reshape(-1, 1))


def _convert(
    source: Ref, row: Lanes, exists: Lanes, planes: Sequence[Ref], target: Lanes, lane: Lanes, lanes: int
) -> Lanes:
    """Converts one row with `lanes` threads, and returns its `down`. A short row is read once, a long one twice."""
    depth = planes[0].shape[1]
    pieces = pl.cdiv(depth, lanes * PIECE)

    def column(piece: Any) -> Lanes:
        return (piece * lanes + lane) * PIECE

    def read(piece: Any) -> list[Lanes]:
        return load_piece(source, row, column(piece), exists)

    def write(piece: Any, values: Sequence[Lanes]) -> None:
        for plane, words in zip(planes, scaling.to_planes(values, [up], len(planes)), strict=True):
            ptx.store(plane, target, column(piece), words, column(piece) < depth)

    def loop(body: Callable[[Any, Any], Any], start: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), jnp.int32(pieces), body, start)

    held = [read(piece) for piece in range(pieces)] if pieces <= _HELD else []
    if held:
        largest = ptx.largest([value for values in held for value in values])
    else:
        largest = loop(lambda piece, largest: ptx.largest([largest, *read(piece)]), spread(0, jnp.float32))
    up, down = scaling.scales(scaling.largest_among(largest, [1 << bit for bit in range(lanes.bit_length() - 1)]))
    for piece, values in enumerate(held):
        write(piece, values)
    if not held:
        loop(lambda piece, _: write(piece, read(piece)), None)
    return down


def load_piece(
    source: Ref, row: Lanes, column: Lanes, exists: Lanes, start: ptx.Index = 0, width: int | None = None
) -> list[Lanes]:
    """Reads from a row, or from `width` elements of it that `start` at a multiple of that.

    It takes the widest steps that the alignment allows, and gives zeros past the end.
    """
    size, width = source.dtype.itemsize, width or source.shape[1]
    step = min(16 // size, width & -width)
    values = []
    for offset in range(0, PIECE, step):
        words = ptx.load(source, row, start + column, [offset], step, exists & (column < width - offset))
        values += words if size == 4 else ptx.unpack(words, source.dtype)[:step]
    return values
