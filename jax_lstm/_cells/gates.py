"""What every cell's gates are made of: a product, the config's `clip` and its `activations`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jax_lstm._core.config import Config
from jax_lstm._core.weights import Carry

type Units = Float[Array, "directions batch hidden"]
type Gates = Float[Array, "directions batch gates"]
# The new states from `w @ x` and the old ones.
type Step = Callable[[Gates, Carry], Carry]

# The places in a direction's `activations`.
GATE, CANDIDATE, OUTPUT = range(3)


def product(
    matrix: Float[Array, "directions rows hidden"], precision: lax.Precision | None
) -> Callable[[Units], Gates]:
    """Multiplies states by `matrix`.

    It is transposed here, outside the loop: XLA's CPU backend would copy it at every step. `einsum` needs no transpose,
    but with an explicitly sharded batch its gradient fails outside `jax.set_mesh`.
    """
    transposed = matrix.mT
    return lambda state: jnp.matmul(state, transposed, precision=precision)


def activate(config: Config, role: int, value: Units) -> Units:
    functions = [each[role] for each in config.activations or [config.standard_activations]]
    if len(set(functions)) == 1:
        return functions[0](value)
    return jnp.stack([function(value[direction]) for direction, function in enumerate(functions)])


def clip_and_activate(config: Config, role: int, value: Units) -> Units:
    return activate(config, role, value if config.clip is None else jnp.clip(value, -config.clip, config.clip))
