"""A user's cells whose tanh has a slope of about 5e-4 in every unit, one for each way to keep the gates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_lstm
from reference import random_array, relative_error

CELLS = {
    "float16 gates": jnp.tanh,
    "float32 gates": lambda gate: jnp.tanh(gate) + 1e-4 * jax.nn.relu(gate),
    "two rounds": lambda gate: jnp.tanh(gate - 0.1 * gate.mean(-1, keepdims=True)),
}


def error(name, jit):
    """That of the input's gradient on the kernels, which `jit` compiles or interprets."""

    def gradient(implementation, w, r, x):
        def step(h, x):
            return (CELLS[name](x @ w + h @ r + 4.5),) * 2

        def loss(x):
            return jax_lstm.scan(step, jnp.zeros((3, 16), x.dtype), x, implementation=implementation)[1].sum()

        return jax.grad(loss)(x)

    arguments = random_array(4, 16) / 16, random_array(16, 16, seed=1) / 64, random_array(5, 3, 4, seed=2)
    with jax.enable_x64():
        expected = gradient("xla", *map(np.float64, arguments))
    return relative_error(jit(functools.partial(gradient, "mosaic"))(*arguments), expected)
