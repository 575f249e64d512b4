"""How a step of several rounds is laid over blocks, warps and threads."""

import dataclasses
from typing import Literal

from pallas_kernels.geometry import BATCH_TILE, GROUP, Geometry
from pallas_kernels.ptx import WARP, WARPGROUP

HALF_TILE = BATCH_TILE // 2


@dataclasses.dataclass(frozen=True)
class RoundsGeometry(Geometry):
    """The weights are in registers as float32. A thread computes one unit of one sequence.

    Attributes:
        kind: Where the team meets: in one block's shared memory, in a cluster's, or in device memory.
        contraction: The hidden size, padded so that each slice has two halves of whole loads.
        slices: The warps that share a group of units. Each multiplies a slice of the contraction for all sequences.
        tiles: The team's half tiles. Each slice computes one, and any further slices compute copies.
        terms: Two for float32's precision.
    """

    kind: Literal["block", "cluster", "wide"]
    contraction: int
    warpgroups: int
    slices: int = 1
    tiles: int = 1
    terms: int = 1

    def __post_init__(self) -> None:
        assert self.warps % self.slices == 0 and self.tiles <= self.slices
        assert self.contraction % (4 * GROUP * self.slices) == 0
        assert (self.kind == "block") == (self.blocks == 1)
        assert not self.clustered or (self.hidden == self.contraction and self.blocks % self.copies == 0)

    @property
    def blocks(self) -> int:  # type: ignore[override]
        return -(-self.contraction // self.units)

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def units(self) -> int:
        return GROUP * self.warps // self.slices

    @property
    def sequences(self) -> int:
        return HALF_TILE * self.tiles

    @property
    def clustered(self) -> bool:
        return self.kind == "cluster"

    @property
    def copies(self) -> int:
        """The slices that compute each half tile."""
        return self.slices // self.tiles

    @property
    def slice_units(self) -> int:
        return self.contraction // self.slices

    @property
    def groups(self) -> int:
        """Those of the team that send anything."""
        return self.contraction // GROUP

    def __str__(self) -> str:
        team = {"block": "one block", "cluster": "a cluster of {} blocks", "wide": "a wide team of {} blocks"}
        size = f"of {self.threads} threads for every {self.sequences} sequences"
        return f"{team[self.kind].format(self.blocks)} {size}, in rounds"
