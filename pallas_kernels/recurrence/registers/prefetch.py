"""Brings each warp its inputs several steps early, through a ring in shared memory.

Four neighbouring threads always copy adjacent bytes of one sequence: scattered over threads, the same
bytes take several times as long. A warp reads only what it copied itself, so the ring needs no barrier.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, RegisterGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref
from pallas_kernels.recurrence import constants
from pallas_kernels.recurrence.reads import Locate, Read, StepInput
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step

_ALIGNMENT = 256  # words, of each array in shared memory


@dataclasses.dataclass(frozen=True)
class Field:
    """A matrix's part of a step.

    A thread copies `words` words from each of its `columns` to its `targets` in the ring, if it `copies`
    at all, and reads `read_words` at each of its `sources`.
    """

    matrix: Ref
    locate: Locate
    words: int
    columns: Sequence[ptx.Column]
    targets: Sequence[Lanes]
    read_words: int
    sources: Sequence[Lanes]
    copies: Lanes | None = None


def own(warp: Warp, read: Read) -> Field:
    """Words that the copying thread reads itself."""
    homes = [(n * warp.geometry.threads + warp.coords.thread) * read.words for n in range(len(read.columns))]
    return Field(read.matrix, read.locate, read.words, read.columns, homes, read.words, homes)


def per_sequence(warp: Warp, matrix: Ref, locate: Locate, copied: Lanes) -> Field:
    """One word for each sequence of the batch tile. A thread reads those of its own."""
    start, pair = warp.coords.warp * BATCH_TILE, warp.coords.pair
    return Field(
        matrix, locate, 1, [0], [start + copied], warp.geometry.thread_sequences, [start + 2 * pair], pair == 0
    )


def transposed_sequence(warp: Warp) -> Lanes:
    """The sequence of the batch tile that a thread copies for `transposed`."""
    return 2 * (warp.coords.row & 3) + (warp.coords.row >> 2)


def transposed(warp: Warp, values: StepInput, locate: Locate, first_column: ptx.Index) -> Field:
    """The values of the warp's units, copied by sequence and read as a product gives its sums.

    That is one unit's values for each of two sequences. The swizzle keeps both sides free of bank conflicts.
    """
    coords, matrix, unit_words = warp.coords, values.matrix, values.words // 2
    if unit_words == 1:
        start, count = coords.warp * (2 * WARP), warp.geometry.thread_sequences
        sources = [start + 8 * coords.pair + coords.row + n * WARP for n in range(count)]
        return Field(
            matrix, locate, 2, [first_column + coords.pair * values.elements], [start + 2 * coords.lane], 1, sources
        )
    vector = 4 * VECTOR // matrix.dtype.itemsize
    pieces, piece_words = unit_words // 2, VECTOR * WARP
    start = coords.warp * (pieces * piece_words)
    target = start + 16 * coords.row + 4 * (coords.pair ^ (coords.row & 2))
    word = coords.row * unit_words
    source = start + (word >> 4) * piece_words + 16 * coords.pair + ((word & 15) ^ (4 * (coords.pair & 2)))
    column = first_column + coords.pair * vector
    columns, targets = zip(
        *((ptx.Offset(column, 4 * n * vector), target + n * piece_words) for n in range(pieces)), strict=True
    )
    sources = [source, source + piece_words // 2][: warp.geometry.thread_sequences]
    return Field(matrix, locate, VECTOR, columns, targets, unit_words, sources)


def ring_words(layer: Layer, step_words: int, others: Any) -> int:
    """The ring's size, beside a pytree of `others` words of shared memory.

    It holds over a microsecond of steps where they fit. More threads mean slower steps, and so fewer.
    """
    geometry = layer.geometry
    assert isinstance(geometry, RegisterGeometry)
    threads, room = geometry.threads * geometry.microbatches, layer.options.device.shared_bytes // 4
    wanted = 8 if threads * geometry.slices <= 256 else 4
    sizes = [stages * threads * step_words for stages in (8, 4, 2) if stages <= wanted]
    room -= sum(words + _ALIGNMENT for words in jax.tree.leaves((others, constants.table_size(layer))))
    return next(words for words in sizes if words <= room)


class Prefetcher:
    """Reads a pytree of fields at `order(0)`, `order(1)` and so on. Each step must `read`, then `refill`."""

    def __init__(self, warp: Warp, ring: Ref, fields: Any, order: Callable[[Step], Step]) -> None:
        self._ring, self._order = ring, order
        self._fields, self._tree = jax.tree.flatten(fields)
        sizes = (field.words * len(field.columns) * warp.geometry.threads for field in self._fields)
        *self._starts, self._stage_words = itertools.accumulate(sizes, initial=0)
        self._stages, rest = divmod(ring.shape[0], self._stage_words)
        assert not rest and self._stages.bit_count() == 1
        lax.fori_loop(jnp.int32(1 - self._stages), jnp.int32(0), lambda step, _: self.refill(step), None)

    def refill(self, step: Step) -> None:
        """Starts the copies into the stage that the step before this one read."""
        step = step + (self._stages - 1)
        source, stage = self._order(step), (step & (self._stages - 1)) * self._stage_words
        for field, start in zip(self._fields, self._starts, strict=True):
            row, exists = field.locate(source)
            for column, target in zip(field.columns, field.targets, strict=True):
                index = target + stage + start
                ptx.start_copy(field.matrix, row, column, self._ring, index, field.words, exists, field.copies)
        ptx.commit_copies()

    def read(self, step: Step) -> Any:
        """The words of every field."""
        ptx.await_copies(self._stages - 2)
        stage = (step & (self._stages - 1)) * self._stage_words
        values = []
        for field, start in zip(self._fields, self._starts, strict=True):
            dtype = field.matrix.dtype if field.matrix.dtype.itemsize == 4 else jnp.int32
            reads = (ptx.load_shared(self._ring, at + stage, [start], field.read_words, dtype) for at in field.sources)
            values.append([word for words in reads for word in words])
        return jax.tree.unflatten(self._tree, values)

    def close(self) -> None:
        ptx.await_copies(0)
