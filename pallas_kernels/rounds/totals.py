"""A round's sums over the units. Each warp sends its share, and every thread adds them all up in a fixed order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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

_ROWS = 4, 8, 16  # the distances between a warp's eight threads of one sequence


class _Moments(NamedTuple):
    """Those of some values. A count that all threads have is a Python number."""

    size: Any
    mean: Any
    spread: Any

    def merge(self, other: "_Moments") -> "_Moments":
        """It takes no difference of squares, so nothing cancels, however large the mean."""
        size, distance = self.size + other.size, other.mean - self.mean
        inverse = 1 / size if isinstance(size, float) else ptx.approximate("rcp", jnp.maximum(size, 1.0))
        step = distance * (other.size * inverse)
        return _Moments(size, self.mean + step, self.spread + other.spread + (step * self.size) * distance)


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
        """From the thread's summands of each total: where the warp's shares go, and what they are."""
        words = [word for each in zip(self._totals, summands, strict=True) for word in self._share(*each)]
        words += [splat(0, jnp.float32)] * (-len(words) % self._words)
        for number, chunk in enumerate(itertools.batched(words, self._words)):
            yield ptx.Offset(self._index(self._place.group), number * self._chunk_words), chunk

    def add_up(self, read: Read) -> list[Lanes]:
        """Each total's sum, or its mean and its spread. A thread starts from the shares of every eighth group."""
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

        def moments(of: Total) -> list[Lanes]:
            sizes = [self._summands(of, first, row) for first in range(0, self._geometry.groups, GROUP)]
            return _merge_rows(list(map(_Moments, sizes, next(shares), next(shares))))

        return [value for of in self._totals for value in (moments(of) if of.spread else [_add_rows(next(shares))])]

    def _index(self, group: Lanes) -> Lanes:
        place = self._place
        return ((place.tile * self._geometry.groups + group) * HALF_TILE + place.coords.pair) * self._words

    def _share(self, of: Total, summands: Sequence[Lanes]) -> list[Lanes]:
        def counted(value: Any, left_out: int) -> Any:
            end = self._hidden - left_out
            return value if end == self._geometry.hidden else jnp.where(self._place.unit < end, value, zero)

        zero = splat(0, jnp.float32)
        values = list(map(counted, summands, of.left_out))
        if not of.spread:
            return [_add_rows(values)]
        return _merge_rows([_Moments(counted(1.0, n), each, -0.0) for each, n in zip(values, of.left_out, strict=True)])

    def _summands(self, of: Total, first: int, row: Lanes) -> Any:
        """How many a group has. It is the thread's among eight, from the `first` on."""
        ends = [self._hidden - left_out - first * GROUP for left_out in of.left_out]
        if min(ends) >= GROUP * GROUP:
            return float(GROUP * len(ends))
        return total(jnp.minimum(jnp.maximum(end - row * GROUP, 0), GROUP) for end in ends).astype(jnp.float32)


def _add_rows(values: Sequence[Lanes]) -> Lanes:
    """Their sum over the warp's eight threads of a sequence."""
    value = total(values)
    for distance in _ROWS:
        value += ptx.shuffle_xor(value, distance)
    return value


def _merge_rows(parts: Sequence[_Moments]) -> list[Lanes]:
    """Likewise, their mean and their spread."""
    while len(parts) > 1:
        parts = [first.merge(*others) if others else first for first, *others in itertools.batched(parts, 2)]
    (own,) = parts
    for distance in _ROWS:
        own = own.merge(
            _Moments(*(each if isinstance(each, float) else ptx.shuffle_xor(each, distance) for each in own))
        )
    return [own.mean, own.spread]
