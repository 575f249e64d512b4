"""How the blocks of a team pass each other a round's message.

A message has the round's vectors, or partial sums of their products, and then each warp's shares of its totals.
Each round has two buffers, which steps alternate. Nothing says that one is free, and nothing need: a block sends for
step n + 2 only when it has step n + 1 from all others, and each sent that after it had read step n.
"""

import abc
import itertools
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.ptx import VECTOR, Lanes, Ref, splat
from pallas_kernels.recurrence.spin import SpinBudget
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.place import Place
from pallas_kernels.timeline import Step

_POLLS = 8  # of a vector each, on their way at once


class Message(NamedTuple):
    """The words of its two parts."""

    vectors: int
    totals: int


class Shared(NamedTuple):
    """An exchange's shared memory. Each kind has some of it."""

    buffers: Ref
    barriers: Ref = None
    spin_budgets: Ref = None


class Exchange(abc.ABC):
    """An index counts from the start of its part of a message."""

    def __init__(self, place: Place, messages: Sequence[Message], workspace: Ref, shared: Shared) -> None:
        self.place, self.coords, self.geometry = place, place.coords, place.geometry
        self.messages, self.workspace, self.shared = messages, workspace, shared
        *self._starts, self._words = itertools.accumulate(map(sum, messages), initial=0)

    @staticmethod
    @abc.abstractmethod
    def needs(geometry: RoundsGeometry, messages: Sequence[Message]) -> tuple[tuple[int, int] | None, Shared]:
        """A team's rows and words of workspace, and a block's words of shared memory."""

    @abc.abstractmethod
    def send_element(self, number: int, step: Step, index: ptx.Offset, value: Lanes) -> None:
        """Gives every block the thread's element of a vector. The next unit's lies beside it."""

    @abc.abstractmethod
    def send_shares(self, number: int, step: Step, index: ptx.Offset, words: Sequence[Lanes]) -> None:
        """Gives every block two or four words, which all the warp's threads of a sequence have."""

    @abc.abstractmethod
    def await_vectors(self, number: int, step: Step) -> Any:
        """Waits for a round, and returns where its vectors start in `buffers`."""

    @abc.abstractmethod
    def read_shares(self, number: int, step: Step, index: Lanes, offsets: Sequence[int], words: int) -> list[Lanes]:
        """After `await_vectors`, so many words at each of the offsets."""


class InBlock(Exchange):
    """One block stores into its shared memory, and synchronizes."""

    @staticmethod
    def needs(geometry: RoundsGeometry, messages: Sequence[Message]) -> tuple[None, Shared]:
        return None, Shared(2 * sum(map(sum, messages)), 4 * len(messages))

    def send_element(self, number: int, step: Step, index: ptx.Offset, value: Lanes) -> None:
        ptx.store_shared(self.shared.buffers, self._locate(number, step, index), [value], when=self.place.stores)

    def send_shares(self, number: int, step: Step, index: ptx.Offset, words: Sequence[Lanes]) -> None:
        index = self._locate(number, step, index.plus(self.messages[number].vectors))
        ptx.store_shared(self.shared.buffers, index, words, when=self.place.stores_if(self.coords.row == 0))

    def await_vectors(self, number: int, step: Step) -> Any:
        ptx.sync_block()
        return self._start(number, step)

    def read_shares(self, number: int, step: Step, index: Lanes, offsets: Sequence[int], words: int) -> list[Lanes]:
        first = index + self._start(number, step) + self.messages[number].vectors
        return ptx.load_shared(self.shared.buffers, first, offsets, words)

    def _start(self, number: int, step: Step) -> Any:
        return (step & 1) * self._words + self._starts[number]

    def _locate(self, number: int, step: Step, index: ptx.Offset) -> ptx.Offset:
        return ptx.Offset(index.base + (step & 1) * self._words, index.offset + self._starts[number])


class InCluster(InBlock):
    """A cluster stores into its peers, which count the words that come."""

    def __init__(self, place: Place, messages: Sequence[Message], workspace: Ref, shared: Shared) -> None:
        super().__init__(place, messages, workspace, shared)
        ptx.set_up_barriers(shared.barriers, [1] * (2 * len(messages)), self.coords.thread == 0)
        ptx.sync_cluster()

    def send_element(self, number: int, step: Step, index: ptx.Offset, value: Lanes) -> None:
        """The slices of one half tile serve a share of the blocks each: a send under a predicate takes a branch."""
        share = self.geometry.blocks // self.geometry.copies
        first = self.place.copy * share if self.geometry.copies > 1 else 0
        self.send(number, step, index, [value], [first + n for n in range(share)])

    def send_shares(self, number: int, step: Step, index: ptx.Offset, words: Sequence[Lanes]) -> None:
        """Each of the threads serves another block."""
        blocks, stride = self.geometry.blocks, GROUP * self.geometry.copies
        for first in range(0, blocks, stride):
            block = first + self.place.copy * GROUP + self.coords.row
            target, when = (
                (block, None) if first + stride <= blocks else (jnp.minimum(block, blocks - 1), block < blocks)
            )
            self.send(number, step, index.plus(self.messages[number].vectors), words, [target], when)

    def await_vectors(self, number: int, step: Step) -> Any:
        barrier = self.shared.barriers, _barrier(number, step)
        ptx.expect_words(*barrier, sum(self.messages[number]), self.coords.thread == 0)
        ptx.await_phase(*barrier, (step >> 1) & 1)
        return self._start(number, step)

    def send(
        self,
        number: int,
        step: Step,
        index: ptx.Offset,
        words: Sequence[Lanes],
        blocks: Sequence[Any],
        when: Any = None,
    ) -> None:
        """To some `blocks`, at an index in the whole message."""
        barrier = self.shared.barriers, _barrier(number, step)
        ptx.send(self.shared.buffers, self._locate(number, step, index), words, *barrier, blocks, when)


def _barrier(number: int, step: Step) -> Any:
    return 4 * number + 2 * (step & 1)


class Wide(Exchange):
    """Blocks post pairs of words to the workspace, tagged with the step, and read until the tags are right."""

    @staticmethod
    def needs(geometry: RoundsGeometry, messages: Sequence[Message]) -> tuple[tuple[int, int], Shared]:
        """A barrier comes between two rounds' vectors, where slices add up their sums. Without any, two alternate."""
        buffers = max(each.vectors for each in messages) * (1 if geometry.slices > 1 else 2 * len(messages))
        return (2, sum(map(sum, messages))), Shared(buffers, spin_budgets=geometry.threads)

    def __init__(self, place: Place, messages: Sequence[Message], workspace: Ref, shared: Shared) -> None:
        super().__init__(place, messages, workspace, shared)
        self._budget = SpinBudget(self.coords, workspace, shared.spin_budgets)

    def send_element(self, number: int, step: Step, index: ptx.Offset, value: Lanes) -> None:
        self._post(number, step, index, [value, ptx.shuffle_xor(value, 4)], self.coords.row & 1 == 0)

    def send_shares(self, number: int, step: Step, index: ptx.Offset, words: Sequence[Lanes]) -> None:
        self._post(number, step, index.plus(self.messages[number].vectors), words, self.coords.row == 0)

    def await_vectors(self, number: int, step: Step) -> Any:
        words, stride = self.messages[number].vectors, VECTOR * self.geometry.threads
        first: Any = 0
        if self.geometry.slices == 1:
            first = (2 * number + (step & 1)) * max(each.vectors for each in self.messages)

        def copy(index: Lanes, offsets: Sequence[int]) -> None:
            polled = self._poll(step, index + self._starts[number], offsets, VECTOR)
            ptx.store_shared(self.shared.buffers, index + first, polled, offsets)

        own = VECTOR * self.coords.thread
        if words >= stride:  # the last pass overlaps the one before, if it must
            for offsets in batched((min(start, words - stride) for start in range(0, words, stride)), _POLLS):
                copy(own, offsets)
        elif words:
            copy(jnp.minimum(own, words - VECTOR), [0])
        if words:
            ptx.sync_block()
        return first

    def read_shares(self, number: int, step: Step, index: Lanes, offsets: Sequence[int], words: int) -> list[Lanes]:
        first = index + (self._starts[number] + self.messages[number].vectors)
        return [word for some in batched(offsets, _POLLS) for word in self._poll(step, first, some, words)]

    def _buffer(self, step: Step) -> tuple[Any, Any]:
        """A step's row and tag. The rows start as zeros, so the first tag is one."""
        return 2 * self.coords.team_in_launch + (step & 1), ~(step >> 1) & 1

    def _post(self, number: int, step: Step, index: ptx.Offset, words: Sequence[Lanes], when: Lanes) -> None:
        row, tag = self._buffer(step)
        ptx.post(self.workspace, row, index.plus(self._starts[number]), words, tag, self.place.stores_if(when))

    def _poll(self, step: Step, index: Lanes, offsets: Sequence[int], words: int) -> list[Lanes]:
        row, tag = self._buffer(step)
        polled, missing = ptx.poll(self.workspace, row, index, offsets, words // 2, tag, self._tries(), jnp.float32)
        self._budget.give_up_if(missing)
        return polled

    def _tries(self) -> Lanes:
        return self._budget.tries()


class WithoutWaiting(Wide):
    """For one block that takes the turns of all. It reads once, whatever is there."""

    def _tries(self) -> Lanes:
        return splat(1, jnp.int32)


EXCHANGES: dict[str, type[Exchange]] = {"block": InBlock, "cluster": InCluster, "wide": Wide}
