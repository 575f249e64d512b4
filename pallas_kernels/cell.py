"""The cell's equations and their derivatives, on one register of each thread."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.assembly import Lanes

# sigmoid(z) = tanh(z / 2) / 2 + 1 / 2, and tanh is one instruction. So the cell takes its pre-activations
# times these gains, which go into scales that the products need anyway.
GAINS = (0.5, 0.5, 1.0, 0.5)


class Cell(NamedTuple):
    """One step's activations."""

    i: Lanes
    f: Lanes
    g: Lanes
    o: Lanes
    c: Lanes
    tanh_c: Lanes

    @property
    def h(self) -> Lanes:
        return self.o * self.tanh_c


class Slopes(NamedTuple):
    """The derivatives of one step. They need no cotangent, so they are ready before it arrives."""

    c_by_gates: tuple[Lanes, Lanes, Lanes]
    h_by_o: Lanes
    h_by_c: Lanes
    c_by_c: Lanes

    def pull_back(self, dc: Lanes, dh: Lanes) -> tuple[list[Lanes], Lanes]:
        """The cotangents of the four pre-activations and of the previous c."""
        dc = dc + dh * self.h_by_c
        return [dc * slope for slope in self.c_by_gates] + [dh * self.h_by_o], dc * self.c_by_c


def activate(z: Sequence[Lanes], c: Lanes, highest: bool) -> Cell:
    """One step from the pre-activations of i, f, g and o, times their `GAINS`."""

    def sigmoid(half: Lanes) -> Lanes:  # the first form keeps its relative precision near zero
        return 1.0 / (1.0 + jnp.exp(-2.0 * half)) if highest else 0.5 * jnp.tanh(half) + 0.5

    i, f, g, o = sigmoid(z[0]), sigmoid(z[1]), jnp.tanh(z[2]), sigmoid(z[3])
    c = f * c + i * g
    return Cell(i, f, g, o, c, jnp.tanh(c))


def differentiate(z: Sequence[Lanes], c: Lanes, highest: bool) -> Slopes:
    """The slopes of `activate`, by the pre-activations without their gains."""
    i, f, g, o, _, tanh_c = activate(z, c, highest)
    by_gates = g * (i - i * i), c * (f - f * f), i * (1.0 - g * g)
    return Slopes(by_gates, tanh_c * (o - o * o), o * (1.0 - tanh_c * tanh_c), f)
