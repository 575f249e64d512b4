"""The standard LSTM cell."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.tree_util import Partial

from pallas_kernels.cells.activations import SIGMOID_GAIN, sigmoid
from pallas_kernels.cells.cell import Cell, Context, PullBack, Update
from pallas_kernels.ptx import Lanes


class LSTM(Cell):
    """The gates are i, f, g and o, and the state is c."""

    @property
    def gains(self) -> tuple[float, ...]:
        return SIGMOID_GAIN, SIGMOID_GAIN, 1.0, SIGMOID_GAIN

    def step(self, gates: Sequence[Lanes], state: Lanes, context: Context) -> Update:
        i, f, g, o = _activate(gates, context.highest)
        c = f * state + i * g
        return Update(c, jnp.tanh(c), o, saved=gates)

    def slopes(self, saved: Sequence[Lanes], state: Lanes, context: Context) -> PullBack:
        i, f, g, o = _activate(saved, context.highest)
        tanh_c = jnp.tanh(f * state + i * g)
        c_by_gates = g * (i - i * i), state * (f - f * f), i * (1.0 - g * g)
        h_by_o, h_by_c = tanh_c * (o - o * o), o * (1.0 - tanh_c * tanh_c)
        return Partial(pull_back, c_by_gates, f, h_by_o, h_by_c, ())


def pull_back(
    c_by_gates: Sequence[Lanes],
    c_by_c: Lanes,
    h_by_o: Lanes,
    h_by_c: Lanes,
    peeped: Sequence[Lanes],
    dc: Lanes,
    dh: Lanes,
) -> tuple[list[Lanes], Lanes, list[Lanes]]:
    """An LSTM's `PullBack`. `peeped` is the c that each peephole saw, if it has them."""
    dc = dc + dh * h_by_c
    di, df, _, do = dz = [dc * slope for slope in c_by_gates] + [dh * h_by_o]
    return dz, dc * c_by_c, list(map(jnp.multiply, (di, df, do), peeped))


def _activate(gates: Sequence[Lanes], highest: bool) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    i, f, g, o = gates
    return sigmoid(i, highest), sigmoid(f, highest), jnp.tanh(g), sigmoid(o, highest)
