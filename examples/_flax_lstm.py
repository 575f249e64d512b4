"""Flax's own LSTM or GRU with a given stack's weights: the baseline that the examples' --flax-lstm switches to."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

import jax_lstm


class FlaxLSTM(nnx.Module):
    """A forward or bidirectional stack of `nnx.RNN`s of `OptimizedLSTMCell` or `GRUCell`. Padding is not zeroed."""

    def __init__(self, weights: jax_lstm.LSTMWeights | jax_lstm.GRUWeights):
        self.layers = nnx.List(nnx.List(_rnn(layer, d) for d in range(len(layer.w))) for layer in weights.layers)

    def __call__(
        self, x: Float[Array, "batch time input"], *, seq_lengths: Int[Array, " batch"] | None = None
    ) -> Float[Array, "batch time output"]:
        for directions in self.layers:
            zeros = jnp.zeros((len(x), directions[0].cell.hidden_features))
            carry = zeros if isinstance(directions[0].cell, nnx.GRUCell) else (zeros, zeros)
            outputs = [rnn(x, initial_carry=carry, seq_lengths=seq_lengths) for rnn in directions]
            x = jnp.concatenate(outputs, axis=-1)
        return x


def _rnn(layer: jax_lstm.LayerWeights, direction: int) -> nnx.RNN:
    w, r, b = layer.w[direction], layer.r[direction], layer.b[direction]
    if layer.b_hn is not None and layer.b_hn.any():
        raise ValueError("nnx.GRUCell has no b_hn, so it must be zero, as it is in fresh weights.")
    cell = (nnx.OptimizedLSTMCell if layer.b_hn is None else nnx.GRUCell)(
        w.shape[1],
        r.shape[1],
        kernel_init=lambda *_: jnp.asarray(w.T),
        recurrent_kernel_init=lambda *_: jnp.asarray(r.T),
        bias_init=lambda *_: jnp.asarray(b),
        rngs=nnx.Rngs(0),
    )
    return nnx.RNN(cell, reverse=direction == 1, keep_order=True, rngs=False)
