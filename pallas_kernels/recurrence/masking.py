"""A thread's sequences and units, and which of their steps are real."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.timeline import Step, Timeline


class Lengths(NamedTuple):
    """The length of each sequence, and of each team's longest. Without the latter, a team runs every step."""

    each: Ref
    longest: Ref | None

    @classmethod
    def of(cls, layer: Layer, lengths: Int[Array, "ensemble batch"] | None) -> "Lengths | None":
        if lengths is None:
            return None
        sequences = layer.geometry.sequences
        padded = jnp.pad(lengths, ((0, 0), (0, -layer.batch % sequences)))
        return cls(lengths, padded.reshape(layer.ensemble, -1, sequences).max(axis=2))


def team_steps(coords: Coordinates, lengths: Lengths | None) -> Step:
    """The steps of the team's longest sequence."""
    if lengths is None or lengths.longest is None:
        return jnp.int32(coords.layer.steps)
    return lengths.longest[coords.member, coords.part]


class ThreadTimeline(Timeline):
    """The steps of one of the team's sequences."""

    def __init__(self, coords: Coordinates, lengths: Lengths | None, in_team: Lanes) -> None:
        layer = coords.layer
        self.sequence = sequence = coords.part * layer.geometry.sequences + in_team
        self.coords, self._ragged, self.exists = coords, lengths is not None, sequence < layer.batch
        if coords.chosen is not None:
            self.exists &= (coords.chosen >> in_team) & 1 != 0
        length: Any = layer.steps
        if lengths is not None:
            (length,) = ptx.load(lengths.each, coords.member, sequence, when=self.exists)
        super().__init__(layer, coords.member, coords.direction, sequence, length, self.exists)

    def locate(self, step: Step) -> tuple[Lanes, Lanes]:
        """A step's row, and whether the sequence has that step."""
        return self.row(step), self.live(step)

    def output_row(self, step: Step) -> Lanes:
        return super().output_row(step) if self._ragged else self.row(step)

    def time(self, step: Step) -> Step:
        if self._ragged:
            return super().time(step)
        return self._reverse * (self.coords.layer.steps - 1) + step * (1 - 2 * self._reverse)

    def if_live(self, step: Step, value: Lanes, otherwise: Lanes | float) -> Lanes:
        """Selects, and never multiplies, so that a NaN in the padding goes nowhere."""
        return jnp.where(self.live(step), value, otherwise) if self._ragged else value


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """A thread's `width` adjacent units in one sequence. Of the replicas that compute them, one `stores`."""

    timeline: ThreadTimeline
    unit: ptx.Offset
    width: int = 1
    stores: Lanes | bool = True

    @property
    def layer(self) -> Layer:
        return self.timeline.coords.layer

    @property
    def exists(self) -> Lanes:
        return self._and_is_real(self.timeline.exists)

    @property
    def owned(self) -> Lanes:
        return self.exists & self.stores

    @property
    def stored(self) -> Lanes:
        """`owned`, and also true of the units that fill up the layer's last group."""
        stored, owned = self.layer.stored_hidden, self.timeline.exists & self.stores
        return owned & (self.unit.base < stored - self.unit.offset) if stored < self.layer.geometry.hidden else owned

    @property
    def real(self) -> Lanes | None:
        """Whether the first unit is one of the layer's, if the team has others that fill it up."""
        padded = self.layer.hidden < self.layer.geometry.hidden
        return jnp.less(self.unit.base, self.layer.hidden - self.unit.offset) if padded else None

    def _and_is_real(self, condition: Lanes) -> Lanes:
        return condition if (real := self.real) is None else condition & real

    def column(self, hidden: int, each: int = 1) -> ptx.Offset:
        """The first unit's column in a matrix that has `hidden` units for each direction, and `each` for a unit."""
        return ptx.Offset(each * (self.timeline.coords.direction * hidden + self.unit.base), each * self.unit.offset)

    def locate(self, step: Step) -> tuple[Lanes, Lanes]:
        """A step's row, and whether the first unit has that step."""
        return self.timeline.row(step), self._and_is_real(self.timeline.live(step))

    def units(self) -> list["Track"]:
        return [dataclasses.replace(self, unit=self.unit.plus(n), width=1) for n in range(self.width)]

    def accesses(self) -> list["Track"]:
        """One access to a caller's array serves all units, unless an odd hidden size spoils their alignment."""
        return self.units() if self.layer.hidden % self.width else [self]

    def store_step(self, matrix: Ref, step: Step, values: Sequence[Lanes]) -> None:
        """Into a caller's array with a row for each step."""
        for n, part in enumerate(self.accesses()):
            row, column = self.timeline.output_row(step), part.column(self.layer.hidden)
            ptx.store_floats(matrix, row, column, values[n : n + part.width], part.owned)

    def load_carry(self, matrix: Ref) -> list[Lanes]:
        return [ptx.load(matrix, self.timeline.carry_row, each.unit, when=each.exists)[0] for each in self.units()]

    def store_carry(self, matrix: Ref, values: Sequence[Lanes]) -> None:
        for each, value in zip(self.units(), values, strict=True):
            ptx.store(matrix, self.timeline.carry_row, each.unit, [value], each.owned)


def last_h_is_in_output(layer: Layer, ragged: bool, dtype: DTypeLike) -> bool:
    """Whether the output stands in for the final h, which would wait in registers until the longest sequence ends.

    A cell with no other state has those registers to spare.
    """
    cell = layer.options.cell
    only_stored = cell.states > 1 and cell.outputs[0] == cell.states - 1 and not cell.reads_h
    return ragged and only_stored and dtype == jnp.float32


def unless_padding(unit: Track, value: Lanes) -> Lanes:
    """Zero for a unit that only fills up the team, whose zero weights would make NaN of an infinity."""
    return value if (real := unit.real) is None else jnp.where(real, value, 0.0)


def unless_reset(reset: Lanes | None, value: Lanes) -> Lanes:
    """Zero where a boundary is flagged."""
    return value if reset is None else jnp.where(reset != 0, 0.0, value)
