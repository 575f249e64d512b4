"""The operands of the gradients' products, as the recurrences left them, and their scales."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.ptx import Lanes
from pallas_kernels.timeline import every_step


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
    """The terms of what each step read. A row of zeros, as in the padding, has an inverse scale of zero."""

    x: Sequence[Float[Array, "ensemble _ _ stored"]]
    x_inv_scale: Float[Array, "ensemble _ _"]
    h: Sequence[Float[Array, "ensemble _ _ units"]]
    h_inv_scale: Float[Array, "ensemble _ _ directions"]

    def inv_scales(self, layer: Layer, arguments: Arguments) -> Float[Array, "ensemble _ _ operands"]:
        """Those of x and of each direction's h. They are zero where a step's operand counts for nothing.

        Behind a reset, h is the one that was dropped. An infinity must not set the scale of a sum either.
        """
        h = self.h_inv_scale
        if arguments.resets is not None:
            timeline, step = every_step(layer, arguments.lengths)
            row, flagged = timeline.locate_reset(step)
            h = jnp.where(flagged & arguments.resets.ravel().take(row, mode="clip"), 0.0, h)
        stacked = jnp.concatenate([self.x_inv_scale[..., None], h], axis=3)
        return jnp.where(stacked < scaling.INFINITE, stacked, 0.0)
