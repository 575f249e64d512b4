"""What a unit reads that is the same at every step: its gates' biases, and the operands of its unit and of its row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.cell import Operands
from pallas_kernels.geometry import GROUP, BulkGeometry, RegisterGeometry, SpecializedGeometry
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.recurrence.masking import Track
from pallas_kernels.recurrence.reads import StepValues


class Constants(NamedTuple):
    """First as matrices, and then as one unit's values, in which the biases have their gates' gains."""

    biases: Sequence[Any]
    unit: Sequence[Any]
    row: Sequence[Any]

    @classmethod
    def of(cls, arguments: Arguments) -> "Constants":
        arrays = arguments.weights.b, arguments.operands.unit, arguments.operands.row
        return cls(*jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), arrays))

    def operands(self, values: StepValues) -> Operands[Sequence[Lanes]]:
        return Operands(self.unit, self.row, values.step, values.element)


def table_size(layer: Layer) -> int:
    """The words of a table in shared memory with each unit's values."""
    cell = layer.options.cell
    return pl.cdiv(len(cell.gates) + cell.operands.unit, VECTOR) * VECTOR * _table_units(layer)


def table_words(layer: Layer, backward: bool) -> int | None:
    """`table_size`, if the threads have no registers for their units' values."""
    geometry = layer.geometry
    full = isinstance(geometry, RegisterGeometry) and (
        geometry.short_of_registers if backward else geometry.warps == 16
    )
    return table_size(layer) if full or isinstance(geometry, BulkGeometry | SpecializedGeometry) else None


def load(
    matrices: Constants, tracks: Sequence[Track], table: Ref | None
) -> Callable[[Sequence[Track]], list[list[Constants]]]:
    """Returns a function that gives a step the values of some of these tracks, unit by unit.

    Tracks of the same units share their registers. In a `table`, warps of the same units share their words.
    """
    coords = tracks[0].timeline.coords
    layer, gates = coords.layer, len(coords.layer.options.cell.gates)
    units = {_key(unit): unit for track in tracks for unit in track.units()}

    def from_device(unit: Track) -> list[Lanes]:
        values = [
            value
            for matrix in (*matrices.biases, *matrices.unit)
            for value in ptx.load(
                matrix, coords.weight_set, unit.unit, range(0, matrix.shape[1], layer.hidden), 1, unit.real
            )
        ]
        return [*map(jnp.multiply, values[:gates], layer.options.cell.gains), *values[gates:]]

    def in_table(unit: Track) -> tuple[Lanes, range]:
        first, stride = unit.unit.base - coords.block * layer.geometry.units, VECTOR * _table_units(layer)
        return VECTOR * first, range(VECTOR * unit.unit.offset, table_size(layer), stride)

    held = {key: from_device(unit) for key, unit in units.items()}
    rows = {track: [track.load_carry(matrix) for matrix in matrices.row] for track in tracks}
    if table is not None:
        for key, unit in units.items():
            index, offsets = in_table(unit)
            ptx.store_shared(table, index, (VECTOR * held[key])[: VECTOR * len(offsets)], offsets)
        ptx.sync_block()

    def read(tracks: Sequence[Track]) -> list[list[Constants]]:
        values, stop = dict(held), gates + len(matrices.unit)
        if table is not None:
            wanted = {_key(unit): unit for track in tracks for unit in track.units()}
            values = {key: ptx.load_shared(table, *in_table(unit), VECTOR) for key, unit in wanted.items()}
        return [
            [
                Constants(values[_key(unit)][:gates], values[_key(unit)][gates:stop], [row[n] for row in rows[track]])
                for n, unit in enumerate(track.units())
            ]
            for track in tracks
        ]

    return read


def _table_units(layer: Layer) -> int:
    """The idle slices of a bulk team have units past their block's, up to its fourth group."""
    return max(layer.geometry.units, 4 * GROUP)


def _key(unit: Track) -> tuple[int, int]:
    return id(unit.unit.base), unit.unit.offset
