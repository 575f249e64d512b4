"""Makes the projection's operands: rows scaled into float16 terms, and padded with zeros."""

import functools
from collections.abc import Callable, Sequence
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
from pallas_kernels.geometry import FRAGMENT, whole_groups
from pallas_kernels.handover import HandedOver
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Options, Weights
from pallas_kernels.matmul import tiles
from pallas_kernels.ptx import WARP, WARPGROUP, Lanes, Ref, splat

PIECE = 8  # the elements that a thread takes at once: 16 bytes of float16
_HELD = 4  # the pieces that a thread keeps between finding a row's scale and applying it


class Operand(NamedTuple):
    """A matrix for each member, one below the other. A row's value is the sum of its terms, times `inv_scale`.

    The inverse scales of x are padded to whole tiles, and its terms are not.
    """

    terms: Sequence[Float[Array, "rows k"]]
    inv_scale: Float[Array, "padded 1"]


def stored_width(width: int) -> int:
    """That of the terms of x: whole fragments, whose rows start at whole sectors."""
    return pl.cdiv(width, FRAGMENT) * FRAGMENT


def prepare(
    weights: Weights,
    x: Float[Array, "ensemble _ _ input"] | HandedOver,
    lengths: Int[Array, "ensemble batch"] | None,
    padded: tuple[int, int, int],
    options: Options,
) -> tuple[Operand, Operand, Float[Array, "columns 1"]]:
    """x, w and b in one launch, `padded` to the product's rows, columns and contraction length.

    The rows of w and b are reordered so that the four gates of a unit lie side by side, and take the cell's gains.
    Those of x are zeros past the `lengths`. An x that was handed over is an operand already.
    """
    (w, r, b, _), cell, terms = weights, options.cell, options.terms
    (ensemble, directions, _, hidden), (_, outer, inner, width) = r.shape, x.shape
    rows, (padded_rows, padded_columns, k) = outer * inner, padded
    lanes = min(WARP, pl.next_power_of_2(k // PIECE))  # the threads that share a row
    x_blocks, w_blocks = (ensemble * count * lanes // WARPGROUP for count in (padded_rows, padded_columns))

    def kernel(x_gmem: Ref, lengths: Ref, w_gmem: Ref, b_gmem: Ref, x_out: Any, w_out: Any, b_out: Ref) -> None:
        block = lax.axis_index("block")
        line, lane = divide(ptx.thread_index(), lanes)

        def convert_x() -> None:
            target = (block - w_blocks) * (WARPGROUP // lanes) + line
            member, row = divide(target, padded_rows)
            source, live = member * rows + row, row < rows
            if lengths is not None:
                time, sequence = divide(row, inner)[:: 1 if options.time_major else -1]
                live = time < ptx.load(lengths, member, sequence, when=live)[0]
            inv_scale = convert_row(x_gmem, source, live, x_out.terms, source, lane, lanes, stores=row < rows)
            ptx.store(x_out.inv_scale, target, 0, [inv_scale], lane == 0)

        if x_out:
            pl.when(block >= w_blocks)(convert_x)

        @pl.when(block < w_blocks)
        def _() -> None:
            target = block * (WARPGROUP // lanes) + line
            member, column = divide(target, padded_columns)
            direction, within = divide(column, GATES * whole_groups(hidden))
            unit, gate = divide(within, GATES)
            first = first_row(gate, cell.input_rows, hidden)
            source = (member * directions + direction) * w.shape[2] + first + unit
            exists, gain = (
                (direction < directions) & (unit < hidden) & (first >= 0),
                pick(gate, cell.gains, jnp.float32),
            )
            ptx.store(b_out, target, 0, [gain * ptx.load(b_gmem, source, 0, when=exists)[0]], lane == 0)
            inv_scale = convert_row(w_gmem, source, exists, w_out.terms, target, lane, lanes)
            ptx.store(w_out.inv_scale, target, 0, [gain * inv_scale], lane == 0)

    def operand(count: int, columns: int, padded: int) -> Any:
        term: Any = jax.ShapeDtypeStruct((ensemble * count, columns), jnp.float16)
        return Operand([term] * terms, term.update(shape=(ensemble * padded, 1), dtype=jnp.float32))

    left, right = operand(rows, stored_width(width), padded_rows), operand(padded_columns, k, padded_columns)
    given = None
    sources: tuple[Array | None, ...] = None, None
    if isinstance(x, HandedOver):
        given = Operand([x.term().reshape(-1, width)], jnp.full(left.inv_scale.shape, 1 / x.scale, jnp.float32))
    else:
        sources = x.reshape(-1, width), lengths
    left, right, bias = plgpu.kernel(
        kernel,
        out_type=(None if given else left, right, right.inv_scale),
        grid=(w_blocks + (0 if given else x_blocks),),
        grid_names=("block",),
        kernel_name="lstm_operands",
        compiler_params=tiles.PARAMS,
    )(*sources, w.reshape(-1, width), b.reshape(-1, 1))
    return given or left, right, bias


def first_row(gate: Lanes, blocks: Blocks, hidden: int) -> Lanes:
    """Where a gate's block starts in one direction's weights. It is negative for a gate that has none."""
    return pick(gate, [-1 if block is None else block * hidden for block in blocks], jnp.int32)


def pick(index: Lanes, choices: Sequence[float], dtype: Any) -> Lanes:
    """Each thread's choice among constants."""
    return functools.reduce(
        lambda rest, n: jnp.where(index == n, splat(choices[n], dtype), rest),
        range(1, len(choices)),
        splat(choices[0], dtype),
    )


def convert_row(
    source: Ref,
    row: Lanes,
    exists: Lanes,
    terms: Sequence[Ref],
    target: Lanes,
    lane: Lanes,
    lanes: int,
    columns: range | None = None,
    least: float = 0.0,
    stores: Lanes | bool = True,
) -> Lanes:
    """Converts one row with `lanes` threads, and returns its inverse scale. A long row is read twice.

    It fills all of the `target` row or some `columns`, and is scaled as if it had an element of at `least` that size.
    """
    columns = columns or range(terms[0].shape[1])
    k = len(columns)
    pieces = pl.cdiv(k, lanes * PIECE)

    def column(piece: Any) -> Lanes:
        return (piece * lanes + lane) * PIECE

    def read(piece: Any) -> list[Lanes]:
        return load_piece(source, row, column(piece), exists)

    def write(piece: Any, values: Sequence[Lanes]) -> None:
        for term, words in zip(terms, scaling.to_terms(values, [scale], len(terms)), strict=True):
            ptx.store(term, target, column(piece), words, (column(piece) < k) & stores, [columns.start])

    def loop(body: Callable[[Any, Any], Any], start: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), jnp.int32(pieces), body, start)

    held = [read(piece) for piece in range(pieces)] if pieces <= _HELD else []
    if held:
        largest = ptx.largest([value for values in held for value in values])
    else:
        largest = loop(lambda piece, largest: ptx.largest([largest, *read(piece)]), splat(0, jnp.float32))
    if least:
        largest = jnp.maximum(largest, least)
    scale, inv_scale = scaling.scales(scaling.largest_among(largest, lanes))
    for piece, values in enumerate(held):
        write(piece, values)
    if not held:
        loop(lambda piece, _: write(piece, read(piece)), None)
    return inv_scale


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
