"""A warp's share of a team whose weights are in registers."""

import jax.numpy as jnp

from pallas_kernels.geometry import BATCH_TILE, GROUP, RegisterGeometry
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.coordinates import Coordinates


class Warp:
    """The warp's group of units, and its slice of the contraction."""

    def __init__(self, coords: Coordinates) -> None:
        assert isinstance(coords.layer.geometry, RegisterGeometry)
        self.coords, self.geometry = coords, coords.layer.geometry
        self.slice, self.group = divide(coords.warp, self.geometry.groups)
        if self.geometry.slices == 1:  # the assembler cannot tell, and would spend registers on it
            self.slice, self.group = splat(0, jnp.int32), coords.warp
        self.first_unit = coords.block * self.geometry.units + self.group * GROUP

    def sequence(self, microbatch: int, in_tile: Lanes) -> Lanes:
        """The team's number for the sequence in a column of a microbatch."""
        column = microbatch * BATCH_TILE + in_tile
        return column if self.geometry.thread_sequences == 2 else column >> 1

    def weight_row(self, weights: Ref, unit: Lanes) -> Lanes:
        """A unit's row in the first block of the team's weights."""
        layer = self.coords.layer
        return self.coords.weight_set * (weights.shape[0] // (layer.ensemble * layer.directions)) + unit
