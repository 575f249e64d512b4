"""The LSTM, with ONNX's peepholes and coupled gates and PyTorch's projection."""

import jax.numpy as jnp
from jax import lax

from jax_lstm._cells.gates import CANDIDATE, GATE, OUTPUT, Gates, Step, Units, activate, clip_and_activate, product
from jax_lstm._core.config import LSTMConfig
from jax_lstm._core.weights import Carry, LayerWeights


def make_step(config: LSTMConfig, layer: LayerWeights, precision: lax.Precision | None) -> Step:
    recurrent = product(layer.r, precision)
    project = None if layer.proj is None else product(layer.proj, precision)

    def gate(value: Units, peephole: int, c: Units) -> Units:
        if layer.p is not None:
            value = value + jnp.split(layer.p[:, None], 3, axis=-1)[peephole] * c
        return clip_and_activate(config, GATE, value)

    def step(from_input: Gates, carry: Carry) -> Carry:
        c, h = carry
        z_i, z_f, z_g, z_o = jnp.split(from_input + recurrent(h) + layer.b[:, None], 4, axis=-1)
        i = gate(z_i, 0, c)
        f = 1 - i if config.input_forget else gate(z_f, 1, c)
        c = f * c + i * clip_and_activate(config, CANDIDATE, z_g)
        h = gate(z_o, 2, c) * activate(config, OUTPUT, c)
        return c, h if project is None else project(h)

    return step
