"""Both schedules for many sequences of a large layer, with the weights in shared memory.

A step is a plain product: 16 sequences as the left operand, times the block's columns of weights. Forward,
that is h times the gates of the block's units; backward, all gates' cotangents times those units. A warp
serves its sequences alone and meets only the same warp of the other blocks, so warps hide each other's
waits. A thread has two adjacent units of each group in two sequences, as sums and as an operand alike.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import cell, masking, patience, product, projection, ptx, scaling
from pallas_kernels.assembly import WARP, Lanes, Ref, spread
from pallas_kernels.geometry import FRAGMENT, GATES, GROUP, TILE, BulkGeometry
from pallas_kernels.masking import Step, Timeline, Track
from pallas_kernels.schedule import Arrival, Needs, Read, read_gates
from pallas_kernels.team import Layer, Place

_VECTOR = 4  # the words of the widest access
_PIECE = WARP * _VECTOR  # a 16x16 left operand, or 32x8 weights, in words
_AHEAD = 12  # fragments on their way at once, which hides most of the L2 cache's latency
_LINE = 32  # the words of a cache line

type _Sums = Sequence[Sequence[Lanes]]
"""For each tile of eight columns, a thread's two columns in one sequence and then in the other."""


def _gate_rows(
    layer: Layer, r: Float[Array, "members directions gates hidden"]
) -> Float[Array, "sets groups 4 8 hidden"]:
    hidden = layer.geometry.hidden
    return layer.pad_weights(r).reshape(-1, GATES, hidden // GROUP, GROUP, hidden).swapaxes(1, 2)


def _needs(layer: Layer, columns: Float[Array, "sets columns depth"], gains: Any, slot_words: int) -> Needs:
    """Each block's weights as it keeps them: pieces in the order of their use, and then each column's `down`."""
    geometry = layer.geometry
    assert isinstance(geometry, BulkGeometry)
    blocks, depth = len(columns) * geometry.blocks, columns.shape[2]
    up, down = scaling.scales(jnp.abs(columns).max(axis=2, keepdims=True))
    halves = (columns * up).astype(jnp.float16).reshape(blocks, -1, GROUP, depth // FRAGMENT, _VECTOR, 4, 2)
    pieces = lax.bitcast_convert_type(halves, jnp.int32).transpose(0, 3, 1, 2, 5, 4)
    downs = lax.bitcast_convert_type(down.reshape(-1, len(gains), GROUP) * jnp.float32(gains)[:, None], jnp.int32)
    weights = jnp.concatenate([pieces.reshape(blocks, -1), downs.reshape(blocks, -1)], axis=1)
    mail = patience.mail(layer.teams * geometry.warps, _LINE + 2 * slot_words)
    return Needs({"weights": weights} | mail, {"held": weights.shape[1]} | patience.shared_words(geometry))


class _Bulk:
    """A warp's row of `mail` has a counter of the rounds sent, and two slots for operands that rounds use in turn."""

    def __init__(self, layer: Layer, refs: Mapping[str, Ref], tiles_per_group: int) -> None:
        assert isinstance(layer.geometry, BulkGeometry)
        self.place = place = Place(layer)
        self._geometry = geometry = layer.geometry
        self._refs, self._tiles = refs, geometry.groups * tiles_per_group  # tiles of eight columns
        self._row = place.team * geometry.warps + place.warp
        self._hold_weights()
        ptx.retire(place.warp >= geometry.warps)
        self._patience = patience.Patience(place, refs)

        timelines = [Timeline(place, refs, (2 * place.warp + n) * TILE + place.row) for n in range(2)]
        unit = place.block * geometry.units + 2 * place.pair
        self.streams = [
            [Track(each, ptx.Near(unit, n * GROUP), 2) for n in range(geometry.groups) for each in timelines]
        ]

    def _hold_weights(self) -> None:
        place, held, stride = self.place, self._refs["held"], self._geometry.threads * _VECTOR
        row = place.weight_set * self._geometry.blocks + place.block

        def copy(turn: Step, _: None) -> None:
            word = turn * stride + place.thread * _VECTOR
            inside = word < held.shape[0]
            ptx.start_copy(self._refs["weights"], row, word, held, word, _VECTOR, inside, inside)

        lax.fori_loop(jnp.int32(0), jnp.int32(-(-held.shape[0] // stride)), copy, None)
        ptx.commit_copies()
        ptx.await_copies(0)
        ptx.sync_block()

    def _slot(self, round_: Step) -> Step:
        return _LINE + (round_ & 1) * ((self._refs["mail"].shape[1] - _LINE) // 2)

    def _signal(self) -> None:
        ptx.signal(self._refs["mail"], self._row, 0, self.place.lane == 0)

    def _await(self, round_: Step) -> None:
        count = (round_ + 1) * self._geometry.blocks
        self._patience.give_up_if(ptx.await_count(self._refs["mail"], self._row, 0, count, self._patience.tries()))

    def _load(self, column: Lanes, offsets: Sequence[int], width: int) -> list[Lanes]:
        return ptx.load(self._refs["mail"], self._row, column, offsets, width, read_only=False)

    def _load_fragment(self, round_: Step, first: Any, fragment: int) -> list[Lanes]:
        """The left operand for 32 steps of the contraction, `fragment` fragments after the `first`."""
        offsets = [(2 * fragment + n) * _PIECE for n in range(2)]
        return self._load(self._slot(round_) + first * (2 * _PIECE) + self.place.lane * _VECTOR, offsets, _VECTOR)

    def _multiply(self, first: Any, fragment: int, left: Sequence[Lanes], sums: _Sums) -> _Sums:
        index = first * (self._tiles * _PIECE) + self.place.lane * _VECTOR
        offsets = [(fragment * self._tiles + tile) * _PIECE for tile in range(self._tiles)]
        words = ptx.load_shared(self._refs["held"], index, offsets, _VECTOR, jnp.int32)
        return ptx.mma([[(left[:4], right[:2]), (left[4:], right[2:])] for right in batched(words, _VECTOR)], sums)

    def _zeros(self) -> _Sums:
        return [(spread(0, jnp.float32),) * 4] * self._tiles

    def _downs(self) -> list[Sequence[Lanes]]:
        """For each tile, what undoes the scales of the thread's two columns."""
        held = self._refs["held"]
        offsets = range(held.shape[0] - self._tiles * GROUP, held.shape[0], GROUP)
        return list(batched(ptx.load_shared(held, 2 * self.place.pair, offsets, 2), 2))


def _fetch(reads: Any, step: Step) -> Any:
    """The words of a pytree of `Read`s. Tracks of one sequence share what they read of its first column."""
    done: dict[Any, list[Lanes]] = {}

    def load(read: Read) -> list[Lanes]:
        (row, exists), width = read.locate(step), 4 * read.words // read.matrix.dtype.itemsize
        if (key := (id(read.matrix), read.locate, *map(id, read.columns))) not in done:
            done[key] = [word for at in read.columns for word in ptx.load(read.matrix, row, at, [0], width, exists)]
        return done[key]

    return jax.tree.map(load, reads)


def _pipeline[T, U](
    load: Callable[[Any, int], T],
    add: Callable[[Any, int, T, _Sums], _Sums],
    sums: _Sums,
    count: int,
    ahead: int,
    then: Callable[[], U],
) -> tuple[_Sums, U]:
    """Adds up `count` items, each loaded `ahead` items early, and calls `then` as the last loads arrive.

    An item's number comes as a value and a constant, which goes into the instructions.
    """
    ahead = min(ahead, count)
    laps, rest = divmod(count - ahead, ahead)

    def run(first: Any, items: int, loaded: Sequence[T], sums: _Sums) -> tuple[list[T], _Sums]:
        loaded = list(loaded)
        for n in range(items):
            sums = add(first, n, loaded.pop(0), sums)
            loaded.append(load(first, n + ahead))
        return loaded, sums

    def lap(number: Any, state: tuple[list[T], _Sums]) -> tuple[list[T], _Sums]:
        return run(rest + number * ahead, ahead, *state)

    loaded, sums = run(0, rest, [load(0, n) for n in range(ahead)], sums)
    if laps:
        loaded, sums = lax.fori_loop(jnp.int32(0), jnp.int32(laps), lap, (loaded, sums))
    for n, item in enumerate(loaded):
        sums = add(0, count - ahead + n, item, sums)
        if n == ahead // 2:
            ptx.schedule_barrier()
            result = then()
    return sums, result


class BulkForward(_Bulk):
    """A `ForwardSchedule`."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "members directions gates hidden"], fetched_words: int) -> Needs:
        hidden = layer.geometry.hidden
        return _needs(layer, _gate_rows(layer, r).reshape(-1, GATES * hidden, hidden), cell.GAINS, TILE * hidden)

    def __init__(self, layer: Layer, refs: Mapping[str, Ref]) -> None:
        super().__init__(layer, refs, GATES)

    def _reads(self, track: Track) -> dict[str, Read]:
        refs = self._refs
        column, locate_gates, locate_scales = projection.locate(track, refs["gates"])
        reads = {"gates": read_gates(refs["gates"], locate_gates, column)}
        per_sequence = {"scales": locate_scales, "resets": track.timeline.locate_reset}
        return reads | {name: Read(refs[name], locate, [0], 1) for name, locate in per_sequence.items() if name in refs}

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        self._await(step)
        sums, fetched = _pipeline(
            functools.partial(self._load_fragment, step),
            self._multiply,
            self._zeros(),
            count=self._geometry.hidden // FRAGMENT,
            ahead=min(_AHEAD, 18 // self._geometry.groups),  # as the sums leave registers
            then=lambda: _fetch(list(map(self._reads, self.streams[0])), step),
        )
        downs = self._downs()

        def arrive(number: int, words: Mapping[str, Any]) -> Iterator[Arrival]:
            group, sequence = divmod(number, 2)
            tiles = range(group * GATES, (group + 1) * GATES)
            scales, (reset,) = words.get("scales"), words.get("resets", [None])
            for unit, inputs in enumerate(projection.decode(words["gates"], scales and 2 * scales)):
                own = [sums[tile][2 * sequence + unit] for tile in tiles]
                yield Arrival(inputs, own, [downs[tile][unit] for tile in tiles], reset)

        yield [list(arrive(*track)) for track in enumerate(fetched)]

    def share(self, stream: int, step: Step, h: Sequence[Lanes], up: Sequence[Lanes]) -> None:
        """A group is half of a left operand."""
        for n, words in enumerate(batched(ptx.pack(h, scales=up), 2)):
            group = self.place.block * self._geometry.groups + n
            column = self._slot(step) + (group >> 1) * _PIECE + 2 * (group & 1) + self.place.lane * _VECTOR
            ptx.store(self._refs["mail"], self._row, column, words, None)
        self._signal()

    def close(self, steps: Step) -> None:
        """Device memory outlives the block."""


class BulkBackward(_Bulk):
    """A `BackwardSchedule`. A group's gates are one fragment, and each block sends a scale for each sequence."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "members directions gates hidden"], fetched_words: int) -> Needs:
        hidden = layer.geometry.hidden
        words = TILE * GATES * hidden + _LINE * layer.geometry.blocks
        return _needs(layer, _gate_rows(layer, r).reshape(-1, GATES * hidden, hidden).swapaxes(1, 2), [1.0], words)

    def __init__(self, layer: Layer, refs: Mapping[str, Ref], reads: Callable[[Track], Any]) -> None:
        super().__init__(layer, refs, 1)
        self._reads, self._steps = list(map(reads, self.streams[0])), masking.team_steps(self.place, refs)
        self._signal()  # the slots start as zeros, which are the first round

    def _scales(self, round_: Step) -> Lanes:
        """The column of the first block's scales for the thread's two sequences."""
        return self._slot(round_) + TILE * GATES * self._geometry.hidden + 2 * self.place.row

    def _collect[U](self, turn: Step, then: Callable[[], U]) -> tuple[list[Sequence[Lanes]], U]:
        groups = self._geometry.groups

        def load(first: Any, block: int) -> tuple[list[list[Lanes]], list[Lanes]]:
            fragments = [self._load_fragment(turn, first * groups, block * groups + n) for n in range(groups)]
            return fragments, self._load(self._scales(turn) + first * _LINE, [block * _LINE], 2)

        def add(first: Any, block: int, loaded: tuple[list[list[Lanes]], list[Lanes]], totals: _Sums) -> _Sums:
            sums: _Sums = ()
            for n, left in enumerate(loaded[0]):
                sums = self._multiply(first * groups, block * groups + n, left, sums)
            downs = [lax.bitcast_convert_type(scale, jnp.float32) for scale in loaded[1] for _ in range(2)]
            return [
                tuple(t + s * down for t, s, down in zip(*tile, downs, strict=True))
                for tile in zip(totals, sums, strict=True)
            ]

        self._await(turn)
        ahead = _AHEAD // groups - 1
        totals, result = _pipeline(load, add, self._zeros(), self._geometry.blocks, ahead, then)
        tiles = (
            [total * down for total, down in zip(tile, 2 * [*downs], strict=True)]
            for tile, downs in zip(totals, self._downs(), strict=True)
        )
        return list(batched(chain.from_iterable(tiles), 2)), result

    def arrivals(self, turn: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        sums, fetched = self._collect(turn, then=lambda: _fetch(self._reads, self._steps - 1 - turn))
        yield fetched, lambda: sums

    def share(self, stream: int, turn: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[product.Row]:
        place, mail, groups = self.place, self._refs["mail"], self._geometry.groups
        top, bottom = (product.hold([value for track in dz[n::2] for value in track], planes=1) for n in range(2))
        words = list(chain.from_iterable(zip(top.planes[0], bottom.planes[0], strict=True)))
        column = self._slot(turn + 1) + place.block * (2 * groups * _PIECE) + place.lane * _VECTOR
        ptx.store(mail, self._row, column, words, None, range(0, 2 * groups * _PIECE, _PIECE))
        ptx.store(
            mail, self._row, self._scales(turn + 1) + place.block * _LINE, [top.down, bottom.down], place.pair == 0
        )
        self._signal()
        starts = range(0, GATES * groups, GATES)
        return [product.Row([row.planes[0][n : n + GATES]], row.down) for n in starts for row in (top, bottom)]

    def close(self, turns: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        return [self._collect(turns, then=lambda: None)[0]]
