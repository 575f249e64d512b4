"""The scale of h on its way to the next step's product."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import ptx, scaling
from pallas_kernels.cells import Cell
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.masking import Track


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HScales:
    """The scale of each track's h, carried from step to step.

    The cell's bound fixes it, but for an initial h, which may be of any size. That one lasts for a step, or
    until a reset where h is the state. `inverses` then has an entry for each of the tracks' `sequences`.
    """

    inverses: Sequence[Lanes] | None
    cell: Cell = dataclasses.field(metadata={"static": True})
    sequences: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tracks: Sequence[Track], largest_h: Ref | None) -> "HScales":
        timelines, inverses = list(dict.fromkeys(track.timeline for track in tracks)), None
        if largest_h is not None:
            inverses = [
                scaling.scales(*ptx.load(largest_h, each.carry_row, 0, when=each.exists))[1] for each in timelines
            ]
        return cls(inverses, tracks[0].layer.options.cell, tuple(timelines.index(track.timeline) for track in tracks))

    def inverse(self, track: int) -> Lanes | float:
        return self._fixed_inverse if self.inverses is None else self.inverses[self.sequences[track]]

    def scale(self, track: int) -> Lanes:
        if self.inverses is None:
            return splat(1 / self._fixed_inverse, jnp.float32)
        return scaling.invert(self.inverses[self.sequences[track]])

    def after(self, resets: Sequence[Lanes | None]) -> "HScales":
        """Those of the h that a step gives, from each track's reset."""
        if self.inverses is None:
            return self
        fixed, inverses = splat(self._fixed_inverse, jnp.float32), []
        for sequence, old in enumerate(self.inverses):
            reset = resets[self.sequences.index(sequence)]
            inverses.append(
                fixed if self.cell.states > 1 else old if reset is None else jnp.where(reset != 0, fixed, old)
            )
        return dataclasses.replace(self, inverses=inverses)

    @property
    def _fixed_inverse(self) -> float:
        return 1 / scaling.fixed_scale(self.cell.h_bound)
