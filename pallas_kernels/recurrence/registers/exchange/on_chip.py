"""The exchange through shared memory."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.registers.exchange.base import (
    Exchange,
    Shared,
    buffer_words,
    partial_words,
    term_words,
    totals,
)
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step


class OnChip(Exchange):
    """One block stores and synchronizes. A cluster stores into its peers, which count the words that come."""

    @staticmethod
    def needs(geometry: RegisterGeometry, backward: bool) -> tuple[None, Shared]:
        count = 2 * geometry.microbatches
        words = count * buffer_words(geometry, backward)
        return None, Shared(partial_words(geometry, backward), buffers=words, barriers=2 * count)

    def __init__(self, warp: Warp, workspace: Ref, shared: Shared) -> None:
        super().__init__(warp, workspace, shared)
        self._buffer_words = shared.buffers.shape[0] // (2 * self.geometry.microbatches)
        self._clustered, self._leader = self.geometry.clustered, self.coords.thread == 0
        if self._clustered:
            ptx.set_up_barriers(shared.barriers, [1] * (2 * self.geometry.microbatches), self._leader)
            ptx.sync_cluster()

    def _store(self, buffer: Any, index: ptx.Offset, words: Sequence[Lanes], blocks: Sequence[ptx.Index]) -> None:
        index = ptx.Offset(index.base + buffer * self._buffer_words, index.offset)
        if self._clustered:
            ptx.send(self.shared.buffers, index, words, self.shared.barriers, 2 * buffer, blocks)
        else:
            ptx.store_shared(self.shared.buffers, index, words)

    def _await(self, microbatch: int, step: Step) -> Int[Array, ""]:
        buffer = _buffer(microbatch, step)
        if self._clustered:
            ptx.expect_words(self.shared.barriers, 2 * buffer, self._buffer_words, self._leader)
            ptx.await_phase(self.shared.barriers, 2 * buffer, (step >> 1) & 1)
        else:
            ptx.sync_block()
        return buffer * self._buffer_words

    def share(self, microbatch: int, step: Step, terms: Sequence[Lanes]) -> None:
        """Slices serve a share of the blocks each."""
        peers = self.geometry.blocks // self.geometry.slices
        blocks = [peer if self.geometry.slices == 1 else self.warp.slice * peers + peer for peer in range(peers)]
        for term, word in enumerate(terms):
            index = ptx.Offset(self._h_index, term * term_words(self.geometry))
            self._store(_buffer(microbatch, step), index, [word], blocks)

    def gather(self, microbatch: int, step: Step) -> Any:
        if self.geometry.slices > 1:
            ptx.sync_block()  # for `combine`, while there is nothing else to do
        return self._await(microbatch, step)

    def scatter(self, microbatch: int, step: Step, source: Lanes, unit: ptx.Offset, sums: Sequence[Lanes]) -> None:
        block, index = self._destination(source, unit)
        self._store(_buffer(microbatch, step), index, sums, [block.base + block.offset])

    def collect(self, microbatch: int, step: Step) -> Sequence[Lanes]:
        first, offsets = self._inbox()
        first = first + self._await(microbatch, step)
        return self.combine(totals(ptx.load_shared(self.shared.buffers, first, offsets, 2), 2))

    def drain(self, microbatch: int, step: Step) -> None:
        self._await(microbatch, step)


def _buffer(microbatch: int, step: Step) -> Int[Array, ""]:
    return 2 * microbatch + (step & 1)
