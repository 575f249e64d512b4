"""How a team's blocks pass values to each other, once a step.

The forward pass gathers: every block needs all of h. The backward pass scatters: every block has
partial sums of all of dh, and needs the total for its own units.

Rounds alternate between two slots, and nothing says that a slot is free. Nothing need: a block sends
round n + 2 only when it has round n + 1 from every block, and each sent that after reading round n.
"""

import functools
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels import patience, product, ptx
from pallas_kernels.assembly import WARP, Lanes, Ref
from pallas_kernels.geometry import GROUP, TILE, RegisterGeometry
from pallas_kernels.product import ROW_WORDS
from pallas_kernels.team import Seat, divide

type Round = Int[Array, ""]

_POLLED_WORDS = 32  # the registers that one read may take


def plane_words(geometry: RegisterGeometry) -> int:
    """The size of one plane of h, which is `[tiles, hidden, TILE]` float16."""
    return geometry.tiles * geometry.hidden * ROW_WORDS


def _sources(geometry: RegisterGeometry) -> int:
    return geometry.blocks * geometry.backward_slices


def _inbox_words(geometry: RegisterGeometry) -> int:
    """The size of a block's partial sums, which are `units * TILE` float32 for each source and tile."""
    return _sources(geometry) * geometry.tiles * geometry.units * TILE


def shared_words(geometry: RegisterGeometry, backward: bool) -> dict[str, int]:
    """The shared memory that the exchange needs."""
    slot = _inbox_words(geometry) if backward else geometry.planes * plane_words(geometry)
    words = {"partials": geometry.threads * geometry.tiles * (2 if backward else 8)} if geometry.slices > 1 else {}
    if geometry.kind == "wide":
        return words | patience.shared_words(geometry) | ({} if backward else {"slots": slot})
    return words | {"slots": 2 * geometry.streams * slot, "barriers": 4 * geometry.streams}


def mail(geometry: RegisterGeometry, teams: int, backward: bool) -> dict[str, Array]:
    """A wide team's slots in device memory, a row each."""
    if geometry.kind != "wide":
        return {}
    slots = teams * geometry.streams * 2 * (geometry.blocks if backward else 1)
    return patience.mail(slots, _inbox_words(geometry) if backward else 2 * plane_words(geometry))


class Exchange:
    """What all teams share: the sum over the slices of a block."""

    def __init__(self, place: Seat, refs: Mapping[str, Ref]) -> None:
        self.place, self.geometry, self.refs = place, place.geometry, refs
        self._h_index = (place.tile * self.geometry.hidden + place.first_unit + place.row) * ROW_WORDS + place.pair

    @property
    def refills_late(self) -> bool:
        """Whether to prefetch after the wait. Loads return in order, so a poll would queue behind it."""
        return self.geometry.kind == "wide"

    def hasten(self) -> None:
        """After the last send of a step: keeps the step's other work behind it, where the wait hides it."""
        if self.geometry.clustered:
            ptx.schedule_barrier()

    def combine(self, tiles: Sequence[Sequence[Lanes]]) -> Sequence[Lanes]:
        """From each slice's partial sums for every tile, the total for the thread's own tile.

        The block must synchronize between two calls.
        """
        place, geometry = self.place, self.geometry
        if geometry.slices == 1:
            return tiles[0]
        words = min(4, len(tiles[0]))
        chunks, chunk_words = len(tiles[0]) // words, geometry.threads * words
        slice_words = geometry.groups * WARP * words
        home = place.thread * words
        offsets = [n * chunk_words for n in range(len(tiles) * chunks)]
        ptx.store_shared(self.refs["partials"], home, [value for tile in tiles for value in tile], offsets)
        ptx.sync_block()
        offsets = [s * slice_words + n * chunk_words for s in range(geometry.slices) for n in range(chunks)]
        first = home - place.slice * slice_words + place.tile * (chunks * chunk_words)
        return _totals(ptx.load_shared(self.refs["partials"], first, offsets, words), len(tiles[0]))

    def _destination(self, source: Lanes, tile: int, unit: ptx.Near) -> tuple[ptx.Near, ptx.Near]:
        """The block that owns a pair of units, and the place for its partial sums there."""
        geometry = self.geometry
        (block, first), (blocks, units) = divide(unit.column, geometry.units), divmod(unit.distance, geometry.units)
        index = source * (geometry.tiles * geometry.units * TILE) + _in_tile(first, 2 * self.place.pair)
        return ptx.Near(block, blocks), ptx.Near(index, (tile * geometry.units + units) * TILE)

    def _inbox(self) -> tuple[Lanes, list[list[int]]]:
        """The partial sums that the thread's slice adds up: an index, and the offsets for each tile."""
        place, geometry = self.place, self.geometry
        tile_words = geometry.units * TILE
        first = place.slice * (geometry.tiles * tile_words) + _in_tile(place.group * GROUP + 2 * place.pair, place.row)
        sources = range(0, _sources(geometry), geometry.slices)
        return first, [[(s * geometry.tiles + tile) * tile_words for s in sources] for tile in range(geometry.tiles)]


def _in_tile(unit: Lanes, sequence: Lanes) -> Lanes:
    """The place of a pair of units' sums for one sequence, swizzled against bank conflicts."""
    return unit * TILE + 2 * (sequence ^ (unit & 4))


def _totals(values: Sequence[Lanes], count: int) -> list[Lanes]:
    return [product.total(values[n::count]) for n in range(count)]


class OnChip(Exchange):
    """One block stores and synchronizes. A cluster stores into its peers, which count the words that come."""

    def __init__(self, place: Seat, refs: Mapping[str, Ref]) -> None:
        super().__init__(place, refs)
        self._slot_words = refs["slots"].shape[0] // (2 * self.geometry.streams)
        self._clustered, self._leader = self.geometry.clustered, place.thread == 0
        if self._clustered:
            ptx.open_barriers(refs["barriers"], 2 * self.geometry.streams, self._leader)

    def _store(self, slot: Any, index: ptx.Near, words: Sequence[Lanes], blocks: Sequence[ptx.Index]) -> None:
        index = ptx.Near(index.column + slot * self._slot_words, index.distance)
        if self._clustered:
            ptx.send(self.refs["slots"], index, words, self.refs["barriers"], 2 * slot, blocks)
        else:
            ptx.store_shared(self.refs["slots"], index, words)

    def _await(self, stream: int, round_: Round) -> Int[Array, ""]:
        slot = 2 * stream + (round_ & 1)
        if self._clustered:
            ptx.expect_words(self.refs["barriers"], 2 * slot, self._slot_words, self._leader)
            ptx.await_phase(self.refs["barriers"], 2 * slot, (round_ >> 1) & 1)
        else:
            ptx.sync_block()
        return slot * self._slot_words

    def share(self, stream: int, round_: Round, planes: Sequence[Lanes]) -> None:
        """Sends the thread's h, a word for each plane, to every block. Twins serve a share of the blocks each."""
        peers = self.geometry.blocks // self.geometry.twins
        blocks = [peer if self.geometry.twins == 1 else self.place.twin * peers + peer for peer in range(peers)]
        for plane, word in enumerate(planes):
            self._store(
                2 * stream + (round_ & 1), ptx.Near(self._h_index, plane * plane_words(self.geometry)), [word], blocks
            )

    def gather(self, stream: int, round_: Round) -> Any:
        """Waits for all of h, and returns where it starts in `slots`."""
        if self.geometry.slices > 1:
            ptx.sync_block()  # for `combine`, while there is nothing else to do
        return self._await(stream, round_)

    def scatter(
        self, stream: int, round_: Round, source: Lanes, tile: int, unit: ptx.Near, sums: Sequence[Lanes]
    ) -> None:
        """Sends the partial sums of `unit` and the next to their block: both for one sequence, then for the other."""
        block, index = self._destination(source, tile, unit)
        self._store(2 * stream + (round_ & 1), index, sums, [block.column + block.distance])

    def collect(self, stream: int, round_: Round) -> Sequence[Lanes]:
        """Waits for all partial sums, and returns the totals for the thread's two cells."""
        first, tiles = self._inbox()
        first = first + self._await(stream, round_)
        return self.combine([_totals(ptx.load_shared(self.refs["slots"], first, offsets, 2), 2) for offsets in tiles])

    def drain(self, stream: int, round_: Round) -> None:
        """Outlives the last stores into this block."""
        self._await(stream, round_)


class Wide(Exchange):
    """Blocks post pairs of words to device memory, tagged with the round, and read until the tags are right."""

    def __init__(self, place: Seat, refs: Mapping[str, Ref]) -> None:
        super().__init__(place, refs)
        self._patience = patience.Patience(place, refs)

    def _slot(self, stream: int, round_: Round) -> tuple[Any, Any]:
        """A round's slot and tag. Slots start as zeros, so the first tag is one."""
        return (self.place.team * self.geometry.streams + stream) * 2 + (round_ & 1), ~(round_ >> 1) & 1

    def _poll(self, row: Any, column: Lanes, offsets: Sequence[int], pairs: int, tag: Any, dtype: Any) -> list[Lanes]:
        words, missing = ptx.poll(self.refs["mail"], row, column, offsets, pairs, tag, self._patience.tries(), dtype)
        self._patience.give_up_if(missing)
        return words

    def share(self, stream: int, round_: Round, planes: Sequence[Lanes]) -> None:
        slot, tag = self._slot(stream, round_)
        pair = planes[0], planes[-1]  # the tag takes a bit of the second plane, or of a spare copy
        ptx.post(self.refs["mail"], slot, 2 * self._h_index, pair, tag, self.place.twin == 0)

    def gather(self, stream: int, round_: Round) -> Any:
        geometry, (slot, tag) = self.geometry, self._slot(stream, round_)
        assert geometry.slices > 1, "`combine` keeps the next gather from overwriting this one"
        assert plane_words(geometry) % (2 * geometry.threads) == 0
        for starts in batched(range(0, plane_words(geometry), 2 * geometry.threads), _POLLED_WORDS // 4):
            words = self._poll(slot, 4 * self.place.thread, [2 * start for start in starts], 2, tag, jnp.int32)
            for plane in range(geometry.planes):
                index = 2 * self.place.thread + plane * plane_words(geometry)
                ptx.store_shared(self.refs["slots"], index, words[plane::2], starts)
        ptx.sync_block()
        return 0

    def scatter(
        self, stream: int, round_: Round, source: Lanes, tile: int, unit: ptx.Near, sums: Sequence[Lanes]
    ) -> None:
        (slot, tag), (block, index) = self._slot(stream, round_), self._destination(source, tile, unit)
        mail = self.refs["mail"]
        ptx.post(
            mail, slot * self.geometry.blocks + block.column, index.plus(block.distance * mail.shape[1]), sums, tag
        )

    def collect(self, stream: int, round_: Round) -> Sequence[Lanes]:
        (slot, tag), (first, tiles) = self._slot(stream, round_), self._inbox()
        poll = functools.partial(self._poll, slot * self.geometry.blocks + self.place.block, first)
        sums = []
        for offsets in tiles:
            words = [word for part in batched(offsets, _POLLED_WORDS // 2) for word in poll(part, 1, tag, jnp.float32)]
            sums.append(_totals(words, 2))
        return self.combine(sums)

    def drain(self, stream: int, round_: Round) -> None:
        """Device memory outlives the block."""


def connect(place: Seat, refs: Mapping[str, Ref]) -> OnChip | Wide:
    """The exchange of the thread's team."""
    return Wide(place, refs) if place.geometry.kind == "wide" else OnChip(place, refs)
