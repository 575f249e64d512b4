"""GridSample: an image read at positions that the model computes."""

import functools
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.operators.registry import Namespace, Tensor, operator, widened
from jax_lstm._onnx.operators.rounding import rounded_once

# The slope of the cubic kernel at a distance of 1.
_CUBIC = -0.75


def _reflect(position: Tensor, low: float, high: float) -> Tensor:
    """A position mirrored at both ends until it lies between them."""
    if high == low:
        return jnp.full_like(position, low)
    folded = jnp.abs(position - low) % (2 * (high - low))
    mirrored = low + jnp.minimum(folded, 2 * (high - low) - folded)
    return jnp.where((position < low) | (position > high), mirrored, position)


def _neighbours(position: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The whole positions along one axis that a sample reads, each with its weight."""
    if mode == "nearest":
        return [(jnp.round(position), jnp.ones_like(position))]
    below = jnp.floor(position)
    share = position - below
    if mode.endswith("linear"):
        return [(below, 1 - share), (below + 1, share)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (share, 1 - share)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (1 + share, 2 - share)]
    return [(below - 1, far[0]), (below, near[0]), (below + 1, near[1]), (below + 2, far[1])]


@operator("GridSample", "com.microsoft.GridSample", on_host=False)
def _grid_sample(
    xp: Namespace,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    def taps(coordinate: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        """The indices along one axis and their weights, from a coordinate in which the image spans -1 to 1."""
        # A position halfway between two elements must stay there, so XLA may not fuse the product with the sum.
        is_exact = mode == "nearest" and coordinate.dtype == np.float32
        multiply = functools.partial(rounded_once, jnp.multiply) if is_exact else jnp.multiply
        scaled = multiply(coordinate + 1, np.array(size - 1 if align_corners else size, coordinate.dtype))
        position = (scaled if align_corners else scaled - 1) / 2
        margin, found = 0 if align_corners else 0.5, []
        for index, weight in _neighbours(position, mode):
            if padding_mode == "reflection":
                index = _reflect(index, -margin, size - 1 + margin)
            elif padding_mode == "zeros":
                weight = jnp.where((index >= 0) & (index < size), weight, 0)
            found.append((jnp.clip(index, 0, size - 1).astype(np.int32), weight))
        return found

    # The grid's last axis begins with the image's last.
    axes = [taps(*pair) for pair in zip(jnp.unstack(widened(grid), axis=-1)[::-1], x.shape[2:], strict=True)]
    image, total = jnp.moveaxis(widened(x), 1, -1), jnp.zeros((), widened(x).dtype)
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        read = jax.vmap(lambda one, *index: one[index])(image, *indices)
        total = total + read * math.prod(weights[1:], start=weights[0])[..., None]
    return jnp.moveaxis(total, -1, 1).astype(x.dtype)
