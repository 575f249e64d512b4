"""A layer's arguments and sizes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import scaling
from pallas_kernels.cell import Cell, Operands, derivative
from pallas_kernels.device import Device
from pallas_kernels.geometry import Geometry, RedoGeometry, whole_groups
from pallas_kernels.kernel import Kernel, bind
from pallas_kernels.ptx import Ref

type Carry = tuple[Float[Array, "ensemble directions batch hidden"], ...]
"""The cell's states, with h last."""

_NO_TEAM = Geometry()


def in_32_bits[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Keeps `jax_enable_x64` from widening the Python numbers in a function that launches kernels."""

    @functools.wraps(function)
    def narrowed(*arguments: P.args, **keywords: P.kwargs) -> Result:
        with jax.enable_x64(False):
            return function(*arguments, **keywords)

    return narrowed


class Weights(NamedTuple):
    """Blocks of `hidden` rows, in the order of the cell's gates. The biases, one for each gate, may come in pieces.

    A layer of one direction may bring the layers `above` it, so that they can run at once.
    """

    w: Float[Array, "*ensemble directions rows input"]
    r: Float[Array, "*ensemble directions rows hidden"]
    b: tuple[Float[Array, "*ensemble directions rows"], ...]
    above: tuple["Weights", ...] = ()


class Arguments(NamedTuple):
    """What a layer reads. With `time_major`, time and batch change places.

    Attributes:
        carry: `None` stands for zeros.
        operands: Each is `[directions, hidden]` for a unit, `[directions, batch, hidden]` for a row, `[batch, time]`
            for a step and `[batch, time, directions * hidden]` for an element, after the ensemble's axis.

    With layers above, the carry and the units' operands have the layers in the place of the directions.
    """

    x: Float[Array, "*ensemble batch time input"]
    weights: Weights
    carry: Carry | None
    operands: Operands[tuple[Array, ...]] = Operands((), (), (), ())
    lengths: Int[Array, "*ensemble batch"] | None = None
    resets: Bool[Array, "*ensemble batch time"] | None = None

    @property
    def layers(self) -> list["Arguments"]:
        """Each layer's own. All have the first one's x."""
        weights = self.weights._replace(above=()), *self.weights.above

        def pick(number: int, arrays: Any, axis: int) -> Any:
            return jax.tree.map(lambda array: jnp.split(array, len(weights), axis)[number], arrays)

        return [
            self._replace(
                weights=own,
                carry=pick(n, self.carry, -3),
                operands=self.operands._replace(unit=pick(n, self.operands.unit, -2)),
            )
            for n, own in enumerate(weights)
        ]

    @classmethod
    def of_layers(cls, layers: Sequence["Arguments"]) -> "Arguments":
        """The inverse of `layers`."""

        def join(arrays: Iterable[Any], axis: int) -> Any:
            return jax.tree.map(lambda *each: jnp.concatenate(each, axis), *arrays)

        first, *above = layers
        return first._replace(
            weights=first.weights._replace(above=tuple(each.weights for each in above)),
            carry=join((each.carry for each in layers), -3),
            operands=first.operands._replace(unit=join((each.operands.unit for each in layers), -2)),
        )


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a layer. `reverse` has an entry for each direction, or for each head."""

    reverse: tuple[bool, ...]
    time_major: bool
    highest: bool
    device: Device
    cell: Cell

    @property
    def terms(self) -> int:
        """The float16 terms of an operand."""
        return 2 if self.highest else 1

    @property
    def stores_float16(self) -> bool:
        """Whether gates may wait in device memory as float16."""
        return self.cell.saturates and not self.highest

    @property
    def h_scale(self) -> float:
        """What h is multiplied by to become float16."""
        return scaling.BOUNDED_SCALE if self.cell.saturates else scaling.UNBOUNDED_SCALE

    def sum_factor(self, gate: int) -> float:
        """What takes a product with h from h's scale to a gate's gain."""
        return self.cell.gains[gate] / self.h_scale

    @property
    def sum_factors(self) -> list[float]:
        return list(map(self.sum_factor, self.cell.recurrent_gates))

    def cell_registers(self, backward: bool) -> int:
        """What the cell costs a thread beyond an LSTM."""
        return derivative(self.cell).extra_registers(backward)

    @property
    def step_words(self) -> int:
        """The most that a thread reads for two units at a step, in either pass."""
        cell, states = self.cell, len(derivative(self.cell).saved_states)
        gates = cell.slots * (1 if self.stores_float16 else 2)
        return gates + 2 * (states + len(cell.outputs) + cell.operands.element) + cell.operands.step + 1


@dataclasses.dataclass(frozen=True)
class Layer:
    """The sizes of one pass. Each member of the ensemble has its own weights and its own batch.

    Inside a kernel, `steps` is read at run time, from the first of its `sizes`.
    """

    ensemble: int
    batch: int
    steps: int
    hidden: int
    options: Options
    geometry: Geometry
    sizes: Ref = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, arguments: Arguments, options: Options, plan: Callable[[int, int, int], Geometry]) -> "Layer":
        """`plan` is given the hidden size, the batch and the sets of weights."""
        (ensemble, directions, _, hidden), shape = arguments.weights.r.shape, arguments.x.shape
        steps, batch = shape[1:3] if options.time_major else shape[2:0:-1]
        return cls(ensemble, batch, steps, hidden, options, plan(hidden, batch, ensemble * directions))

    @property
    def for_redo(self) -> "Layer":
        geometry = RedoGeometry(-(-self.hidden // RedoGeometry.units), self.options.terms)
        return dataclasses.replace(self, geometry=geometry)

    @property
    def exact_tanh(self) -> bool:
        """Whether the cell does without the hardware's approximate tanh."""
        return self.options.highest or isinstance(self.geometry, RedoGeometry)

    @property
    def without_team(self) -> "Layer":
        """For a kernel that is the same for every geometry, so that all passes share it."""
        return dataclasses.replace(self, geometry=_NO_TEAM)

    def launch(self, kernel: Kernel, operands: Any, results: Any, *sizes: int) -> Any:
        """Calls a kernel whose body takes the layer first, and has the same code for any number of steps."""
        body = bind(_with_steps, kernel.body, dataclasses.replace(self, steps=0), len(sizes))
        return kernel._replace(body=body)(operands, results, self.steps, *sizes)

    def again(self) -> "Layer":
        """Inside a kernel: the same, with `steps` read anew, so that no register has to keep it."""
        return dataclasses.replace(self, steps=self.sizes[0])

    @property
    def directions(self) -> int:
        return len(self.options.reverse)

    @property
    def stored_hidden(self) -> int:
        """The hidden size in arrays that only the kernels read."""
        return whole_groups(self.hidden)

    @property
    def rows(self) -> int:
        """A member's, in a matrix that has one for each step."""
        return self.batch * self.steps

    @property
    def teams(self) -> int:
        return self.ensemble * self.directions * self.geometry.teams(self.batch)

    @property
    def time_axis(self) -> int:
        """In `sequence_shape`."""
        return 1 if self.options.time_major else 2

    @property
    def sequence_shape(self) -> tuple[int, int, int]:
        """The leading axes of an array with a row for each step of each sequence."""
        return (
            (self.ensemble, self.steps, self.batch)
            if self.options.time_major
            else (self.ensemble, self.batch, self.steps)
        )

    @property
    def carry_shape(self) -> tuple[int, int, int, int]:
        return self.ensemble, self.directions, self.batch, self.hidden

    def row(self, member: Any, sequence: Any, time: Any) -> Any:
        """An element's row in a matrix that has one for each step."""
        within = time * self.batch + sequence if self.options.time_major else sequence * self.steps + time
        return member * self.rows + within

    def per_step(self, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each step, and `columns` for each direction."""
        return jax.ShapeDtypeStruct((self.ensemble * self.rows, self.directions * columns), dtype)

    def per_sequence(self) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each direction of each sequence."""
        return jax.ShapeDtypeStruct((self.ensemble * self.directions * self.batch, self.hidden), jnp.float32)

    def pad_weights(self, r: Float[Array, "ensemble directions rows hidden"]) -> Float[Array, "sets blocks _ _"]:
        """Each block of the recurrent weights, with zeros for the units that fill up the team."""
        extra = (0, self.geometry.hidden - self.hidden)
        blocks = r.reshape(self.ensemble * self.directions, -1, self.hidden, self.hidden)
        return jnp.pad(blocks, ((0, 0), (0, 0), extra, extra))


def _with_steps(body: Callable[..., None], layer: Layer, others: int, operands: Any, results: Any, sizes: Ref) -> None:
    body(dataclasses.replace(layer, sizes=sizes).again(), operands, results, *(sizes[1 + n] for n in range(others)))
