"""What onnxruntime's optimizer leaves in a file that it saves: products with the next node folded in."""

from collections.abc import Sequence
from typing import Any, Literal

from jax_lstm._onnx.operators.convolution import conv
from jax_lstm._onnx.operators.products import gemm
from jax_lstm._onnx.operators.registry import OPERATORS, Namespace, Tensor, operator

Activation = Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip"]


def _activate(xp: Namespace, x: Tensor, name: str, constants: Sequence[float]) -> Tensor:
    if not name:
        return x
    names = {"Clip": ("min", "max"), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}.get(name, ())
    return OPERATORS[name][0].function(xp, x, **dict(zip(names, constants, strict=False)))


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
    return _activate(xp, y if addend is None else y + addend, activation, activation_params)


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
    **attributes: Any,
) -> Tensor:
    constants = [constant for constant in (activation_alpha, activation_beta) if constant is not None]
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
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Tensor:
    return gemm(xp, a, b, alpha=alpha, transA=transA, transB=transB)
