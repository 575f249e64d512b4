"""Pools, and other sums over windows. They compute with the channels last, as the convolutions around them do."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.convolution import AutoPad, Sizes, check_fits, check_not_cropped, padding_of, window_spans
from jax_lstm._onnx.operators.reductions import extremes, mean
from jax_lstm._onnx.operators.registry import Namespace, Tensor, operator, widened
from jax_lstm._onnx.operators.rounding import divide


class _Windows:
    """A pool's windows. `overhang` is what `ceil_mode` adds after the padding."""

    def __init__(
        self, x: Tensor, kernel: Sequence[int], strides: Sizes, dilations: Sizes, auto_pad: str, pads: Sizes, ceil: int
    ) -> None:
        sizes, ones = x.shape[2:], [1] * len(kernel)
        self.kernel, self.strides, self.dilations = list(kernel), list(strides or ones), list(dilations or ones)
        spans = window_spans(kernel, self.dilations)
        check_not_cropped(sizes, spans, self.strides, auto_pad, slack=1)
        self.padding = padding_of(sizes, spans, self.strides, auto_pad, pads)
        self.overhang = []
        for size, span, stride, (before, after) in zip(sizes, spans, self.strides, self.padding, strict=True):
            room = size + before + after - span
            # A further window must begin inside the input or the padding before it.
            self.overhang.append((0, -room % stride if ceil and room + -room % stride < size + before else 0))
        self.whole = [(a, z + extra) for (a, z), (_, extra) in zip(self.padding, self.overhang, strict=True)]
        check_fits(sizes, spans, self.whole)

    def counts(self, sizes: Sequence[int], with_padding: int) -> np.ndarray:
        """The elements in each window."""
        counts = np.ones(())
        for axis, size in enumerate(sizes):
            counted = np.pad(
                np.pad(np.ones(size), self.padding[axis], constant_values=with_padding), self.overhang[axis]
            )
            windows = np.lib.stride_tricks.sliding_window_view(counted, window_spans(self.kernel, self.dilations)[axis])
            counts = np.multiply.outer(counts, windows[:: self.strides[axis], :: self.dilations[axis]].sum(axis=1))
        return counts

    def reduce(self, x: Tensor, start: Any, function: Any) -> Tensor:
        """`x` has its channels last."""
        kernel, strides, dilations = ((1, *sizes, 1) for sizes in (self.kernel, self.strides, self.dilations))
        padding = [(0, 0), *self.whole, (0, 0)]
        return lax.reduce_window(x, np.array(start, x.dtype), function, kernel, strides, padding, None, dilations)


def disputed(
    auto_pad: str = "", ceil_mode: int = 0, count_include_pad: int = 0, dilations: Sizes = None, **_: object
) -> str | None:
    """onnxruntime pads for an undilated window, and does not count the overhang. ONNX does otherwise."""
    if max(dilations or [1]) == 1:
        return None
    if auto_pad.startswith("SAME"):
        return f"dilations and auto_pad={auto_pad!r}"
    return "ceil_mode, count_include_pad and dilations together" if ceil_mode and count_include_pad else None


@operator("MaxPool", on_host=False, refusal=disputed)
def max_pool(
    xp: Namespace,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    x = jnp.moveaxis(x, 1, -1)
    if windows.kernel != windows.strides or max(windows.dilations) > 1 or np.any(windows.whole):
        return jnp.moveaxis(windows.reduce(x, extremes(x.dtype)[0], lax.max), -1, 1)
    # Windows side by side are a plain reduction, which XLA fuses with what comes before it.
    tiles = [(size // taps, taps) for size, taps in zip(x.shape[1:-1], kernel_shape, strict=True)]
    x = x[:, *(slice(count * taps) for count, taps in tiles)]
    x = x.reshape(len(x), *(size for tile in tiles for size in tile), x.shape[-1])
    return jnp.moveaxis(x.max(axis=tuple(range(2, x.ndim - 1, 2))), -1, 1)


@operator("AveragePool", on_host=False, refusal=disputed)
def average_pool(
    xp: Namespace,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    sums = windows.reduce(jnp.moveaxis(widened(x), 1, -1), 0, lax.add)
    counts = windows.counts(x.shape[2:], count_include_pad).astype(sums.dtype)[..., None]
    return jnp.moveaxis(divide(xp, sums, counts), -1, 1).astype(x.dtype)


@operator("GlobalAveragePool", on_host=False)
def global_average_pool(xp: Namespace, x: Tensor) -> Tensor:
    return mean(xp, widened(x), axis=tuple(range(2, x.ndim)), keepdims=True).astype(x.dtype)


@operator("GlobalMaxPool", on_host=False)
def _global_max_pool(xp: Namespace, x: Tensor) -> Tensor:
    return jnp.max(x, tuple(range(2, x.ndim)), keepdims=True)


def _root(total: Tensor, p: int) -> Tensor:
    """Its slope at 0 is taken as 0, as Sqrt's is."""
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))


@operator("LpPool", on_host=False, refusal=disputed)
def _lp_pool(
    xp: Namespace,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    sums = windows.reduce(jnp.moveaxis(jnp.abs(widened(x)) ** p, 1, -1), 0, lax.add)
    return jnp.moveaxis(_root(sums, p), -1, 1).astype(x.dtype)


@operator("GlobalLpPool", on_host=False)
def _global_lp_pool(xp: Namespace, x: Tensor, *, p: int = 2) -> Tensor:
    return _root(jnp.sum(jnp.abs(widened(x)) ** p, tuple(range(2, x.ndim)), keepdims=True), p).astype(x.dtype)


@operator("LRN", on_host=False)
def _local_response_norm(
    xp: Namespace, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = jnp.square(widened(x)).reshape(len(x), x.shape[1], -1)
    windows = _Windows(squares.mT, [size], None, None, "SAME_UPPER", None, 0)
    return (x * (bias + alpha / size * windows.reduce(squares, 0, lax.add).reshape(x.shape)) ** -beta).astype(x.dtype)
