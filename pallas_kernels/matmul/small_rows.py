"""Gives small rows of h a scale of their own, once the recurrence has saved them with its fixed one.

A weight's gradient takes the scale of its largest term, and knows a term's size only by the scales of its factors. A
row that is far below its scale, or zero, would push out the terms that count.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.operands import PIECE, Operand, load_piece, operand_type
from pallas_kernels.matmul.rows import Row, RowJob, for_each_step
from pallas_kernels.ptx import Lanes, splat

_LANES = 4  # that share a row
# As float16. A row that shows such an element in its first bytes is left alone, as those of freshly drawn layers are.
_LARGE_ENOUGH = 2.0**5


class Rows(NamedTuple):
    """Past the `width`, a row holds garbage."""

    terms: Sequence[Float[Array, "rows stored"]]
    width: int


def rescale(layer: Layer, matrices: Sequence[Rows]) -> list[Operand]:
    """In place, and in one launch. The inverse scales are the further ones: one if unchanged, and zero for zeros."""
    counts = [len(each.terms[0]) for each in matrices]
    jobs = [
        RowJob(bind(_rescale_row, n, each.width), counts[n] // layer.steps, _LANES) for n, each in enumerate(matrices)
    ]
    results = [
        operand_type(count, 1, 1)._replace(terms=each.terms) for each, count in zip(matrices, counts, strict=True)
    ]
    return for_each_step(layer, jobs, "lstm_small_rows", (), results)


def _rescale_row(number: int, width: int, _layer: Layer, _: Any, results: Sequence[Operand], own: Row) -> None:
    out, (row, exists, lane, _), pieces = results[number], own, jnp.int32(pl.cdiv(width, _LANES * PIECE))

    def column(piece: Any) -> Lanes:
        return (piece * _LANES + lane) * PIECE

    def size(piece: Any, when: Lanes) -> Lanes:
        values = load_piece(out.terms[0], row, column(piece), when, read_only=False)
        if width % PIECE:
            values = [jnp.where(column(piece) < width - n, each, 0.0) for n, each in enumerate(values)]
        return ptx.largest(values)

    def read_on(piece: Any, largest: Lanes) -> Lanes:
        return ptx.largest([largest, size(piece, may_be_small)])

    def multiply(scale: Lanes, is_small: Lanes, piece: Any, _: None) -> None:
        when = is_small & (column(piece) < width)
        for term in out.terms:
            values = load_piece(term, row, column(piece), when, read_only=False)
            ptx.store(term, row, column(piece), ptx.pack(values, scales=[scale]), when)

    first = scaling.largest_among(size(0, exists), _LANES)
    may_be_small = exists & (first < _LARGE_ENOUGH)
    ptx.store(out.inv_scale, row, 0, [splat(1, jnp.float32)], exists & (lane == 0))

    @pl.when(ptx.in_any_lane(may_be_small))
    def _rescale() -> None:
        largest = scaling.largest_among(lax.fori_loop(jnp.int32(1), pieces, read_on, first), _LANES)
        (scale, inv_scale), is_small = scaling.scales(largest), largest < _LARGE_ENOUGH
        ptx.store(out.inv_scale, row, 0, [inv_scale], exists & is_small & (lane == 0))
        lax.fori_loop(jnp.int32(0), pieces, functools.partial(multiply, scale, is_small & (largest > 0)), None)
