"""Products for which every block gathers the whole vectors, and a warp has the weights of its own units.

An `mma` has two rows for each of the warp's units, and two columns for each sequence of a half tile. So it serves any
two blocks of weights: with one vector in two half tiles, or with a vector each in one.

A vector lies in shared memory by half tile, group, sequence and unit. A swizzle of the sequences keeps the eight
threads that load at once, from two groups and two columns, in different banks.
"""

import collections
import functools
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.rounds.exchange import Exchange
from pallas_kernels.rounds.geometry import HALF_TILE, RoundsGeometry
from pallas_kernels.rounds.products import Products
from pallas_kernels.rounds.sweep import Round
from pallas_kernels.timeline import Step

_LOAD = 2 * GROUP  # the units of the contraction that a warp loads at once, for two `mma`s


class _Rows(NamedTuple):
    """One `half` of the warp's slice of a block. `vector` and `gate` count within the round."""

    block: int
    vector: int
    gate: int
    half: int


class _Pair(NamedTuple):
    """The upper and the lower rows of some `mma`s."""

    upper: _Rows
    lower: _Rows

    @property
    def shares_vector(self) -> bool:
        return (self.upper.vector, self.upper.half) == (self.lower.vector, self.lower.half)

    def columns(self, tiles: int) -> list[tuple[int, int]]:
        """For each `mma`, the half tiles of its two columns."""
        if self.shares_vector:
            return [(tile, min(tile + 1, tiles - 1)) for tile in range(0, tiles, 2)]
        return [(tile, tile) for tile in range(tiles)]


def _pairs(round_: Round) -> list[_Pair]:
    """Blocks of one vector go together. The last of an odd number pairs its own two halves."""
    blocks = [
        (each.block, round_.vectors.index(each.vector), round_.gates.index(each.argument)) for each in round_.products
    ]
    by_vector = [[each for each in blocks if each[1] == vector] for vector in range(len(round_.vectors))]
    ordered = [each for same in by_vector for each in same[: len(same) // 2 * 2]]
    ordered += (same[-1] for same in by_vector if len(same) % 2)
    halves = (_Rows(*each, half) for both in batched(ordered, 2) for half in range(2) for each in both)
    return [_Pair(*each) for each in batched(halves, 2)]


def _padded(words: int) -> int:
    """To whole accesses."""
    return words if words <= 2 else pl.cdiv(words, VECTOR) * VECTOR


class Gather(Products):
    @staticmethod
    def received_words(geometry: RoundsGeometry, round_: Round) -> int:
        return len(round_.vectors) * geometry.sequences * geometry.contraction

    @staticmethod
    def shared_words(geometry: RoundsGeometry, round_: Round) -> int | None:
        """The slices add up their sums there."""
        words = _padded(len(round_.gates))
        return 2 * geometry.threads * geometry.tiles * words if geometry.slices > 1 and words else None

    @staticmethod
    def mmas(geometry: RoundsGeometry, round_: Round) -> int:
        return sum(len(pair.columns(geometry.tiles)) for pair in _pairs(round_)) * geometry.slice_units // _LOAD

    def __init__(self, team: Exchange, number: int, round_: Round, weights: Ref, shared: Ref) -> None:
        super().__init__(team, number, round_, weights, shared)
        place, half = self.place, self.geometry.slice_units // 2
        column, self._pairs = place.slice * (2 * half) + VECTOR * place.coords.pair, _pairs(round_)
        offsets = range(0, half, _LOAD), range(half, 2 * half, _LOAD)
        self._weights = {
            rows: self.load_weights(rows.block, place.unit, column, offsets[rows.half], VECTOR)
            for pair in self._pairs
            for rows in pair
        }

    def send(self, step: Step, vectors: Sequence[Lanes]) -> None:
        place, geometry = self.place, self.geometry
        half = divide(place.group, geometry.slice_units // _LOAD)[0]
        for number, value in enumerate(vectors):
            swizzle = (place.group & 1) + 2 * ((number % 2 + place.tile + half) & 1)
            index = (place.tile * geometry.groups + place.group) * WARP + (place.coords.pair ^ swizzle) * GROUP
            index = ptx.Offset(index + place.coords.row, number * geometry.sequences * geometry.contraction)
            self.team.send_element(self.number, step, index, self.element(value))

    def receive(self, step: Step, start: Any) -> list[Lanes]:
        tiles, gates = self.geometry.tiles, range(len(self.round.gates))
        load = functools.cache(functools.partial(self._load_columns, start))
        terms = collections.defaultdict[tuple[int, int], list[Lanes]](list)
        for pair in self._pairs:
            for both in pair.columns(tiles):
                columns = load(tuple((rows.vector, tile, rows.half) for rows, tile in zip(pair, both, strict=True)))
                sums = self.multiply(self._weights[pair.upper], self._weights[pair.lower], columns)
                for n in range(4) if both[0] != both[1] else (0, 3):
                    terms[both[n % 2], pair[n // 2].gate].append(sums[n])
        by_tile = [[total(terms[tile, gate]) for gate in gates] for tile in range(tiles)]
        return by_tile[0] if self.shared is None else self._add_slices(by_tile, step & 1)

    def _load_columns(self, start: Any, columns: Sequence[tuple[int, int, int]]) -> list[Lanes]:
        """The right operands for half a slice. Each of the two columns is a vector, a half tile and a half."""
        coords, geometry = self.place.coords, self.geometry
        words, (sequence, which), (group, quarter) = (
            geometry.slice_units // 2 * HALF_TILE,
            divide(coords.row, 2),
            divide(coords.pair, 2),
        )
        first, second = (
            (vector * geometry.tiles + tile) * geometry.groups * WARP + half * words for vector, tile, half in columns
        )
        parities = [sum(each) % 2 for each in columns]
        swizzle = group + 2 * (parities[0] ^ which * (parities[0] ^ parities[1]))
        index = self.place.slice * (2 * words) + group * WARP + (sequence ^ swizzle) * GROUP + quarter * VECTOR
        offsets = range(first, first + words, _LOAD * HALF_TILE)
        return ptx.load_shared(self.team.shared.buffers, index + which * (second - first) + start, offsets, VECTOR)

    def _add_slices(self, by_tile: Sequence[list[Lanes]], parity: Any) -> list[Lanes]:
        """From a slice's sums for every half tile, the totals for the thread's own."""
        place, geometry, gates = self.place, self.geometry, len(by_tile[0])
        padded = _padded(gates)
        words, tile_words = min(padded, VECTOR), geometry.threads * padded
        chunks = range(0, tile_words, geometry.threads * words)
        home = parity * (geometry.tiles * tile_words) + place.coords.thread * words
        for tile, sums in enumerate(by_tile):
            ptx.store_shared(self.shared, ptx.Offset(home, tile * tile_words), (2 * sums)[:padded], chunks)
        ptx.sync_block()
        offsets = [n * WARP * words + chunk for n in range(geometry.slices) for chunk in chunks]
        first = home + place.tile * tile_words - place.slice * (WARP * words)
        parts = ptx.load_shared(self.shared, first, offsets, words)
        return [total(parts[gate::padded]) for gate in range(gates)]
