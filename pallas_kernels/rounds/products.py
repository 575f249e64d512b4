"""A round's products, with the weights in registers.

An `mma` has two rows for each of the warp's units, and two columns for each sequence of a half tile. So it serves any
two blocks of weights: with one vector in two half tiles, or with a vector each in one.

A vector lies in shared memory by half tile, group, sequence and unit. A swizzle of the sequences keeps the eight
threads that load at once, from two groups and two columns, in different banks.
"""

import collections
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref
from pallas_kernels.recurrence.masking import unless_padding
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.rounds.geometry import HALF_TILE, RoundsGeometry
from pallas_kernels.rounds.place import Place
from pallas_kernels.rounds.sweep import Round

LOAD = 2 * GROUP  # the units of the contraction that a warp loads at once, for two `mma`s


class _Rows(NamedTuple):
    """One `half` of the warp's slice of a block. `vector` and `gate` count within the round."""

    block: int
    vector: int
    gate: int
    half: int


class Pair(NamedTuple):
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


def pairs(round_: Round) -> list[Pair]:
    """Blocks of one vector go together. The last of an odd number pairs its own two halves."""
    blocks = [
        (each.block, round_.vectors.index(each.vector), round_.gates.index(each.argument)) for each in round_.products
    ]
    by_vector = [[each for each in blocks if each[1] == vector] for vector in range(len(round_.vectors))]
    ordered = [each for same in by_vector for each in same[: len(same) // 2 * 2]]
    ordered += (same[-1] for same in by_vector if len(same) % 2)
    halves = (_Rows(*each, half) for both in batched(ordered, 2) for half in range(2) for each in both)
    return [Pair(*each) for each in batched(halves, 2)]


def vector_words(geometry: RoundsGeometry, round_: Round) -> int:
    return len(round_.vectors) * geometry.sequences * geometry.contraction


def partial_words(geometry: RoundsGeometry, round_: Round) -> int | None:
    """The shared memory in which the slices add up their sums, with a buffer for even and for odd steps."""
    words = _padded(len(round_.gates))
    return 2 * geometry.threads * geometry.tiles * words if geometry.slices > 1 and words else None


def _padded(words: int) -> int:
    """To whole accesses."""
    return words if words <= 2 else pl.cdiv(words, VECTOR) * VECTOR


class Products:
    """`weights` has a square block for each product of each set, and `partials` is of `partial_words`."""

    def __init__(self, place: Place, round_: Round, weights: Ref, partials: Ref) -> None:
        self._place, self._geometry, self._round, self._partials = place, place.geometry, round_, partials
        self._highest, self._pairs = place.geometry.terms == 2, pairs(round_)
        self._weights = {rows: self._load(weights, rows) for pair in self._pairs for rows in pair}

    def elements(self, vectors: Sequence[Lanes]) -> Iterator[tuple[ptx.Offset, Lanes]]:
        """Where the thread's element of each vector goes, and what it sends."""
        place, geometry = self._place, self._geometry
        half = divide(place.group, geometry.slice_units // LOAD)[0]
        for number, value in enumerate(vectors):
            swizzle = (place.group & 1) + 2 * ((number % 2 + place.tile + half) & 1)
            index = (place.tile * geometry.groups + place.group) * WARP + (place.coords.pair ^ swizzle) * GROUP
            offset = number * geometry.sequences * geometry.contraction
            yield ptx.Offset(index + place.coords.row, offset), *self._rounded([unless_padding(place.track, value)])

    def multiply(self, buffers: Ref, start: Any, parity: Any) -> list[Lanes]:
        """The thread's sum for each of the round's gates, from the vectors at `start`."""
        geometry, loaded = self._geometry, dict[Any, list[Lanes]]()
        terms = collections.defaultdict[tuple[int, int], list[Lanes]](list)
        for pair in self._pairs:
            upper, lower = (batched(self._weights[rows], 2) for rows in pair)
            left = [(a[0], b[0], a[1], b[1]) for a, b in zip(upper, lower, strict=True)]
            for tiles in pair.columns(geometry.tiles):
                columns = tuple((rows.vector, tile, rows.half) for rows, tile in zip(pair, tiles, strict=True))
                if columns not in loaded:
                    loaded[columns] = self._load_columns(buffers, start, columns)
                chain = list(zip(left, batched(loaded[columns], 2), strict=True))
                # The tensor cores round their sums towards zero, so float32's precision needs those short.
                for short in batched(chain, 2 if self._highest else len(chain)):
                    sums = ptx.tf32_mma(short, self._highest)
                    wanted = range(4) if tiles[0] != tiles[1] else (0, 3)
                    for n in wanted:
                        terms[tiles[n % 2], pair[n // 2].gate].append(sums[n])
        gates = range(len(self._round.gates))
        return self._add_slices(
            [[total(terms[tile, gate]) for gate in gates] for tile in range(geometry.tiles)], parity
        )

    def _rounded(self, values: Sequence[Lanes]) -> Sequence[Lanes]:
        return values if self._highest else ptx.to_tf32(values)

    def _load(self, weights: Ref, rows: _Rows) -> Sequence[Lanes]:
        place, geometry, layer = self._place, self._geometry, self._place.coords.layer
        row = place.coords.weight_set * (weights.shape[0] // (layer.ensemble * layer.directions)) + place.unit
        column, half = place.slice * geometry.slice_units + VECTOR * place.coords.pair, geometry.slice_units // 2
        offsets = range(rows.half * half, (rows.half + 1) * half, LOAD)
        return self._rounded(ptx.load(weights, row + rows.block * geometry.hidden, column, offsets, VECTOR))

    def _load_columns(self, buffers: Ref, start: Any, columns: Sequence[tuple[int, int, int]]) -> list[Lanes]:
        """The right operands for half a slice. Each of the two columns is a vector, a half tile and a half."""
        coords, geometry = self._place.coords, self._geometry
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
        index = self._place.slice * (2 * words) + group * WARP + (sequence ^ swizzle) * GROUP + quarter * VECTOR
        offsets = range(first, first + words, LOAD * HALF_TILE)
        return ptx.load_shared(buffers, index + which * (second - first) + start, offsets, VECTOR)

    def _add_slices(self, by_tile: Sequence[list[Lanes]], parity: Any) -> list[Lanes]:
        """From a slice's sums for every half tile, the totals for the thread's own."""
        place, geometry, gates = self._place, self._geometry, len(by_tile[0])
        if self._partials is None:
            return by_tile[0]
        padded = _padded(gates)
        words, tile_words = min(padded, VECTOR), geometry.threads * padded
        chunks = range(0, tile_words, geometry.threads * words)
        home = parity * (geometry.tiles * tile_words) + place.coords.thread * words
        for tile, sums in enumerate(by_tile):
            ptx.store_shared(self._partials, ptx.Offset(home, tile * tile_words), (2 * sums)[:padded], chunks)
        ptx.sync_block()
        offsets = [n * WARP * words + chunk for n in range(geometry.slices) for chunk in chunks]
        first = home + place.tile * tile_words - place.slice * (WARP * words)
        parts = ptx.load_shared(self._partials, first, offsets, words)
        return [total(parts[gate::padded]) for gate in range(gates)]


def padded_weights(r: Any, geometry: RoundsGeometry) -> Any:
    """From `[sets, blocks, hidden, hidden]`, the matrix that `Products` loads."""
    extra = [(0, size - r.shape[2]) for size in (geometry.hidden, geometry.contraction)]
    return jnp.pad(r, [(0, 0), (0, 0), *extra]).reshape(-1, geometry.contraction)
