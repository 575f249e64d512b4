"""Runs the cell on a tile's sums, and stores the carry."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

from pallas_kernels import ptx
from pallas_kernels.cells import GATES, Context, Update
from pallas_kernels.indexing import divide
from pallas_kernels.matmul.order import Number
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.single_step.operands import QUAD_UNITS, TILE_UNITS, Sizes, keeps_carry


class CellInputs(NamedTuple):
    """`Right.affine`, the carry's first array with a flag for each of its rows, and `Weights.extra`."""

    affine: Ref
    state: Ref
    resets: Ref
    extra: Ref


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
    direction = divide(weight_set, len(options.reverse))[1]
    linked = [keeps_carry(inputs.resets, *each) for each in zip(rows, exist, strict=True)]

    def step(totals: Sequence[Lanes], state: Lanes, constants: tuple[Any, ...]) -> Update:
        affine, *extra = constants
        gates = [total * affine[n] + affine[GATES + n] for n, total in enumerate(totals)]
        return options.cell.step(gates, state, Context(extra, direction, options.highest))

    def run_units(in_tile: Lanes, totals: Sequence[Sequence[Lanes]]) -> None:
        units = _Units(own_column * TILE_UNITS + in_tile, sizes.hidden)
        states = [units.load(inputs.state, *each) for each in zip(rows, linked, strict=True)]
        words = ptx.load(inputs.affine, column * TILE_UNITS + in_tile, 0, range(0, 2 * GATES * VECTOR, GATES), GATES)
        starts = () if inputs.extra is None else range(0, inputs.extra.shape[1], sizes.hidden)
        extra = [units.load(inputs.extra, weight_set, start=start) for start in starts]
        constants = list(zip(batched(words, 2 * GATES), *extra, strict=True))
        for at, exists, state, values in zip(rows, exist, states, totals, strict=True):
            updates = list(map(step, batched(values, GATES), state, constants))
            for matrix, new in zip(out, ([each.state for each in updates], [each.h for each in updates]), strict=False):
                units.store(matrix, at, new, exists)

    for n, totals in enumerate(zip(*(batched(each, GATES * VECTOR) for each in sums), strict=True)):
        run_units(n * QUAD_UNITS + in_quad * VECTOR, totals)
