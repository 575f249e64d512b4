"""A round's sums over the units. Each warp sends its share, and every thread adds them all up in a fixed order.

For a spread, a warp's share is its own mean and the spread around that. So nothing cancels, however large the mean.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.cell import Total
from pallas_kernels.geometry import GROUP
from pallas_kernels.ptx import VECTOR, WARP, Lanes, splat
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.rounds.geometry import HALF_TILE, RoundsGeometry
from pallas_kernels.rounds.place import Place
from pallas_kernels.rounds.sweep import Round

type Read = Callable[[Lanes, Sequence[int], int], list[Lanes]]
"""So many words at each offset from an index."""


def share_words(geometry: RoundsGeometry, round_: Round) -> int:
    chunks, words = _chunks(round_)
    return chunks * words * geometry.sequences * geometry.groups


def _chunks(round_: Round) -> tuple[int, int]:
    """How many accesses a warp's shares take, and the words of each."""
    count = sum(len(each.arguments) for each in round_.sums)
    return pl.cdiv(count, VECTOR), 2 if count <= 2 else VECTOR


class Totals:
    """The shares lie by chunk, half tile, group and sequence."""

    def __init__(self, place: Place, round_: Round) -> None:
        self._place, self._geometry, self._hidden = place, place.geometry, place.coords.layer.hidden
        self._totals, (self._chunks, self._words) = [each.total for each in round_.sums], _chunks(round_)
        self._chunk_words = self._words * place.geometry.sequences * place.geometry.groups

    def shares(self, summands: Sequence[Sequence[Lanes]]) -> Iterator[tuple[ptx.Offset, Sequence[Lanes]]]:
        """From the thread's summands of each total: what it sends, and where that goes."""
        words = [word for each in zip(self._totals, summands, strict=True) for word in self._share(*each)]
        words += [splat(0, jnp.float32)] * (-len(words) % self._words)
        for number, chunk in enumerate(itertools.batched(words, self._words)):
            yield ptx.Offset(self._index(self._place.group), number * self._chunk_words), chunk

    def add_up(self, read: Read) -> list[list[Lanes]]:
        """Each total's sum, with its mean and its spread in place of that if it has one."""
        row, stride = self._place.coords.row, WARP * self._words
        whole, rest = divmod(self._geometry.groups, GROUP)
        chunks = range(0, self._chunks * self._chunk_words, self._chunk_words)
        offsets = [n * stride + chunk for n in range(whole) for chunk in chunks]
        words = read(self._index(row), offsets, self._words) if whole else []
        if rest:
            last = read(self._index(whole * GROUP + jnp.minimum(row, rest - 1)), chunks, self._words)
            words += (jnp.where(row < rest, word, 0.0) for word in last)
        size = self._chunks * self._words
        shares = (words[n::size] for n in range(size))
        return [
            self._mean_and_spread(each, next(shares), next(shares)) if each.spread else [_over_rows(next(shares))]
            for each in self._totals
        ]

    def _index(self, group: Lanes) -> Lanes:
        place = self._place
        return ((place.tile * self._geometry.groups + group) * HALF_TILE + place.coords.pair) * self._words

    def _share(self, of: Total, summands: Sequence[Lanes]) -> list[Lanes]:
        def counted(values: Sequence[Lanes]) -> Lanes:
            ends = (self._hidden - left_out for left_out in of.left_out)
            return _over_rows(
                [
                    value if end == self._geometry.hidden else jnp.where(self._place.unit < end, value, 0.0)
                    for value, end in zip(values, ends, strict=True)
                ]
            )

        if not of.spread:
            return [counted(summands)]
        mean = counted(summands) * (1 / jnp.maximum(self._count(of, self._place.group), 1.0))
        return [mean, counted([jnp.square(each - mean) for each in summands])]

    def _mean_and_spread(self, of: Total, means: Sequence[Lanes], spreads: Sequence[Lanes]) -> list[Lanes]:
        counts = [self._count(of, self._place.coords.row + n * GROUP) for n in range(len(means))]
        mean = _over_rows(list(map(jnp.multiply, means, counts))) * (1 / of.count(self._hidden))
        apart = (count * (own - mean) * (own - mean) for count, own in zip(counts, means, strict=True))
        return [mean, _over_rows(list(map(jnp.add, spreads, apart)))]

    def _count(self, of: Total, group: Lanes) -> Any:
        """The summands of a group."""
        if not any(of.left_out) and self._hidden == self._geometry.contraction and self._hidden % GROUP**2 == 0:
            return splat(GROUP * len(of.summands), jnp.float32)
        left = (self._hidden - left_out - group * GROUP for left_out in of.left_out)
        return total(jnp.minimum(jnp.maximum(each, 0), GROUP) for each in left).astype(jnp.float32)


def _over_rows(values: Sequence[Lanes]) -> Lanes:
    """Their sum over the warp's eight threads of a sequence, with the same bits in each."""
    value = total(values)
    for distance in (4, 8, 16):
        value += ptx.shuffle_xor(value, distance)
    return value
