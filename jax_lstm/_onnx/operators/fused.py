"""What onnxruntime's optimizer leaves in a file that it saves: several nodes folded into one."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax_lstm._onnx.operators.activations import gelu
from jax_lstm._onnx.operators.convolution import conv
from jax_lstm._onnx.operators.normalization import layer_norm, rms_norm
from jax_lstm._onnx.operators.products import gemm
from jax_lstm._onnx.operators.registry import OPERATORS, Namespace, Tensor, operator

Activation = Literal[
    "", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu",
    "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip


def _activate(xp: Namespace, x: Tensor, name: str, constants: Mapping[str, float | None]) -> Tensor:
    if name == "HardSwish":
        return jax.nn.hard_swish(x)
    given = {key: constant for key, constant in constants.items() if constant is not None}
    return OPERATORS[name][0].function(xp, x, **given) if name else x


@operator("com.microsoft.FusedConv", on_host=False, extends=conv)
def _fused_conv(
    xp: Namespace,
    x: Tensor,
    w: Tensor,
    b: Tensor = None,
    addend: Tensor = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = conv(xp, x, w, b, **attributes)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    constants = dict(zip(names, activation_params, strict=False))
    return _activate(xp, y if addend is None else y + addend, activation, constants)


@operator("com.microsoft.FusedGemm", on_host=False, extends=gemm)
def _fused_gemm(
    xp: Namespace,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    constants = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(xp, gemm(xp, a, b, c, **attributes), activation, constants)


@operator("com.microsoft.FusedMatMul", on_host=False)
def _fused_matmul(
    xp: Namespace,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (xp.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    return gemm(xp, a, b, alpha=alpha, transA=transA, transB=transB)


@operator("com.microsoft.QuickGelu", on_host=False)
def _quick_gelu(xp: Namespace, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * jax.nn.sigmoid(alpha * x)


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu", on_host=False)
def _bias_gelu(xp: Namespace, x: Tensor, bias: Tensor = None) -> Tensor:
    return gelu(xp, x if bias is None else x + bias)


@operator("com.microsoft.FastGelu", on_host=False)
def _fast_gelu(xp: Namespace, x: Tensor, bias: Tensor = None) -> Tensor:
    return gelu(xp, x if bias is None else x + bias, approximate="tanh")


@operator("com.microsoft.SkipLayerNormalization", on_host=False, outputs=4)
def _skip_layer_norm(
    xp: Namespace,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    return *layer_norm(xp, total, scale, shift, epsilon=epsilon), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization", on_host=False, outputs=4)
def _skip_rms_norm(
    xp: Namespace, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    square = xp.mean(xp.square(total.astype(np.float32)), -1, keepdims=True)
    return rms_norm(xp, total, scale, epsilon=epsilon), xp.zeros_like(square), jax.lax.rsqrt(square + epsilon), total
