"""Operators that take integers with their scales and zero points, as onnxruntime's quantizer and optimizer write them.

Products are summed as integers. The others compute in float32, between a dequantization and a quantization.
"""

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.operators.activations import leaky_relu, sigmoid
from jax_lstm._onnx.operators.convolution import conv
from jax_lstm._onnx.operators.pooling import average_pool, disputed, global_average_pool, max_pool
from jax_lstm._onnx.operators.quantization import (
    conv_integer,
    dequantize,
    matmul_integer,
    quantize,
    quantize_dynamically,
)
from jax_lstm._onnx.operators.registry import Indices, Namespace, Setting, Tensor, along, operator, widened
from jax_lstm._onnx.operators.rounding import divide


def _like(x: Tensor, y: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`y` quantized. Without a zero point, it takes the type of the input `x`."""
    return quantize(jnp, y, scale, np.zeros((), x.dtype) if zero is None else zero)


def _rescale(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    y = sums.astype(np.float32) * divide(jnp, widened(scale), y_scale)
    return quantize(jnp, y, np.ones((), np.float32), y_zero)


def _channels_first(x: Tensor, channels_last: int) -> Tensor:
    return jnp.moveaxis(x, -1, 1) if channels_last else x


def _channels_back(y: Tensor, channels_last: int) -> Tensor:
    return jnp.moveaxis(y, 1, -1) if channels_last else y


@operator("com.microsoft.MatMulIntegerToFloat", on_host=False)
def _matmul_to_float(
    xp: Namespace,
    a: Tensor,
    b: Tensor,
    a_scale: Setting,
    b_scale: Setting,
    a_zero: Setting = None,
    b_zero: Setting = None,
    bias: Tensor = None,
) -> Tensor:
    y = matmul_integer(xp, a, b, a_zero, b_zero).astype(np.float32) * (a_scale * b_scale)
    return (y if bias is None else y + bias).astype(b_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul", on_host=False)
def _dynamic_matmul(
    xp: Namespace, a: Tensor, b: Tensor, b_scale: Setting, b_zero: Setting = None, bias: Tensor = None
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(xp, a)
    return _matmul_to_float(xp, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpack(packed: Tensor, rows: int, bits: int) -> Tensor:
    """Rows of narrow integers, from bytes that hold several each, the first in the lowest bits."""
    numbers = (jnp.reshape(packed, (rows, -1, 1)) >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return numbers.reshape(rows, -1).astype(np.float32)


@operator("com.microsoft.MatMulNBits", on_host=False)
def _matmul_packed(
    xp: Namespace,
    a: Tensor,
    b: Tensor,
    scales: Setting,
    zeros: Setting = None,
    groups: Indices = None,
    bias: Tensor = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` allows a runtime to round `a`, which we do not."""
    scales = widened(scales).reshape(N, -1)
    groups = np.arange(K, dtype=np.int32) // block_size if groups is None else groups[:K]
    if zeros is None:
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.float32)
    zeros = _unpack(zeros, N, bits) if zeros.dtype == np.uint8 else zeros.reshape(N, -1)
    w = (_unpack(b, N, bits)[:, :K] - jnp.take(zeros, groups, 1)) * jnp.take(scales, groups, 1)
    y = jnp.matmul(a, w.T.astype(a.dtype))
    return y if bias is None else y + bias


@operator("QLinearMatMul", on_host=False)
def _matmul(
    xp: Namespace,
    a: Tensor,
    a_scale: Setting,
    a_zero: Setting,
    b: Tensor,
    b_scale: Setting,
    b_zero: Setting,
    y_scale: Setting,
    y_zero: Setting,
) -> Tensor:
    rows = a_scale[:, None] if a_scale.ndim == 1 and a_scale.size > 1 else a_scale
    return _rescale(matmul_integer(xp, a, b, a_zero, b_zero), widened(rows) * widened(b_scale), y_scale, y_zero)


@operator("com.microsoft.QGemm", on_host=False)
def _gemm(
    xp: Namespace,
    a: Tensor,
    a_scale: Setting,
    a_zero: Setting,
    b: Tensor,
    b_scale: Setting,
    b_zero: Setting,
    c: Tensor = None,
    y_scale: Setting = None,
    y_zero: Setting = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = matmul_integer(xp, a.T if transA else a, b.T if transB else b, a_zero, b_zero) + (0 if c is None else c)
    scale = alpha * a_scale * b_scale
    return sums.astype(np.float32) * scale if y_scale is None else _rescale(sums, scale, y_scale, y_zero)


@operator("QLinearConv", "com.microsoft.QLinearConv", on_host=False, extends=conv)
def _conv(
    xp: Namespace,
    x: Tensor,
    x_scale: Setting,
    x_zero: Setting,
    w: Tensor,
    w_scale: Setting,
    w_zero: Setting,
    y_scale: Setting,
    y_zero: Setting,
    b: Tensor = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(xp, _channels_first(x, channels_last), w, x_zero, w_zero, **attributes)
    sums = sums if b is None else sums + along(b, 1, x.ndim)
    return _channels_back(_rescale(sums, along(x_scale * w_scale, 1, x.ndim), y_scale, y_zero), channels_last)


def _declare_binary(name: str, function: Any) -> None:
    @operator(f"com.microsoft.QLinear{name}", on_host=False)
    def binary(
        xp: Namespace,
        a: Tensor,
        a_scale: Setting,
        a_zero: Setting,
        b: Tensor,
        b_scale: Setting,
        b_zero: Setting,
        y_scale: Setting,
        y_zero: Setting = None,
    ) -> Tensor:
        y = function(dequantize(xp, a, a_scale, a_zero), dequantize(xp, b, b_scale, b_zero))
        return _like(a, y, y_scale, y_zero)


_declare_binary("Add", jnp.add)
_declare_binary("Mul", jnp.multiply)


def _declare_unary(name: str, function: Any, **properties: Any) -> None:
    @operator(f"com.microsoft.QLinear{name}", on_host=False, extends=function, **properties)
    def unary(
        xp: Namespace,
        x: Tensor,
        x_scale: Setting,
        x_zero: Setting,
        y_scale: Setting,
        y_zero: Setting = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        y = function(xp, _channels_first(dequantize(xp, x, x_scale, x_zero), channels_last), **attributes)
        return _like(x, _channels_back(y, channels_last), y_scale, y_zero)


def _softmax(xp: Namespace, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return jax.nn.softmax(x, axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim)))


_declare_unary("Sigmoid", sigmoid)
_declare_unary("LeakyRelu", leaky_relu)
_declare_unary("Softmax", _softmax)
_declare_unary("AveragePool", average_pool, refusal=disputed)
_declare_unary("GlobalAveragePool", global_average_pool)


@operator("com.microsoft.QLinearConcat", on_host=False)
def _concat(xp: Namespace, y_scale: Setting, y_zero: Setting, *parts: Setting, axis: int) -> Tensor:
    y = jnp.concatenate([dequantize(xp, *part) for part in itertools.batched(parts, 3)], axis)
    return quantize(xp, y, y_scale, y_zero)


@operator("com.microsoft.QLinearWhere", on_host=False)
def _where(xp: Namespace, condition: Tensor, *parts: Setting) -> Tensor:
    y = jnp.where(condition, dequantize(xp, *parts[:3]), dequantize(xp, *parts[3:6]))
    return quantize(xp, y, *parts[6:])


@operator("com.microsoft.NhwcMaxPool", on_host=False, extends=max_pool, refusal=disputed)
def _max_pool(xp: Namespace, x: Tensor, **attributes: Any) -> Tensor:
    return jnp.moveaxis(max_pool(xp, jnp.moveaxis(x, -1, 1), **attributes), 1, -1)
