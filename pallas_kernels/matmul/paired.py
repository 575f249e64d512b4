"""Hopper's tiles for the largest products: a producer warpgroup fills the stages, and two consumers read them.

Each consumer has half of a tile's rows. They share the right operand, which saves a quarter of the L2 cache's traffic.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.matmul import wgmma
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Midway, Multiply, Sums, Tiles, Windows, span
from pallas_kernels.ptx import Ref

PAIRED_ROWS = 256
_CONSUMERS = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_OUT_ROW_BYTES = 128  # a tile leaves in strips this wide, since a whole one would take the room of two stages
_BAND = 16  # columns of tiles. The blocks that run together then make a square, which has the fewest operands


class _Scratch(NamedTuple):
    """A ring of stages for each operand, two barriers for each stage, and each consumer's strip on its way out."""

    left: Ref
    right: Ref
    full: Ref
    empty: Ref
    out: Ref


class PairedTiles(Tiles):
    """For operands of one term."""

    layout = plgpu.Layout.WGMMA
    resident = 1
    warpgroups = _CONSUMERS + 1

    @property
    def own_rows(self) -> int:
        return self.rows // _CONSUMERS

    def own(self, rows: Ref) -> Ref:
        return rows.at[span(lax.axis_index("warpgroup"), self.own_rows)]

    def order(self, rows: int, columns: int) -> Order:
        bands = max(1, columns // _BAND)
        return Order(rows, columns, min(self.workers, rows * columns), pl.cdiv(columns, bands))

    @property
    def _stages(self) -> int:
        return self.stages(TILE_K, wgmma.OTHER_BYTES + self.rows * _OUT_ROW_BYTES)

    def scratch(self) -> _Scratch:
        assert self.terms == 1
        full, empty = (plgpu.Barrier(num_arrivals=count, num_barriers=self._stages) for count in (2, _CONSUMERS))
        out = wgmma.swizzled((_CONSUMERS, self.own_rows, _OUT_ROW_BYTES // jnp.dtype(self.dtype).itemsize), self.dtype)
        return _Scratch(*wgmma.rings(self, self._stages), full, empty, out)

    @contextlib.contextmanager
    def ring(self, scratch: _Scratch, count: Number, windows: Windows) -> Iterator[Multiply]:
        """Only the consumers come out of it."""

        @pl.when(lax.axis_index("warpgroup") == _CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            lax.fori_loop(jnp.int32(0), count, lambda tile, _: self._produce(scratch, tile, windows), None)
            ptx.exit_warps(ptx.splat(True, jnp.bool))

        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        yield functools.partial(self._consume, scratch)
        plgpu.wait_smem_to_gmem(0)

    def _produce(self, scratch: _Scratch, tile: Number, windows: Windows) -> None:
        loads, operands = self.k // TILE_K, windows(tile)

        def fetch(part: Number, _: None) -> None:
            lap, stage = divide(tile * loads + part, self._stages)
            pl.when(lap > 0)(lambda: plgpu.barrier_wait(scratch.empty.at[stage]))
            wgmma.fill(self, operands, part, ([scratch.left], [scratch.right]), scratch.full, stage)

        lax.fori_loop(jnp.int32(0), jnp.int32(loads), fetch, None)

    def _consume(self, scratch: _Scratch, tile: Number, midway: Midway | None = None) -> Sums:
        """A stage's product starts before the last one has ended, so the tensor cores never run dry."""
        loads, rows = self.k // TILE_K, span(lax.axis_index("warpgroup"), self.own_rows)

        def stage(part: Number | int) -> Number:
            return divide(tile * loads + part, self._stages)[1]

        def add(sums: Ref, part: Number) -> None:
            plgpu.barrier_wait(scratch.full.at[stage(part)])
            left = scratch.left.at[stage(part)]
            left = left.at[:, rows] if self.k_first[0] else left.at[rows]
            wgmma.accumulate(self, sums, left, scratch.right.at[stage(part)])
            plgpu.wgmma_wait(1)
            pl.when(part > 0)(lambda: plgpu.barrier_arrive(scratch.empty.at[stage(part - 1)]))

        sums = wgmma.chain(self, loads, add, midway)
        plgpu.barrier_arrive(scratch.empty.at[stage(loads - 1)])
        return sums

    def store(self, scratch: _Scratch, window: Ref, sums: Sums) -> None:
        strip, values = scratch.out.at[lax.axis_index("warpgroup")], sums.astype(self.dtype)
        for start in range(0, TILE_N, strip.shape[1]):
            columns = slice(start, start + strip.shape[1])
            wgmma.send(values[:, columns], strip, self.own(window).at[:, columns])
