"""A thread's unit and sequence."""

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import Lanes
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline, Track
from pallas_kernels.rounds.geometry import HALF_TILE, RoundsGeometry


class Place:
    """In an `mma`, the thread's row is its unit and its pair of columns its sequence.

    Attributes:
        group: The warp's, among the team's.
        stores: Whether the warp does, unless all do. The others compute a copy, or only padding.
    """

    def __init__(self, coords: Coordinates, lengths: Lengths | None) -> None:
        geometry = coords.layer.geometry
        assert isinstance(geometry, RoundsGeometry)
        self.coords, self.geometry = coords, geometry
        self.group_in_block, self.slice = divide(coords.warp, geometry.slices)
        self.copy, self.tile = divide(self.slice, geometry.tiles)
        self.group = coords.block * (geometry.units // GROUP) + self.group_in_block
        self.unit = self.group * GROUP + coords.row

        self.stores: Lanes | None = None
        if geometry.copies > 1 or geometry.hidden > geometry.contraction:
            self.stores = (self.copy == 0) & (self.group < geometry.groups)
        timeline = ThreadTimeline(coords, lengths, self.tile * HALF_TILE + coords.pair)
        self.track = Track(timeline, ptx.Offset(self.unit, 0), stores=True if self.stores is None else self.stores)

    def stores_if(self, condition: Lanes) -> Lanes:
        return condition if self.stores is None else condition & self.stores
