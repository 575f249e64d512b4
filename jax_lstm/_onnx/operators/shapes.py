"""Shapes, and the tensors that are made or rearranged from them."""

import itertools
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.operators.elementwise import ElementType
from jax_lstm._onnx.operators.registry import (
    Namespace,
    Setting,
    Static,
    Tensor,
    cast,
    computing_in,
    ints,
    operator,
    widened,
)


@operator("Shape")
def _shape(xp: Namespace, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def _size(xp: Namespace, x: Tensor) -> Tensor:
    return np.array(x.size, np.int64)


@operator("Constant")
def _constant(
    xp: Namespace,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64) if value is None else value


def _filled(xp: Namespace, shape: Static, value: np.ndarray) -> Tensor:
    return _expand(xp, cast(xp, value.reshape(()), value.dtype), shape)


@operator("ConstantOfShape", grows=True)
def _constant_of_shape(xp: Namespace, shape: Static, *, value: np.ndarray | None = None) -> Tensor:
    return _filled(xp, shape, np.zeros((), np.float32) if value is None else value)


# What PyTorch writes for ConstantOfShape before opset 9.
@operator("ConstantFill", grows=True)
def _constant_fill(
    xp: Namespace, shape: Static, *, input_as_shape: Literal[1], dtype: ElementType = 1, value: float = 0.0
) -> Tensor:
    return _filled(xp, shape, np.array(value, ir.DataType(dtype).numpy()))


@operator("Range", grows=True)
def _range(xp: Namespace, start: Static, limit: Static, delta: Static, *, stash_type: Literal[1] = 1) -> Tensor:
    dtype = start.dtype
    start, limit, delta = (widened(x).reshape(()) for x in (start, limit, delta))
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    with computing_in(start.dtype):
        return (start + xp.arange(count, dtype=start.dtype) * delta).astype(dtype)


@operator("Reshape")
def _reshape(xp: Namespace, x: Tensor, shape: Static, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@operator("Flatten")
def _flatten(xp: Namespace, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(xp: Namespace, x: Tensor, axes: Static = None) -> Tensor:
    return xp.squeeze(x, tuple(ints(axes)) or None)


@operator("Unsqueeze")
def _unsqueeze(xp: Namespace, x: Tensor, axes: Static) -> Tensor:
    return xp.expand_dims(x, ints(axes))


@operator("Transpose")
def _transpose(xp: Namespace, x: Tensor, *, perm: Any = None) -> Tensor:
    return xp.transpose(x, perm)


@operator("Expand", grows=True)
def _expand(xp: Namespace, x: Tensor, shape: Static) -> Tensor:
    with computing_in(x.dtype):
        return xp.broadcast_to(x, jnp.broadcast_shapes(x.shape, tuple(ints(shape))))


@operator("Tile", grows=True)
def _tile(xp: Namespace, x: Tensor, repeats: Static) -> Tensor:
    if len(ints(repeats)) != x.ndim:
        raise ValueError(f"repeats must have one number for each axis, got {ints(repeats)}")
    return xp.tile(x, ints(repeats))


@operator("Concat")
def _concat(xp: Namespace, *xs: Tensor, axis: int) -> Tensor:
    # onnxruntime skips an empty operand, whatever its other sizes.
    return xp.concatenate([x for x in xs if x.size] or xs, axis)


@operator("Split", outputs=None)
def _split(
    xp: Namespace, x: Tensor, split: Static = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    length = x.shape[axis]
    part = -(-length // outputs)
    sizes = ints(split) or [max(0, min(part, length - part * index)) for index in range(outputs)]
    if len(sizes) != outputs or num_outputs not in (None, outputs) or sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"{length} elements cannot be split into {num_outputs or sizes} for {outputs} outputs")
    return tuple(xp.split(x, list(itertools.accumulate(sizes[:-1])), axis))


@operator("Pad", grows=True)
def _pad(
    xp: Namespace,
    x: Tensor,
    pads: Static,
    value: Setting = None,
    axes: Static = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    """A negative pad crops, and does so first."""
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[ints(axes) or slice(None)] = np.reshape(pads, (2, len(ints(axes)) or x.ndim)).T
    crops = np.maximum(-widths, 0).tolist()
    # What a crop cannot take from the tensor, it takes from the padding on the other side.
    sizes = widths.sum(axis=1) + x.shape
    if (sizes < 0).any():
        raise ValueError(f"the pads {ints(pads)} crop more than there is")
    widths = np.minimum(widths, sizes[:, None])
    x = x[tuple(slice(before, max(0, size - after)) for (before, after), size in zip(crops, x.shape, strict=True))]
    is_filled = mode == "constant" and value is not None and np.size(value)
    fill = {"constant_values": xp.asarray(value, x.dtype).reshape(())} if is_filled else {}
    return xp.pad(x, np.maximum(widths, 0).tolist(), mode, **fill)


@operator("Trilu")
def _trilu(xp: Namespace, x: Tensor, k: Static = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    return (xp.triu if upper else xp.tril)(x, max(-rows, min(columns, sum(ints(k)))))


@operator("EyeLike", on_host=False)
def _eye_like(xp: Namespace, x: Tensor, *, dtype: Literal[ElementType, None] = None, k: int = 0) -> Tensor:
    return cast(xp, xp.eye(*x.shape, k, dtype=bool), ir.DataType(dtype).numpy() if dtype else x.dtype)
