"""Weights that are stored as integers, and the integer products of onnxruntime's dynamic quantizer."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.operators.convolution import conv
from jax_lstm._onnx.operators.registry import Namespace, Setting, Tensor, along, operator, widened
from jax_lstm._onnx.operators.rounding import divide


def _spread(xp: Namespace, factor: Tensor, shape: tuple[int, ...], axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast over the tensor that it belongs to."""
    if factor.size == 1:
        return factor.reshape(())
    expected = list(shape) if block_size else [shape[axis]]
    if block_size:
        expected[axis] = -(-shape[axis] // block_size)
    if list(factor.shape) != expected:
        raise ValueError(f"a scale or zero point must have the shape {expected}, got {factor.shape}")
    if not block_size:
        return along(factor, axis, len(shape))
    return xp.take(factor, (np.arange(shape[axis]) // block_size).astype(np.int32), axis)


# onnxruntime's quantizer may write its own twins of these two.
@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    xp: Namespace,
    x: Tensor,
    scale: Setting,
    zero_point: Setting = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Tensor:
    y = x.astype(np.float32)
    if zero_point is not None:
        y = y - _spread(xp, zero_point.astype(np.float32), x.shape, axis, block_size)
    y = y * _spread(xp, widened(scale), x.shape, axis, block_size)
    return y.astype(ir.DataType(output_dtype).numpy() if output_dtype else scale.dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    xp: Namespace,
    x: Tensor,
    scale: Setting,
    zero_point: Setting = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3, 4, 5] = 0,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = np.zeros((), ir.DataType(output_dtype).numpy() if output_dtype else np.uint8)
    y = xp.round(widened(divide(xp, x.astype(scale.dtype), _spread(xp, scale, x.shape, axis, block_size))))
    y = y + _spread(xp, zero_point.astype(np.float32), x.shape, axis, block_size)
    limits = jnp.iinfo(zero_point.dtype)
    return xp.clip(y, limits.min, limits.max).astype(zero_point.dtype)


@operator("DynamicQuantizeLinear", on_host=False, outputs=3)
def quantize_dynamically(xp: Namespace, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = jnp.min(x, initial=0), jnp.max(x, initial=0)
    scale = jnp.where(high > low, divide(xp, high - low, 255), 1)
    zero_point = jnp.round(jnp.clip(divide(xp, -low, scale), 0, 255)).astype(np.uint8)
    return quantize(xp, x, scale, zero_point), scale, zero_point


def _centered(x: Tensor, zero_point: Tensor, axis: int, dtype: Any) -> Tensor:
    if zero_point is None:
        return jnp.asarray(x, dtype)
    return jnp.asarray(x, dtype) - (along(zero_point, axis, x.ndim) if zero_point.ndim == 1 else zero_point)


@operator("MatMulInteger", on_host=False)
def matmul_integer(xp: Namespace, a: Tensor, b: Tensor, a_zero: Setting = None, b_zero: Setting = None) -> Tensor:
    return jnp.matmul(_centered(a, a_zero, -2, np.int32), _centered(b, b_zero, -1, np.int32))


@operator("ConvInteger", on_host=False, extends=conv)
def conv_integer(
    xp: Namespace, x: Tensor, w: Tensor, x_zero: Setting = None, w_zero: Setting = None, **attributes: Any
) -> Tensor:
    """In float32, which is exact for sums up to 2**24: a GPU has no convolution of int32."""
    x, w = _centered(x, x_zero, 1, np.float32), _centered(w, w_zero, 0, np.float32)
    with jax.default_matmul_precision("highest"):
        y = conv(xp, x, w, **attributes)
    return jnp.round(y).astype(np.int32)
