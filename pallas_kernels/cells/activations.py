"""The activation functions, on one register of each thread."""

import jax.numpy as jnp

from pallas_kernels.ptx import Lanes

SIGMOID_GAIN = 0.5


def sigmoid(gained: Lanes, highest: bool) -> Lanes:
    """The sigmoid of a value that comes times `SIGMOID_GAIN`.

    tanh is one instruction, but only the exponential's form keeps its relative precision near zero.
    """
    return 1.0 / (1.0 + jnp.exp(-2.0 * gained)) if highest else 0.5 * jnp.tanh(gained) + 0.5
