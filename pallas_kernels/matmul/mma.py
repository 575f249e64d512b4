"""Tiles for any GPU from Ampere on: `cp.async` fills the stages, and `ldmatrix` and `mma` read them.

A warp has 16 of every 64 rows and all columns, as under `wgmma`, so a row's largest needs no other warp.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import (
    BLOCK_ROWS,
    TILE_N,
    Block,
    Box,
    Midway,
    Multiply,
    Rescale,
    Stage,
    Sums,
    Tiles,
    Window,
    Windows,
    over_stages,
)
from pallas_kernels.ptx import VECTOR, WARP, WARPGROUP, Lanes, Ref, splat

_STAGE_K = 32
_MOST_STAGES = 4
_CHUNK = 8  # the float16 of one copy, and of one row of an `ldmatrix`

type _Accumulators = Sequence[Sequence[Sequence[Lanes]]]
"""For each 16 columns: the sums of each 64 rows' two `mma`s."""


@dataclasses.dataclass(frozen=True)
class _Operand:
    """One operand's part of a stage, with its chunks swizzled so that any eight rows' lie in different banks."""

    size: int  # its rows or columns
    k_first: bool
    first_word: int

    @property
    def words(self) -> int:
        """Of one term."""
        return self.size * _STAGE_K // 2

    @property
    def _row_chunks(self) -> int:
        return (self.size if self.k_first else _STAGE_K) // _CHUNK

    def _word(self, row: Lanes, chunk: Lanes) -> Lanes:
        return (row * self._row_chunks + (chunk ^ (row & 7 if self.k_first else row >> 1 & 3))) * VECTOR

    def fetch(self, ring: Ref, stage: Number, window: Window, thread: Lanes, exists: Any, interleave: bool) -> None:
        """`interleave` orders each 32 columns so that a thread's sums are eight adjacent ones."""
        row, chunk = divide(thread, self._row_chunks)
        target = stage + self._word(row, chunk)
        first_row, first_column = (window.k, window.start) if self.k_first else (window.start, window.k)
        if interleave:
            row = (row & 6) * 4 + (row >> 3) * 2 + (row & 1)
        row, column = row + first_row, chunk * _CHUNK + first_column
        rows, columns = window.terms[0].shape[-2:]
        if window.matrix is not None:
            within, row = (row, (exists & (column < columns)) * rows), window.matrix * rows + row
        for n in range(self.words // (WARPGROUP * VECTOR)):
            down = n * (WARPGROUP // self._row_chunks)
            inside = exists if window.matrix is None else _is_within(within[0] + down, within[1])
            for number, term in enumerate(window.terms):
                word = ptx.Offset(target, self.first_word + number * self.words + n * WARPGROUP * VECTOR)
                ptx.start_copy(term, row, ptx.Offset(column, down * columns), ring, word, VECTOR, inside, None)

    def load(self, ring: Ref, stage: Number, term: int, eighth: Lanes, k_half: Lanes, row: Lanes, start: int) -> Any:
        """For each 16 of k, a 16x16 fragment. A thread names one `row` of the 8x8 matrix `eighth`, `k_half`."""
        first = self.first_word + term * self.words
        if self.k_first:
            word = self._word(8 * k_half + row, eighth + start // _CHUNK % 8) + stage
            offsets = [first + k * self.size // 2 + start // 64 * 32 for k in range(0, _STAGE_K, 16)]
            return list(batched(ptx.load_fragments(ring, word, offsets), 4))
        words = (self._word(8 * eighth + row, k_half + k // _CHUNK) + stage for k in range(0, _STAGE_K, 16))
        return [ptx.load_fragments(ring, word, [first + start * _STAGE_K // 2], transposed=False) for word in words]


def _is_within(row: Lanes, rows: Lanes) -> Lanes:
    """A negative one is not."""
    return row.astype(jnp.uint32) < rows.astype(jnp.uint32)


def _fetch_box(
    box: Box, shape: tuple[int, int], k: Number, ring: Ref, start: Number, thread: Lanes, exists: Any
) -> None:
    """A thread copies one chunk, if the box has so many."""
    (row, chunk), (top, first), (_, rows, columns) = (
        divide(thread, shape[1] // _CHUNK),
        box.corner(k),
        box.matrices.shape,
    )
    column, copies = first + chunk * _CHUNK, row < shape[0]
    inside = exists & _is_within(top + row, jnp.int32(rows)) & (column < columns)
    ptx.start_copy(
        box.matrices, box.matrix * rows + top + row, column, ring, start + thread * VECTOR, VECTOR, inside, copies
    )


class MmaTiles(Tiles):
    stage_k = _STAGE_K

    @property
    def resident(self) -> int:
        """Two blocks share a multiprocessor, if each then has room for two stages."""
        return 2 if self.device.shared_bytes_each(2) >= 2 * 4 * self.stage_words else 1

    @property
    def _interleaved(self) -> bool:
        """Whether a thread needs eight adjacent columns, so that its stores fill whole sectors."""
        return jnp.dtype(self.dtype).itemsize == 2

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WGMMA_UPCAST_4X if self._interleaved else plgpu.Layout.WGMMA

    @property
    def adjacent_columns(self) -> int:
        return 8 if self._interleaved else 2

    def scratch(self) -> Any:
        return plgpu.SMEM((min(self.stages(0), _MOST_STAGES) * self.stage_words,), jnp.int32)

    @contextlib.contextmanager
    def ring(self, ring: Ref, count: Number, windows: Windows) -> Iterator[Multiply]:
        stages, loads = ring.shape[0] // self.stage_words, self.loads
        left = _Operand(self.rows, self.k_first[0], 0)
        right = _Operand(TILE_N, self.k_first[1], self.terms * left.words)
        first_box = right.first_word + self.terms * right.words
        starts = list(accumulate((math.prod(shape) // 2 for shape in self.boxes), initial=first_box))
        assert not (self._interleaved and right.k_first)
        thread = ptx.thread_index()
        warp, lane = divide(thread, WARP)
        matrix, row = divide(lane, 8)
        later = self.looking_ahead(stages - 1)

        def fetch(load: Number, tile: Number, part: Number) -> None:
            stage = divide(load, stages)[1] * self.stage_words

            def copy(operand: _Operand, window: Window) -> None:
                window = window._replace(k=window.k + part * _STAGE_K)
                operand.fetch(ring, stage, window, thread, tile < count, self._interleaved and operand is right)

            left_window, right_window, *boxes = windows(tile)
            copy(left, left_window)
            right_window.visit(functools.partial(copy, right))
            for box, shape, start in zip(boxes, self.boxes, starts, strict=False):
                _fetch_box(box, shape, part * _STAGE_K, ring, stage + start, thread, tile < count)
            ptx.commit_copies()

        def add(
            tile: Number, rescale: Rescale | None, part: Number, totals: _Accumulators, state: Any
        ) -> tuple[_Accumulators, Any]:
            ptx.await_copies(stages - 2)
            ptx.sync_block()  # and every warp has read the stage before this one
            load = tile * loads + part
            stage, terms = divide(load, stages)[1] * self.stage_words, range(self.terms)

            def load_block(block: int) -> Block:
                place = 2 * warp + (matrix & 1), matrix >> 1, row, block * BLOCK_ROWS
                return [left.load(ring, stage, term, *place) for term in terms]

            def read(box: int, word: Lanes) -> Lanes:
                return ptx.load_shared(ring, stage + word, [starts[box]], dtype=jnp.int32)[0]

            sums, lefts = [], list(map(load_block, range(self.rows // BLOCK_ROWS)))
            if rescale:
                state = rescale.stage(Stage(part * _STAGE_K, tuple(lefts), read), state, lefts.__setitem__)
            for n, before in enumerate(totals):
                rights = [right.load(ring, stage, term, matrix >> 1, matrix & 1, row, 16 * n) for term in terms]
                sums.append(self._multiply(lefts, rights, before))
                if n == 0:  # once the tensor cores have work
                    fetch(load + stages - 1, *later(tile, part))
                if (self.running_total or rescale) and self.terms > 1 and n % 3 == 2:
                    ptx.scheduling_barrier(3 * load + n // 3)  # no registers are left to load a whole stage ahead
            return sums, state

        def multiply(tile: Number, midway: Midway | None = None, rescale: Rescale | None = None) -> Sums:
            zeros: _Accumulators = [[(splat(0, jnp.float32),) * 4] * (self.rows // 32)] * (TILE_N // 16)

            def change(sums: _Accumulators) -> _Accumulators:
                assert midway
                return self._from_tile(midway.change(self._as_tile(sums)))

            at = midway and (midway.k // _STAGE_K, change)
            return self._as_tile(over_stages(loads, functools.partial(add, tile, rescale), zeros, at, rescale))

        lax.fori_loop(jnp.int32(0), jnp.int32(stages - 1), lambda load, _: fetch(load, *divide(load, loads)), None)
        yield multiply
        ptx.await_copies(0)

    def _multiply(self, lefts: Any, rights: Any, before: Sequence[Sequence[Lanes]]) -> list[Sequence[Lanes]]:
        chains = [
            [(a, b[half : half + 2]) for m, n in self.term_pairs() for a, b in zip(left[m], rights[n], strict=True)]
            for left in lefts
            for half in (0, 2)
        ]
        if self.terms == 1:
            return ptx.mma(chains, before)
        # The tensor cores round their sums towards zero, so float32's precision needs those short.
        return [tuple(map(jnp.add, *each)) for each in zip(before, ptx.mma(chains), strict=True)]

    def _as_tile(self, sums: _Accumulators) -> Sums:
        width = self.adjacent_columns // 2  # the `mma`s that give a thread adjacent columns
        registers = [
            [sums[n // 2][2 * block + n % 2][2 * half + element] for n in adjacent for element in range(2)]
            for block in range(self.rows // 64)
            for adjacent in batched(range(TILE_N // 8), width)
            for half in range(2)
        ]
        return ptx.as_tile(registers, (self.rows, TILE_N), self.layout)

    def _from_tile(self, tile: Sums) -> _Accumulators:
        assert not self._interleaved
        blocks = list(batched(ptx.from_tile(tile), 2))
        return [
            [(*upper[n : n + 2], *lower[n : n + 2]) for upper, lower in blocks for n in (first, first + 2)]
            for first in range(0, TILE_N // 4, 4)
        ]
