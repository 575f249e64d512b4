"""The GRU, with its reset gate after or before the candidate's recurrent product."""

import jax.numpy as jnp
from jax import lax

from jax_lstm._cells.gates import CANDIDATE, GATE, Gates, Step, clip_and_activate, product
from jax_lstm._core.config import GRUConfig
from jax_lstm._core.weights import Carry, LayerWeights


def make_step(config: GRUConfig, layer: LayerWeights, precision: lax.Precision | None) -> Step:
    assert layer.b_hn is not None
    b_hn, first_n = layer.b_hn[:, None], 2 * config.hidden_size
    recurrent = product(layer.r if config.reset_after else layer.r[:, :first_n], precision)
    after_reset = None if config.reset_after else product(layer.r[:, first_n:], precision)

    def step(from_input: Gates, carry: Carry) -> Carry:
        (h,) = carry
        x_rz, x_n = jnp.split(from_input + layer.b[:, None], [first_n], axis=-1)
        h_rz, h_n = jnp.split(recurrent(h), [first_n], axis=-1)
        r, z = jnp.split(clip_and_activate(config, GATE, x_rz + h_rz), 2, axis=-1)
        h_n = r * (h_n + b_hn) if after_reset is None else after_reset(r * h) + b_hn
        n = clip_and_activate(config, CANDIDATE, x_n + h_n)
        return ((1 - z) * n + z * h,)

    return step
