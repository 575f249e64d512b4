"""Brings a block the rows of x for its next steps, through a ring in shared memory.

The block fills one half while it reads the other, so it needs a barrier only once in several steps. Each row ends in
four spare words, which keep the reads free of bank conflicts. Those of an even sequence hold the inverse scales and
the resets of itself and the next.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.geometry import FRAGMENT
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.operands import PIECE, Operand
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline
from pallas_kernels.recurrence.registers import fusion
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step

_RESETS = 2  # their place among the spare words


class Unprojected(NamedTuple):
    """What the forward pass reads in place of the gates: the projection's operands, and the resets."""

    x: Operand
    w: Operand
    resets: Ref | None

    @property
    def step_words(self) -> int:
        """Those of a row of x."""
        return self.x.terms[0].shape[1] // 2


class InputRing:
    """Each step must `advance` before it reads."""

    @staticmethod
    def words(layer: Layer, row_words: int, steps: int) -> int:
        """The ring's size, with a power of two of `steps` in each half."""
        return 2 * steps * layer.geometry.sequences * (row_words + VECTOR)

    def __init__(self, warp: Warp, ring: Ref, lengths: Lengths | None, inputs: Unprojected) -> None:
        self._warp, self._ring, self._lengths, self._inputs = warp, ring, lengths, inputs
        self._stride = inputs.step_words + VECTOR
        self._steps = ring.shape[0] // self.words(warp.coords.layer, inputs.step_words, 1)
        self._fill(jnp.int32(0))

    def advance(self, step: Step) -> None:
        """At the start of a half, waits for it, and for all warps to leave the other, which it then refills."""

        @pl.when(step & (self._steps - 1) == 0)
        def _() -> None:
            ptx.await_copies(0)
            ptx.sync_block()
            self._fill(step + self._steps)

    def fragment(self, microbatch: int, step: Step, first: int) -> list[Lanes]:
        """The right operands of two products: a batch tile's features from `first` on."""
        lane = self._warp.coords.lane
        index = self._slot(step) + (self._warp.sequence(microbatch, lane & 7) * self._stride + VECTOR * (lane >> 3))
        return ptx.load_fragments(self._ring, index, [first // 2], transposed=False)

    def inv_scales(self, microbatch: int, step: Step) -> list[Lanes]:
        return self._spare_words(microbatch, step, 0, jnp.float32)

    def resets(self, microbatch: int, step: Step) -> list[Lanes] | None:
        return None if self._inputs.resets is None else self._spare_words(microbatch, step, _RESETS, jnp.int32)

    def close(self) -> None:
        ptx.await_copies(0)

    def _spare_words(self, microbatch: int, step: Step, place: int, dtype: Any) -> list[Lanes]:
        """One for each of the thread's two sequences."""
        row = self._slot(step) + self._warp.sequence(microbatch, 2 * self._warp.coords.pair) * self._stride
        return ptx.load_shared(self._ring, row, [self._inputs.step_words + place], 2, dtype)

    def _slot(self, step: Step) -> Any:
        return (step & (2 * self._steps - 1)) * (self._warp.geometry.sequences * self._stride)

    def _fill(self, first: Step) -> None:
        """Starts the copies of a half, with four threads to a row. A step that is not live gets zeros."""
        geometry, inputs, ring = self._warp.geometry, self._inputs, self._ring
        coords = self._warp.coords.again() if fusion.keeps_w_in_shared_memory(geometry) else self._warp.coords
        at_once = geometry.threads // (4 * geometry.sequences)
        ahead, sequence = divide(coords.thread >> 2, geometry.sequences)
        timeline = ThreadTimeline(coords, self._lengths, sequence)
        for done in range(0, self._steps, at_once):
            step, copies = first + done + ahead, ahead < self._steps - done if done + at_once > self._steps else None
            row, live = timeline.row(step), timeline.live(step)
            start = self._slot(step) + sequence * self._stride
            column, index = PIECE * coords.pair, start + VECTOR * coords.pair
            for k in range(0, 2 * inputs.step_words, FRAGMENT):
                source, target = ptx.Offset(column, k), ptx.Offset(index, k // 2)
                ptx.start_copy(inputs.x.terms[0], row, source, ring, target, VECTOR, live, copies)
            spare = start + inputs.step_words - (sequence & 1) * (self._stride - 1)
            leads = coords.pair == 0 if copies is None else copies & (coords.pair == 0)
            ptx.start_copy(inputs.x.inv_scale, row, 0, ring, spare, 1, live, leads)
            if inputs.resets is not None:
                row, flagged = timeline.locate_reset(step)
                ptx.start_copy(inputs.resets, row, 0, ring, spare + _RESETS, 1, flagged, leads)
        ptx.commit_copies()
