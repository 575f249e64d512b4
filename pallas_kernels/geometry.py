"""How one layer's recurrence is laid over blocks, warps and threads.

A team of blocks serves some sequences from the first step to the last. Each block holds the recurrent
weights of a few groups of eight hidden units, and computes those units.
"""

import dataclasses
import math
from typing import Literal

from pallas_kernels.cell import MOST_GATES
from pallas_kernels.ptx import WARP, WARPGROUP

BATCH_TILE = 8  # sequences: the columns of one `mma`
GROUP = 8  # hidden units: with their gates, the rows of two `mma`s
FRAGMENT = 32  # the contraction length of one load from shared memory
STREAM_STAGES = 3  # of the ring through which a bulk team with `wgmma` streams weights
CUTS = 4  # the blocks that pool their units in a `CutGeometry`


def whole_groups(hidden: int) -> int:
    """The hidden size, padded so that every warp's part of a row is aligned."""
    return -(-hidden // GROUP) * GROUP


class Geometry:
    """A team and its share of the work."""

    blocks: int
    terms: int

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def units(self) -> int:
        """The hidden units of a block."""
        raise NotImplementedError

    @property
    def sequences(self) -> int:
        """The sequences of a team."""
        raise NotImplementedError

    @property
    def clustered(self) -> bool:
        """Whether the team is a cluster, whose blocks the hardware runs together."""
        return False

    @property
    def stalls(self) -> bool:
        """Whether blocks wait for others that may not be running, and so may give up."""
        return self.blocks > 1 and not self.clustered

    @property
    def hidden(self) -> int:
        """The hidden size, padded."""
        return self.units * self.blocks

    def teams(self, batch: int) -> int:
        """The teams for one direction of a batch."""
        return -(-batch // self.sequences)


@dataclasses.dataclass(frozen=True)
class RegisterGeometry(Geometry):
    """The weights are in registers, for the shortest step. A warp has one group of units.

    Attributes:
        kind: Where the team exchanges h: in one block's shared memory, in a cluster's, or in device memory.
        blocks: The blocks of a team.
        warpgroups: The warpgroups of a block.
        slices: The warps that share a group of units, each with a slice of the contraction. All compute them.
        microbatches: Batch tiles that alternate, so that one is multiplied while the other's h travels.
        terms: The float16 terms of an operand: one for TF32's precision, two for float32's.
        thread_sequences: Those of a thread's sums. With one, a batch tile is half empty and the step is shorter.
    """

    kind: Literal["block", "cluster", "wide"]
    blocks: int
    warpgroups: int
    slices: int = 1
    microbatches: int = 1
    terms: int = 1
    thread_sequences: int = 2

    def __post_init__(self) -> None:
        assert (self.kind == "block") == (self.blocks == 1)
        assert self.warps % self.slices == 0
        assert self.blocks % self.slices == 0 and self.hidden % (FRAGMENT * self.slices) == 0

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups

    @property
    def units(self) -> int:
        return GROUP * self.groups

    @property
    def sequences(self) -> int:
        return self.tile_sequences * self.microbatches

    @property
    def tile_sequences(self) -> int:
        return BATCH_TILE * self.thread_sequences // 2

    @property
    def clustered(self) -> bool:
        return self.kind == "cluster"

    @property
    def warps(self) -> int:
        return self.threads // WARP

    @property
    def groups(self) -> int:
        """The groups of units in a block."""
        return self.warps // self.slices

    @property
    def weight_registers(self) -> int:
        """The registers that each thread gives to the weights, at most."""
        return self.terms * MOST_GATES * self.units * self.hidden // (2 * self.threads)

    @property
    def short_of_registers(self) -> bool:
        """Whether the weights take more than a quarter of a thread's registers. Past 256 threads, each has fewer."""
        return self.weight_registers * max(256, self.threads) > 64 * 256

    @property
    def backward_slices(self) -> int:
        """The parts into which a block cuts its gates, so that each warp gets whole 16-row products of dh.

        Sixteen warps have too few registers for the operands of more than a quarter.
        """
        return 4 if self.warps == 16 else 1 if self.hidden % (16 * self.warps) == 0 else 2

    def __str__(self) -> str:
        team = {
            "block": "one block",
            "cluster": f"a cluster of {self.blocks} blocks",
            "wide": f"a wide team of {self.blocks} blocks",
        }[self.kind]
        return f"{team} of {self.threads} threads for every {self.sequences} sequences"


@dataclasses.dataclass(frozen=True)
class BulkGeometry(Geometry):
    """The weights are in shared memory, for the most sequences.

    Attributes:
        warps: A block's sets of two batch tiles, each served by one warp of each slice.
        groups: A block's groups of units.
        slices: With one, a warp computes every group. With more, it multiplies a slice of the contraction for all
            groups and computes one, if one is left. That is the shorter step for few sequences.
        terms: The float16 terms of an operand.
        streamed: The units of the contraction whose weights do not fit, and are read from device memory at every step.
        wgmma: Whether it uses Hopper's product, which reads the weights once for four warps.
    """

    blocks: int
    warps: int
    groups: int
    slices: int = 1
    terms: int = 1
    streamed: int = 0
    wgmma: bool = False

    cuts = 1

    def __post_init__(self) -> None:
        assert self.slices == 1 or (self.groups > 1 and self.slices % self.groups == 0)
        assert self.hidden % self.granule == self.streamed % self.granule == 0
        assert not self.wgmma or (self.slices == self.terms == 1 and self.warps in (4, 8))

    @property
    def granule(self) -> int:
        """The fewest units of the contraction that give every slice whole fragments and whole senders."""
        return math.lcm(FRAGMENT * self.slices, self.units * (CUTS if self.wgmma else self.cuts))

    @property
    def threads(self) -> int:
        return (-(-self.warps * self.slices * WARP // WARPGROUP) + (self.ring_units > 0)) * WARPGROUP

    @property
    def ring_units(self) -> int:
        """Those of the contraction that fill the ring, if there is one. It comes with a further warpgroup."""
        return STREAM_STAGES * self.granule * (self.wgmma and self.streamed > 0)

    @property
    def own_groups(self) -> int:
        """The groups that a warp computes."""
        return self.groups // self.block_senders

    @property
    def block_senders(self) -> int:
        """The warps of a block that compute units of the same sequences."""
        return min(self.slices, self.groups)

    @property
    def senders(self) -> int:
        """Those of the whole team."""
        return self.blocks * self.block_senders

    def sender_fragments(self, slots: int) -> int:
        """The fragments that a sender's cotangents fill, for a cell with so many slots."""
        return -(-self.own_groups * GROUP * slots // FRAGMENT)

    def unit_bytes(self, slots: int = MOST_GATES, backward: bool = False) -> int:
        """A block's weights for one unit of the contraction, at most."""
        values = -(-FRAGMENT * self.sender_fragments(slots) // (GROUP * self.own_groups)) if backward else slots
        return 2 * self.terms * values * self.units

    def partial_words(self, group_accumulators: int) -> int:
        """The shared memory in which the slices add up their sums."""
        return 0 if self.slices == 1 else self.warps * self.slices * self.groups * group_accumulators * WARP * 4

    @property
    def units(self) -> int:
        return GROUP * self.groups

    @property
    def sequences(self) -> int:
        return 2 * BATCH_TILE * self.warps

    def __str__(self) -> str:
        team = f"a bulk team of {self.blocks} blocks of {self.threads} threads for every {self.sequences} sequences"
        team += ", with wgmma" * self.wgmma
        return team + f", which streams {self.streamed / self.hidden:.0%} of the weights" * (self.streamed > 0)


@dataclasses.dataclass(frozen=True)
class CutGeometry(BulkGeometry):
    """A bulk team whose backward pass reads no more than its forward pass, for a second exchange in each step.

    Four blocks pool their units, and each multiplies one cut of the contraction for all of them.
    """

    cuts = CUTS


@dataclasses.dataclass(frozen=True)
class SpecializedGeometry(Geometry):
    """The weights are in one warpgroup's registers and in shared memory, and other warpgroups run the cell.

    Attributes:
        groups: A block's groups of units.
        microbatches: They take turns at the tensor cores. The two warpgroups that run the cell have every other one.
        tiles: The batch tiles of each, up to four. Each has a warp to run its cell.
    """

    blocks: int
    groups: int
    microbatches: int
    tiles: int

    terms = 1
    threads = 4 * WARPGROUP
    wgmma = True

    @property
    def cell_warpgroups(self) -> int:
        return min(2, self.microbatches)

    @property
    def own_microbatches(self) -> int:
        """Those of a thread that runs the cell."""
        return self.microbatches // self.cell_warpgroups

    @property
    def units(self) -> int:
        return GROUP * self.groups

    @property
    def sequences(self) -> int:
        return BATCH_TILE * self.tiles * self.microbatches

    def __str__(self) -> str:
        return f"a warp-specialized team of {self.blocks} blocks for every {self.sequences} sequences"


@dataclasses.dataclass(frozen=True)
class StepwiseGeometry(Geometry):
    """The weights are in device memory, for a layer of any size. A warp has a block's units of one sequence.

    A step is one launch for its product and one for the cell, so no block waits for another.
    """

    blocks: int
    terms: int = 1

    threads = WARPGROUP
    units = 4 * WARP
    sequences = WARPGROUP // WARP

    @property
    def stalls(self) -> bool:
        return False

    def __str__(self) -> str:
        return "two launches for each step, which streams all of the weights"


@dataclasses.dataclass(frozen=True)
class RedoGeometry(Geometry):
    """The weights are in device memory, and products are float32. A warp has one group of units.

    It redoes the sequences that another geometry could not finish. One cluster takes the turns of all the `blocks`.
    """

    blocks: int
    terms: int = 1

    threads = BATCH_TILE * WARP
    units = BATCH_TILE * GROUP
    sequences = BATCH_TILE
