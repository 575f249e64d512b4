"""The plain RNN, which has no kernels."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_lstm._core.activations import Activation
from jax_lstm._onnx.operators.registry import Indices, Namespace, Tensor, operator
from jax_lstm._onnx.recurrent import read_activations


def _functions(direction: str = "forward", activations: Any = (), **attributes: Any) -> Any:
    directions = 1 + (direction == "bidirectional")
    return read_activations(attributes | {"activations": activations[:directions]}, 1, directions)


def _unknown_functions(**arguments: Any) -> str | None:
    try:
        _functions(**arguments)
    except ValueError as error:
        return f"these activations ({str(error).rstrip('.')})"
    return None


@operator("RNN", on_host=False, outputs=2, refusal=_unknown_functions)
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
    functions = _functions(direction, activations, activation_alpha=activation_alpha, activation_beta=activation_beta)
    real = (jnp.arange(time)[:, None] < (time if lengths is None else lengths))[..., None]

    def run(d: int) -> tuple[Tensor, Tensor]:
        z = jnp.matmul(x, w[d].T) + (0 if b is None else b[d].reshape(2, -1).sum(axis=0))
        h = jnp.zeros((batch, r.shape[2]), x.dtype) if initial_h is None else initial_h[d]
        function = functions[d][0] if functions else Activation("tanh")
        return _scan(z, r[d], h, real, function, clip, d == 1 or direction == "reverse")

    y, h = zip(*map(run, range(1 + (direction == "bidirectional"))), strict=True)
    return jnp.stack(y, axis=1), jnp.stack(h)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _scan(
    z: Tensor, r: Tensor, h: Tensor, real: Tensor, function: Activation, clip: float | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    def step(h: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z = given[0] + h @ r.T
        new = function(z if clip is None else jnp.clip(z, -clip, clip))
        return jnp.where(given[1], new, h), jnp.where(given[1], new, 0)

    h, y = lax.scan(step, h, (z, real), reverse=reverse)
    return y, jnp.where(real.any(axis=0), h, 0)
