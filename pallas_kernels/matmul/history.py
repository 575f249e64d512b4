"""The operands of the gradients' products, as the recurrences left them, and their scales."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import ROW_BLOCK, front_padding
from pallas_kernels.ptx import Lanes
from pallas_kernels.timeline import every_step


class Cotangents(NamedTuple):
    """Those of the gates, with zeros in the padding. Each group of units has a scale of its own at each step.

    The scales are powers of two, so bfloat16 holds them.
    A group's columns go by pairs of units, then by slot, and then by unit.

    Attributes:
        inv_scales: A row has all of a time's, by member, group and sequence. So one request stores a warp's.
        gate_sizes: The same with a value for each slot, if the cell has its `gates_apart`: the largest of that gate.
    """

    terms: Sequence[Float[Array, "steps columns"]]
    inv_scales: Float[Array, "time scales"]
    gate_sizes: Float[Array, "time sizes"] | None

    @classmethod
    def shapes(cls, layer: Layer) -> "Cotangents":
        cell, scales = layer.options.cell, layer.ensemble * groups_of(layer) * layer.batch
        words: Any = jax.ShapeDtypeStruct((layer.steps, scales + scales % 2), jnp.bfloat16)
        sizes = words.update(shape=(layer.steps, scales * cell.slots)) if cell.gates_apart else None
        term: Any = layer.per_step(cell.slots * layer.stored_hidden, jnp.float16)
        return cls([term] * layer.options.terms, words, sizes)

    def scales_by_rows(self, layer: Layer) -> Float[Array, "ensemble groups rows"]:
        shape = layer.steps, layer.ensemble, groups_of(layer), layer.batch
        by_time = self.inv_scales[:, : math.prod(shape[1:])].reshape(shape)
        # XLA would transpose again for each use.
        return lax.optimization_barrier(lax.collapse(jnp.moveaxis(by_time, 0, layer.time_axis + 1), 2))


def groups_of(layer: Layer) -> int:
    """Those of all directions."""
    return layer.directions * layer.stored_hidden // GROUP


def largest_group(sizes: Float[Array, "outer groups inner"]) -> Float[Array, "outer inner"]:
    """XLA takes a maximum of some arrays in a third of the time of one along a short leading axis."""
    parts = jnp.split(sizes, math.gcd(sizes.shape[1], 8), axis=1)
    return functools.reduce(jnp.maximum, parts).astype(jnp.float32).max(axis=1)


def for_boxes(
    inv_scales: Float[Array, "stack groups steps"], spare: int = ROW_BLOCK // GROUP
) -> Float[Array, "stack rows block"]:
    """As the matrices of a `Box`, whose width must not depend on the length: a block of steps below the last.

    A box may reach so many `spare` rows past the last group.
    """
    (stack, groups, steps), size = inv_scales.shape, ROW_BLOCK
    padding = front_padding(steps), -(-spare // groups) * size
    padded = jnp.pad(inv_scales.astype(jnp.bfloat16), ((0, 0), (0, 0), padding))
    return padded.reshape(stack, groups, -1, size).swapaxes(1, 2).reshape(stack, -1, size)


def box_corner(groups: int, steps: Number | int, group: Number, step: Number) -> tuple[Number, Number]:
    """Where `for_boxes` puts a scale. Rows past the last group hold those of other steps."""
    block, column = divide(step + front_padding(steps), ROW_BLOCK)
    return block * groups + group, column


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


class CutSums(NamedTuple):
    """The weights' gradients, for each direction of each set of each cut.

    Each column of tiles has a share of the biases, with a row for each slot.
    """

    w: Any
    r: Any
    biases: Any
