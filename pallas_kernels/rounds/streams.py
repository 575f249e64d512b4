"""The matrices that a sweep reads and writes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.rounds.place import Place


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """A float32 matrix whose rows hold some of a step's arguments or results, once or for each direction.

    Each takes `width` columns: one for each unit, or one for them all.
    """

    matrix: Ref
    numbers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})

    def load(self, place: Place, row: Any, exists: Lanes | None) -> dict[Any, Lanes]:
        """The assembler would put a read-only load off until just before its use."""
        values = ptx.load(self.matrix, row, *self._columns(place), when=exists, read_only=False)
        return dict(zip(self.numbers, values, strict=True))

    def prefetch(self, place: Place, row: Lanes, exists: Lanes) -> None:
        """Into the L2 cache. The warp's units share a sector, so each of its rows of threads names another value."""
        column = self._columns(place)[0]
        for first in range(0, len(self.numbers), GROUP):
            number = jnp.minimum(place.coords.row + first, len(self.numbers) - 1)
            ptx.prefetch(self.matrix, row, column + number * self.width, exists)

    def store(self, place: Place, row: Lanes, values: Sequence[Lanes], when: Lanes) -> None:
        column, offsets = self._columns(place)
        ptx.store(self.matrix, row, column, values, when if self.width > 1 else when & (place.unit == 0), offsets)

    def _columns(self, place: Place) -> tuple[Any, range]:
        size = len(self.numbers) * self.width
        first = place.coords.direction * size if self.matrix.shape[1] > size else 0
        return first + place.unit * int(self.width > 1), range(0, size, self.width)


class Inputs(NamedTuple):
    """By what their rows are: steps, sets of weights, or sequences. `carry` has the first values of what is carried."""

    steps: Sequence[Stream]
    resets: Sequence[Stream]
    units: Sequence[Stream]
    rows: Sequence[Stream]
    carry: Sequence[Stream]
    lengths: Lengths | None


class Outputs(NamedTuple):
    """Results for every step, those that are carried, and those that are added up over a sequence's steps."""

    steps: Any
    carry: Sequence[Stream]
    sums: Any = ()


def streams(tree: Any) -> list[Stream]:
    return jax.tree.leaves(tree, lambda node: isinstance(node, Stream))
