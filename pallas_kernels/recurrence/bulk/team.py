"""What both passes of a bulk team share: its workspace and its product."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, GROUP, STREAM_STAGES, BulkGeometry
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, Lanes
from pallas_kernels.recurrence.bulk.layout import Columns, lay_out, words_of
from pallas_kernels.recurrence.bulk.product import PIECE, BlockProduct, Fragment, Items, Shared, Sums
from pallas_kernels.recurrence.bulk.streaming import StreamingProduct
from pallas_kernels.recurrence.bulk.wgmma import AlternatingProduct
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Memory, Needs
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline, Track, team_steps
from pallas_kernels.recurrence.reads import prefetch_groups
from pallas_kernels.recurrence.spin import SpinBudget
from pallas_kernels.timeline import Step

LINE = 32  # the words of a cache line


def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], columns: Columns, words: int) -> Needs:
    """`words` are those of a row of the workspace, besides its counter."""
    geometry = layer.geometry
    assert isinstance(geometry, BulkGeometry)
    held, (fragment_words, scales) = (
        columns.fragments * (geometry.hidden - geometry.streamed) // geometry.hidden,
        words_of(columns),
    )
    weights = lay_out(r, columns, held, _product_class(geometry).piece_offsets)
    partial_words = geometry.partial_words(columns.group_accumulators) or None
    shared = Shared(held * fragment_words + scales, geometry.threads, partial_words)
    if geometry.ring_units:
        ring = fragment_words * columns.fragments * geometry.ring_units // geometry.hidden
        shared = shared._replace(ring=ring, barriers=2 * STREAM_STAGES)
    return Needs(weights, (geometry.warps, LINE + words), shared)


class BulkTeam:
    """A warp's row of the workspace counts the blocks' signals, and has two buffers that steps alternate."""

    _cuts = 1
    _first_item: Any = 0
    """Into how many parts the blocks cut the contraction, and where this one's starts in a buffer."""

    @staticmethod
    def term_words(layer: Layer) -> int:
        """The size of one term of what the team passes round."""
        raise NotImplementedError

    @classmethod
    def buffer_words(cls, layer: Layer) -> int:
        return cls.term_words(layer) * layer.geometry.terms

    def __init__(
        self, coords: Coordinates, memory: Memory[Shared], lengths: Lengths | None, group_accumulators: int
    ) -> None:
        assert isinstance(coords.layer.geometry, BulkGeometry)
        self._coords, self._workspace = coords, memory.workspace
        self._geometry = geometry = coords.layer.geometry
        self._accumulators = geometry.groups * group_accumulators
        self._group_accumulators, self._partials = group_accumulators, memory.shared.partials
        sequences, self._slice = _split(coords)
        self._row = coords.team_in_launch * geometry.warps + sequences
        self._sends, self._group = None, self._slice
        if geometry.slices > geometry.groups:
            self._sends, self._group = self._slice < geometry.groups, divide(self._slice, geometry.groups)[1]
        self._sender = coords.block * geometry.block_senders + self._group
        self._term_words = self.term_words(coords.layer)
        self._product = _product_class(geometry)(coords, memory.weights, memory.shared, self._accumulators)
        self._budget = SpinBudget(coords, memory.workspace, memory.shared.spin_budgets)
        self.microbatches, self._steps = self.tracks(coords, lengths), team_steps(coords, lengths)

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> list[list[Track]]:
        geometry, (sequences, slice_) = coords.layer.geometry, _split(coords)
        assert isinstance(geometry, BulkGeometry)
        if geometry.slices > geometry.groups:  # a slice that has no group gets sequences past the batch's end
            sequences = jnp.where(slice_ < geometry.groups, sequences, pl.cdiv(coords.layer.batch, 2 * BATCH_TILE))
        timelines = [ThreadTimeline(coords, lengths, (2 * sequences + n) * BATCH_TILE + coords.row) for n in range(2)]
        unit = coords.block * geometry.units + slice_ * GROUP + 2 * coords.pair
        groups = range(geometry.own_groups)
        return [[Track(each, ptx.Offset(unit, group * GROUP), 2) for group in groups for each in timelines]]

    def _buffer(self, step: Step) -> Any:
        return LINE + (step & 1) * self.buffer_words(self._coords.layer)

    def _if_sending(self, condition: Lanes) -> Lanes:
        return condition if self._sends is None else condition & self._sends

    def _signal(self) -> None:
        """The first slice signals for all. After that, no warp reads the sums of this step's slices or cuts."""
        if self._geometry.slices > 1:
            ptx.sync_block()
        ptx.signal(self._workspace, self._row, 0, (self._coords.lane | self._slice) == 0)

    def _await(self, step: Step) -> None:
        count = (step + 1) * self._geometry.blocks
        self._budget.give_up_if(ptx.await_count(self._workspace, self._row, 0, count, self._budget.tries()))

    def _load(self, column: Lanes, offsets: Sequence[int], width: int) -> list[Lanes]:
        return ptx.load(self._workspace, self._row, column, offsets, width, read_only=False)

    def _load_fragments(self, step: Step, streamed: bool, first: Any, item: int, count: int) -> list[Fragment]:
        """The `count` fragments of the item that is `item` items after the `first`."""
        terms = range(0, self._geometry.terms * self._term_words, self._term_words)
        column = self._buffer(step) + (self._first_item + first) * (2 * count * PIECE) + self._coords.lane * VECTOR

        def load(fragment: int) -> Fragment:
            left = self._load(column, [term + (2 * fragment + n) * PIECE for term in terms for n in range(2)], VECTOR)
            return Fragment(left, self._product.streamed(first * count, fragment) if streamed else None)

        return [load(item * count + n) for n in range(count)]

    def _multiply(self, first: Any, item: int, fragments: Sequence[Fragment], sums: Sums) -> Sums:
        return self._product.multiply(first * len(fragments), item * len(fragments), fragments, sums)

    def _sum[Item, Result](
        self,
        load: Callable[[bool, Any, int], Item],
        add: Callable[[Any, int, Item, Sums], Sums],
        fragments: int,
        ahead: int,
        then: Callable[[], Result],
    ) -> tuple[Sums, Result]:
        """The sum of the warp's slice of the block's cut, in `Items` of some `fragments`."""
        geometry = self._geometry
        units = geometry.hidden * 2 * PIECE * fragments * geometry.slices * self._cuts // self._term_words
        return self._product.sum(Items(load, add, fragments, units, self._slice), ahead, then)

    def _prefetch(self, reads: Sequence[Any], step: Step) -> None:
        """Into the L2 cache, where the product is too short to hide device memory's latency."""
        if self._geometry.wgmma or (self._geometry.own_groups == 1 and not self._geometry.streamed):
            prefetch_groups(reads[:2], step, self._coords.pair, self._geometry.own_groups)

    def _combine(self, sums: Sums) -> Sums:
        """From each slice's sums for all groups, the totals for the warp's own.

        The block must synchronize between two calls.
        """
        coords, slices, own = self._coords, self._geometry.slices, self._group_accumulators
        if slices == 1:
            return sums
        words = len(sums) * PIECE
        home = coords.warp * words + coords.lane * VECTOR
        ptx.store_shared(self._partials, home, [value for each in sums for value in each], range(0, words, PIECE))
        ptx.sync_block()
        first = home + self._slice * (own * PIECE - words)
        if self._sends is not None:  # the others read one place, which takes the least time
            first = jnp.where(self._sends, first, 0)
        parts = (
            ptx.load_shared(self._partials, first, range(at, at + own * PIECE, PIECE), VECTOR)
            for at in range(0, slices * words, words)
        )
        return list(batched((reduce(operator.add, each) for each in zip(*parts, strict=True)), VECTOR))

    def _inv_scales(self) -> list[Sequence[Lanes]]:
        """For each of the warp's own accumulators, those of the thread's two columns."""
        count = self._accumulators // self._geometry.block_senders
        return self._product.inv_scales(self._group * (count * GROUP), count)


def _split(coords: Coordinates) -> tuple[Lanes, Any]:
    """The warp's set of sequences, and its slice."""
    assert isinstance(coords.layer.geometry, BulkGeometry)
    slices = coords.layer.geometry.slices
    return (coords.warp, 0) if slices == 1 else divide(coords.warp, slices)


def _product_class(geometry: BulkGeometry) -> type[BlockProduct]:
    if not geometry.wgmma:
        return BlockProduct
    return StreamingProduct if geometry.streamed else AlternatingProduct
