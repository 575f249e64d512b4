"""The LSTM, with ONNX's peepholes and coupled gates and PyTorch's projection."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jax_lstm._cells.gates import CANDIDATE, GATE, OUTPUT, Units, activate, clip_and_activate, multiply
from jax_lstm._config import LSTMConfig
from jax_lstm._weights import Carry, LayerWeights


def step(
    config: LSTMConfig,
    layer: LayerWeights,
    from_input: Float[Array, "directions batch gates"],
    carry: Carry,
    precision: lax.Precision | None,
) -> Carry:
    def gate(value: Units, peephole: int, c: Units) -> Units:
        if layer.p is not None:
            value = value + jnp.split(layer.p[:, None], 3, axis=-1)[peephole] * c
        return clip_and_activate(config, GATE, value)

    c, h = carry
    z = from_input + multiply(h, layer.r, precision) + layer.b[:, None]
    z_i, z_f, z_g, z_o = jnp.split(z, 4, axis=-1)
    i = gate(z_i, 0, c)
    f = 1 - i if config.input_forget else gate(z_f, 1, c)
    c = f * c + i * clip_and_activate(config, CANDIDATE, z_g)
    h = gate(z_o, 2, c) * activate(config, OUTPUT, c)
    return c, h if layer.proj is None else multiply(h, layer.proj, precision)
