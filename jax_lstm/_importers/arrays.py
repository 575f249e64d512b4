"""From another library's arrays to a stack's weights.

Concrete arrays are rearranged in NumPy, which keeps float64 and compiles nothing. Traced ones stay in the trace.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_lstm._core.config import Config, GRUConfig, LSTMConfig
from jax_lstm._core.weights import LayerWeights, check_weights, make_weights, state_dtype

type AnyArray = np.ndarray | Array


def as_numpy(name: str, value: Any) -> np.ndarray:
    """An array or a tensor as NumPy's float32, which holds every narrower float exactly, or float64."""
    if hasattr(value, "detach"):  # PyTorch's: maybe on a GPU, maybe of a type that NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    return array.astype(_wide_dtype(name, array), copy=False)


def as_array(name: str, value: Any) -> AnyArray:
    """`as_numpy`, but a traced array stays traced."""
    return value.astype(_wide_dtype(name, value)) if _is_traced(value) else as_numpy(name, value)


def _wide_dtype(name: str, array: Any) -> jnp.dtype:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floating-point numbers, got {array.dtype}. Import the float model.")
    return state_dtype(array.dtype)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def namespace(*arrays: Any) -> ModuleType:
    """The module whose functions take all of these arrays."""
    return jnp if any(map(_is_traced, arrays)) else np


def one_direction(
    name: str,
    w: Float[AnyArray, "gates input"],
    r: Float[AnyArray, "gates output"],
    input_bias: Float[AnyArray, " gates"] | None = None,
    recurrent_bias: Float[AnyArray, " gates"] | None = None,
    proj: Float[AnyArray, "output hidden"] | None = None,
) -> dict[str, AnyArray]:
    """A direction's arrays, in our gate order, by their names in `LayerWeights`. The shapes tell which cell it is."""
    hidden = np.shape(r if proj is None else proj)[-1:]
    rows = [(gates * size,) for size in hidden for gates in ((3, 4) if proj is None else (4,))]
    if w.ndim != 2 or r.ndim != 2 or len(w) != len(r) or r.shape[:1] not in rows:
        raise ValueError(
            f"The matrices of {name} must hold an LSTM's four gates or a GRU's three, but have {w.shape} and {r.shape} "
            "as [gates * hidden, features]. A plain RNN and a convolutional cell do not load."
        )
    biases = [bias for bias in (input_bias, recurrent_bias) if bias is not None]
    if any(bias.shape != r.shape[:1] for bias in biases):
        raise ValueError(f"The biases of {name} must have the shape {r.shape[:1]}, got {[b.shape for b in biases]}.")
    xp = namespace(*biases)
    zeros = xp.zeros_like(biases[0]) if biases else np.zeros(len(r), r.dtype)
    input_bias, recurrent_bias = (zeros if bias is None else bias for bias in (input_bias, recurrent_bias))
    if len(r) == 4 * hidden[0]:
        return {"w": w, "r": r, "b": input_bias + recurrent_bias} | ({} if proj is None else {"proj": proj})
    # The reset gate multiplies the candidate's recurrent bias, so that part cannot join the sum.
    candidate = 2 * hidden[0]
    b = input_bias + xp.where(np.arange(len(r)) < candidate, recurrent_bias, zeros)
    return {"w": w, "r": r, "b": b, "b_hn": recurrent_bias[candidate:]}


def join_directions(directions: Sequence[dict[str, AnyArray]]) -> LayerWeights:
    """A layer from what `one_direction` returns for each of its directions."""
    shapes = [{name: array.shape for name, array in arrays.items()} for arrays in directions]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"The two directions of a layer must have the same shapes, got {shapes}. Import each alone.")
    parts = {name: [arrays[name] for arrays in directions] for name in shapes[0]}
    return LayerWeights(**{name: namespace(*arrays).stack(arrays) for name, arrays in parts.items()})


def config_of(layer: LayerWeights, **fields: Any) -> Config:
    """The config with the cell and the sizes of this first layer, and with `fields`."""
    if layer.b_hn is not None:
        return GRUConfig(layer.w.shape[-1], layer.b_hn.shape[-1], **fields)
    proj_size = None if layer.proj is None else layer.proj.shape[1]
    return LSTMConfig(layer.w.shape[-1], layer.b.shape[-1] // 4, proj_size=proj_size, **fields)


def as_weights(layers: Sequence[LayerWeights], config: Config) -> Any:
    """Checks layers and puts their NumPy arrays on the device. float64 stays in NumPy where JAX would narrow it."""

    def place(array: AnyArray) -> AnyArray:
        stays = _is_traced(array) or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
        return array if stays else jax.device_put(array)

    weights = make_weights(layers, config)
    check_weights(weights)
    with jax.ensure_compile_time_eval():
        return jax.tree.map(place, weights)
