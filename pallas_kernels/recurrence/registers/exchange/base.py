"""What every exchange does, once a step.

The forward pass gathers: every block needs all of h. The backward pass scatters: every block has
partial sums of all of dh, and needs the total for its own units.

Steps alternate between two buffers, and nothing says that a buffer is free. Nothing need: a block sends
for step n + 2 only when it has step n + 1 from every block, and each sent that after reading step n.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, GROUP, RegisterGeometry
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref
from pallas_kernels.recurrence.registers import product
from pallas_kernels.recurrence.registers.product import ROW_WORDS
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step


class Shared(NamedTuple):
    """An exchange's shared memory. Each kind has some of it."""

    partials: Ref = None
    spin_budgets: Ref = None
    buffers: Ref = None
    barriers: Ref = None


def term_words(geometry: RegisterGeometry) -> int:
    """The size of one term of h, which is `[hidden, BATCH_TILE]` float16."""
    return geometry.hidden * ROW_WORDS


def _sources(geometry: RegisterGeometry) -> int:
    return geometry.blocks * geometry.backward_slices


def buffer_words(geometry: RegisterGeometry, backward: bool) -> int:
    """What a block receives at a step: h, or a float32 for each source, sequence and unit."""
    if backward:
        return _sources(geometry) * geometry.units * geometry.tile_sequences
    return geometry.terms * term_words(geometry)


def partial_words(geometry: RegisterGeometry, backward: bool) -> int | None:
    """The shared memory of `Exchange.combine`."""
    return geometry.threads * (2 if backward else 8) if geometry.slices > 1 else None


def totals(values: Sequence[Lanes], count: int) -> list[Lanes]:
    return [product.total(values[n::count]) for n in range(count)]


class Exchange(abc.ABC):
    """What all teams share: where values go, and the sum over the slices of a block."""

    refills_late = False
    """Whether to prefetch after the wait."""

    def __init__(self, warp: Warp, workspace: Ref, shared: Shared) -> None:
        self.warp, self.coords, self.geometry = warp, warp.coords, warp.geometry
        self.workspace, self.shared = workspace, shared
        self._h_index = (warp.first_unit + self.coords.row) * ROW_WORDS + self.coords.pair

    @staticmethod
    @abc.abstractmethod
    def needs(geometry: RegisterGeometry, backward: bool) -> tuple[tuple[int, int] | None, Shared]:
        """A team's rows and words of workspace, and a block's words of shared memory."""

    @abc.abstractmethod
    def share(self, microbatch: int, step: Step, terms: Sequence[Lanes]) -> None:
        """Sends the thread's h, a word for each term, to every block."""

    @abc.abstractmethod
    def gather(self, microbatch: int, step: Step) -> Any:
        """Waits for all of h, and returns where it starts in `buffers`."""

    @abc.abstractmethod
    def scatter(self, microbatch: int, step: Step, source: Lanes, unit: ptx.Offset, sums: Sequence[Lanes]) -> None:
        """Sends the partial sums of `unit` and the next to their block: both for one sequence, then for any other."""

    @abc.abstractmethod
    def collect(self, microbatch: int, step: Step) -> Sequence[Lanes]:
        """Waits for all partial sums, and returns the totals for the thread's two units."""

    @abc.abstractmethod
    def drain(self, microbatch: int, step: Step) -> None:
        """Outlives the last stores into this block."""

    def after_sends(self) -> None:
        """After the last send of a step: keeps the step's other work behind it, where the wait hides it."""
        if self.geometry.clustered:
            ptx.scheduling_barrier()

    def combine(self, sums: Sequence[Lanes]) -> Sequence[Lanes]:
        """The totals of the slices' partial sums. The block must synchronize between two calls."""
        geometry, count = self.geometry, len(sums)
        if geometry.slices == 1:
            return sums
        words = min(VECTOR, pl.next_power_of_2(count))
        chunks = range(0, pl.cdiv(count, words) * geometry.threads * words, geometry.threads * words)
        home, slice_words = self.coords.thread * words, geometry.groups * WARP * words
        ptx.store_shared(self.shared.partials, home, [*sums, *sums][: len(chunks) * words], chunks)  # whole vectors
        ptx.sync_block()
        offsets = [s * slice_words + chunk for s in range(geometry.slices) for chunk in chunks]
        parts = ptx.load_shared(self.shared.partials, home - self.warp.slice * slice_words, offsets, words)
        return totals(parts, len(chunks) * words)[:count]

    def _destination(self, source: Lanes, unit: ptx.Offset) -> tuple[ptx.Offset, ptx.Offset]:
        """The block that owns a pair of units, and the place for its partial sums there."""
        geometry = self.geometry
        (block, first), (blocks, units) = divide(unit.base, geometry.units), divmod(unit.offset, geometry.units)
        index = source * (geometry.units * geometry.tile_sequences) + self._in_tile(first, 2 * self.coords.pair)
        return ptx.Offset(block, blocks), ptx.Offset(index, units * geometry.tile_sequences)

    def _inbox(self) -> tuple[Lanes, range]:
        """The partial sums that the thread's slice adds up: an index, and offsets from it."""
        warp, coords, geometry = self.warp, self.coords, self.geometry
        tile_words = geometry.units * geometry.tile_sequences
        first = warp.slice * tile_words + self._in_tile(warp.group * GROUP + 2 * coords.pair, coords.row)
        return first, range(0, _sources(geometry) * tile_words, geometry.slices * tile_words)

    def _in_tile(self, unit: Lanes, column: Lanes) -> Lanes:
        """The place of a pair of units' sums for a column's sequence, free of bank conflicts.

        A warp's sends must leave no gaps, which would slow them more than the bytes saved.
        """
        if self.geometry.thread_sequences == 1:
            return unit * (BATCH_TILE // 2) + (column & -2)
        return unit * BATCH_TILE + 2 * (column ^ (unit & 4))
