"""Gives small rows of h a scale of their own, once the recurrence has saved them with its fixed one.

A weight's gradient takes the scale of its largest term, and knows a term's size only by the scales of its factors. A
row that is far below its scale, or zero, would push out the terms that count.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.indexing import divide
from pallas_kernels.matmul.operands import PIECE, Operand, load_piece
from pallas_kernels.ptx import WARPGROUP, Lanes
from pallas_kernels.recurrence.launch import run_blocks

_LANES = 4  # that share a row
# As float16. A row that shows such an element in its first bytes is left alone, as those of freshly drawn layers are.
_LARGE_ENOUGH = 2.0**5


class Rows(NamedTuple):
    """Past the `width`, a row holds garbage."""

    terms: Sequence[Float[Array, "rows stored"]]
    width: int


def rescale(matrices: Sequence[Rows]) -> list[Operand]:
    """In place, and in one launch. The inverse scales are the further ones: one if unchanged, and zero for zeros."""
    counts = [len(each.terms[0]) for each in matrices]
    starts = list(itertools.accumulate((pl.cdiv(count * _LANES, WARPGROUP) for count in counts), initial=0))

    def kernel(_: Any, results: Sequence[Operand]) -> None:
        block = lax.axis_index("team")
        for out, (_, width), (start, stop) in zip(results, matrices, itertools.pairwise(starts), strict=True):
            pl.when((block >= start) & (block < stop))(functools.partial(_rescale_rows, out, width, block - start))

    inv_scales: list[Any] = [jax.ShapeDtypeStruct((count, 1), jnp.float32) for count in counts]
    results = [Operand(each.terms, inv_scale) for each, inv_scale in zip(matrices, inv_scales, strict=True)]
    return run_blocks(kernel, "lstm_small_rows", (starts[-1], 1), WARPGROUP, (), results)


def _rescale_rows(out: Operand, width: int, block: Any) -> None:
    line, lane = divide(ptx.thread_index(), _LANES)
    row, pieces = block * (WARPGROUP // _LANES) + line, jnp.int32(pl.cdiv(width, _LANES * PIECE))
    exists = row < out.inv_scale.shape[0]

    def column(piece: Any) -> Lanes:
        return (piece * _LANES + lane) * PIECE

    def size(piece: Any, when: Lanes) -> Lanes:
        values = load_piece(out.terms[0], row, column(piece), when, read_only=False)
        if width % PIECE:
            values = [jnp.where(column(piece) < width - n, each, 0.0) for n, each in enumerate(values)]
        return ptx.largest(values)

    def read_on(piece: Any, largest: Lanes) -> Lanes:
        return ptx.largest([largest, size(piece, exists & (first < _LARGE_ENOUGH))])

    def multiply(piece: Any, _: None) -> None:
        when = is_small & (column(piece) < width)
        for term in out.terms:
            values = load_piece(term, row, column(piece), when, read_only=False)
            ptx.store(term, row, column(piece), ptx.pack(values, scales=[scale]), when)

    first = scaling.largest_among(size(0, exists), _LANES)
    largest = scaling.largest_among(lax.fori_loop(jnp.int32(1), pieces, read_on, first), _LANES)
    (scale, inv_scale), is_small = scaling.scales(largest), (largest > 0) & (largest < _LARGE_ENOUGH)
    ptx.store(out.inv_scale, row, 0, [jnp.where(largest < _LARGE_ENOUGH, inv_scale, 1.0)], exists & (lane == 0))
    ptx.exit_warps(scaling.largest_among(jnp.where(is_small, largest, 0.0), ptx.WARP) == 0)
    lax.fori_loop(jnp.int32(0), pieces, multiply, None)
