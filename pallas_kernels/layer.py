"""A layer's arguments and sizes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.cells import LSTM, Cell
from pallas_kernels.device import Device
from pallas_kernels.geometry import Geometry, whole_groups

type Carry = tuple[Float[Array, "ensemble directions batch hidden"], ...]
"""The cell's states, with h last."""


class Weights(NamedTuple):
    """Blocks of `hidden` rows, in the cell's order. `extra` has what else the cell takes for each unit."""

    w: Float[Array, "*ensemble directions rows input"]
    r: Float[Array, "*ensemble directions rows hidden"]
    b: Float[Array, "*ensemble directions rows"]
    extra: Float[Array, "*ensemble directions extra"] | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a layer. `reverse` has an entry for each direction."""

    reverse: tuple[bool, ...]
    time_major: bool
    highest: bool
    device: Device
    cell: Cell = dataclasses.field(default_factory=LSTM)

    @property
    def terms(self) -> int:
        """The float16 terms of an operand."""
        return 2 if self.highest else 1

    @property
    def stores_float16(self) -> bool:
        """Whether gates may wait in device memory as float16."""
        return self.cell.saturates and not self.highest


@dataclasses.dataclass(frozen=True)
class Layer:
    """The sizes of one pass. Each member of the ensemble has its own weights and its own batch."""

    ensemble: int
    batch: int
    steps: int
    hidden: int
    options: Options
    geometry: Geometry

    @property
    def directions(self) -> int:
        return len(self.options.reverse)

    @property
    def stored_hidden(self) -> int:
        """The hidden size in arrays that only the kernels read."""
        return whole_groups(self.hidden)

    @property
    def teams(self) -> int:
        return self.ensemble * self.directions * self.geometry.teams(self.batch)

    @property
    def time_axis(self) -> int:
        """In `sequence_shape`."""
        return 1 if self.options.time_major else 2

    @property
    def sequence_shape(self) -> tuple[int, int, int]:
        """The leading axes of an array with a row for each step of each sequence."""
        return (
            (self.ensemble, self.steps, self.batch)
            if self.options.time_major
            else (self.ensemble, self.batch, self.steps)
        )

    @property
    def carry_shape(self) -> tuple[int, int, int, int]:
        return self.ensemble, self.directions, self.batch, self.hidden

    def per_step(self, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each step, and `columns` for each direction."""
        return jax.ShapeDtypeStruct((self.ensemble * self.batch * self.steps, self.directions * columns), dtype)

    def per_sequence(self) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each direction of each sequence."""
        return jax.ShapeDtypeStruct((self.ensemble * self.directions * self.batch, self.hidden), jnp.float32)

    def pad_weights(self, r: Float[Array, "ensemble directions rows hidden"]) -> Float[Array, "sets blocks _ _"]:
        """Each block of the recurrent weights, with zeros for the units that fill up the team."""
        extra = (0, self.geometry.hidden - self.hidden)
        blocks = r.reshape(self.ensemble * self.directions, -1, self.hidden, self.hidden)
        return jnp.pad(blocks, ((0, 0), (0, 0), extra, extra))
