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
from jaxtyping import Array, Bool, Int

from pallas_kernels import product, ptx
from pallas_kernels.assembly import WARP, Lanes, Ref, spread
from pallas_kernels.geometry import TUNE, GROUP, TILE, Geometry
from pallas_kernels.product import ROW_WORDS
from pallas_kernels.team import Layer, Place, divide

type Round = Int[Array, ""]

PATIENCE = 1 << 18  # reads of device memory before a wide team gives up: a tenth of a second or more
PATIENCE_PER_STEP = 64  # a team may have to wait for an earlier one to end and make room for its last blocks
_POLLED_WORDS = 32  # the registers that one read may take


def plane_words(geometry: Geometry) -> int:
    """The size of one plane of h, which is `[tiles, hidden, TILE]` float16."""
    return geometry.tiles * geometry.hidden * ROW_WORDS


def _sources(geometry: Geometry) -> int:
    return geometry.blocks * geometry.backward_slices


def _inbox_words(geometry: Geometry) -> int:
    """The size of a block's partial sums, which are `units * TILE` float32 for each source and tile."""
    return _sources(geometry) * geometry.tiles * geometry.units * TILE


def shared_words(geometry: Geometry, backward: bool) -> dict[str, int]:
    """The shared memory that the exchange needs."""
    slot = _inbox_words(geometry) if backward else geometry.planes * plane_words(geometry)
    words = {"partials": geometry.threads * geometry.tiles * (2 if backward else 8)} if geometry.slices > 1 else {}
    if geometry.kind == "wide":
        return words | {"patience": geometry.threads} | ({} if backward else {"slots": slot})
    return words | {"slots": 2 * geometry.streams * slot, "barriers": 4 * geometry.streams}


def mail(layer: Layer, backward: bool) -> dict[str, Array]:
    """A wide team's slots in device memory, a row each, zeroed. The last row records a stall."""
    geometry = layer.geometry
    if geometry.kind != "wide":
        return {}
    slots = layer.teams * geometry.streams * 2 * (geometry.blocks if backward else 1)
    words = _inbox_words(geometry) if backward else 2 * plane_words(geometry)
    return {"mail": jnp.zeros((slots + 1, words), jnp.int32)}


def stalled(layer: Layer, results: Mapping[str, Array]) -> Bool[Array, "members batch"] | None:
    """After the launch: whether any block gave up."""
    if "mail" not in results:
        return None
    return jnp.broadcast_to(results["mail"][-1, 0] != 0, (layer.members, layer.batch))


class Exchange:
    """What all teams share: the sum over the slices of a block."""

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        self.place, self.geometry, self.refs = place, place.geometry, refs
        self._h_index = (place.tile * self.geometry.hidden + place.first_unit + place.row) * ROW_WORDS + place.pair

    @property
    def refills_late(self) -> bool:
        """Whether to prefetch after the wait. Loads return in order, so a poll would queue behind it."""
        return TUNE.get("late", self.geometry.kind == "wide")

    def hasten(self) -> None:
        """After the last send of a step: keeps the step's other work behind it, where the wait hides it."""
        if TUNE.get("fence", self.geometry.kind == "cluster"):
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

    def _destination(self, source: Lanes, tile: int, unit: Lanes) -> tuple[Lanes, Lanes]:
        """The block that owns a pair of units, and the place for its partial sums there."""
        block, unit = divide(unit, self.geometry.units)
        first = (source * self.geometry.tiles + tile) * (self.geometry.units * TILE)
        return block, first + _in_tile(unit, 2 * self.place.pair)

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

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        super().__init__(place, refs)
        self._slot_words = refs["slots"].shape[0] // (2 * self.geometry.streams)
        self._clustered, self._leader = self.geometry.kind == "cluster", place.thread == 0
        if self._clustered:
            ptx.open_barriers(refs["barriers"], 2 * self.geometry.streams, self._leader)

    def _store(self, slot: Any, index: Lanes, words: Sequence[Lanes], blocks: Sequence[ptx.Index]) -> None:
        index = index + slot * self._slot_words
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
            self._store(2 * stream + (round_ & 1), self._h_index + plane * plane_words(self.geometry), [word], blocks)

    def gather(self, stream: int, round_: Round) -> Any:
        """Waits for all of h, and returns where it starts in `slots`."""
        if self.geometry.slices > 1:
            ptx.sync_block()  # for `combine`, while there is nothing else to do
        return self._await(stream, round_)

    def scatter(self, stream: int, round_: Round, source: Lanes, tile: int, unit: Lanes, sums: Sequence[Lanes]) -> None:
        """Sends the partial sums of `unit` and the next to their block: both for one sequence, then for the other."""
        block, index = self._destination(source, tile, unit)
        self._store(2 * stream + (round_ & 1), index, sums, [block])

    def collect(self, stream: int, round_: Round) -> Sequence[Lanes]:
        """Waits for all partial sums, and returns the totals for the thread's two cells."""
        first, tiles = self._inbox()
        first = first + self._await(stream, round_)
        return self.combine([_totals(ptx.load_shared(self.refs["slots"], first, offsets, 2), 2) for offsets in tiles])

    def drain(self, stream: int, round_: Round) -> None:
        """Outlives the last stores into this block."""
        self._await(stream, round_)


class Wide(Exchange):
    """Blocks post pairs of words to device memory, tagged with the round, and read until the tags are right.

    Nothing makes the blocks of a team run at the same time, so a wait is bounded. A thread that gives
    up records it and never waits again: the kernel ends, and its caller discards the results.
    """

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        super().__init__(place, refs)
        patience = min(PATIENCE + PATIENCE_PER_STEP * place.layer.steps, 2**31 - 1)
        ptx.store_shared(refs["patience"], place.thread, [spread(patience, jnp.int32)])

    def _slot(self, stream: int, round_: Round) -> tuple[Any, Any]:
        """A round's slot and tag. Slots start as zeros, so the first tag is one."""
        return (self.place.team * self.geometry.streams + stream) * 2 + (round_ & 1), ~(round_ >> 1) & 1

    def _poll(self, row: Any, column: Lanes, offsets: Sequence[int], pairs: int, tag: Any, dtype: Any) -> list[Lanes]:
        mail, patience, thread = self.refs["mail"], self.refs["patience"], self.place.thread
        (tries,) = ptx.load_shared(patience, thread, dtype=jnp.int32)
        words, missing = ptx.poll(mail, row, column, offsets, pairs, tag, tries, dtype)
        gave_up = missing != 0
        ptx.store_shared(patience, thread, [missing], when=gave_up)
        ptx.store(mail, mail.shape[0] - 1, 0, [missing], gave_up)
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

    def scatter(self, stream: int, round_: Round, source: Lanes, tile: int, unit: Lanes, sums: Sequence[Lanes]) -> None:
        (slot, tag), (block, index) = self._slot(stream, round_), self._destination(source, tile, unit)
        ptx.post(self.refs["mail"], slot * self.geometry.blocks + block, index, sums, tag)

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


def connect(place: Place, refs: Mapping[str, Ref]) -> OnChip | Wide:
    """The exchange of the thread's team."""
    return Wide(place, refs) if place.geometry.kind == "wide" else OnChip(place, refs)
