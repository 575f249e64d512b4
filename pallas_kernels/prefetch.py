"""Brings each warp its operands several steps early, through a ring in shared memory.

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
from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.assembly import WARP, Lanes, Ref
from pallas_kernels.geometry import GATES, TILE, RegisterGeometry
from pallas_kernels.schedule import Locate, Read
from pallas_kernels.team import Seat

type Turn = Int[Array, ""]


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


def own(place: Seat, read: Read) -> Field:
    """Words that the copying thread reads itself."""
    homes = [(n * place.geometry.threads + place.thread) * read.words for n in range(len(read.columns))]
    return Field(read.matrix, read.locate, read.words, read.columns, homes, read.words, homes)


def per_sequence(place: Seat, matrix: Ref, locate: Locate, copied: Lanes) -> Field:
    """One word for each sequence of the tile. A thread reads those of its cells."""
    start = place.warp * TILE
    return Field(
        matrix, locate, 1, [0], [start + copied], place.geometry.cells, [start + 2 * place.pair], place.pair == 0
    )


def transposed_sequence(place: Seat) -> Lanes:
    """The sequence of the tile that a thread copies for `transposed`."""
    return 2 * (place.row & 3) + (place.row >> 2)


def transposed(place: Seat, matrix: Ref, locate: Locate, first_column: ptx.Index) -> Field:
    """The gates of the warp's units, copied by sequence and read as a product gives its sums.

    That is one unit's gates for each of two sequences. The swizzle keeps both sides free of bank conflicts.
    """
    cell_words = matrix.dtype.itemsize
    pieces, piece_columns, piece_words = cell_words // 2, 4 * (16 // matrix.dtype.itemsize), 4 * WARP
    start = place.warp * (pieces * piece_words)
    target = start + 16 * place.row + 4 * (place.pair ^ (place.row & 2))
    word = place.row * cell_words
    source = start + (word >> 4) * piece_words + 16 * place.pair + ((word & 15) ^ (4 * (place.pair & 2)))
    column = first_column + place.pair * (piece_columns // GATES)
    columns, targets = zip(
        *((ptx.Near(column, n * piece_columns), target + n * piece_words) for n in range(pieces)), strict=True
    )
    return Field(
        matrix, locate, 4, columns, targets, cell_words, [source, source + piece_words // 2][: place.geometry.cells]
    )


def _depth(geometry: RegisterGeometry) -> int:
    """Steps in the ring: over a microsecond of them, since more threads mean slower steps."""
    return 8 if geometry.threads * geometry.streams * geometry.slices <= 256 else 4


def shared_words(geometry: RegisterGeometry, words_per_thread: int) -> dict[str, int]:
    return {"ring": _depth(geometry) * geometry.threads * geometry.streams * words_per_thread}


class Prefetcher:
    """Reads a pytree of fields at `step(0)`, `step(1)` and so on. Each turn must `read`, then `refill`."""

    def __init__(self, place: Seat, ring: Ref, fields: Any, step: Callable[[Turn], Int[Array, ""]]) -> None:
        self._ring, self._step, self._depth = ring, step, _depth(place.geometry)
        self._fields, self._tree = jax.tree.flatten(fields)
        sizes = (field.words * len(field.columns) * place.geometry.threads for field in self._fields)
        *self._starts, self._stage = itertools.accumulate(sizes, initial=0)
        assert self._stage * self._depth <= ring.shape[0]
        lax.fori_loop(jnp.int32(1 - self._depth), jnp.int32(0), lambda turn, _: self.refill(turn), None)

    def refill(self, turn: Turn) -> None:
        """Starts the copies into the stage that the turn before this one read."""
        turn = turn + (self._depth - 1)
        step, stage = self._step(turn), (turn & (self._depth - 1)) * self._stage
        for field, start in zip(self._fields, self._starts, strict=True):
            row, exists = field.locate(step)
            for column, target in zip(field.columns, field.targets, strict=True):
                index = target + stage + start
                ptx.start_copy(field.matrix, row, column, self._ring, index, field.words, exists, field.copies)
        ptx.commit_copies()

    def read(self, turn: Turn) -> Any:
        """The words of every field."""
        ptx.await_copies(self._depth - 2)
        stage = (turn & (self._depth - 1)) * self._stage
        values = []
        for field, start in zip(self._fields, self._starts, strict=True):
            dtype = field.matrix.dtype if field.matrix.dtype.itemsize == 4 else jnp.int32
            reads = (ptx.load_shared(self._ring, at + stage, [start], field.read_words, dtype) for at in field.sources)
            values.append([word for words in reads for word in words])
        return jax.tree.unflatten(self._tree, values)

    def close(self) -> None:
        ptx.await_copies(0)
