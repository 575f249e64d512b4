"""The plain RNN, which has no kernels."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import lax

from jax_lstm._core.activations import Activation
from jax_lstm._onnx.operators.registry import Indices, Namespace, Tensor, operator
from jax_lstm._onnx.recurrent import read_activations


@operator("RNN", on_host=False, outputs=2)
def _rnn(
    xp: Namespace,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Indices = None,
    initial_h: Tensor = None,
    *,
    activation_alpha: Any = (),
    activation_beta: Any = (),
    activations: Any = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    layout: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    time, batch, _ = x.shape
    named = {"activations": activations[: len(w)], "activation_alpha": activation_alpha}
    functions = read_activations(named | {"activation_beta": activation_beta}, 1, len(w))
    real = (jnp.arange(time)[:, None] < (time if lengths is None else lengths))[..., None]

    def run(d: int) -> tuple[Tensor, Tensor]:
        function = functions[d][0] if functions else Activation("tanh")

        def step(h: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            z = given[0] + h @ r[d].T
            new = function(z if clip is None else jnp.clip(z, -clip, clip))
            return jnp.where(given[1], new, h), jnp.where(given[1], new, 0)

        z = jnp.matmul(x, w[d].T) + (0 if b is None else b[d].reshape(2, -1).sum(axis=0))
        h = jnp.zeros((batch, r.shape[2]), x.dtype) if initial_h is None else initial_h[d]
        h, y = lax.scan(step, h, (z, real), reverse=d == 1 or direction == "reverse")
        return y, jnp.where(real.any(axis=0), h, 0)

    y, h = zip(*map(run, range(1 + (direction == "bidirectional"))), strict=True)
    return jnp.stack(y, axis=1), jnp.stack(h)
