"""The plain RNN."""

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
    functions = _functions(direction, activations, activation_alpha=activation_alpha, activation_beta=activation_beta)

    def run(d: int) -> tuple[Tensor, Tensor]:
        bias = 0 if b is None else b[d].reshape(2, -1).sum(axis=0)
        h = jnp.zeros((x.shape[1], r.shape[2]), x.dtype) if initial_h is None else initial_h[d]
        function = functions[d][0] if functions else Activation("tanh")
        return _scan(x, (w[d], r[d], bias), h, lengths, function, clip, d == 1 or direction == "reverse")

    y, h = zip(*map(run, range(1 + (direction == "bidirectional"))), strict=True)
    return jnp.stack(y, axis=1), jnp.stack(h)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _scan(
    x: Tensor, weights: Any, h: Tensor, lengths: Indices, function: Activation, clip: float | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    w, r, b = weights
    real = None if lengths is None else (jnp.arange(len(x))[:, None] < lengths)[..., None]

    def step(h: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, real = given
        z = x @ w.T + h @ r.T + b
        new = function(z if clip is None else jnp.clip(z, -clip, clip))
        return (new, new) if real is None else (jnp.where(real, new, h), jnp.where(real, new, 0))

    h, y = lax.scan(step, h, (x, real), reverse=reverse)
    return y, h if real is None else jnp.where(real.any(axis=0), h, 0)
