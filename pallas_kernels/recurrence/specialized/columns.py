"""The order of a block's rows of weights, in which a thread that runs the cell finds its two units side by side."""

from pallas_kernels.indexing import divide
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.bulk.layout import BackwardColumns, ForwardColumns, Place
from pallas_kernels.scaling import HEADROOM


def _even_units_first(place: Place) -> Place:
    return place._replace(column=2 * (place.column & 3) + (place.column >> 2))


class ForwardRows(ForwardColumns):
    def read(self, r: Ref, place: Place, fragment: Lanes) -> list[Lanes]:
        return super().read(r, _even_units_first(place), fragment)


class BackwardRows(BackwardColumns):
    """By the block that owns them, and then by group. Adjacent blocks have the same cut."""

    def read(self, r: Ref, place: Place, fragment: Lanes) -> list[Lanes]:
        return super().read(r, _even_units_first(place), fragment)

    def locate(self, place: Place) -> tuple[Lanes, Lanes, Lanes]:
        pools = self.layer.geometry.blocks // self.cuts
        (cut, pool), (owner, group) = divide(place.block, pools), divide(place.accumulator, self.sender_groups)
        return cut, owner * pools + pool, group

    def factor(self, place: Place) -> float:
        return HEADROOM
