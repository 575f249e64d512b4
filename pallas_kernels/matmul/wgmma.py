"""Hopper's tiles: TMA fills the stages, and `wgmma` reads them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import (
    BLOCK_ROWS,
    TILE_K,
    TILE_N,
    Block,
    Midway,
    Multiply,
    Rescale,
    Stage,
    Sums,
    Tiles,
    Vectors,
    Window,
    Windows,
    over_stages,
    span,
)
from pallas_kernels.ptx import Lanes, Ref

OTHER_BYTES = 2 << 10  # the barriers, and the stages' alignment


class Rings(NamedTuple):
    """For each term of both operands and each box a ring of stages, and for each stage a barrier.

    A ring's rows are one swizzle wide, so an operand that is `k_first` has a strip for each 64 rows or columns.
    """

    left: Sequence[Ref]
    right: Sequence[Ref]
    boxes: Sequence[Ref]
    full: Ref

    @classmethod
    def of(cls, tiles: Tiles, stages: int) -> "Rings":
        left, right = (
            [_two_views((stages * count, size // count, TILE_K))] * tiles.terms
            for size, count in zip((tiles.rows, tiles.columns), _strips(tiles), strict=True)
        )
        boxes = [plgpu.SMEM((stages, *shape), jnp.bfloat16) for shape in tiles.boxes]
        copies = tiles.terms * sum(_strips(tiles)) + len(boxes)
        return cls(left, right, boxes, plgpu.Barrier(num_arrivals=copies, num_barriers=stages))

    def fill(self, tiles: Tiles, windows: Sequence[Any], part: Number, stage: Number) -> None:
        """Starts to copy a part of the contraction into a stage."""

        def copy(rings: Sequence[Ref], strips: int, k_first: bool, window: Window) -> None:
            for (term, (_, ring)), strip in itertools.product(zip(window.terms, rings, strict=True), range(strips)):
                index = pl.ds(window.start + strip * TILE_K, ring.shape[1]), pl.ds(window.k + part * TILE_K, TILE_K)
                source = term.at[*[window.matrix] * (window.matrix is not None), *(index[::-1] if k_first else index)]
                plgpu.copy_gmem_to_smem(source, ring.at[stage * strips + strip], self.full.at[stage])

        for n, rings in enumerate((self.left, self.right)):
            windows[n].visit(functools.partial(copy, rings, _strips(tiles)[n], tiles.k_first[n]))
        for (matrices, matrix, corner), ring in zip(windows[2:], self.boxes, strict=True):
            source = matrices.at[matrix, *map(pl.ds, corner(part * TILE_K), ring.shape[1:])]
            plgpu.copy_gmem_to_smem(source, ring.at[stage], self.full.at[stage])

    def multiplier(self, tiles: Tiles, rescale: Rescale | None) -> Callable[[Ref, Number, Number, Any], Any]:
        """From the sums, a part, its stage and the state of `rescale`: starts that product and gives the next state."""
        return functools.partial(self._multiply, tiles, rescale, lax.axis_index("warpgroup"))

    def _multiply(
        self,
        tiles: Tiles,
        rescale: Rescale | None,
        warpgroup: Number,
        sums: Ref,
        part: Number,
        stage: Number,
        state: Any,
    ) -> Any:
        lefts, rights = ([tiled for tiled, _ in rings] for rings in (self.left, self.right))
        plgpu.barrier_wait(self.full.at[stage])
        if rescale is None:
            for m, n in tiles.term_pairs():
                plgpu.wgmma(sums, lefts[m].at[stage, span(warpgroup, tiles.own_rows)], rights[n].at[stage].T)
            return None

        def load(own: int) -> Block:
            block = own + warpgroup * (tiles.own_rows // BLOCK_ROWS)
            views = (
                ring.at[stage * _strips(tiles)[0] + block].T
                if tiles.k_first[0]
                else ring.at[stage, span(block, BLOCK_ROWS)]
                for ring in lefts
            )
            return [ptx.to_fragments(plgpu.load(view, layout=tiles.layout)) for view in views]

        def use(block: int, terms: Block) -> None:
            left, strips = list(map(ptx.from_fragments, terms)), _strips(tiles)[1]
            for (m, n), strip in itertools.product(tiles.term_pairs(), range(strips)):
                part = sums.at[span(block, BLOCK_ROWS), span(strip, TILE_K)]
                plgpu.wgmma(part, left[m], rights[n].at[stage * strips + strip])

        def read(box: int, word: Lanes) -> Lanes:
            first = stage * (math.prod(tiles.boxes[box]) // 2)
            return ptx.load_shared(self.boxes[box], first + word, dtype=jnp.int32)[0]

        return rescale.stage(
            Stage(part * TILE_K, list(map(load, range(tiles.own_rows // BLOCK_ROWS))), read), state, use
        )


class _Scratch(NamedTuple):
    """The rings, and a tile on its way out."""

    rings: Rings
    out: Ref


class WgmmaTiles(Tiles):
    layout = plgpu.Layout.WGMMA

    @property
    def resident(self) -> int:
        return 1 if self.store_bound and self.terms > 1 else 2

    @property
    def _stages(self) -> int:
        return self.stages(OTHER_BYTES + self.store_bound * self.rows * TILE_N * jnp.dtype(self.dtype).itemsize)

    def scratch(self) -> _Scratch:
        out = swizzled((self.rows, TILE_N), self.dtype) if self.store_bound else None
        return _Scratch(Rings.of(self, self._stages), out)

    @contextlib.contextmanager
    def ring(self, scratch: _Scratch, count: Number, windows: Windows) -> Iterator[Multiply]:
        stages, loads = self._stages, self.loads
        later = self.looking_ahead(stages)

        def fetch(load: Number, tile: Number, part: Number) -> None:
            stage = divide(load, stages)[1]
            pl.when(tile < count)(lambda: scratch.rings.fill(self, windows(tile), part, stage))

        def multiply(tile: Number, midway: Midway | None = None, rescale: Rescale | None = None) -> Sums:
            start = scratch.rings.multiplier(self, rescale)

            def add(sums: Ref, part: Number, state: Any) -> Any:
                load = tile * loads + part
                state = start(sums, part, divide(load, stages)[1], state)
                plgpu.wgmma_wait(0)
                fetch(load, *later(tile, part))
                return state

            def add_alone(part: Number, total: Sums, state: Any) -> tuple[Sums, Any]:
                def run(sums: Ref) -> tuple[Sums, Any]:
                    after = add(sums, part, state)
                    return total + sums[...], after

                return pl.run_scoped(run, plgpu.ACC((self.rows, TILE_N), jnp.float32))

            if self.terms == 1:
                return chain(self, add, midway, rescale)
            # The tensor cores round their sums towards zero, so float32's precision needs those short.
            total = plgpu.layout_cast(jnp.zeros((self.rows, TILE_N), jnp.float32), self.layout)
            return over_stages(loads, add_alone, total, midway and (midway.k // TILE_K, midway.change), rescale)

        lax.fori_loop(jnp.int32(0), jnp.int32(stages), lambda load, _: fetch(load, *divide(load, loads)), None)
        yield multiply
        if self.store_bound:
            plgpu.wait_smem_to_gmem(0)

    def store(self, scratch: _Scratch, window: Ref, sums: Sums) -> None:
        if not self.store_bound:
            return super().store(scratch, window, sums)
        send(sums.astype(self.dtype), scratch.out, window)

    def hold_vector(self, vectors: Vectors) -> Callable[[Number], Float[Array, " columns"]]:
        if not self.store_bound:
            return super().hold_vector(vectors)
        values = self.load_vector(vectors(0), 1)
        return lambda _: values


def _two_views(shape: tuple[int, int, int]) -> Any:
    """A ring in tiles for the tensor cores, and without them for TMA, which can then copy from any number of rows.

    One tile wide, the two have the same layout.
    """
    untiled = plgpu.SMEM(shape, jnp.float16, transforms=(plgpu.SwizzleTransform(128),))  # type: ignore[abstract]
    return plgpu.RefUnion(swizzled(shape, jnp.float16), untiled)


def _strips(tiles: Tiles) -> list[int]:
    """Those of a stage's left operand, and of its right."""
    return [
        size // TILE_K if k_first else 1
        for size, k_first in zip((tiles.rows, tiles.columns), tiles.k_first, strict=True)
    ]


def chain(tiles: Tiles, add: Callable[[Ref, Number, Any], Any], midway: Midway | None, rescale: Rescale | None) -> Sums:
    """A warpgroup's sums over a tile's stages, each of which `add` gives to the tensor cores."""

    def run(sums: Ref) -> Sums:
        def change(_: None) -> None:
            assert midway
            sums[...] = midway.change(sums[...])

        at = midway and (midway.k // TILE_K, change)
        over_stages(tiles.loads, lambda part, _, state: (None, add(sums, part, state)), None, at, rescale)
        return sums[...]

    return pl.run_scoped(run, plgpu.ACC((tiles.own_rows, tiles.columns), jnp.float32))


def send(values: Sums, buffer: Ref, window: Ref) -> None:
    """Starts a store through shared memory, once the last one has left it."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    buffer[...] = values
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, window)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout of TMA and the tensor cores."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)
