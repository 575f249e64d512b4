"""What every cell's gates are made of: a product, the config's `clip` and its `activations`."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jax_lstm._config import Config

type Units = Float[Array, "directions batch hidden"]

# The places in a direction's `activations`.
GATE, CANDIDATE, OUTPUT = range(3)


def multiply(
    state: Units, matrix: Float[Array, "directions rows hidden"], precision: lax.Precision | None
) -> Float[Array, "directions batch rows"]:
    # Not `einsum`: with an explicitly sharded batch, its gradient needs `jax.set_mesh`.
    return jnp.matmul(state, matrix.mT, precision=precision)


def activate(config: Config, role: int, value: Units) -> Units:
    functions = [each[role] for each in config.activations or [config.standard_activations]]
    if len(set(functions)) == 1:
        return functions[0](value)
    return jnp.stack([function(value[direction]) for direction, function in enumerate(functions)])


def clip_and_activate(config: Config, role: int, value: Units) -> Units:
    return activate(config, role, value if config.clip is None else jnp.clip(value, -config.clip, config.clip))
