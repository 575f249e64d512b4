"""One scale along the steps that a weight's gradient adds up.

A step's term has the scale of its group of dz times that of its x or h. On its way to the tensor cores, dz is
brought to the scale of the group's largest term. Such products of scales can leave float32's range, so they are
sums of exponents.
"""

from collections.abc import Callable, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import AnyRows
from pallas_kernels.matmul.history import box_corner, exponents, for_boxes
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import Block, Box, Stage, Tiles
from pallas_kernels.ptx import WARP, Lanes, Ref, splat
from pallas_kernels.scaling import exponent, power_of_two

NOTHING = -1000  # stands for the exponent of zero, which marks an operand that counts for nothing
_LEAST = -126  # of float32's exponents

type _Biases = Sequence[Sequence[Lanes]]
"""For each block, the sums so far of the thread's two rows."""


class Place(NamedTuple):
    """A tile's set, first step, first group and column. `operand` is 0 for x and 1 for h."""

    weight_set: Number
    step: Number
    group: Number
    column: Number
    operand: Number


class StepScales(NamedTuple):
    """The inverse scales of dz and of what it meets, and for x, h and the bias each group's largest term's exponent."""

    dz: Any
    read: Any
    largest: Sequence[Int[Array, "sets groups"]]

    @classmethod
    def of(cls, dz: Float[Array, "sets groups steps"], read: Float[Array, "sets operands steps"]) -> "StepScales":
        """The operands are x, and each direction's h."""
        own = or_nothing(exponent(dz.astype(jnp.float32))).reshape(len(dz), read.shape[1] - 1, -1, dz.shape[2])
        others = or_nothing(exponent(read))[:, :, None]
        largest = maxima((own + others[:, :1], own + others[:, 1:], own), 3)
        return cls(
            AnyRows(for_boxes(dz)), AnyRows(for_boxes(read, spare=0)), [each.reshape(dz.shape[:2]) for each in largest]
        )

    @staticmethod
    def box_shapes(tiles: Tiles, group_rows: int) -> tuple[tuple[int, int], ...]:
        return (tiles.rows // group_rows, tiles.stage_k), (1, tiles.stage_k)

    def boxes(self, place: Place, direction: Number, directions: int, steps: Number | int) -> tuple[Box, Box]:
        def box(matrices: Ref, rows: int, first: Number) -> Box:
            return Box(matrices, place.weight_set, lambda k: box_corner(rows, steps, first, place.step + k))

        operand = place.operand * (1 + direction)
        return box(self.dz, self.largest[0].shape[1], place.group), box(self.read, 1 + directions, operand)


def maxima(exponents: Sequence[Int[Array, "*all"]], axis: int) -> Sequence[Int[Array, "*rest"]]:
    """In one launch, where XLA would take several for each. Those of nothing but zeros are half of `NOTHING`."""
    least = (np.int32(NOTHING // 2),) * len(exponents)
    return lax.reduce(tuple(exponents), least, lambda *both: tuple(map(jnp.maximum, *both)), [axis])


def or_nothing(exponent: Int[Array, "*steps"]) -> Int[Array, "*steps"]:
    return jnp.where(exponent >= _LEAST, exponent, NOTHING)


class ToLargestStep:
    """A `Rescale`. A lane finds the factors of two of a stage's steps, and passes them to the rest of the warp.

    It also adds up dz for the biases, in a product with their factors. The tiles of a row's `columns` take turns at it.
    """

    def __init__(
        self, tiles: Tiles, scales: StepScales, place: Place, columns: int, store: Callable[[Sequence[Lanes]], None]
    ) -> None:
        self._stage_k, self._column, self._columns, self._store = tiles.stage_k, place.column, columns, store
        self._lane = ptx.thread_index() & (WARP - 1)
        group_rows = tiles.rows // tiles.boxes[0][0]
        self._each = 1 if group_rows > 8 else 2  # the groups of a thread's two rows in a block, which are 8 apart
        self._groups = [divide(row, group_rows)[0] for row in tiles.thread_rows()[:: 2 // self._each]]
        groups = [jnp.minimum(place.group + each, scales.largest[0].shape[1] - 1) for each in self._groups]
        by_x, by_h, self._largest_for_bias = (
            [ptx.load(largest, place.weight_set, group)[0] for group in groups] for largest in scales.largest
        )
        self._largest = [jnp.where(place.operand == 0, *each) for each in zip(by_x, by_h, strict=True)]

    def begin(self) -> _Biases:
        return [[splat(0, jnp.float32)] * 2] * (len(self._groups) // self._each)

    def stage(self, stage: Stage, biases: _Biases, use: Callable[[int, Block], None]) -> _Biases:
        words = self._stage_k // 2
        own = [exponents(stage.read(0, group * words + (self._lane & (words - 1)))) for group in self._groups]
        others = list(map(or_nothing, exponents(stage.read(1, self._lane & (words - 1)))))
        factors = [
            _factors([a + b for a, b in zip(each, others, strict=True)], largest)
            for each, largest in zip(own, self._largest, strict=True)
        ]

        def add_biases() -> _Biases:
            pairs = (list(map(or_nothing, each)) for each in own)
            by_block = batched(map(_factors, pairs, self._largest_for_bias), self._each)
            return list(map(self._add_up, stage.blocks, by_block, biases))

        turn = divide(divide(stage.k, self._stage_k)[0], self._columns)[1] == self._column
        biases = lax.cond(turn, add_biases, lambda: biases)
        for block, (terms, groups) in enumerate(zip(stage.blocks, batched(factors, self._each), strict=True)):
            eighths = (
                [ptx.shuffle(word, 4 * n + (self._lane & 3)) for word in groups] for n in range(self._stage_k // 8)
            )
            by_fragment = [[first[0], first[-1], second[0], second[-1]] for first, second in batched(eighths, 2)]
            use(block, [list(map(ptx.multiply_packed, term, by_fragment)) for term in terms])
        return biases

    def _add_up(self, terms: Block, factors: Sequence[Lanes], totals: Sequence[Lanes]) -> list[Lanes]:
        """Each eighth of the steps has its factors in a column of its own, where its lanes hold them."""
        rights = ([jnp.where(self._lane >> 2 == n, word, 0) for n in range(self._stage_k // 8)] for word in factors)
        sums = ptx.mma(
            [[each for term in terms[::-1] for each in zip(term, batched(right, 2), strict=True)] for right in rights]
        )
        return [totals[0] + sums[0][0] + sums[0][1], totals[1] + sums[-1][2] + sums[-1][3]]

    def end(self, biases: _Biases) -> None:
        sums = []
        for total, largest in zip(chain(*biases), self._by_row(self._largest_for_bias), strict=True):
            total += ptx.shuffle_xor(total, 1)
            sums.append((total + ptx.shuffle_xor(total, 2)) * power_of_two(largest))
        self._store(sums)

    def undo(self) -> list[tuple[Lanes, Lanes]]:
        """For each of the thread's rows, two factors of the inverse of its sums' scale."""
        return self._by_row([(power_of_two(each >> 1), power_of_two(each - (each >> 1))) for each in self._largest])

    def _by_row[T](self, by_group: Sequence[T]) -> list[T]:
        return [each for each in by_group for _ in range(2 // self._each)]


def _factors(exponents: Sequence[Lanes], largest: Lanes) -> Lanes:
    """Those of two steps, as float16. Only the factor of a dz of zeros could pass one, and that must stay finite."""
    return ptx.pack([power_of_two(jnp.minimum(each - largest, 0)) for each in exponents])[0]
