"""The GRU whose reset gate scales the candidate's recurrent product."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.tree_util import Partial

from pallas_kernels.cells.activations import FLOAT16_MAX, Activation
from pallas_kernels.cells.cell import Cell, Context, PullBack, Update
from pallas_kernels.ptx import Lanes


@dataclasses.dataclass(frozen=True)
class GRU(Cell):
    """The gates are r, z, and the candidate n's input and recurrent parts. `extra` is the last one's bias."""

    gate: Activation
    candidate: Activation

    states = 1
    input_rows = 0, 1, 2, None
    recurrent_rows = 0, 1, None, 2

    @property
    def gains(self) -> tuple[float, ...]:
        return self.gate.gain, self.gate.gain, self.candidate.gain, self.candidate.gain

    @property
    def h_bound(self) -> float:
        low, high = self.gate.range
        return self.candidate.bound if low >= 0 and high <= 1 else math.inf

    @property
    def saturates(self) -> bool:
        return self.gate.saturates and self.candidate.saturates

    def step(self, gates: Sequence[Lanes], state: Lanes, context: Context) -> Update:
        r, z = (self.gate(each, context) for each in gates[:2])
        recurrent = gates[3] + context.extra[0] * self.candidate.gain
        candidate = gates[2] + r * recurrent
        h = z * state + (1.0 - z) * self.candidate(candidate, context)
        if self.saturates and not context.highest:  # it is saved as float16, and a slope of zero may multiply it
            recurrent = jnp.minimum(jnp.maximum(recurrent, -FLOAT16_MAX), FLOAT16_MAX)
        return Update(h, h, None, saved=[*gates[:2], candidate, recurrent])

    def slopes(self, saved: Sequence[Lanes], state: Lanes, context: Context) -> PullBack:
        (r, r_slope), (z, z_slope) = (self.gate.with_slope(each, context) for each in saved[:2])
        n, n_slope = self.candidate.with_slope(saved[2], context)
        by_candidate, recurrent = (1.0 - z) * n_slope, saved[3] * (1 / self.candidate.gain)
        by_gates = by_candidate * recurrent * r_slope, (state - n) * z_slope, by_candidate, by_candidate * r
        return Partial(_pull_back, by_gates, z)


def _pull_back(by_gates: Sequence[Lanes], z: Lanes, dstate: Lanes, dh: Lanes) -> tuple[list[Lanes], Lanes, list[Lanes]]:
    dh = dstate + dh
    return [dh * slope for slope in by_gates], dh * z, []
