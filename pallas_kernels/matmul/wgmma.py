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
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Multiply, Number, Sums, Tiles, Windows
from pallas_kernels.ptx import Ref

_OTHER_BYTES = 2 << 10  # the barriers, and the stages' alignment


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
        return self.stages(
            TILE_K, _OTHER_BYTES + self.store_bound * self.rows * TILE_N * jnp.dtype(self.dtype).itemsize
        )

    def scratch(self) -> _Scratch:
        sizes = zip((self.rows, TILE_N), self.k_first, strict=True)
        shapes = ((TILE_K, size) if k_first else (size, TILE_K) for size, k_first in sizes)
        left, right = ([_swizzled((self._stages, *shape), jnp.float16)] * self.terms for shape in shapes)
        barriers = plgpu.Barrier(num_arrivals=2 * self.terms, num_barriers=self._stages)
        return _Scratch(left, right, barriers, _swizzled((self.rows, TILE_N), self.dtype) if self.store_bound else None)

    @contextlib.contextmanager
    def ring(self, scratch: _Scratch, count: Number, windows: Windows) -> Iterator[Multiply]:
        stages, loads = self._stages, self.k // TILE_K  # `loads` for each tile

        def fetch(load: Number) -> None:
            (tile, part), stage = divide(load, loads), divide(load, stages)[1]

            @pl.when(tile < count)
            def _() -> None:
                operands = zip(windows(tile), scratch[:2], (self.rows, TILE_N), self.k_first, strict=True)
                for window, rings, size, k_first in operands:
                    index = pl.ds(window.start, size), pl.ds(window.k + part * TILE_K, TILE_K)
                    for term, ring in zip(window.terms, rings, strict=True):
                        source = term.at[index[::-1] if k_first else index]
                        plgpu.copy_gmem_to_smem(source, ring.at[stage], scratch.barriers.at[stage])

        def add(sums: Ref, load: Number) -> None:
            stage = divide(load, stages)[1]
            plgpu.barrier_wait(scratch.barriers.at[stage])
            for m, n in [(0, 0)] if self.terms == 1 else [(1, 0), (0, 1), (0, 0)]:
                left, right = scratch.left[m].at[stage], scratch.right[n].at[stage]
                left = left.transpose((1, 0)) if self.k_first[0] else left
                plgpu.wgmma(sums, left, right if self.k_first[1] else right.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            fetch(load + stages)

        def chain(first: Number, length: int) -> Sums:
            def run(sums: Ref) -> Sums:
                lax.fori_loop(jnp.int32(0), jnp.int32(length), lambda n, _: add(sums, first + n), None)
                return sums[...]

            return pl.run_scoped(run, plgpu.ACC((self.rows, TILE_N), jnp.float32))

        def multiply(first: Number) -> Sums:
            if self.terms == 1:
                return chain(first, loads)
            # The tensor cores round their sums towards zero, so float32's precision needs those short.
            zeros = plgpu.layout_cast(jnp.zeros((self.rows, TILE_N), jnp.float32), self.layout)
            return lax.fori_loop(first, first + loads, lambda load, total: total + chain(load, 1), zeros)

        lax.fori_loop(jnp.int32(0), jnp.int32(stages), lambda load, _: fetch(load), None)
        yield lambda tile: multiply(tile * loads)
        if self.store_bound:
            plgpu.wait_smem_to_gmem(0)

    def store(self, scratch: _Scratch, window: Ref, sums: Sums) -> None:
        if not self.store_bound:
            return super().store(scratch, window, sums)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        scratch.out[...] = sums.astype(self.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(scratch.out, window)

    def hold_vector(self, vector: Ref, axis: int) -> Callable[[], Float[Array, " size"]]:
        values = self.load_vector(vector, axis)
        return lambda: values


def _swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout of TMA and the tensor cores."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)
