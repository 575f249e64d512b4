"""The one description of a cell, which both the kernels and `lax.scan` run."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.cell import instructions
from pallas_kernels.cell.program import Program
from pallas_kernels.ptx import Lanes

MOST_GATES = 4
MOST_STATES = 5  # four, and an h that is a function of them

type Values = Sequence[Float[Array, "*units"]]
type Blocks = tuple[int | None, ...]
"""For each slot, which block of `hidden` rows it has in a matrix of weights, if any."""


class Gate(NamedTuple):
    """A pre-activation: a bias, plus W x if it has an `input`, plus R h if it is `recurrent`."""

    input: bool = True
    recurrent: bool = True


class Operands[T](NamedTuple):
    """What a step reads besides its gates and states, by what it varies with.

    Attributes:
        unit: The unit alone, as a peephole does.
        row: The sequence and the unit, as a dropout mask does.
        step: The sequence and the step, as an interval of time does.
        element: The sequence, the step and the unit, as noise does.
    """

    unit: T
    row: T
    step: T
    element: T


@dataclasses.dataclass(frozen=True)
class Cell:
    """A recurrence whose step is a product with h, and then work on each unit alone.

    Attributes:
        step: From the gates, the states and the operands, the results: the new states, then any further outputs.
            All are float arrays of one shape, and it must treat their elements alike and apart. It is hashable.
        gates: At least one has an input, and at least one is recurrent.
        states: How many there are. The last is h, which the recurrent weights multiply.
        operands: How many there are of each kind.
        outputs: The results that are kept for every step. By default, h.
        second_vector: From the other gates, the states and the operands, what the last gate's recurrent weights
            multiply in place of h. Only `lax.scan` runs such a cell.
    """

    step: Callable[[Values, Values, Operands[Values]], Values]
    gates: tuple[Gate, ...]
    states: int
    operands: Operands[int] = Operands(0, 0, 0, 0)  # noqa: RUF009
    outputs: tuple[int, ...] = ()
    second_vector: Callable[[Values, Values, Operands[Values]], Array] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", self.outputs or (self.states - 1,))

    @property
    def slots(self) -> int:
        """The places that a unit's gates have in memory. A power of two keeps their accesses aligned."""
        return 1 << (len(self.gates) - 1).bit_length()

    @property
    def input_blocks(self) -> Blocks:
        return self._blocks([gate.input for gate in self.gates])

    @property
    def recurrent_blocks(self) -> Blocks:
        return self._blocks([gate.recurrent for gate in self.gates])

    @property
    def input_gates(self) -> list[int]:
        return [n for n, gate in enumerate(self.gates) if gate.input]

    @property
    def recurrent_gates(self) -> list[int]:
        return [n for n, gate in enumerate(self.gates) if gate.recurrent]

    @property
    def arity(self) -> int:
        """The step's arguments, counted one by one."""
        return len(self.gates) + self.states + sum(self.operands)

    def group[T](self, arguments: Sequence[T]) -> tuple[list[T], list[T], Operands[list[T]]]:
        """A flat list as the gates, the states and the operands."""
        rest = iter(arguments)
        gates, states, *operands = (
            list(itertools.islice(rest, n)) for n in (len(self.gates), self.states, *self.operands)
        )
        return gates, states, Operands(*operands)

    def flat_step(self, *arguments: Any) -> list[Any]:
        grouped: Any = self.group(arguments)
        return list(self.step(*grouped))

    @functools.cached_property
    def program(self) -> Program:
        """The step of one unit."""
        return Program.of(self.flat_step, self.arity)

    @functools.cached_property
    def gains(self) -> tuple[float, ...]:
        """What the kernels carry each slot's gate multiplied by."""
        return *instructions.gains(self.program, len(self.gates)), *[1.0] * (self.slots - len(self.gates))

    def run(self, arguments: Sequence[Lanes | None], highest: bool) -> list[Lanes]:
        """The step of one unit in each thread, from its gates times their `gains`."""
        return instructions.run(self.program, arguments, highest, self.gains[: len(self.gates)])

    @functools.cached_property
    def is_bounded(self) -> bool:
        """Whether h is sure to stay within one."""
        return self.program.results[self.states - 1] in self.program.bounded

    @property
    def reads_h(self) -> bool:
        """Whether the step does, as a GRU's. An LSTM's h reaches it only through the gates."""
        return len(self.gates) + self.states - 1 in self.program.read

    @functools.cached_property
    def saturates(self) -> bool:
        """Whether each gate passes through a sigmoid or a tanh, so that past float16's range only its sign counts."""
        return self.program.saturates(range(len(self.gates)), apart=self.input_gates)

    def _blocks(self, present: Sequence[bool]) -> Blocks:
        numbers = itertools.count()
        return *(next(numbers) if each else None for each in present), *[None] * (self.slots - len(present))
