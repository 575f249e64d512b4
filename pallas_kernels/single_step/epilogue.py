"""Runs the cell on a tile's sums, and stores the carry."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

from pallas_kernels import ptx
from pallas_kernels.cell import MOST_GATES
from pallas_kernels.indexing import divide
from pallas_kernels.matmul.order import Number
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.single_step.operands import QUAD_UNITS, TILE_UNITS, Sizes, keeps_carry


class CellInputs(NamedTuple):
    """The carry with a flag for each of its rows, and matrices with each unit's biases and operands."""

    carry: Sequence[Ref]
    resets: Ref
    biases: Sequence[Ref]
    operands: Sequence[Ref]


class _Units(NamedTuple):
    """A thread's `VECTOR` adjacent units, in matrices whose rows are as aligned as the hidden size lets them be."""

    first: Lanes
    hidden: int

    @property
    def _accesses(self) -> range:
        return range(0, VECTOR, math.gcd(self.hidden, VECTOR))

    def load(self, matrix: Ref, row: ptx.Index, when: Lanes | bool = True, start: int = 0) -> list[Lanes]:
        width = self._accesses.step
        loads = (ptx.load(matrix, row, self.first, [start + n], width, self._has(n) & when) for n in self._accesses)
        return [value for values in loads for value in values]

    def store(self, matrix: Ref, row: Lanes, values: Sequence[Lanes], when: Lanes) -> None:
        for n, words in zip(self._accesses, batched(values, self._accesses.step), strict=True):
            ptx.store(matrix, row, self.first, words, self._has(n) & when, [n])

    def _has(self, n: int) -> Lanes:
        return self.first < self.hidden - n


def run_cell(
    sizes: Sizes,
    inputs: CellInputs,
    out: Sequence[Ref],
    sequences: Sequence[Lanes],
    column: Number,
    sums: Sequence[Sequence[Lanes]],
) -> None:
    """For the tile at a `column` of all sets. `sums` has a list for each of the thread's `sequences`."""
    (weight_set, own_column), options = divide(column, sizes.column_tiles), sizes.options
    in_quad = ptx.thread_index() & 3
    rows, exist = [weight_set * sizes.batch + each for each in sequences], [each < sizes.batch for each in sequences]
    linked = [keeps_carry(inputs.resets, *each) for each in zip(rows, exist, strict=True)]

    def run_units(in_tile: Lanes, totals: Sequence[Sequence[Lanes]]) -> None:
        units, cell = _Units(own_column * TILE_UNITS + in_tile, sizes.hidden), options.cell
        read = inputs.carry if cell.reads_h else inputs.carry[:-1]
        states = [[units.load(matrix, *each) for matrix in read] for each in zip(rows, linked, strict=True)]
        biases, operands = (
            [
                units.load(each, weight_set, start=start)
                for each in kind
                for start in range(0, each.shape[1], sizes.hidden)
            ]
            for kind in (inputs.biases, inputs.operands)
        )
        for at, exists, own, values in zip(rows, exist, states, totals, strict=True):
            gates = [
                [(total + each) * cell.gains[n] for total, each in zip(values[n::MOST_GATES], bias, strict=True)]
                for n, bias in enumerate(biases)
            ]
            arguments = zip(*gates, *own, *[[None] * VECTOR] * (cell.states - len(own)), *operands, strict=True)
            results = zip(*(cell.run(each, options.highest) for each in arguments), strict=True)
            for matrix, new in zip(out, results, strict=True):
                units.store(matrix, at, new, exists)

    for n, totals in enumerate(zip(*(batched(each, MOST_GATES * VECTOR) for each in sums), strict=True)):
        run_units(n * QUAD_UNITS + in_quad * VECTOR, totals)
