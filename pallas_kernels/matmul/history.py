"""The operands of the gradients' products, as the recurrences left them, and their scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import scaling
from pallas_kernels.cells import GATES
from pallas_kernels.geometry import GROUP
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes
from pallas_kernels.timeline import every_step

GROUP_COLUMNS = GATES * GROUP


class Cotangents(NamedTuple):
    """Those of the gates, with zeros in the padding. Each group of units has a scale of its own at each step.

    The scales are powers of two, so bfloat16 holds them.
    A group's columns go by pairs of units, then by gate, and then by unit.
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


class History(NamedTuple):
    """What a layer's steps read, and all that decides h's scale."""

    operands: StepOperands
    h0: Float[Array, "ensemble directions batch hidden"] | None
    lengths: Int[Array, "ensemble batch"] | None
    resets: Bool[Array, "ensemble _ _"] | None

    def inv_scales(self, layer: Layer) -> Float[Array, "ensemble _ _ operands"]:
        """Those of x and of each direction's h. They are zero where a step's operand counts for nothing.

        An infinity's products are not finite at any scale, so it leaves the scale to the others.
        """
        stacked = jnp.concatenate([self.operands.x_inv_scale[..., None], self._h_inv_scales(layer)], axis=3)
        return jnp.where(stacked < scaling.INFINITE, stacked, 0.0)

    def _h_inv_scales(self, layer: Layer) -> Float[Array, "ensemble _ _ directions"]:
        """As `HScales` gave them."""
        (timeline, step), cell = every_step(layer, self.lengths), layer.options.cell
        reset = jnp.zeros(step.shape, bool)
        if self.resets is not None:
            row, flagged = timeline.locate_reset(step)
            reset = flagged & self.resets.ravel().take(row, mode="clip")
        inv_scales: Any = jnp.float32(1 / scaling.fixed_scale(cell.h_bound))
        if self.h0 is not None:
            largest = jnp.abs(self.h0).max(axis=3, initial=cell.h_bound).swapaxes(1, 2)
            first_reset = jnp.where(reset, step, layer.steps).min(axis=layer.time_axis, keepdims=True)
            lasts = step < (1 if cell.states > 1 else first_reset)
            inv_scales = jnp.where(lasts, jnp.expand_dims(scaling.scales(largest)[1], layer.time_axis), inv_scales)
        return jnp.where(timeline.live(step) & ~reset, inv_scales, 0.0)
