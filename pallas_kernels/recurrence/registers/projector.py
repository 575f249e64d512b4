"""The input projection inside the recurrence, so that the gates never reach device memory."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.cell import MOST_GATES
from pallas_kernels.geometry import FRAGMENT
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, Lanes, Ref
from pallas_kernels.recurrence.launch import Loop, carry_ahead
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import StepValues
from pallas_kernels.recurrence.registers.gates import Gates
from pallas_kernels.recurrence.registers.input_ring import InputRing, Unprojected
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step

_DEPTH = 16  # the features of one `mma`
_RING_STEPS = 8  # in each half: a few microseconds
_SHARED_RING_STEPS = 16  # a row for every four threads of sixteen warps


class _Shared(NamedTuple):
    ring: Ref
    weights: Ref = None
    inv_scales: Ref = None


class Projector:
    """A `GateSource` with W in registers, which multiplies while the step waits for h."""

    refills_late = False

    @staticmethod
    def shared_words(layer: Layer, step_words: int, others: Any) -> _Shared:
        """`step_words` are those of a row of x."""
        return _Shared(InputRing.words(layer, step_words, _RING_STEPS))

    def __init__(self, warp: Warp, shared: _Shared, lengths: Lengths | None, inputs: Unprojected) -> None:
        self._warp, self._shared, self._k = warp, shared, 2 * inputs.step_words
        self._ring, self._w = InputRing(warp, shared.ring, lengths, inputs), inputs.w

    def _load_weights(self) -> None:
        """After R, whose conversion needs the registers."""
        coords, unit = self._warp.coords, self._warp.first_unit + self._warp.coords.row
        row, real = MOST_GATES * (coords.weight_set * coords.layer.stored_hidden + unit), unit < coords.layer.hidden

        def operands(first: int) -> list[Lanes]:
            """The left ones of two products, each with two of the unit's gates."""
            rows = [(gate + n) * self._k + half for gate in (0, 2) for half in (0, _DEPTH // 2) for n in (0, 1)]
            return ptx.load(self._w.terms[0], row, 2 * coords.pair, [first + each for each in rows], 2, real)

        inv_scales = ptx.load(self._w.inv_scale, row, 0, width=MOST_GATES, when=real)
        self._keep(map(operands, range(0, self._k, _DEPTH)), inv_scales)

    def read(self, step: Step) -> Iterator[Gates]:
        self._ring.advance(step)
        return (self._unscale(self._project(each, step)) for each in range(self._warp.geometry.microbatches))

    def refill(self, step: Step) -> None:
        """The ring does as it advances."""

    def close(self) -> None:
        self._ring.close()

    def carry_through(self, loop: Loop) -> Loop:
        self._load_weights()
        return loop

    def _keep(self, weights: Iterator[Sequence[Lanes]], inv_scales: Sequence[Lanes]) -> None:
        self._held_weights, self._held_inv_scales = list(weights), inv_scales

    def _weights(self, product: int) -> Sequence[Lanes]:
        return self._held_weights[product]

    def _inv_scales(self) -> Sequence[Lanes]:
        return self._held_inv_scales

    def _unscale(self, gates: Gates) -> Gates:
        """Takes W's scales off last, so that one instruction also adds the bias."""
        inv_scales = self._inv_scales()
        return gates._replace(projected=[list(map(jnp.multiply, each, inv_scales)) for each in gates.projected])

    def _project(self, microbatch: int, step: Step) -> Gates:
        sums: list[Sequence[Lanes]] = []
        for first in range(0, self._k, FRAGMENT):
            for product, x in enumerate(batched(self._ring.fragment(microbatch, step, first), 2), first // _DEPTH):
                sums = ptx.mma([[(w, x)] for w in batched(self._weights(product), 4)], sums)
        x_inv_scales, resets = self._ring.inv_scales(microbatch, step), self._ring.resets(microbatch, step)
        totals = [*sums[0], *sums[1]]
        projected = [[total * x_inv_scale for total in totals[n::2]] for n, x_inv_scale in enumerate(x_inv_scales)]
        return Gates(projected, StepValues(resets, (), ()))


class SharedProjector(Projector):
    """With W in shared memory, for one microbatch. It works a step ahead, so that W is read while the cell runs."""

    refills_late = True

    @staticmethod
    def shared_words(layer: Layer, step_words: int, others: Any) -> _Shared:
        threads = layer.geometry.threads
        return _Shared(InputRing.words(layer, step_words, _SHARED_RING_STEPS), threads * step_words, threads)

    def read(self, step: Step) -> Iterator[Gates]:
        self._ring.advance(step + 1)
        return iter([self._unscale(self.next)])

    def refill(self, step: Step) -> None:
        self.next = self._project(0, step + 1)

    def carry_through(self, loop: Loop) -> Loop:
        self._load_weights()
        self._ring.advance(jnp.int32(0))
        return carry_ahead(loop, self, self._project(0, jnp.int32(0)))

    def _keep(self, weights: Iterator[Sequence[Lanes]], inv_scales: Sequence[Lanes]) -> None:
        """A thread reads back only what it stored, and the four that share a unit store the same scales."""
        ptx.store_shared(self._shared.inv_scales, self._warp.coords.thread & -VECTOR, inv_scales)
        for product, words in enumerate(weights):
            ptx.store_shared(self._shared.weights, VECTOR * self._warp.coords.thread, words, self._offsets(product))

    def _weights(self, product: int) -> Sequence[Lanes]:
        index = VECTOR * self._warp.coords.thread
        return ptx.load_shared(self._shared.weights, index, self._offsets(product), VECTOR, jnp.int32)

    def _inv_scales(self) -> Sequence[Lanes]:
        return ptx.load_shared(self._shared.inv_scales, self._warp.coords.thread & -VECTOR, words=VECTOR)

    def _offsets(self, product: int) -> list[int]:
        return [(2 * product + n) * VECTOR * self._warp.geometry.threads for n in (0, 1)]
