"""Hopper's tiles for the largest products: a producer warpgroup fills the stages, and two consumers read them.

Each consumer has half of a tile's rows. They share the right operand, which saves a quarter of the L2 cache's traffic.
A tile is 256 by 128 or, where the left operand has to be rescaled, 128 by 256, which halves that work.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.matmul import wgmma
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.tiles import Midway, Multiply, Rescale, Sums, Tiles, Windows, span
from pallas_kernels.ptx import Ref

PAIRED_ROWS = 256
_CONSUMERS = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_OUT_ROW_BYTES = 128  # a tile leaves in strips this wide, since a whole one would take the room of two stages
_BAND = 2048  # columns. The blocks that run together then make a square, which has the fewest operands


class _Scratch(NamedTuple):
    """The rings, a barrier for each stage that awaits its readers, and each consumer's strip on its way out."""

    rings: wgmma.Rings
    empty: Ref
    out: Ref


class PairedTiles(Tiles):
    """For operands of one term. Only tiles that are `store_bound` can `store`."""

    layout = plgpu.Layout.WGMMA
    resident = 1
    warpgroups = _CONSUMERS + 1

    @property
    def own_rows(self) -> int:
        return self.rows // _CONSUMERS

    def own(self, rows: Ref) -> Ref:
        return rows.at[span(lax.axis_index("warpgroup"), self.own_rows)]

    def blocks(self, columns: int) -> int:
        return self.workers

    def order(self, rows: Number | int, columns: int) -> Order:
        return Order(rows, columns, self.workers, pl.cdiv(columns, max(1, columns * self.columns // _BAND)))

    @property
    def _stages(self) -> int:
        return self.stages(wgmma.OTHER_BYTES + self.store_bound * self.rows * _OUT_ROW_BYTES)

    def scratch(self) -> _Scratch:
        assert self.terms == 1
        empty = plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=self._stages)
        out = wgmma.swizzled((_CONSUMERS, self.own_rows, _OUT_ROW_BYTES // jnp.dtype(self.dtype).itemsize), self.dtype)
        return _Scratch(wgmma.Rings.of(self, self._stages), empty, out if self.store_bound else None)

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
        loads, operands = self.loads, windows(tile)

        def fetch(part: Number, _: None) -> None:
            lap, stage = divide(tile * loads + part, self._stages)
            pl.when(lap > 0)(lambda: plgpu.barrier_wait(scratch.empty.at[stage]))
            scratch.rings.fill(self, operands, part, stage)

        lax.fori_loop(jnp.int32(0), jnp.int32(loads), fetch, None)

    def _consume(
        self, scratch: _Scratch, tile: Number, midway: Midway | None = None, rescale: Rescale | None = None
    ) -> Sums:
        """A stage's product starts before the last one has ended, unless it needs that one's registers."""
        loads, running, start = self.loads, int(rescale is None), scratch.rings.multiplier(self, rescale)

        def stage(part: Number | int) -> Number:
            return divide(tile * loads + part, self._stages)[1]

        def add(sums: Ref, part: Number, state: Any) -> Any:
            state = start(sums, part, stage(part), state)
            plgpu.wgmma_wait(running)
            pl.when(part >= running)(lambda: plgpu.barrier_arrive(scratch.empty.at[stage(part - running)]))
            return state

        sums = wgmma.chain(self, add, midway, rescale)
        if running:
            plgpu.barrier_arrive(scratch.empty.at[stage(loads - 1)])
        return sums

    def store(self, scratch: _Scratch, window: Ref, sums: Sums) -> None:
        strip, values = scratch.out.at[lax.axis_index("warpgroup")], sums.astype(self.dtype)
        for start in range(0, self.columns, strip.shape[1]):
            columns = slice(start, start + strip.shape[1])
            wgmma.send(values[:, columns], strip, self.own(window).at[:, columns])
