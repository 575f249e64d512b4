"""A bulk block's product with `mma`. It holds its weights in shared memory, and reads the rest at every step."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP, BulkGeometry
from pallas_kernels.ptx import VECTOR, Lanes, Ref, splat
from pallas_kernels.recurrence.bulk.layout import PIECE, copy_to_shared
from pallas_kernels.recurrence.bulk.pipeline import pipelined_sum
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.timeline import Step

AHEAD = 12  # fragments on their way at once, which hides most of the L2 cache's latency
_STREAM_REGISTERS = {1: 128, 2: 96}  # by terms: for the sums, and for streamed fragments on their way

type Sums = Sequence[Sequence[Lanes]]
"""For each accumulator of eight columns, a thread's two columns in one sequence and then in the other."""


class Shared(NamedTuple):
    """Only a `StreamingProduct` has a `ring`, with a barrier for each stage."""

    weights: Ref
    spin_budgets: Ref
    partials: Ref
    ring: Ref = None
    barriers: Ref = None


class Fragment(NamedTuple):
    """The operands for 32 elements of the contraction. Weights that the block holds are read when they are used."""

    left: Sequence[Lanes]
    right: Sequence[Lanes] | None


class Items[Item](NamedTuple):
    """A contraction in pieces of some `fragments`. One of each slice holds the values of so many `units`.

    `load` is told whether to stream the weights. An item's number comes as a value and a constant.
    """

    load: Callable[[bool, Any, int], Item]
    add: Callable[[Any, int, Item, Sums], Sums]
    fragments: int
    units: int
    slice: Any


class BlockProduct:
    """The weights are right operands: for each fragment of the contraction and each term, a piece for each accumulator.

    A fragment's number comes as a value and a constant.
    """

    piece_offsets: tuple[int, ...] = (0,)
    """Where a piece has the threads' words. At one offset each thread's four lie together."""

    def __init__(self, coords: Coordinates, matrix: Ref, shared: Shared, accumulators: int) -> None:
        assert isinstance(coords.layer.geometry, BulkGeometry)
        self._geometry = geometry = coords.layer.geometry
        self._zeros: Sums = [(splat(0, jnp.float32),) * 4] * accumulators
        self._coords, self._matrix, self._held, self._scales = coords, matrix, shared.weights, accumulators * GROUP
        self._pieces, self._row = accumulators * geometry.terms, coords.weight_set * geometry.blocks + coords.block
        copy_to_shared(coords, matrix, self._held)
        ptx.sync_block()

    def begin(self, sums: Step) -> None:
        """Before the first of so many sums. Only the warps that take part come out of it."""
        ptx.exit_warps(self._coords.warp >= self._geometry.warps * self._geometry.slices)

    def sum[Item, Result](self, items: Items[Item], ahead: int, then: Callable[[], Result]) -> tuple[Sums, Result]:
        """`pipelined_sum` over the warp's slice of the `items`, with `ahead` of them on their way if it can."""
        geometry, sums, (load, add, fragments, units, slice_) = self._geometry, self._zeros, items
        held, streamed = (geometry.hidden - geometry.streamed) // units, geometry.streamed // units
        if streamed:
            registers = VECTOR * (fragments * geometry.terms * (2 + len(sums)) + 1)
            early = max(1, (_STREAM_REGISTERS[geometry.terms] - VECTOR * len(sums)) // registers)
            start = held * geometry.slices + slice_ * streamed
            sums, _ = pipelined_sum(partial(load, True), add, sums, start, streamed, early, lambda: None, short=True)
        fewer = geometry.terms**2 + (streamed > 0)  # as registers are left
        ahead = max(1, ahead // fewer)
        return pipelined_sum(partial(load, False), add, sums, slice_ * held, held, ahead, then, short=fewer > 1)

    def close(self) -> None:
        """After the last sum."""

    def multiply(self, first: Any, fragment: int, operands: Sequence[Fragment], sums: Sums) -> Sums:
        """Adds the products of successive fragments to the `sums`, if there are any."""
        for n, each in enumerate(operands):
            words = each.right or ptx.load_shared(self._held, *self._locate(first, fragment + n), VECTOR, jnp.int32)
            sums = _multiply(each.left, words, sums)
        return sums

    def streamed(self, first: Any, fragment: int) -> list[Lanes]:
        index, offsets = self._locate(first, fragment)
        return ptx.load(self._matrix, self._row, index + self._scales, offsets, VECTOR)

    def inv_scales(self, first: Any, accumulators: int) -> list[Sequence[Lanes]]:
        """For some accumulators, from the column `first` on, those of the thread's two columns."""
        start, index = self._held.shape[0] - self._scales, first + 2 * self._coords.pair
        return list(
            batched(ptx.load_shared(self._held, index, range(start, start + accumulators * GROUP, GROUP), 2), 2)
        )

    def _locate(self, first: Any, fragment: int) -> tuple[Lanes, list[int]]:
        index = first * (self._pieces * PIECE) + self._coords.lane * VECTOR
        return index, [(fragment * self._pieces + n) * PIECE for n in range(self._pieces)]


def _multiply(left_words: Sequence[Lanes], right_words: Sequence[Lanes], sums: Sums) -> Sums:
    left, pieces = list(batched(batched(left_words, 4), 2)), list(batched(batched(right_words, 2), 2))
    right = list(batched(pieces, len(pieces) // len(left)))
    pairs = [(0, 0)] if len(left) == 1 else [(0, 1), (1, 0), (0, 0)]
    chains = [
        [product for i, j in pairs for product in zip(left[i], right[j][n], strict=True)] for n in range(len(right[0]))
    ]
    if len(left) == 1 or not sums:
        return ptx.mma(chains, sums)
    # The tensor cores round their sums towards zero, which over a whole row would cost float32's accuracy.
    return [tuple(map(operator.add, *each)) for each in zip(sums, ptx.mma(chains), strict=True)]
