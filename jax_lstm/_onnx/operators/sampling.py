"""Random draws. They follow the key that `apply` is given, and not the file's `seed`."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.operators.registry import Namespace, Tensor, cast, operator

FloatType = Literal[1, 10, 11, 16]


def _normal(
    key: jax.Array, shape: tuple[int, ...], dtype: np.dtype, *, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return mean + scale * jax.random.normal(key, shape, np.float32)


def _uniform(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype, *, low: float = 0.0, high: float = 1.0) -> Tensor:
    drawn = np.dtype(np.float32) if dtype == np.float64 else dtype  # Rounding a wider draw could reach `high`.
    return jax.random.uniform(key, shape, drawn, low, high)


def _declare(name: str, draw: Callable[..., Tensor]) -> None:
    @operator(name, on_host=False, extends=draw)
    def of_shape(
        xp: Namespace,
        *,
        key: jax.Array,
        shape: Sequence[int],
        dtype: FloatType = 1,
        seed: float = 0.0,
        **attributes: float,
    ) -> Tensor:
        type_ = ir.DataType(dtype).numpy()
        return cast(xp, draw(key, tuple(shape), type_, **attributes), type_)

    @operator(f"{name}Like", on_host=False, extends=draw)
    def like(
        xp: Namespace,
        x: Tensor,
        *,
        key: jax.Array,
        dtype: Literal[FloatType, 0] = 0,
        seed: float = 0.0,
        **attributes: float,
    ) -> Tensor:
        type_ = ir.DataType(dtype).numpy() if dtype else x.dtype
        return cast(xp, draw(key, x.shape, type_, **attributes), type_)


_declare("RandomNormal", _normal)
_declare("RandomUniform", _uniform)


@operator("Multinomial", on_host=False)
def _multinomial(
    xp: Namespace, logits: Tensor, *, key: jax.Array, dtype: Literal[6, 7] = 6, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    batch, classes = logits.shape
    noisy = logits.astype(np.float32)[:, None] + jax.random.gumbel(key, (batch, sample_size, classes), np.float32)
    return cast(xp, jax.lax.argmax(noisy, 2, np.int32), ir.DataType(dtype).numpy())
