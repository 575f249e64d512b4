"""The LSTM and the GRU, with ONNX's variants, as the cells that both the kernels and `lax.scan` run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_lstm._core.activations import Activation
from jax_lstm._core.config import Config, GRUConfig, LSTMConfig
from jax_lstm._core.weights import LayerWeights
from pallas_kernels import Cell, Gate, Operands, Rounds, Weights

type Units = Float[Array, "*units"]

_GATE, _CANDIDATE, _OUTPUT = range(3)  # the places in a direction's `activations`


@dataclasses.dataclass(frozen=True)
class _Activations:
    """Where the directions differ in theirs, a unit's last operand is its direction."""

    by_direction: tuple[tuple[Activation, ...], ...]
    clip: float | None

    @classmethod
    def of(cls, config: Config) -> "_Activations":
        return cls(tuple(dict.fromkeys(config.activations or [config.standard_activations])), config.clip)

    @property
    def operands(self) -> int:
        return len(self.by_direction) - 1

    def __call__(self, role: int, x: Units, operands: Operands[Sequence[Units]]) -> Units:
        if self.clip is not None and role != _OUTPUT:
            x = jnp.clip(x, -self.clip, self.clip)
        first, last = (self.by_direction[direction][role] for direction in (0, -1))
        return first(x) if first == last else jnp.where(operands.unit[-1] == 0, first(x), last(x))


@functools.cache
def _lstm(activate: _Activations, peepholes: bool, input_forget: bool) -> Cell:
    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        def gate(value: Units, peephole: int, c: Units) -> Units:
            return activate(_GATE, value + operands.unit[peephole] * c if peepholes else value, operands)

        (i, f, g, o), (c, _) = gates, states
        i = gate(i, 0, c)
        f = 1 - i if input_forget else gate(f, 1, c)
        c = f * c + i * activate(_CANDIDATE, g, operands)
        return [c, gate(o, 2, c) * activate(_OUTPUT, c, operands)]

    operands = Operands(3 * peepholes + activate.operands, 0, 0, 0)
    return Cell(step, (Gate(),) * 4, states=2, operands=operands, stacked=True)


@functools.cache
def _gru(activate: _Activations, reset_after: bool) -> Cell:
    """The reset gate comes between the candidate's two products, so each of those is a gate."""

    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        (r, z, from_input, from_h), (h,) = gates, states
        z, r = activate(_GATE, z, operands), activate(_GATE, r, operands)
        n = activate(_CANDIDATE, from_input + (r * from_h if reset_after else from_h), operands)
        return [z * h + (1 - z) * n, *([] if reset_after else [h, r * h])]

    return Cell(
        step,
        (Gate(), Gate(), Gate(recurrent=False), Gate(input=False)),
        states=1,
        operands=Operands(activate.operands, 0, 0, 0),
        rounds=None if reset_after else Rounds(products=((0, 1), (1, 1), (3, 2))),
    )


_CELLS: dict[type, Callable[..., Cell]] = {
    LSTMConfig: lambda config: _lstm(_Activations.of(config), config.peepholes, config.input_forget),
    GRUConfig: lambda config: _gru(_Activations.of(config), config.reset_after),
}


def cell_of(config: Config) -> Cell:
    """The cell of a stack, leaving aside any projection of h."""
    return _CELLS[type(config)](config)


def cell_arrays(config: Config, layer: LayerWeights) -> tuple[Weights, Operands[tuple[Array, ...]]]:
    """A layer's arrays as its cell takes them. A GRU's `b_hn` is the bias of its fourth gate."""
    unit = [] if layer.p is None else jnp.split(layer.p, 3, axis=1)
    if _Activations.of(config).operands:
        unit.append(jnp.indices((config.directions, config.hidden_size), layer.w.dtype)[0])
    biases = tuple(bias for bias in (layer.b, layer.b_hn) if bias is not None)
    return Weights(layer.w, layer.r, biases), Operands(tuple(unit), (), (), ())
