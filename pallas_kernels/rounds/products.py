"""What a sweep asks of a round's products. Their weights are in registers."""

import abc
from collections.abc import Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.masking import unless_padding
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.rounds.exchange import Exchange
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.sweep import Round
from pallas_kernels.timeline import Step


def padded_weights(r: Float[Array, "sets blocks hidden hidden"], geometry: RoundsGeometry) -> Float[Array, "rows k"]:
    extra = [(0, size - r.shape[2]) for size in (geometry.hidden, geometry.contraction)]
    return jnp.pad(r, [(0, 0), (0, 0), *extra]).reshape(-1, geometry.contraction)


class Products(abc.ABC):
    """Those of the round with this `number`, from `padded_weights`. `shared` has its `shared_words`."""

    def __init__(self, team: Exchange, number: int, round_: Round, weights: Ref, shared: Ref) -> None:
        self.team, self.number, self.round, self.shared = team, number, round_, shared
        self.place, self.geometry, self._matrix = team.place, team.geometry, weights

    @staticmethod
    @abc.abstractmethod
    def received_words(geometry: RoundsGeometry, round_: Round) -> int:
        """A block's, at each step."""

    @staticmethod
    @abc.abstractmethod
    def shared_words(geometry: RoundsGeometry, round_: Round) -> int | None:
        """Those in which a block's warps meet at a barrier, if they do: a buffer for even steps and one for odd."""

    @staticmethod
    @abc.abstractmethod
    def mmas(geometry: RoundsGeometry, round_: Round) -> int:
        """A warp's, at each step."""

    @abc.abstractmethod
    def send(self, step: Step, vectors: Sequence[Lanes]) -> None:
        """Starts from the thread's element of each vector."""

    @abc.abstractmethod
    def receive(self, step: Step, start: Any) -> list[Lanes]:
        """The thread's sum for each of the round's gates, from what has arrived at `start`."""

    def element(self, value: Lanes) -> Lanes:
        """As it is multiplied."""
        return self._rounded([unless_padding(self.place.track, value)])[0]

    def load_weights(
        self, block: int, row: Lanes, column: Lanes, offsets: Sequence[int], width: int
    ) -> Sequence[Lanes]:
        layer = self.place.coords.layer
        first = self.place.coords.weight_set * (self._matrix.shape[0] // (layer.ensemble * layer.directions))
        return self._rounded(ptx.load(self._matrix, first + block * self.geometry.hidden + row, column, offsets, width))

    def multiply(self, upper: Sequence[Lanes], lower: Sequence[Lanes], columns: Sequence[Lanes]) -> list[Lanes]:
        """The four sums of a chain of `mma`s, each of which takes two of the values of every operand.

        The tensor cores round their sums towards zero, so float32's precision needs short chains.
        """
        split = self.geometry.terms == 2
        operands = zip(*(batched(each, 2) for each in (upper, lower, columns)), strict=True)
        chain = [((a[0], b[0], a[1], b[1]), right) for a, b, right in operands]
        sums = (ptx.tf32_mma(short, split) for short in batched(chain, 2 if split else len(chain)))
        return list(map(total, zip(*sums, strict=True)))

    def _rounded(self, values: Sequence[Lanes]) -> Sequence[Lanes]:
        return values if self.geometry.terms == 2 else ptx.to_tf32(values)
