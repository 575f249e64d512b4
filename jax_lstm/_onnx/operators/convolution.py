"""Convolutions and pooling.

They compute with the channels last, as a GPU's tensor cores do. XLA cancels the transposes between two of them.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.reductions import extremes
from jax_lstm._onnx.operators.registry import Namespace, Tensor, operator, widened

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
type Sizes = Sequence[int] | None
type Padding = list[tuple[int, int]]

# A filter bank on one channel is folded if it has this many taps, into at least this many channels.
_FOLDED_TAPS, _FOLDED_CHANNELS = 64, 32


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _padding(sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], auto_pad: str, pads: Sizes) -> Padding:
    if auto_pad.startswith("SAME"):
        axes = zip(sizes, spans, strides, strict=True)
        return [_halves(max(0, span - 1 - (size - 1) % stride), auto_pad) for size, span, stride in axes]
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(sizes)
    return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))


def _convolve(x: Tensor, w: Tensor, strides: Sequence[int], padding: Padding, **options: Any) -> Tensor:
    """`x` is `[batch, *space, in]` and `w` is `[*taps, in, out]`."""
    rank, space = x.ndim, range(1, x.ndim - 1)
    data = (0, rank - 1, *space)
    numbers = lax.ConvDimensionNumbers(data, (rank - 1, rank - 2, *range(rank - 2)), data)
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers, **options)


def _filter_bank(x: Tensor, w: Tensor, stride: int, padding: tuple[int, int]) -> Tensor:
    """Long filters `[taps, out]` on audio `[batch, time]`, whose one channel would leave the tensor cores idle.

    A block of successive samples becomes the channels of one step, and meets a shifted copy of the filters for each
    output that begins in it.
    """
    taps, filters = w.shape
    count = (x.shape[1] + sum(padding) - taps) // stride + 1
    copies = 8 // math.gcd(stride, 8)
    copies *= -(-_FOLDED_CHANNELS // (copies * stride))
    block = copies * stride
    reach = -(-(taps + block - stride) // block)
    shifted = [jnp.pad(w, [(shift, reach * block - taps - shift), (0, 0)]) for shift in range(0, block, stride)]
    blocks = -(-count // copies) + reach - 1
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (padding[0], blocks * block - padding[0] - x.shape[1], 0)])
    w = jnp.concatenate(shifted, axis=1).reshape(reach, block, copies * filters)
    y = _convolve(x.reshape(len(x), blocks, block), w, [1], [(0, 0)])
    return y.reshape(len(x), y.shape[1] * copies, filters)[:, :count]


def _check_fits(sizes: Sequence[int], spans: Sequence[int], padding: Padding) -> None:
    if any(size + sum(pads) < span for size, span, pads in zip(sizes, spans, padding, strict=True)):
        raise ValueError(f"the input {list(sizes)} is shorter than the window {list(spans)}")


@operator("Conv", on_host=False)
def conv(
    xp: Namespace,
    x: Tensor,
    w: Tensor,
    b: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    ones = [1] * (w.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    spans = _spans(w.shape[2:], dilations)
    padding = _padding(x.shape[2:], spans, strides, auto_pad, pads)
    _check_fits(x.shape[2:], spans, padding)
    if x.shape[1] == group == 1 and w.shape[1:] == (1, spans[0]) and spans[0] >= _FOLDED_TAPS:
        y = _filter_bank(x[:, 0], w[:, 0].T, strides[0], padding[0])
    else:
        x, w = jnp.moveaxis(x, 1, -1), jnp.moveaxis(w, (0, 1), (-1, -2))
        y = _convolve(x, w, strides, padding, rhs_dilation=dilations, feature_group_count=group)
    return jnp.moveaxis(y if b is None else y + b, -1, 1)


@operator("ConvTranspose", on_host=False)
def _conv_transpose(
    xp: Namespace,
    x: Tensor,
    w: Tensor,
    b: Tensor = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    sizes, kernel, rank = x.shape[2:], w.shape[2:], w.ndim - 2
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    spans = _spans(kernel, dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-rank:]) if output_shape else np.multiply(sizes, strides)
        excess = (np.subtract(sizes, 1) * strides + spans + extras - wanted).tolist()
        crops = [_halves(total, auto_pad) if total > 0 else (0, total if output_shape else 0) for total in excess]
    else:
        crops = _padding(sizes, spans, strides, auto_pad, pads)
    padding = [(span - 1 - a, span - 1 - z + extra) for span, (a, z), extra in zip(spans, crops, extras, strict=True)]
    # From [groups * in, out, *taps] to [*reversed taps, in, groups * out].
    w = jnp.moveaxis(w.reshape(group, -1, *w.shape[1:]), (0, 1, 2), (-2, -3, -1))
    w = jnp.flip(w.reshape(*w.shape[:-2], -1), tuple(range(rank)))
    options = {"lhs_dilation": strides, "rhs_dilation": dilations, "feature_group_count": group}
    y = _convolve(jnp.moveaxis(x, 1, -1), w, [1] * rank, padding, **options)
    return jnp.moveaxis(y if b is None else y + b, -1, 1)


class _Windows:
    """A pool's windows. `overhang` is what `ceil_mode` adds after the padding."""

    def __init__(
        self, x: Tensor, kernel: Sequence[int], strides: Sizes, dilations: Sizes, auto_pad: str, pads: Sizes, ceil: int
    ) -> None:
        sizes, ones = x.shape[2:], [1] * len(kernel)
        self.kernel, self.strides, self.dilations = list(kernel), list(strides or ones), list(dilations or ones)
        spans = _spans(kernel, self.dilations)
        self.padding = _padding(sizes, spans, self.strides, auto_pad, pads)
        self.overhang = []
        for size, span, stride, (before, after) in zip(sizes, spans, self.strides, self.padding, strict=True):
            room = size + before + after - span
            # A further window must begin inside the input or the padding before it.
            self.overhang.append((0, -room % stride if ceil and room + -room % stride < size + before else 0))
        self.whole = [(a, z + extra) for (a, z), (_, extra) in zip(self.padding, self.overhang, strict=True)]
        _check_fits(sizes, spans, self.whole)

    def counts(self, sizes: Sequence[int], with_padding: int) -> np.ndarray:
        """The elements in each window."""
        counts = np.ones(())
        for axis, size in enumerate(sizes):
            counted = np.pad(
                np.pad(np.ones(size), self.padding[axis], constant_values=with_padding), self.overhang[axis]
            )
            windows = np.lib.stride_tricks.sliding_window_view(counted, _spans(self.kernel, self.dilations)[axis])
            counts = np.multiply.outer(counts, windows[:: self.strides[axis], :: self.dilations[axis]].sum(axis=1))
        return counts

    def reduce(self, x: Tensor, start: Any, function: Any) -> Tensor:
        """`x` has its channels last."""
        kernel, strides, dilations = ((1, *sizes, 1) for sizes in (self.kernel, self.strides, self.dilations))
        padding = [(0, 0), *self.whole, (0, 0)]
        return lax.reduce_window(x, np.array(start, x.dtype), function, kernel, strides, padding, None, dilations)


@operator("MaxPool", on_host=False)
def _max_pool(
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


def _disputed(ceil_mode: int = 0, count_include_pad: int = 0, dilations: Sizes = None, **_: object) -> str | None:
    """ONNX's own case for this counts the overhang, and onnxruntime does not."""
    is_disputed = ceil_mode and count_include_pad and max(dilations or [1]) > 1
    return "ceil_mode, count_include_pad and dilations together" if is_disputed else None


@operator("AveragePool", on_host=False, refusal=_disputed)
def _average_pool(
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
    return jnp.moveaxis(sums / counts, -1, 1).astype(x.dtype)


@operator("GlobalAveragePool", on_host=False)
def _global_average_pool(xp: Namespace, x: Tensor) -> Tensor:
    return jnp.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool", on_host=False)
def _global_max_pool(xp: Namespace, x: Tensor) -> Tensor:
    return jnp.max(x, tuple(range(2, x.ndim)), keepdims=True)
