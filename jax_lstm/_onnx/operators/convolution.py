"""Convolutions.

They compute with the channels last, as a GPU's tensor cores do. XLA cancels the transposes between two of them.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.registry import Namespace, Static, Tensor, ints, operator

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
type Sizes = Sequence[int] | None
type Padding = list[tuple[int, int]]

# A filter bank on one channel is folded if it has this many taps, into at least this many channels.
_FOLDED_TAPS, _FOLDED_CHANNELS = 64, 32


def window_spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def padding_of(
    sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], auto_pad: str, pads: Sizes
) -> Padding:
    if auto_pad.startswith("SAME"):
        axes = zip(sizes, spans, strides, strict=True)
        return [_halves(max(0, span - 1 - (size - 1) % stride), auto_pad) for size, span, stride in axes]
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(sizes)
    return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))


def check_not_cropped(
    sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], auto_pad: str, slack: int
) -> None:
    """Where SAME's windows leave over `slack` elements unread, onnxruntime skips some at the start. ONNX does not."""
    left_over = [(size - 1) % stride + 1 - span for size, span, stride in zip(sizes, spans, strides, strict=True)]
    if auto_pad.startswith("SAME") and max(left_over) > slack + (auto_pad == "SAME_LOWER"):
        raise ValueError(
            f"runtimes disagree on auto_pad={auto_pad!r} where the strides {list(strides)} exceed the window "
            f"{list(spans)} by this much. Give the node its pads instead"
        )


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


def check_fits(sizes: Sequence[int], spans: Sequence[int], padding: Padding) -> None:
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
    spans = window_spans(w.shape[2:], dilations)
    padding = padding_of(x.shape[2:], spans, strides, auto_pad, pads)
    check_fits(x.shape[2:], spans, padding)
    check_not_cropped(x.shape[2:], spans, strides, auto_pad, slack=2)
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
    spans = window_spans(kernel, dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-rank:]) if output_shape else np.multiply(sizes, strides)
        excess = (np.subtract(sizes, 1) * strides + spans + extras - wanted).tolist()
        crops = [_halves(total, auto_pad) if total > 0 else (0, total if output_shape else 0) for total in excess]
    else:
        crops = padding_of(sizes, spans, strides, auto_pad, pads)
    padding = [(span - 1 - a, span - 1 - z + extra) for span, (a, z), extra in zip(spans, crops, extras, strict=True)]
    # From [groups * in, out, *taps] to [*reversed taps, in, groups * out].
    w = jnp.moveaxis(w.reshape(group, -1, *w.shape[1:]), (0, 1, 2), (-2, -3, -1))
    w = jnp.flip(w.reshape(*w.shape[:-2], -1), tuple(range(rank)))
    options = {"lhs_dilation": strides, "rhs_dilation": dilations, "feature_group_count": group}
    y = _convolve(jnp.moveaxis(x, 1, -1), w, [1] * rank, padding, **options)
    return jnp.moveaxis(y if b is None else y + b, -1, 1)


@operator("Col2Im", on_host=False)
def _col2im(
    xp: Namespace,
    x: Tensor,
    image_shape: Static,
    block_shape: Static,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    """Adds up overlapping blocks: the transpose of gathering them from an image."""
    sizes, block = ints(image_shape), ints(block_shape)
    strides, dilations = strides or [1] * len(sizes), dilations or [1] * len(sizes)
    spans = window_spans(block, dilations)
    padding = padding_of(sizes, spans, strides, "NOTSET", pads)
    padded = [size + sum(ends) for size, ends in zip(sizes, padding, strict=True)]
    counts = [(size - span) // stride + 1 for size, span, stride in zip(padded, spans, strides, strict=True)]
    blocks = x.reshape(len(x), x.shape[1] // math.prod(block), *block, *counts)
    grid = jnp.indices([*block, *counts], np.int32, sparse=True)
    index = [grid[axis] * dilations[axis] + grid[len(block) + axis] * strides[axis] for axis in range(len(block))]
    image = jnp.zeros((*blocks.shape[:2], *padded), x.dtype).at[:, :, *index].add(blocks)
    return image[:, :, *(slice(before, before + size) for size, (before, _) in zip(sizes, padding, strict=True))]
