"""What a layer on the kernels reads and writes, whatever its cell."""

import dataclasses
from typing import Any, NamedTuple

from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from jax_lstm._core.config import Config
from jax_lstm._transforms.axes import SUMMED, Groups, RowAxes
from pallas_kernels import Weights

type States = tuple[Float[Array, "*ensemble directions batch hidden"], ...]
"""A layer's carry, with h last."""
type Outputs = tuple[States, Float[Array, "*ensemble batch time output"]]


class Inputs(NamedTuple):
    """What a layer reads. With `time_major`, time and batch change places."""

    x: Float[Array, "*ensemble batch time input"]
    weights: Weights
    carry: States | None
    lengths: Int[Array, "*ensemble batch"] | None
    resets: Bool[Array, "*ensemble batch time"] | None


type Tape = pallas_kernels.Saved | None
"""What the forward pass leaves for the backward pass. Its rows lie as the input's do."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """All that is static about a layer on the kernels.

    A `portable` one takes the scan wherever the kernels cannot serve, and a `single_step` does for all derivatives.
    `groups` counts the axes of its ensemble and of its batch.
    """

    config: Config
    options: pallas_kernels.Options
    out_dtype: DTypeLike
    portable: bool
    handover: pallas_kernels.Handover = dataclasses.field(default_factory=pallas_kernels.Handover)
    single_step: bool = False
    groups: Groups = dataclasses.field(default_factory=Groups)

    @property
    def unmapped(self) -> "Launch":
        return dataclasses.replace(self, groups=Groups())

    @property
    def row_axis(self) -> int:
        return 1 if self.options.time_major else 0

    @property
    def input_axes(self) -> RowAxes:
        axes: Any = (self.row_axis, None, 1, 0, self.row_axis)
        return Inputs(*axes)

    @property
    def output_axes(self) -> RowAxes:
        return 1, self.row_axis

    @property
    def gradient_axes(self) -> RowAxes:
        axes: Any = (self.row_axis, SUMMED, 1, None, None)
        return Inputs(*axes)
