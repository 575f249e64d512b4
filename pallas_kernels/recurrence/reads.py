"""What a recurrence reads from device memory at every step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul.projection import Projected, first_rows
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.recurrence.masking import Track
from pallas_kernels.timeline import Step

_SECTOR = 32  # bytes

type Locate = Callable[[Step], tuple[Lanes, Lanes]]
"""For a step, the matrix row that a thread reads, and whether it exists. Zeros come where it does not."""


@dataclasses.dataclass(frozen=True)
class Read:
    """What a thread needs of a matrix at every step: `words` words from each of the `columns`.

    The thread with the next two units reads `stride` columns further on, or the same if that is zero.
    """

    matrix: Ref
    locate: Locate
    columns: Sequence[ptx.Column]
    words: int
    stride: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepInput:
    """A matrix with a row for each step, of which a thread reads `elements` for two units."""

    matrix: Ref
    elements: int = dataclasses.field(metadata={"static": True})

    @property
    def words(self) -> int:
        return self.elements * self.matrix.dtype.itemsize // 4

    def read(self, locate: Locate, column: Any = 0, parts: int = 1) -> Read:
        """One of the equal `parts` of the thread's elements, in the widest accesses."""
        words, spacing = self.words // parts, VECTOR * self.elements // self.words
        further = [column.plus(n * spacing) for n in range(1, words // VECTOR)]
        return Read(self.matrix, locate, [column, *further], min(words, VECTOR), self.elements * (self.elements > 1))


def fetch(reads: Any, step: Step) -> Any:
    """The words of a pytree of `Read`s. Tracks of one sequence share what they read of its first column."""
    done: dict[Any, list[Lanes]] = {}

    def load(read: Read) -> list[Lanes]:
        (row, exists), width = read.locate(step), 4 * read.words // read.matrix.dtype.itemsize
        if (key := (id(read.matrix), read.locate, *map(id, read.columns))) not in done:
            done[key] = [word for at in read.columns for word in ptx.load(read.matrix, row, at, [0], width, exists)]
        return done[key]

    return jax.tree.map(load, reads)


def prefetch_groups(reads: Any, step: Step, pair: Lanes, groups: int) -> None:
    """Brings into the L2 cache what a warp will `fetch` for adjacent groups, given the `Read`s of the first.

    A group's four threads name the four sectors of a line, since each line of each instruction costs a request.
    """
    for read in jax.tree.leaves(reads):
        (row, exists), first, sector = read.locate(step), read.columns[0], _SECTOR // read.matrix.dtype.itemsize
        if not read.stride:
            ptx.prefetch(read.matrix, row, first, exists)
            continue
        span, column = 4 * read.stride * groups, first.base + first.offset + pair * (sector - read.stride)
        for start in range(0, span, 4 * sector):
            wanted = exists if span - start >= 4 * sector else exists & (pair * sector < span - start)
            ptx.prefetch(read.matrix, row, jnp.minimum(column + start, read.matrix.shape[1] - 1), wanted)


def step_words(inputs: Any) -> int:
    """All that a thread reads of a pytree of `StepInput`s, at a step and for two units."""
    return sum(each.words for each in jax.tree.leaves(inputs, lambda node: isinstance(node, StepInput)))


class StepValues(NamedTuple):
    """The resets, and the operands that change with the step: first as `StepInput`s, then as their words."""

    resets: Any
    step: Sequence[Any]
    element: Sequence[Any]

    @classmethod
    def of(cls, layer: Layer, arguments: Arguments) -> "StepValues":
        def padded(array: Any) -> Any:
            by_direction = array.reshape(-1, layer.directions, layer.hidden)
            return jax.lax.collapse(jnp.pad(by_direction, ((0, 0), (0, 0), (0, layer.stored_hidden - layer.hidden))), 1)

        resets, operands = arguments.resets, arguments.operands
        return cls(
            None if resets is None else StepInput(resets.reshape(-1, 1).astype(jnp.int32), 1),
            [StepInput(each.reshape(-1, 1), 1) for each in operands.step],
            [StepInput(padded(each), 2) for each in operands.element],
        )

    def reads(self, track: Track) -> "StepValues":
        """The `Read`s of a track of two units."""
        return StepValues(
            self.resets and self.resets.read(track.timeline.locate_reset),
            [each.read(track.timeline.locate) for each in self.step],
            [each.read(track.locate, track.column(track.layer.stored_hidden)) for each in self.element],
        )

    def pick(self, sequence: int, element: int) -> "StepValues":
        """From the words of some sequences and of some elements, one unit's values."""
        reset = self.resets[sequence] if self.resets else None
        return StepValues(reset, [each[sequence] for each in self.step], [each[element] for each in self.element])


class ForwardInputs(NamedTuple):
    """The projected gates, their inverse scales and the rest: first as `StepInput`s, then as their words."""

    gates: Any
    inv_scales: Any
    values: StepValues

    @classmethod
    def of(cls, layer: Layer, projected: Projected, values: StepValues) -> "ForwardInputs":
        inv_scales = None if projected.inv_scales is None else StepInput(projected.inv_scales, 1)
        return cls(StepInput(projected.gates, 2 * layer.options.cell.slots), inv_scales, values)

    @property
    def step_words(self) -> int:
        return step_words(self)

    @staticmethod
    def locate(track: Track) -> tuple[ptx.Offset, Locate, Locate]:
        """The column of a track's first gate, and the rows of its gates and of their inverse scales."""
        layer = track.layer
        column = track.column(layer.stored_hidden, layer.options.cell.slots)
        padding, first_scale = first_rows(layer, track.timeline.coords.member, column.base + column.offset)

        def from_row(first: Any, step: Step) -> tuple[Lanes, Lanes]:
            row, exists = track.locate(step)
            return first + row, exists

        return column, functools.partial(from_row, padding), functools.partial(from_row, first_scale)

    def reads(self, track: Track) -> "ForwardInputs":
        """The `Read`s of a track of two units."""
        column, locate_gates, locate_scales = self.locate(track)
        inv_scales = self.inv_scales and self.inv_scales.read(locate_scales)
        return ForwardInputs(self.gates.read(locate_gates, column), inv_scales, self.values.reads(track))


def decode_gates(words: Sequence[Lanes], inv_scales: Sequence[Lanes] | None, slots: int) -> list[Sequence[Lanes]]:
    """The projected gates of some units, from their words and each one's inverse scale."""
    if inv_scales is None:
        return list(batched(words, slots))
    units = zip(batched(ptx.unpack(words), slots), inv_scales, strict=True)
    return [[gate * inv_scale for gate in gates] for gates, inv_scale in units]
