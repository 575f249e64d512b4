"""Brings each thread its own operands several steps early, through a ring in shared memory.

A thread reads only what it copied itself, so the ring needs no barrier.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import Geometry
from pallas_kernels.team import Place


@dataclasses.dataclass(frozen=True)
class Field:
    """One, two or four words for each step. `locate` gives their row and column, and whether they exist."""

    matrix: Ref
    words: int
    locate: Callable[[Int[Array, ""]], tuple[Lanes, ptx.Index, Lanes]]


def _depth(geometry: Geometry) -> int:
    """Steps in the ring: over a microsecond of them, since more threads mean slower steps."""
    return 8 if geometry.threads * geometry.streams * geometry.slices <= 256 else 4


def shared_words(geometry: Geometry, words_per_cell: int) -> dict[str, int]:
    return {"ring": _depth(geometry) * geometry.threads * geometry.streams * 2 * words_per_cell}


class Prefetcher:
    """Reads a pytree of fields at `step(0)`, `step(1)` and so on."""

    def __init__(self, place: Place, ring: Ref, fields: Any, step: Callable[[Int[Array, ""]], Int[Array, ""]]) -> None:
        self._ring, self._step, self._depth = ring, step, _depth(place.geometry)
        self._fields, self._tree = jax.tree.flatten(fields)
        *starts, self._stage = itertools.accumulate((f.words * place.geometry.threads for f in self._fields), initial=0)
        assert self._stage * self._depth <= ring.shape[0]
        self._homes = [start + place.thread * field.words for start, field in zip(starts, self._fields)]
        lax.fori_loop(jnp.int32(0), jnp.int32(self._depth - 1), lambda turn, _: self._start(turn), None)

    def _start(self, turn: Int[Array, ""]) -> None:
        step, stage = self._step(turn), (turn & (self._depth - 1)) * self._stage
        for field, home in zip(self._fields, self._homes):
            row, column, exists = field.locate(step)
            ptx.start_copy(field.matrix, row, column, self._ring, home + stage, field.words, exists)
        ptx.commit_copies()

    def read(self, turn: Int[Array, ""]) -> Any:
        """The words of every field. Must be called for each turn in order."""
        ptx.await_copies(self._depth - 2)
        stage = (turn & (self._depth - 1)) * self._stage
        values = [
            ptx.load_shared(self._ring, home + stage, words=field.words, dtype=_word_type(field.matrix))
            for field, home in zip(self._fields, self._homes)
        ]
        self._start(turn + (self._depth - 1))
        return self._tree.unflatten(values)

    def close(self) -> None:
        ptx.await_copies(0)


def _word_type(matrix: Ref) -> Any:
    return matrix.dtype if matrix.dtype.itemsize == 4 else jnp.int32
