"""What a recurrence asks of a schedule.

`forward` and `backward` compute the cells, apply the masks and store the results. A schedule does the
rest: it gives each thread its cells, fetches their inputs, and multiplies by the recurrent weights.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Float

from pallas_kernels import product, ptx
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import GATES
from pallas_kernels.masking import Step, Track
from pallas_kernels.team import Layer, Place

type Locate = Callable[[Step], tuple[Lanes, Lanes]]
"""For a step, the matrix row that a thread reads, and whether it exists. Zeros come where it does not."""


@dataclasses.dataclass(frozen=True)
class Read:
    """What a thread needs of a matrix at every step: `words` words from each of the `columns`."""

    matrix: Ref
    locate: Locate
    columns: Sequence[ptx.Column]
    words: int


def read_gates(matrix: Ref, locate: Locate, column: ptx.Near) -> Read:
    """The gates of two adjacent units."""
    return Read(matrix, locate, [column.plus(GATES * n) for n in range(matrix.dtype.itemsize // 2)], 4)


class Needs(NamedTuple):
    """A schedule's own inputs, by name, and its words of shared memory."""

    inputs: dict[str, Array]
    shared: dict[str, int]


class Arrival(NamedTuple):
    """What a cell gets at a forward step. For each gate: the input's share, R h as scaled, and the scale's inverse."""

    inputs: Sequence[Lanes]
    sums: Sequence[Lanes]
    downs: Sequence[Lanes | float]
    reset: Lanes | None


class Schedule(Protocol):
    """A thread's tracks come in streams. A stream's step ends before the next stream's begins."""

    @property
    def place(self) -> Place: ...

    @property
    def streams(self) -> Sequence[Sequence[Track]]: ...

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "members directions gates hidden"], fetched_words: int) -> Needs:
        """`fetched_words` is what a thread reads for two cells at a step."""


class ForwardSchedule(Schedule, Protocol):
    def __init__(self, layer: Layer, refs: Mapping[str, Ref]) -> None: ...

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        """For each stream in turn, what the cells of each track get."""

    def share(self, stream: int, step: Step, h: Sequence[Lanes], up: Sequence[Lanes]) -> None:
        """Gives the team the h that `step` starts from: for each cell, `h` times `up`."""

    def close(self, steps: Step) -> None:
        """Waits for whatever is still on its way to the block."""


class BackwardSchedule(Schedule, Protocol):
    """Turn 0 takes back the last step."""

    def __init__(self, layer: Layer, refs: Mapping[str, Ref], reads: Callable[[Track], Any]) -> None:
        """`reads` gives a track's pytree of `Read`s."""

    def arrivals(self, turn: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        """For each stream in turn, the words that its tracks read, and a wait for their cotangents of h."""

    def share(self, stream: int, turn: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[product.Row]:
        """Gives the team each track's cotangents, gate by gate, for the next turn. Returns them as it scaled them."""

    def close(self, turns: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        """For each stream and track, the cotangents of the first h."""
