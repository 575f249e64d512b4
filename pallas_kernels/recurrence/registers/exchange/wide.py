"""The exchange through device memory."""

import functools
from collections.abc import Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp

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
from pallas_kernels.recurrence.spin import SpinBudget
from pallas_kernels.timeline import Step

_POLLED_WORDS = 32  # the registers that one read may take


class Wide(Exchange):
    """Blocks post pairs of words to the workspace, tagged with the step, and read until the tags are right."""

    refills_late = True  # loads return in order, so a poll would queue behind the prefetch

    @staticmethod
    def needs(geometry: RegisterGeometry, backward: bool) -> tuple[tuple[int, int], Shared]:
        """The workspace has a row for each buffer."""
        count, words = 2 * geometry.microbatches, buffer_words(geometry, backward)
        # `combine` keeps a gather from overwriting the one before. Without it, two buffers alternate.
        gathered = words * (1 if geometry.slices > 1 else 2)
        shared = Shared(partial_words(geometry, backward), geometry.threads, None if backward else gathered)
        return (count * geometry.blocks, words) if backward else (count, 2 * term_words(geometry)), shared

    def __init__(self, warp: Warp, workspace: Ref, shared: Shared) -> None:
        super().__init__(warp, workspace, shared)
        self._budget = SpinBudget(self.coords, workspace, shared.spin_budgets)

    def _buffer(self, microbatch: int, step: Step) -> tuple[Any, Any]:
        """A step's buffer and tag. Buffers start as zeros, so the first tag is one."""
        return (self.coords.team_in_launch * self.geometry.microbatches + microbatch) * 2 + (step & 1), ~(step >> 1) & 1

    def _poll(self, row: Any, column: Lanes, offsets: Sequence[int], pairs: int, tag: Any, dtype: Any) -> list[Lanes]:
        words, missing = ptx.poll(self.workspace, row, column, offsets, pairs, tag, self._budget.tries(), dtype)
        self._budget.give_up_if(missing)
        return words

    def share(self, microbatch: int, step: Step, terms: Sequence[Lanes]) -> None:
        buffer, tag = self._buffer(microbatch, step)
        pair = terms[0], terms[-1]  # the tag takes a bit of the second term, or of a spare copy
        ptx.post(self.workspace, buffer, 2 * self._h_index, pair, tag, self.warp.slice == 0)

    def gather(self, microbatch: int, step: Step) -> Any:
        geometry, thread, (buffer, tag) = self.geometry, self.coords.thread, self._buffer(microbatch, step)
        first: Any = 0
        if geometry.slices == 1:
            first = ((step * geometry.microbatches + microbatch) & 1) * buffer_words(geometry, backward=False)
        assert term_words(geometry) % (2 * geometry.threads) == 0
        for starts in batched(range(0, term_words(geometry), 2 * geometry.threads), _POLLED_WORDS // 4):
            words = self._poll(buffer, 4 * thread, [2 * start for start in starts], 2, tag, jnp.int32)
            for term in range(geometry.terms):
                ptx.store_shared(
                    self.shared.buffers, first + 2 * thread + term * term_words(geometry), words[term::2], starts
                )
        ptx.sync_block()
        return first

    def scatter(self, microbatch: int, step: Step, source: Lanes, unit: ptx.Offset, sums: Sequence[Lanes]) -> None:
        (buffer, tag), (block, index) = self._buffer(microbatch, step), self._destination(source, unit)
        row = buffer * self.geometry.blocks + block.base
        ptx.post(self.workspace, row, index.plus(block.offset * self.workspace.shape[1]), sums, tag)

    def collect(self, microbatch: int, step: Step) -> Sequence[Lanes]:
        (buffer, tag), (first, offsets) = self._buffer(microbatch, step), self._inbox()
        poll = functools.partial(self._poll, buffer * self.geometry.blocks + self.coords.block, first)
        words = [word for part in batched(offsets, _POLLED_WORDS // 2) for word in poll(part, 1, tag, jnp.float32)]
        return self.combine(totals(words, 2))

    def drain(self, microbatch: int, step: Step) -> None:
        """Device memory outlives the block."""
