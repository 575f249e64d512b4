"""Hopper's tiles: TMA fills the stages, and `wgmma` reads them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.indexing import divide
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Midway, Multiply, Sums, Tiles, Vectors, Window, Windows
from pallas_kernels.ptx import Ref

OTHER_BYTES = 2 << 10  # the barriers, and the stages' alignment


class _Scratch(NamedTuple):
    """For each term of both operands a ring of stages, a barrier for each stage, and a tile on its way out."""

    left: Sequence[Ref]
    right: Sequence[Ref]
    barriers: Ref
    out: Ref


class WgmmaTiles(Tiles):
    layout = plgpu.Layout.WGMMA

    @property
    def resident(self) -> int:
        return 1 if self.store_bound and self.terms > 1 else 2

    @property
    def _stages(self) -> int:
        return self.stages(TILE_K, OTHER_BYTES + self.store_bound * self.rows * TILE_N * jnp.dtype(self.dtype).itemsize)

    def scratch(self) -> _Scratch:
        left, right = ([ring] * self.terms for ring in rings(self, self._stages))
        barriers = plgpu.Barrier(num_arrivals=2 * self.terms, num_barriers=self._stages)
        return _Scratch(left, right, barriers, swizzled((self.rows, TILE_N), self.dtype) if self.store_bound else None)

    @contextlib.contextmanager
    def ring(self, scratch: _Scratch, count: Number, windows: Windows) -> Iterator[Multiply]:
        stages, loads = self._stages, self.k // TILE_K  # `loads` for each tile

        def fetch(load: Number) -> None:
            (tile, part), stage = divide(load, loads), divide(load, stages)[1]
            pl.when(tile < count)(lambda: fill(self, windows(tile), part, scratch[:2], scratch.barriers, stage))

        def add(sums: Ref, load: Number) -> None:
            stage = divide(load, stages)[1]
            plgpu.barrier_wait(scratch.barriers.at[stage])
            for m, n in [(0, 0)] if self.terms == 1 else [(1, 0), (0, 1), (0, 0)]:
                accumulate(self, sums, scratch.left[m].at[stage], scratch.right[n].at[stage])
            plgpu.wgmma_wait(0)
            fetch(load + stages)

        def add_alone(load: Number, total: Sums) -> Sums:
            return total + chain(self, 1, lambda sums, n: add(sums, load + n))

        def multiply(tile: Number, midway: Midway | None = None) -> Sums:
            first = start = tile * loads
            if self.terms == 1:
                return chain(self, loads, lambda sums, n: add(sums, first + n), midway)
            # The tensor cores round their sums towards zero, so float32's precision needs those short.
            total = plgpu.layout_cast(jnp.zeros((self.rows, TILE_N), jnp.float32), self.layout)
            if midway:
                start = first + midway.k // TILE_K
                total = midway.change(lax.fori_loop(first, start, add_alone, total))
            return lax.fori_loop(start, first + loads, add_alone, total)

        lax.fori_loop(jnp.int32(0), jnp.int32(stages), lambda load, _: fetch(load), None)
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


def rings(tiles: Tiles, stages: int) -> tuple[Any, Any]:
    """The shared memory for a term of the left operand, and of the right."""
    left, right = (
        swizzled((stages, TILE_K, size) if k_first else (stages, size, TILE_K), jnp.float16)
        for size, k_first in zip((tiles.rows, TILE_N), tiles.k_first, strict=True)
    )
    return left, right


def fill(
    tiles: Tiles,
    windows: Sequence[Window],
    part: Number,
    targets: Sequence[Sequence[Ref]],
    barriers: Ref,
    stage: Number,
) -> None:
    """Starts to copy a part of the contraction into a stage. `targets` are each operand's rings, one for each term."""
    for window, rings, size, k_first in zip(windows, targets, (tiles.rows, TILE_N), tiles.k_first, strict=True):
        index = pl.ds(window.start, size), pl.ds(window.k + part * TILE_K, TILE_K)
        for term, ring in zip(window.terms, rings, strict=True):
            plgpu.copy_gmem_to_smem(term.at[index[::-1] if k_first else index], ring.at[stage], barriers.at[stage])


def chain(tiles: Tiles, stages: int, add: Callable[[Ref, Number], None], midway: Midway | None = None) -> Sums:
    """A warpgroup's sums over some stages, each of which `add` gives to the tensor cores."""

    def run(sums: Ref) -> Sums:
        def add_from(start: int, stop: int) -> None:
            lax.fori_loop(jnp.int32(start), jnp.int32(stop), lambda n, _: add(sums, n), None)

        if midway:
            add_from(0, midway.k // TILE_K)
            sums[...] = midway.change(sums[...])
        add_from(midway.k // TILE_K if midway else 0, stages)
        return sums[...]

    return pl.run_scoped(run, plgpu.ACC((tiles.own_rows, TILE_N), jnp.float32))


def accumulate(tiles: Tiles, sums: Ref, left: Ref, right: Ref) -> None:
    """Starts to add a stage's product."""
    left = left.transpose((1, 0)) if tiles.k_first[0] else left
    plgpu.wgmma(sums, left, right if tiles.k_first[1] else right.transpose((1, 0)))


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
