"""What a recurrence asks of a schedule.

`forward` and `backward` run the cell, apply the masks and store the results. A schedule does the
rest: it gives each thread its tracks, fetches their inputs, and multiplies by the recurrent weights.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float

from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import Lengths, Track
from pallas_kernels.recurrence.reads import ForwardInputs, StepValues, decode_gates
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step


class Arrival(NamedTuple):
    """What a unit gets at a forward step.

    That is W x for each gate, and for each recurrent gate R h as two factors. Both come times the gate's gain.
    """

    projected: Sequence[Lanes]
    sums: Sequence[Lanes]
    inv_scales: Sequence[Lanes | float]
    values: StepValues

    @classmethod
    def of_track(
        cls, words: ForwardInputs, sums: Iterable[Sequence[Lanes]], inv_scales: Iterable[Sequence[Lanes | float]]
    ) -> list["Arrival"]:
        """Those of a track's two units, from the words that it read, and each unit's sums and inverse scales."""
        slots = len(words.gates) // (1 if words.inv_scales else 2)
        projected = decode_gates(words.gates, words.inv_scales and 2 * words.inv_scales, slots)
        return [
            cls(*each, words.values.pick(0, n)) for n, each in enumerate(zip(projected, sums, inv_scales, strict=True))
        ]


class Schedule(Protocol):
    """A thread's tracks come in microbatches. One's step ends before the next one's begins."""

    @property
    def microbatches(self) -> Sequence[Sequence[Track]]: ...

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> Sequence[Sequence[Track]]:
        """Makes `microbatches`."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        """`step_words` is what a thread reads for two units at a step."""

    def carry_through(self, loop: Loop) -> Loop:
        """The loop, with any registers that the schedule keeps from one step to the next."""


class ForwardSchedule(Schedule, Protocol):
    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: Any) -> None: ...

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        """For each microbatch in turn, what the units of each track get."""

    def share(self, microbatch: int, step: Step, h: Sequence[Lanes]) -> None:
        """Gives the team the h that `step` starts from."""

    def close(self, steps: Step) -> None:
        """Waits for whatever is still on its way to the block."""


class BackwardInputs(NamedTuple):
    """`reads` gives a track's pytree of `Read`s. From the words of some tracks, `decode` gives a pytree of slopes.

    `biases` gives those of each of a track's units, which a redo needs to read its saved gates.
    """

    reads: Callable[[Track], Any]
    decode: Callable[[Sequence[Track], Sequence[Any]], Any]
    biases: Callable[[Track], Sequence[Sequence[Lanes]]] = lambda _: ()


class BackwardSchedule(Schedule, Protocol):
    """Its step 0 takes back the forward pass's last."""

    def __init__(
        self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs
    ) -> None: ...

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        """For each microbatch in turn, what its tracks read, decoded, and a wait for their cotangents of h."""

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        """Gives the team each track's cotangents, slot by slot, for the next step. Returns them as it scaled them."""

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        """For each microbatch and track, the cotangents of the first h."""
