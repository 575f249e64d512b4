"""The one description of a cell, which both the kernels and `lax.scan` run."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.cell import instructions
from pallas_kernels.cell.program import SHIFTS, Program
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


class Total(NamedTuple):
    """A sum over a row's units, which every unit gets.

    Attributes:
        summands: The results that it adds up.
        left_out: For each of those, how many of the last units do not count.
        spread: Whether the units get two values in its place: the mean, and the sum of the squared distances from that.
    """

    summands: tuple[int, ...]
    left_out: tuple[int, ...]
    spread: bool = False

    def count(self, hidden: int) -> int:
        return sum(hidden - each for each in self.left_out)


class Rounds(NamedTuple):
    """What passes between the units of a step that is more than one product with h.

    The step is still one function. It gets every gate and total as if that were known, and returns what they are
    made of among its results. The order of the rounds follows from what each result depends on.

    Attributes:
        products: For each block of R, the gate that it adds to and the result that it multiplies.
        totals: The step gets them after its gates.
    """

    products: tuple[tuple[int, int], ...]
    totals: tuple[Total, ...] = ()

    @property
    def vectors(self) -> list[int]:
        """The results that are multiplied."""
        return list(dict.fromkeys(vector for _, vector in self.products))

    def by_total[T](self, values: Sequence[T]) -> list[list[T]]:
        """What the step gets after its gates, as each total's sum, or its mean and its spread."""
        rest = iter(values)
        return [list(itertools.islice(rest, 1 + total.spread)) for total in self.totals]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A recurrence whose step is a product with h, or some `rounds`, and work on each unit alone.

    Attributes:
        step: From the gates, the states and the operands, the results: the new states, then any further outputs.
            All are float arrays of one shape, and it must treat their elements alike and apart. It is hashable.
        gates: At least one has an input, and at least one is recurrent.
        states: How many there are. The last is h, which the recurrent weights multiply.
        operands: How many there are of each kind.
        outputs: The results that are kept for every step. By default, h.
        rounds: What takes the place of the product with h, if anything does.
        stacked: Whether users have all gates' weights in one array, so that no gate's gradient is owed alone.
    """

    step: Callable[[Values, Values, Operands[Values]], Values]
    gates: tuple[Gate, ...]
    states: int
    operands: Operands[int] = Operands(0, 0, 0, 0)  # noqa: RUF009
    outputs: tuple[int, ...] = ()
    rounds: Rounds | None = None
    stacked: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", self.outputs or (self.states - 1,))

    @property
    def slots(self) -> int:
        """The places that a unit's gates have in memory. A power of two keeps their accesses aligned."""
        return 1 << (len(self.gates) - 1).bit_length()

    @property
    def gates_apart(self) -> bool:
        """Whether one gate's gradient may be owed beside far larger ones of the others."""
        return len(self.gates) > 1 and not self.stacked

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
    def totals(self) -> int:
        """The sums, means and spreads that the step gets after its gates."""
        return sum(1 + total.spread for total in self.rounds.totals) if self.rounds else 0

    @property
    def arity(self) -> int:
        """The step's arguments, counted one by one."""
        return len(self.gates) + self.totals + self.states + sum(self.operands)

    def group[T](self, arguments: Sequence[T]) -> tuple[list[T], list[T], Operands[list[T]]]:
        """A flat list as the gates, the states and the operands."""
        rest = iter(arguments)
        gates, states, *operands = (
            list(itertools.islice(rest, n)) for n in (len(self.gates) + self.totals, self.states, *self.operands)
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

    def run(self, arguments: Sequence[Lanes | None], exact_tanh: bool) -> list[Lanes]:
        """The step of one unit in each thread, from its gates times their `gains`."""
        return instructions.run(self.program, arguments, exact_tanh, self.gains[: len(self.gates)])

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

    @functools.cached_property
    def sigmoid_gates(self) -> list[int]:
        """Those that only sigmoids take, with no factor on the way. Only their absolute error counts."""
        return [n for n in range(len(self.gates)) if self.program.operations_on(n) - SHIFTS == {"logistic"}]

    @functools.cached_property
    def tanh_gates(self) -> list[int]:
        """Those that a tanh takes."""
        return [n for n in range(len(self.gates)) if "tanh" in self.program.operations_on(n)]

    def _blocks(self, present: Sequence[bool]) -> Blocks:
        numbers = itertools.count()
        return *(next(numbers) if each else None for each in present), *[None] * (self.slots - len(present))
