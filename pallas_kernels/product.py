"""Weights that stay in registers, and their product with a tile of sequences."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pallas_kernels import ptx, scaling
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import FRAGMENT, TILE, RegisterGeometry

ROW_WORDS = TILE // 2  # one row of a right operand: a float16 for each sequence
type Planes = Sequence[Sequence[Lanes]]
"""For each plane, a word for every eight steps of the contraction."""


class Row(NamedTuple):
    """A row of an operand, shared by four threads, and the scale that restores its products."""

    planes: Planes
    down: Lanes


def hold(values: Sequence[Lanes], planes: int) -> Row:
    """Scales and packs a row, of which a thread gives two adjacent values in every eight."""
    up, down = scaling.scales(scaling.largest_among(ptx.largest(values), (1, 2)))
    return Row(scaling.to_planes(values, [up], planes), down)


def limit_loads(geometry: RegisterGeometry) -> None:
    """Between rows of weights: keeps the assembler from loading more at once than the registers hold."""
    if geometry.weight_registers * max(256, geometry.threads) > 64 * 256:
        ptx.schedule_barrier()


def load_operand(shared: Ref, start: Lanes, lane: Lanes, rows: int, planes: int, plane_words: int) -> Planes:
    """Reads `rows` rows of a right operand, from the word `start` on."""
    index = start + lane * ROW_WORDS
    return [
        ptx.load_fragments(shared, index, [plane * plane_words + row * ROW_WORDS for row in range(0, rows, FRAGMENT)])
        for plane in range(planes)
    ]


def multiply(top: Planes, bottom: Planes, operand: Planes, chain: int) -> list[Lanes]:
    """The sums of two rows with the thread's two sequences, row by row.

    Chains of `chain` products run side by side. That cuts the latency, and also the error, since the
    tensor cores round their sums towards zero.
    """

    def terms(left: int, right: int) -> list[tuple[Sequence[Lanes], Sequence[Lanes]]]:
        a, b, x = top[left], bottom[left], operand[right]
        return [((a[k], b[k], a[k + 1], b[k + 1]), (x[k], x[k + 1])) for k in range(0, len(x), 2)]

    main = terms(0, 0)
    chains = [main[k : k + chain] for k in range(0, len(main), chain)]
    if len(operand) == 2:
        chains.insert(0, terms(0, 1) + terms(1, 0))
    return [total(sums) for sums in zip(*ptx.mma(chains), strict=True)]


def total(values: Iterable[Lanes]) -> Lanes:
    """The sum, in a fixed order."""
    return functools.reduce(operator.add, values)
