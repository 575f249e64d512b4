"""What the kernels ask of a cell."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pallas_kernels.ptx import Lanes

GATES = 4  # the pre-activations of a unit, each some of W x + b + R h

type Blocks = tuple[int | None, ...]


class Context(NamedTuple):
    """What is the same at every step of a unit: its values in `Weights.extra`, its direction and the precision."""

    extra: Sequence[Lanes]
    direction: Int[Array, ""]
    highest: bool


class Update(NamedTuple):
    """A unit after a step.

    h is `value`, times `factor` if there is one. That is ready sooner, and so takes h's scale on the way to the
    next product. `saved` has a value for each gate, from which the backward pass finds the slopes.
    """

    state: Lanes
    value: Lanes
    factor: Lanes | None
    saved: Sequence[Lanes]

    @property
    def h(self) -> Lanes:
        return self.value if self.factor is None else self.factor * self.value


type PullBack = Callable[[Lanes, Lanes], tuple[Sequence[Lanes], Lanes, Sequence[Lanes]]]
"""From the cotangents of the new state and of h, those of the gates, of the old state and of the peepholes.

It is a `jax.tree_util.Partial` of the slopes, so that a loop can carry it.
"""


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """A unit's equations, on one register of each thread.

    Besides its gates, a step reads one *state*, which is the first array of the carry. h is the last, and may be
    the same one.
    """

    states: ClassVar[int] = 2
    """The arrays of the carry."""
    input_rows: ClassVar[Blocks] = tuple(range(GATES))
    """For each gate, its block of `hidden` rows in w and b. A gate with none has its bias in `Weights.extra`."""
    recurrent_rows: ClassVar[Blocks] = tuple(range(GATES))
    """For each gate, its block of r, if it has one. The blocks are in the order of their gates."""

    @property
    @abc.abstractmethod
    def gains(self) -> tuple[float, ...]:
        """`step` takes each gate times its gain, which goes into a scale that the products need anyway."""

    @property
    def recurrent_gates(self) -> list[int]:
        """Those that have a block of r."""
        return [gate for gate, block in enumerate(self.recurrent_rows) if block is not None]

    @property
    def h_bound(self) -> float:
        """The largest magnitude of h after a step. An h that is the state also keeps the size that it came with."""
        return 1.0

    @property
    def peepholes(self) -> int:
        """A unit's values in `Weights.extra` that `slopes` reads, and whose cotangents it gives."""
        return 0

    @property
    def saturates(self) -> bool:
        """Whether a gate past float16's range may be stored as infinite."""
        return True

    @property
    def registers(self) -> int:
        """What it costs a thread beyond the standard cell: two units' peepholes and their sums, and float32 gates."""
        return 4 * self.peepholes + (0 if self.saturates else 2 * GATES)

    @abc.abstractmethod
    def step(self, gates: Sequence[Lanes], state: Lanes, context: Context) -> Update:
        """One step from the gates, times their gains."""

    @abc.abstractmethod
    def slopes(self, saved: Sequence[Lanes], state: Lanes, context: Context) -> PullBack:
        """A step's derivatives, by the gates without their gains. They are ready before the cotangents arrive."""


def to_gates(blocks: Array, rows: Blocks, axis: int) -> Array:
    """An axis of weights' blocks as one of gates, with zeros for a gate that has no block."""
    if rows == tuple(range(GATES)):
        return blocks
    each = jnp.unstack(blocks, axis=axis)
    return jnp.stack([jnp.zeros_like(each[0]) if block is None else each[block] for block in rows], axis)


def to_blocks(gates: Array, rows: Blocks, axis: int) -> Array:
    """The inverse of `to_gates`."""
    if rows == tuple(range(GATES)):
        return gates
    return gates.take(np.array([rows.index(block) for block in range(GATES - rows.count(None))]), axis, mode="clip")
