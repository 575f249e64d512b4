"""Where a team with its weights in registers gets a step's W x."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from pallas_kernels import ptx
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.launch import Loop
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline, Track
from pallas_kernels.recurrence.reads import ForwardInputs, Locate, StepValues, decode_gates
from pallas_kernels.recurrence.registers import prefetch
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step


class Gates(NamedTuple):
    """For each of a thread's sequences in a microbatch, W x of its unit, and the step's other values."""

    projected: Sequence[Sequence[Lanes]]
    values: StepValues


class GateSource(Protocol):
    """Each step must `read`, then `refill`."""

    refills_late: bool
    """Whether to refill after the product with h."""

    @staticmethod
    def shared_words(layer: Layer, step_words: int, others: Any) -> Any:
        """Its arrays in shared memory, beside a pytree of `others`."""

    def __init__(self, warp: Warp, shared: Any, lengths: Lengths | None, inputs: Any) -> None: ...

    def read(self, step: Step) -> Iterator[Gates]:
        """Those of each microbatch, which are taken just before the wait for its h."""

    def refill(self, step: Step) -> None:
        """Starts on later steps."""

    def close(self) -> None:
        """Waits for the last copies."""

    def carry_through(self, loop: Loop) -> Loop:
        """The loop, with the registers that the source keeps from one step to the next."""


class StoredGates:
    """A `GateSource` that prefetches what the projection's kernel left in device memory."""

    refills_late = False

    @staticmethod
    def shared_words(layer: Layer, step_words: int, others: Any) -> int:
        return prefetch.ring_words(layer, step_words, others)

    def __init__(self, warp: Warp, shared: Ref, lengths: Lengths | None, inputs: ForwardInputs) -> None:
        self._slots = warp.coords.layer.options.cell.slots
        fields = [_fields(warp, each, lengths, inputs) for each in range(warp.geometry.microbatches)]
        self._prefetcher = prefetch.Prefetcher(warp, shared, fields, lambda step: step)

    def read(self, step: Step) -> Iterator[Gates]:
        microbatches = self._prefetcher.read(step)
        return (Gates(decode_gates(each.gates, each.inv_scales, self._slots), each.values) for each in microbatches)

    def refill(self, step: Step) -> None:
        self._prefetcher.refill(step)

    def close(self) -> None:
        self._prefetcher.close()

    def carry_through(self, loop: Loop) -> Loop:
        return loop


def _fields(warp: Warp, microbatch: int, lengths: Lengths | None, inputs: ForwardInputs) -> ForwardInputs:
    """The gates of a thread's unit, and all else that it reads, for each of its sequences."""
    copied = prefetch.transposed_sequence(warp)
    track = Track(
        ThreadTimeline(warp.coords, lengths, warp.sequence(microbatch, copied)), ptx.Offset(warp.first_unit, 0)
    )
    (column, locate_gates, locate_scales), (resets, step, element) = inputs.locate(track), inputs.values

    def per_sequence(values: Any, locate: Locate) -> prefetch.Field | None:
        return values and prefetch.per_sequence(warp, values.matrix, locate, copied)

    first_unit = track.column(track.layer.stored_hidden).base
    values = StepValues(
        per_sequence(resets, track.timeline.locate_reset),
        [per_sequence(each, track.timeline.locate) for each in step],
        [prefetch.transposed(warp, each, track.locate, first_unit) for each in element],
    )
    gates = prefetch.transposed(warp, inputs.gates, locate_gates, column.base)
    return ForwardInputs(gates, per_sequence(inputs.inv_scales, locate_scales), values)
