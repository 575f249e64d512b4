"""Hopper's product for a bulk block whose weights do not all fit. TMA streams the rest through a ring.

Every warp multiplies a stage at the same time, so a step reads those weights once. A further warpgroup, the
*producer*, does the waiting: that is a loop, and across a branch the others would wait for all their loads.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptx
from pallas_kernels.geometry import STREAM_STAGES
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import WARP, WARPGROUP, Ref, splat
from pallas_kernels.recurrence.bulk.product import Shared
from pallas_kernels.recurrence.bulk.wgmma import WgmmaProduct
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.timeline import Step

_LANDED = 1  # a named barrier: a stage has come, and every warp is done with the one before it
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


class StreamingProduct(WgmmaProduct):
    """A stage has the weights of one item, and a sum takes whole laps of the ring."""

    def __init__(self, coords: Coordinates, matrix: Ref, shared: Shared, accumulators: int) -> None:
        ptx.set_up_barriers(shared.barriers, [1] * STREAM_STAGES, coords.thread == 0)
        super().__init__(coords, matrix, shared, accumulators)
        geometry, self._ring, self._barriers = self._geometry, shared.ring, shared.barriers
        self._stage_words, self._meeting = shared.ring.shape[0] // STREAM_STAGES, WARP * (geometry.warps + 1)
        self._streamed_items = geometry.streamed // geometry.granule
        self._held_items = geometry.hidden // geometry.granule - self._streamed_items

    def begin(self, sums: Step) -> None:
        consumers = self._geometry.warps * WARP // WARPGROUP

        @pl.when(lax.axis_index("warpgroup") == consumers)
        def _take_role() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            coords = self._coords.again()
            pl.when(ptx.in_any_lane(coords.warp & 3 == 0))(functools.partial(self._produce, coords, sums))
            ptx.exit_warps(splat(True, jnp.bool))

        if consumers > 1:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")

    def _produce(self, coords: Coordinates, sums: Step) -> None:
        laps, words = self._streamed_items // STREAM_STAGES, self._stage_words
        row = coords.weight_set * self._geometry.blocks + coords.block

        def fill(lap: Step, stage: int) -> None:
            column = self._held.shape[0] + (divide(lap, laps)[1] * STREAM_STAGES + stage) * words
            leads = (coords.lane == 0) & (lap < sums * laps)
            ptx.expect_words(self._barriers, 2 * stage, words, leads)
            ptx.copy_bulk(self._matrix, row, column, self._ring, stage * words, words, self._barriers, 2 * stage, leads)

        def run_lap(lap: Step, _: None) -> None:
            for stage in range(STREAM_STAGES):
                ptx.await_phase(self._barriers, 2 * stage, lap & 1)
                ptx.sync_named(_LANDED, self._meeting)
                fill(lap + int(stage > 0), (stage - 1) % STREAM_STAGES)

        ptx.show_to_tma()
        for stage in range(STREAM_STAGES - 1):
            fill(jnp.int32(0), stage)
        lax.fori_loop(jnp.int32(0), sums * laps, run_lap, None)

    def _order(self, count: int) -> Sequence[int]:
        """The held items are spread among the others, which gives those time to come."""
        held, streamed = self._held_items, self._streamed_items
        return sorted(range(count), key=lambda item: (item + 1) / held if item < held else (item - held) / streamed)

    def _before(self, item: int, count: int) -> None:
        if item >= self._held_items:
            ptx.sync_named(_LANDED, self._meeting)

    def _weights(self, word: int) -> tuple[Ref, int]:
        past = word - self._held_items * self._stage_words
        return (self._held, word) if past < 0 else (self._ring, past % self._ring.shape[0])
