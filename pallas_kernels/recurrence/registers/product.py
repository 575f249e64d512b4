"""The product of weights in registers with a batch tile."""

import functools
import operator
from collections.abc import Iterable, Sequence

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, FRAGMENT, RegisterGeometry
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.scaling import Terms

ROW_WORDS = BATCH_TILE // 2  # one row of a right operand: a float16 for each sequence


def limit_loads(geometry: RegisterGeometry) -> None:
    """Between rows of weights: keeps the assembler from loading more at once than the registers hold."""
    if geometry.weight_registers * max(256, geometry.threads) > 64 * 256:
        ptx.scheduling_barrier()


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
        a, b, x = top[left], bottom[left], operand[right]
        return [((a[k], b[k], a[k + 1], b[k + 1]), (x[k], x[k + 1])) for k in range(0, len(x), 2)]

    main = products(0, 0)
    chains = [main[k : k + chain] for k in range(0, len(main), chain)]
    if len(operand) == 2:
        chains.insert(0, products(0, 1) + products(1, 0))
    return [total(sums) for sums in zip(*ptx.mma(chains), strict=True)]


def total(values: Iterable[Lanes]) -> Lanes:
    """The sum, in a fixed order."""
    return functools.reduce(operator.add, values)
