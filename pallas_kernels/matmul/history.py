"""The operands of the gradients' products, as the recurrences left them, and their scales."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul.operands import PIECE, RowJob, for_each_row, load_piece
from pallas_kernels.ptx import Lanes
from pallas_kernels.timeline import every_step

_LANES = 4  # that share a row


class Cotangents(NamedTuple):
    """Those of the gates, with zeros in the padding. Each group of units has a scale of its own at each step.

    The scales are powers of two, so bfloat16 holds them.
    A group's columns go by pairs of units, then by slot, and then by unit.
    """

    terms: Sequence[Float[Array, "steps columns"]]
    inv_scales: Float[Array, "ensemble groups rows"]


def for_boxes(inv_scales: Float[Array, "*matrices rows steps"]) -> Float[Array, "stack rows padded"]:
    """As the matrices of a `Box`, whose rows must be whole chunks of 16 bytes."""
    stack = inv_scales.astype(jnp.bfloat16).reshape(-1, *inv_scales.shape[-2:])
    return jnp.pad(stack, ((0, 0), (0, 0), (0, -stack.shape[2] % 8)))


def exponents(word: Lanes) -> list[Lanes]:
    """Those of a box's two powers of two."""
    return [scaling.exponent(lax.bitcast_convert_type(each, jnp.float32)) for each in (word << 16, word)]


class StepOperands(NamedTuple):
    """The terms of what each step read, with zeros in the padding. Behind a reset, h is the one that was dropped."""

    x: Sequence[Float[Array, "ensemble _ _ stored"]]
    x_inv_scale: Float[Array, "ensemble _ _"]
    h: Sequence[Float[Array, "ensemble _ _ units"]]
    h_inv_scale: Float[Array, "ensemble _ _ directions"]

    def inv_scales(self, layer: Layer, arguments: Arguments) -> Float[Array, "ensemble _ _ operands"]:
        """Those of x and of each direction's h. They are zero where a step's operand counts for nothing.

        A row of zeros must not set the scale of a sum, and neither must an infinity, whose products are not finite.
        """
        matrices = self.x[0].reshape(-1, self.x[0].shape[3]), self.h[0].reshape(-1, layer.stored_hidden)
        x, counts = (each.reshape(*layer.sequence_shape, -1) != 0 for each in _sizes(matrices, (None, layer.hidden)))
        if arguments.resets is not None:
            timeline, step = every_step(layer, arguments.lengths)
            row, flagged = timeline.locate_reset(step)
            counts &= ~(flagged & arguments.resets.ravel().take(row, mode="clip"))
        stacked = jnp.concatenate(
            [jnp.where(x, self.x_inv_scale[..., None], 0.0), jnp.where(counts, self.h_inv_scale, 0.0)], axis=3
        )
        return jnp.where(stacked < scaling.INFINITE, stacked, 0.0)


def _sizes(matrices: Sequence[Float[Array, "rows _"]], widths: Sequence[int | None]) -> list[Float[Array, "rows 1"]]:
    """A size for each row that is zero only if the row is, up to its width. Most show that in their first bytes."""

    def measure(number: int, refs: Any, out: Any, row: Lanes, lane: Lanes) -> None:
        matrix, width, span = refs[number], widths[number] or refs[number].shape[1], _LANES * PIECE
        exists = row < matrix.shape[0]

        def read(piece: Any, when: Lanes) -> list[Lanes]:
            start = piece * span + lane * PIECE
            values = load_piece(matrix, row, start, when)
            return (
                [jnp.where(start < width - n, each, 0.0) for n, each in enumerate(values)] if width % PIECE else values
            )

        def read_on(piece: Any, largest: Lanes) -> Lanes:
            return ptx.largest([largest, *read(piece, exists & (first == 0))])

        first = scaling.largest_among(ptx.largest(read(0, exists)), _LANES)
        largest = lax.fori_loop(jnp.int32(1), jnp.int32(pl.cdiv(width, span)), read_on, first)
        ptx.store(out[number], row, 0, [scaling.largest_among(largest, _LANES)], exists & (lane == 0))

    jobs = [RowJob(functools.partial(measure, n), len(each), _LANES) for n, each in enumerate(matrices)]
    out_type: Any = [jax.ShapeDtypeStruct((len(each), 1), jnp.float32) for each in matrices]
    return for_each_row(jobs, "lstm_zero_rows", matrices, out_type)
