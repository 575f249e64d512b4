"""Tiles of a large product on the tensor cores, fed by TMA through a ring of stages in shared memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.indexing import divide
from pallas_kernels.ptx import Ref

TILE_N = 128  # of a tile
TILE_K = 64  # of a stage: one 128-byte swizzled row of float16
SUMS = plgpu.Layout.WGMMA
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)

type Number = Int[Array, ""]
type Sums = Float[Array, "rows columns"]


class Stages(NamedTuple):
    """For each term of both operands a ring of stages, and a barrier for each stage."""

    left: Sequence[Ref]
    right: Sequence[Ref]
    barriers: Ref


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tiles of `rows` by `TILE_N`, each the sum of `steps` stages.

    An operand is stored as `[rows or columns, depth]`, or the other way round if its depth comes first.
    """

    rows: int
    steps: int
    terms: int
    shared_bytes: int
    k_first: tuple[bool, bool] = False, False

    @property
    def depth(self) -> int:
        """The stages of the ring."""
        return self.shared_bytes // (self.terms * (self.rows + TILE_N) * TILE_K * 2)

    def stages(self) -> Any:
        """The scratch memory that `run` needs."""
        shapes = (
            (TILE_K, n) if first else (n, TILE_K) for n, first in zip((self.rows, TILE_N), self.k_first, strict=True)
        )
        left, right = ([swizzled((self.depth, *shape), jnp.float16)] * self.terms for shape in shapes)
        return Stages(left, right, plgpu.Barrier(num_arrivals=2 * self.terms, num_barriers=self.depth))

    def run(
        self,
        stages: Stages,
        count: Number,
        windows: Callable[[Number, Number], Sequence[Ref]],
        finish: Callable[[Number, Callable[[], Sums]], None],
    ) -> None:
        """Runs `count` tiles. `windows(tile, step)` gives the terms of both operands in device memory.

        `finish(tile, multiply)` must call `multiply` once, and stores what it gives.
        """

        def fetch(turn: Number) -> None:
            """The ring counts its turns across tiles, so the next tile arrives while this one is stored."""
            (tile, step), stage = divide(turn, self.steps), divide(turn, self.depth)[1]

            @pl.when(tile < count)
            def _() -> None:
                for window, ring in zip(windows(tile, step), [*stages.left, *stages.right], strict=True):
                    plgpu.copy_gmem_to_smem(window, ring.at[stage], stages.barriers.at[stage])

        def add(sums: Ref, turn: Number) -> None:
            stage = divide(turn, self.depth)[1]
            plgpu.barrier_wait(stages.barriers.at[stage])
            for m, n in [(0, 0)] if self.terms == 1 else [(1, 0), (0, 1), (0, 0)]:
                left, right = stages.left[m].at[stage], stages.right[n].at[stage]
                left = left.transpose((1, 0)) if self.k_first[0] else left
                plgpu.wgmma(sums, left, right if self.k_first[1] else right.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            fetch(turn + self.depth)

        def chain(first: Number, steps: int) -> Sums:
            def run(sums: Ref) -> Sums:
                lax.fori_loop(jnp.int32(0), jnp.int32(steps), lambda step, _: add(sums, first + step), None)
                return sums[...]

            return pl.run_scoped(run, plgpu.ACC((self.rows, TILE_N), jnp.float32))

        def multiply(first: Number) -> Sums:
            if self.terms == 1:
                return chain(first, self.steps)
            # The tensor cores round their sums towards zero, so float32's precision needs those short.
            zeros = plgpu.layout_cast(jnp.zeros((self.rows, TILE_N), jnp.float32), SUMS)
            return lax.fori_loop(first, first + self.steps, lambda turn, total: total + chain(turn, 1), zeros)

        lax.fori_loop(jnp.int32(0), jnp.int32(self.depth), lambda turn, _: fetch(turn), None)
        lax.fori_loop(jnp.int32(0), count, lambda tile, _: finish(tile, lambda: multiply(tile * self.steps)), None)

    def stretch(self, vector: Float[Array, " size"], axis: int) -> Sums:
        """A tile that varies only along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.rows, TILE_N), (axis,)), SUMS)


def load_vector(vector: Ref, axis: int) -> Float[Array, " size"]:
    """Values for a tile's rows or columns, from device memory."""
    return plgpu.load(vector, layout=SUMS.reduce(1 - axis), optimized=False)


def span(number: Number | int, size: int) -> Any:
    """The `number`-th slice of `size` elements."""
    return pl.ds(number * size, size)


def share(total: int, worker: Number, workers: int) -> Number:
    """How many of `total` tiles a worker gets, when they take turns."""
    return divide(total - worker + workers - 1, workers)[0]


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout of TMA and the tensor cores."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)
