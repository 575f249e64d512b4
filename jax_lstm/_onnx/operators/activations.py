"""Activations. ONNX's definitions of those here overflow or have NaN gradients, or a fused product needs them."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.operators.registry import Namespace, Setting, Static, Tensor, operator


def _in_training(ratio: Static = ..., training_mode: Static = False, **_: object) -> str | None:
    is_off = any(x is not ... and not np.any(x) for x in (training_mode, 0.5 if ratio is None else ratio))
    return None if is_off else "a training_mode that may be true"


@operator("Dropout", outputs=2, refusal=_in_training)
def _dropout(
    xp: Namespace, x: Tensor, ratio: Setting = None, training_mode: Setting = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    return x, np.broadcast_to(True, x.shape)


@operator("Relu")
def _relu(xp: Namespace, x: Tensor) -> Tensor:
    return xp.where(x <= 0, 0, x)


@operator("Sigmoid")
def sigmoid(xp: Namespace, x: Tensor) -> Tensor:
    return 1 / (1 + np.exp(-x)) if xp is np else jax.nn.sigmoid(x)


@operator("PRelu")
def _prelu(xp: Namespace, x: Tensor, slope: Tensor) -> Tensor:
    return xp.where(x < 0, slope * x, x)


@operator("LeakyRelu", on_host=False)
def leaky_relu(xp: Namespace, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return jax.nn.leaky_relu(x, alpha)


@operator("ThresholdedRelu", on_host=False)
def _thresholded_relu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jnp.where(x > alpha, x, 0)


@operator("HardSigmoid", on_host=False)
def _hard_sigmoid(xp: Namespace, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("Elu", on_host=False)
def _elu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.elu(x, alpha)


@operator("Celu", on_host=False)
def _celu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.celu(x, alpha)


@operator("Selu", on_host=False)
def _selu(xp: Namespace, x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * jax.nn.elu(x, alpha)


@operator("Gelu", on_host=False)
def gelu(xp: Namespace, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    if approximate == "none":
        return jax.nn.gelu(x, approximate=False)
    return x * jax.nn.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))  # 1 + tanh would cancel for negative x.


@operator("Softplus", on_host=False)
def _softplus(xp: Namespace, x: Tensor) -> Tensor:
    return jax.nn.softplus(x)


@operator("Softsign", on_host=False)
def _softsign(xp: Namespace, x: Tensor) -> Tensor:
    return jax.nn.soft_sign(x)


# These three are no longer in the standard, but onnxruntime runs them.
@operator("Affine")
def _affine(xp: Namespace, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


@operator("ScaledTanh")
def _scaled_tanh(xp: Namespace, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * xp.tanh(beta * x)


@operator("ParametricSoftplus", on_host=False)
def _parametric_softplus(xp: Namespace, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return alpha * jax.nn.softplus(beta * x)
