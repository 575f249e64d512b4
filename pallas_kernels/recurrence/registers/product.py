"""The product of weights in registers with a batch tile."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, FRAGMENT, RegisterGeometry
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.scaling import Terms

ROW_WORDS = BATCH_TILE // 2  # one row of a right operand: a float16 for each sequence


def paced[Row](rows: Sequence[Row], geometry: RegisterGeometry) -> Iterator[Row]:
    """Rows of weights to load and pack. Where registers are short, half load at once and then a quarter at a time."""
    for done, row in enumerate(rows, 1):
        yield row
        quarters = 4 * done // len(rows)
        if geometry.short_of_registers and quarters >= 2 and quarters > 4 * (done - 1) // len(rows):
            ptx.scheduling_barrier(quarters)


def load_operand(shared: Ref, start: Lanes, lane: Lanes, rows: int, terms: int, term_words: int) -> Terms:
    """Reads `rows` rows of a right operand, from the word `start` on."""
    index = start + lane * ROW_WORDS
    return [
        ptx.load_fragments(shared, index, [term * term_words + row * ROW_WORDS for row in range(0, rows, FRAGMENT)])
        for term in range(terms)
    ]


def multiply(top: Terms, bottom: Terms, operand: Terms, chain: int) -> list[Lanes]:
    """The sums of two rows with the thread's two sequences, row by row.

    Chains of `chain` products run side by side. That cuts the latency, and also the error, since the
    tensor cores round their sums towards zero.
    """

    def products(left: int, right: int) -> list[tuple[Sequence[Lanes], Sequence[Lanes]]]:
        rows = [word for pair in zip(top[left], bottom[left], strict=True) for word in pair]
        return list(zip(batched(rows, 4), batched(operand[right], 2), strict=True))

    main = products(0, 0)
    chains = [main[k : k + chain] for k in range(0, len(main), chain)]
    if len(operand) == 2:
        chains.insert(0, products(0, 1) + products(1, 0))
    return [total(sums) for sums in zip(*ptx.mma(chains), strict=True)]


def multiply_one(row: Terms, operand: Terms, chain: int) -> list[Lanes]:
    """`multiply` for a row with no partner. Its halves stand in for two rows, so that no register holds zeros."""
    (top, bottom), (first, second) = (
        ([term[: len(term) // 2] for term in terms], [term[len(term) // 2 :] for term in terms])
        for terms in (row, operand)
    )
    return list(map(operator.add, multiply(top, bottom, first, chain)[:2], multiply(top, bottom, second, chain)[2:]))


def total(values: Iterable[Lanes]) -> Lanes:
    """The sum, in a fixed order."""
    return functools.reduce(operator.add, values)
