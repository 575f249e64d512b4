"""What a layer on the kernels reads and writes, whatever its cell."""

import dataclasses
from typing import Any, NamedTuple

from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

import pallas_kernels
from jax_lstm._transforms.axes import SUMMED, Groups, RowAxes
from jax_lstm._transforms.bits import Bits
from pallas_kernels import Arguments, Operands

type States = tuple[Float[Array, "*ensemble directions batch hidden"], ...]
"""A layer's carry, with h last."""
type Outputs = tuple[States, tuple[Float[Array, "*ensemble batch time output"], ...]]
type Handover = PyTree[Bits] | None
"""An output as the next layer's kernels read it. It is held as integers, so that derivatives go by the output."""
type Tape = pallas_kernels.Saved | None
"""What the forward pass leaves for the backward pass. Its rows lie as the input's do."""


class Inputs(NamedTuple):
    """A layer's arguments, and its `Neighbours` in a stack."""

    arguments: Arguments
    handed: Handover = None
    next_w: Bits | None = None


@dataclasses.dataclass(frozen=True)
class Launch:
    """All that is static about a layer on the kernels.

    A `portable` one takes the scan wherever the kernels cannot serve, and a `single_step` does for all derivatives.
    `groups` counts the axes of its ensemble and of its batch.
    """

    options: pallas_kernels.Options
    out_dtype: DTypeLike
    portable: bool
    single_step: bool = False
    groups: Groups = dataclasses.field(default_factory=Groups)

    @property
    def unmapped(self) -> "Launch":
        return dataclasses.replace(self, groups=Groups())

    @property
    def row_axis(self) -> int:
        return 1 if self.options.time_major else 0

    @property
    def argument_axes(self) -> RowAxes:
        return self._axes(None, 0, self.row_axis)

    @property
    def input_axes(self) -> RowAxes:
        return Inputs(self.argument_axes, self.row_axis, None)

    @property
    def output_axes(self) -> RowAxes:
        return 1, self.row_axis

    @property
    def gradient_axes(self) -> RowAxes:
        return self._axes(SUMMED, None, None)

    def _axes(self, weights: int | None, lengths: int | None, resets: int | None) -> RowAxes:
        axes: Any = self.row_axis, weights, 1, Operands(weights, 1, self.row_axis, self.row_axis), lengths, resets
        return Arguments(*axes)
