"""Which step each row of the gradients' operands holds, which h it started from, and its scales.

A product needs one scale along its contraction. For the input's gradient that is a row of cotangents, so
their groups are brought to the row's scale. The weights' gradient sums over the rows, so what a step read
is multiplied by that scale, relative to the largest row's.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import scaling
from pallas_kernels.layer import Layer
from pallas_kernels.timeline import every_step

NOWHERE = -1
ONE_SCALE = scaling.fixed_scale(1.0)  # of the column of ones, which gives the bias's gradient


class History(NamedTuple):
    """What a layer's steps read, and the masks that say which."""

    x: Float[Array, "ensemble _ _ input"]
    x_inv_scale: Float[Array, "ensemble _ _"]
    y: Float[Array, "ensemble _ _ output"]
    h0: Float[Array, "ensemble directions batch hidden"] | None
    lengths: Int[Array, "ensemble batch"] | None
    resets: Bool[Array, "ensemble _ _"] | None


class RowTable(NamedTuple):
    """For each row of the operands: where its step lies, if anywhere, and the factors for its parts.

    `previous` is, for each direction, the row of the output that the step started from. Rows of the
    initial h count downwards from `NOWHERE - 1`.
    """

    source: Int[Array, "rows 1"]
    previous: Int[Array, "rows directions"]
    dz_scale: Float[Array, "rows 1"]
    x_scale: Float[Array, "rows 1"]
    one_scale: Float[Array, "rows 1"]
    h_scale: Float[Array, "rows 1"]


class InverseScales(NamedTuple):
    """Those of the cotangents' rows and their largest, and on top of that those of the input and of h."""

    rows: Float[Array, "sets rows"]
    top: Float[Array, "sets 1"]
    x: Float[Array, "sets 1"]
    h: Float[Array, "sets 1"]


@dataclasses.dataclass(frozen=True)
class Sets:
    """Each part of each member's batch is a set of rows, padded to `rows`, and cut into `cuts` for its sum."""

    layer: Layer
    parts: int
    rows: int
    cuts: int

    def arrange(self, steps: Array, fill: Any = 0) -> Array:
        """From `[ensemble, _, _, ...]` to `[sets, rows, ...]`."""
        split = steps.reshape(*self._split_shape(), *steps.shape[3:]).swapaxes(1, 2)
        sets = split.reshape(self.layer.ensemble * self.parts, -1, *steps.shape[3:])
        padding = [(0, self.rows - sets.shape[1] if axis == 1 else 0) for axis in range(sets.ndim)]
        return jnp.pad(sets, padding, constant_values=fill)

    def restore(self, sets: Float[Array, "sets rows columns"]) -> Float[Array, "ensemble _ _ columns"]:
        ensemble, outer, parts, inner = self._split_shape()
        split = sets[:, : outer * inner].reshape(ensemble, parts, outer, inner, -1)
        return split.swapaxes(1, 2).reshape(*self.layer.sequence_shape, -1)

    def _split_shape(self) -> tuple[int, int, int, int]:
        layer = self.layer
        outer = layer.steps if layer.options.time_major else 1
        return layer.ensemble, outer, self.parts, layer.batch * layer.steps // (outer * self.parts)


def row_table(
    sets: Sets, history: History, dz_inv_scale: Float[Array, "steps groups"]
) -> tuple[RowTable, InverseScales]:
    """The table for `rescale`, and what undoes its factors."""
    *located, largest_h = _locate(sets.layer, history)
    source, previous = (sets.arrange(each, NOWHERE) for each in located)
    rows = jnp.where(source == NOWHERE, 0.0, sets.arrange(dz_inv_scale.max(axis=1).reshape(sets.layer.sequence_shape)))
    rows = jnp.maximum(rows, scaling.SMALLEST)
    top = rows.max(axis=1, keepdims=True)
    relative = jnp.where(source == NOWHERE, 0.0, rows / top)

    def shared(inv_scales: Array, least: float) -> Array:
        """An infinity's products are not finite at any scale, so it leaves that to the others."""
        finite = sets.arrange(jnp.where(inv_scales < scaling.INFINITE, inv_scales, 0.0))
        return (relative * finite).max(axis=1, keepdims=True, initial=least)

    x = shared(history.x_inv_scale, scaling.SMALLEST)
    fixed = 1 / scaling.fixed_scale(sets.layer.options.cell.h_bound)
    h = jnp.full_like(top, fixed) if largest_h is None else shared(scaling.scales(largest_h)[1], fixed)
    columns = source, previous, 1.0 / rows, relative / x, relative * ONE_SCALE, relative / h
    return RowTable(*(each.reshape(source.size, -1) for each in columns)), InverseScales(rows, top, x, h)


def _locate(
    layer: Layer, history: History
) -> tuple[Int[Array, "ensemble _ _"], Int[Array, "ensemble _ _ directions"], Float[Array, "ensemble _ _"] | None]:
    """`RowTable.source` and `RowTable.previous`, and with an initial h a bound on the h that each step started from."""
    timeline, step = every_step(layer, history.lengths)

    def linked(step: Array) -> Array:
        if history.resets is None:
            return timeline.live(step)
        row, flagged = timeline.locate_reset(step)
        return timeline.live(step) & ~(flagged & history.resets.ravel().take(row, mode="clip"))

    carry_row = timeline.carry_row
    previous = jnp.where(step > 0, timeline.row(step - 1), NOWHERE if history.h0 is None else NOWHERE - 1 - carry_row)
    largest_h, cell = None, layer.options.cell
    if history.h0 is not None:
        lasts = linked(jnp.zeros_like(step)) & ((step == 0) | (cell.states == 1))
        largest = jnp.abs(history.h0).max(axis=3).ravel().take(carry_row, mode="clip")
        largest_h = jnp.where(lasts, largest, 0.0).max(axis=3, initial=cell.h_bound)
    source = jnp.where(timeline.live(step), timeline.row(step), NOWHERE)[..., 0]
    return source, jnp.where(linked(step), previous, NOWHERE), largest_h
