"""The GRU, with its reset gate after or before the candidate's recurrent product."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jax_lstm._cells.gates import CANDIDATE, GATE, clip_and_activate, multiply
from jax_lstm._config import GRUConfig
from jax_lstm._weights import Carry, LayerWeights


def step(
    config: GRUConfig,
    layer: LayerWeights,
    from_input: Float[Array, "directions batch gates"],
    carry: Carry,
    precision: lax.Precision | None,
) -> Carry:
    assert layer.b_hn is not None
    (h,), hidden = carry, config.hidden_size
    x_gates, x_n = jnp.split(from_input + layer.b[:, None], [2 * hidden], axis=-1)
    from_h = multiply(h, layer.r if config.reset_after else layer.r[:, : 2 * hidden], precision)
    r, z = jnp.split(clip_and_activate(config, GATE, x_gates + from_h[..., : 2 * hidden]), 2, axis=-1)
    if config.reset_after:
        h_n = r * (from_h[..., 2 * hidden :] + layer.b_hn[:, None])
    else:
        h_n = multiply(r * h, layer.r[:, 2 * hidden :], precision) + layer.b_hn[:, None]
    n = clip_and_activate(config, CANDIDATE, x_n + h_n)
    return ((1 - z) * n + z * h,)
