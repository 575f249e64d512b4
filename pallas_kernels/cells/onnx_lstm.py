"""The LSTM cell with any of ONNX's attributes."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax.tree_util import Partial

from pallas_kernels.cells.activations import Activation
from pallas_kernels.cells.cell import Cell, Context, PullBack, Update
from pallas_kernels.cells.lstm import pull_back
from pallas_kernels.ptx import Lanes, splat


@dataclasses.dataclass(frozen=True)
class OnnxLSTM(Cell):
    """The gates are i, f, g and o, and the state is c. `extra` is the peepholes of i, f and o, if it has them."""

    gate: Activation
    candidate: Activation
    output: Activation
    has_peepholes: bool = False
    input_forget: bool = False

    @property
    def gains(self) -> tuple[float, ...]:
        return self.gate.gain, self.gate.gain, self.candidate.gain, self.gate.gain

    @property
    def h_bound(self) -> float:
        return self.gate.bound * self.output.bound

    @property
    def peepholes(self) -> int:
        return 3 * self.has_peepholes

    @property
    def saturates(self) -> bool:
        return self.gate.saturates and self.candidate.saturates

    def step(self, gates: Sequence[Lanes], state: Lanes, context: Context) -> Update:
        def peep(gate: Lanes, peephole: int, c: Lanes) -> Lanes:
            return gate + context.extra[peephole] * (c * self.gate.gain) if self.has_peepholes else gate

        z_i, z_f, z_g = peep(gates[0], 0, state), peep(gates[1], 1, state), gates[2]
        i = self.gate(z_i, context)
        f = 1.0 - i if self.input_forget else self.gate(z_f, context)
        c = f * state + i * self.candidate(z_g, context)
        z_o = peep(gates[3], 2, c)
        return Update(c, self.output(c * self.output.gain, context), self.gate(z_o, context), [z_i, z_f, z_g, z_o])

    def slopes(self, saved: Sequence[Lanes], state: Lanes, context: Context) -> PullBack:
        (i, i_slope), (f, f_slope), (o, o_slope) = (self.gate.with_slope(saved[n], context) for n in (0, 1, 3))
        g, g_slope = self.candidate.with_slope(saved[2], context)
        c_by_i, c_by_f = g * i_slope, state * f_slope
        if self.input_forget:
            f, c_by_i, c_by_f = 1.0 - i, (g - state) * i_slope, splat(0, jnp.float32)
        c = f * state + i * g
        squashed, c_slope = self.output.with_slope(c * self.output.gain, context)
        c_by_g, c_by_c, h_by_o, h_by_c = i * g_slope, f, squashed * o_slope, o * c_slope
        if self.has_peepholes:
            p_i, p_f, p_o = context.extra
            c_by_c, h_by_c = c_by_c + c_by_i * p_i + c_by_f * p_f, h_by_c + h_by_o * p_o
        return Partial(pull_back, (c_by_i, c_by_f, c_by_g), c_by_c, h_by_o, h_by_c, (state, state, c)[: self.peepholes])
