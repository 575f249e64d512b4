"""From another library's arrays to a stack's weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._config import LSTMConfig
from jax_lstm._weights import LayerWeights, LSTMWeights, check_weights, state_dtype

type Arrays = Sequence[np.ndarray]


def as_numpy(name: str, value: Any) -> np.ndarray:
    """An array or a tensor as NumPy's float32, which holds every narrower float exactly, or float64."""
    if hasattr(value, "detach"):  # PyTorch's: maybe on a GPU, maybe of a type that NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floating-point numbers, got {array.dtype}. Import the float model.")
    return array.astype(state_dtype(array.dtype), copy=False)


def join_directions(directions: Sequence[Arrays]) -> LayerWeights:
    """A layer from each direction's `(w, r, b)`."""
    shapes = [[array.shape for array in arrays] for arrays in directions]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"The two directions of a layer must have the same shapes, got {shapes}. Import each alone.")
    stacked: list[Any] = [np.stack(arrays) for arrays in zip(*directions, strict=True)]
    return LayerWeights(*stacked)


def as_weights(layers: Sequence[LayerWeights], config: LSTMConfig) -> LSTMWeights:
    """Checks NumPy layers and puts them on the device. float64 stays in NumPy where JAX would narrow it."""
    weights = LSTMWeights(tuple(layers), config)
    check_weights(weights)
    with jax.ensure_compile_time_eval():
        return jax.tree.map(
            lambda array: jax.device_put(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array,
            weights,
        )
