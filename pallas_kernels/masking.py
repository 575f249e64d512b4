"""Where each step of a sequence lies in memory, given its length, its direction and its resets.

Every sequence counts its own steps. Step 0 of the reverse direction is the last real element, so all
sequences of a team start together, and those that end early idle in their padding.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels import ptx
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.team import Layer, Place

type Step = Int[Array, ""]


def operands(
    layer: Layer, lengths: Int[Array, "members batch"] | None, resets: Bool[Array, "members _ _"] | None
) -> dict[str, Array]:
    """The kernel's inputs for the masks that are given."""
    inputs = {}
    if lengths is not None:
        geometry = layer.geometry
        padded = jnp.pad(lengths, ((0, 0), (0, -layer.batch % geometry.sequences)))
        inputs["lengths"] = lengths
        inputs["longest"] = padded.reshape(layer.members, -1, geometry.sequences).max(axis=2)
    if resets is not None:
        inputs["resets"] = resets.reshape(-1, 1).astype(jnp.int32)
    return inputs


def team_steps(place: Place, refs: Mapping[str, Ref]) -> Step:
    """The steps of the team's longest sequence."""
    return refs["longest"][place.member, place.part] if "lengths" in refs else jnp.int32(place.layer.steps)


def fill_padding(place: Place, refs: Mapping[str, Ref], fill: Callable[[Step], None]) -> None:
    """Calls `fill` for the steps past the team's longest sequence."""
    if "lengths" in refs:
        lax.fori_loop(team_steps(place, refs), jnp.int32(place.layer.steps), lambda step, _: fill(step), None)


class Timeline:
    """The steps of one of the team's sequences."""

    def __init__(self, place: Place, refs: Mapping[str, Ref], in_team: Lanes) -> None:
        layer = place.layer
        sequence = place.part * layer.geometry.sequences + in_team
        self.place, self.ragged, self.exists = place, "lengths" in refs, sequence < layer.batch
        self.carry_row = place.weight_set * layer.batch + sequence
        length: Any = layer.steps
        if self.ragged:
            (length,) = ptx.load(refs["lengths"], place.member, sequence, when=self.exists)
        self._live_steps = jnp.where(self.exists, length, 0).astype(jnp.uint32)

        self._stride, spacing = (layer.batch, 1) if layer.options.time_major else (1, layer.steps)
        self._first = place.member * (layer.batch * layer.steps) + sequence * spacing
        first, last = (jnp.int32(layer.options.reverse[direction]) for direction in (0, -1))
        self._reverse = jnp.where(place.direction == 0, first, last)
        self._start = self._first + self._reverse * ((length - 1) * self._stride)
        self._delta = (1 - 2 * self._reverse) * self._stride

    def live(self, step: Step) -> Lanes:
        """Whether the sequence has this step, which may be negative."""
        return step.astype(jnp.uint32) < self._live_steps

    def row(self, step: Step) -> Lanes:
        """The matrix row of a live step."""
        return self._start + step * self._delta

    def output_row(self, step: Step) -> Lanes:
        """The row of a live step, and after the last the rows of the padding."""
        return self.if_live(step, self.row(step), self._first + step * self._stride)

    def if_live(self, step: Step, value: Lanes, otherwise: Lanes | float) -> Lanes:
        """Selects, and never multiplies, so that a NaN in the padding goes nowhere."""
        return jnp.where(self.live(step), value, otherwise) if self.ragged else value

    def locate_reset(self, step: Step) -> tuple[Lanes, Lanes]:
        """The flag of a boundary just before the step. In reverse, it stands on the step before."""
        return self.row(step - self._reverse), self.live(step) & (step >= self._reverse)


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """A thread's cells in one sequence: `width` adjacent units. Of the twins that compute them, one `stores`."""

    timeline: Timeline
    unit: ptx.Near
    width: int = 1
    stores: Lanes | bool = True

    @property
    def layer(self) -> Layer:
        return self.timeline.place.layer

    @property
    def exists(self) -> Lanes:
        return self._and_is_real(self.timeline.exists)

    @property
    def owned(self) -> Lanes:
        return self.exists & self.stores

    def _and_is_real(self, condition: Lanes) -> Lanes:
        padded = self.layer.hidden < self.layer.geometry.hidden
        return condition & (self.unit.column < self.layer.hidden - self.unit.distance) if padded else condition

    def column(self, hidden: int, each: int = 1) -> ptx.Near:
        """The first unit's column in a matrix that has `hidden` units for each direction, and `each` for a unit."""
        return ptx.Near(each * (self.timeline.place.direction * hidden + self.unit.column), each * self.unit.distance)

    def locate(self, step: Step) -> tuple[Lanes, Lanes]:
        """A step's row, and whether the first cell has that step."""
        return self.timeline.row(step), self._and_is_real(self.timeline.live(step))

    def cells(self) -> list["Track"]:
        return [dataclasses.replace(self, unit=self.unit.plus(n), width=1) for n in range(self.width)]

    def accesses(self) -> list["Track"]:
        """One access to a caller's array serves all cells, unless an odd hidden size spoils their alignment."""
        return self.cells() if self.layer.hidden % self.width else [self]

    def load_carry(self, matrix: Ref) -> list[Lanes]:
        return [ptx.load(matrix, self.timeline.carry_row, cell.unit, when=cell.exists)[0] for cell in self.cells()]

    def store_carry(self, matrix: Ref, values: Sequence[Lanes]) -> None:
        for cell, value in zip(self.cells(), values, strict=True):
            ptx.store(matrix, self.timeline.carry_row, cell.unit, [value], cell.owned)


def unless_reset(reset: Lanes | None, value: Lanes) -> Lanes:
    """Zero where a boundary is flagged."""
    return value if reset is None else jnp.where(reset != 0, 0.0, value)
