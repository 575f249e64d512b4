"""ONNX's LSTM operator: its attributes and layouts in terms of ours. Nothing here needs the onnx package."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jax_lstm import _arguments
from jax_lstm._activations import Activation
from jax_lstm._arguments import Implementation, Precision
from jax_lstm._config import LSTMConfig
from jax_lstm._functions import lstm
from jax_lstm._weights import LayerWeights, LSTMWeights, state_dtype

ATTRIBUTES = (
    "activation_alpha",
    "activation_beta",
    "activations",
    "clip",
    "direction",
    "hidden_size",
    "input_forget",
    "layout",
)
# Where our gates (i, f, g, o) are among ONNX's (i, o, f, c), and our peepholes (i, f, o) among its (i, o, f).
_GATES = (0, 2, 3, 1)
_PEEPHOLES = (0, 2, 1)
# onnxruntime takes 0 for all three. The specification has 1 for the first and is silent on the others.
_DISPUTED_DEFAULTS = {"thresholdedrelu": 1.0, "affine": 0.0, "scaledtanh": 0.0}


def onnx_lstm(
    X: Float[ArrayLike, "time batch input"],
    W: Float[ArrayLike, "directions gates input"],
    R: Float[ArrayLike, "directions gates hidden"],
    B: Float[ArrayLike, "directions biases"] | None = None,
    sequence_lens: Int[ArrayLike, " batch"] | None = None,
    initial_h: Float[ArrayLike, "directions batch hidden"] | None = None,
    initial_c: Float[ArrayLike, "directions batch hidden"] | None = None,
    P: Float[ArrayLike, "directions peepholes"] | None = None,
    precision: Precision = None,
    implementation: Implementation = None,
    **attributes: Any,
) -> tuple[
    Float[Array, "time directions batch hidden"],
    Float[Array, "directions batch hidden"],
    Float[Array, "directions batch hidden"],
]:
    """Computes ONNX's LSTM operator, with its inputs, attributes, gate order and layouts.

    With `layout=1`, `X` is `[batch, time, input]`, `Y` is `[batch, time, directions, hidden]` and the
    states are `[batch, directions, hidden]`. A row of length 0 gets zero states, as in onnxruntime.
    `precision` and `implementation` are those of `lstm`.

    Returns:
        `(Y, Y_h, Y_c)`, in `X`'s dtype.
    """
    given = {"W": W, "R": R, "B": B, "P": P}
    arrays = {name: _arguments.as_floats(name, array) for name, array in given.items() if array is not None}
    config = operator_config({name: array.shape for name, array in arrays.items()}, attributes)
    batch_major = is_batch_major(attributes)
    x = _arguments.as_input(X, not batch_major, config.input_size)
    batch = x.shape[0 if batch_major else 1]
    directions, hidden = config.directions, config.hidden_size

    def relayout(state: Array) -> Array:
        return state.swapaxes(0, 1) if batch_major else state

    def initial(name: str, state: ArrayLike | None) -> Array:
        shape = (batch, directions, hidden) if batch_major else (directions, batch, hidden)
        state = jnp.zeros(shape, x.dtype) if state is None else _arguments.as_floats(name, state)
        if state.shape != shape:
            raise ValueError(f"{name} must have the shape {shape} with layout={int(batch_major)}, got {state.shape}.")
        return relayout(state)

    carry = None
    if initial_c is not None or initial_h is not None:
        carry = (initial("initial_c", initial_c), initial("initial_h", initial_h))
    weights = LSTMWeights((operator_layer(arrays),), config)
    lengths: Any = sequence_lens
    carry, y = lstm(weights, x, carry, lengths, None, not batch_major, precision, implementation)
    if lengths is not None:
        carry = jax.tree.map(lambda state: jnp.where(jnp.asarray(lengths)[None, :, None] > 0, state, 0), carry)
    y = y.reshape(*y.shape[:2], directions, hidden)
    c, h = (relayout(state).astype(y.dtype) for state in carry)
    return y if batch_major else y.swapaxes(1, 2), h, c


def operator_config(shapes: Mapping[str, tuple[int, ...]], attributes: Mapping[str, Any]) -> LSTMConfig:
    """The config of a node from its attributes and the shapes of W, R and, where it has them, B and P."""
    if unknown := sorted(attributes.keys() - set(ATTRIBUTES)):
        raise ValueError(f"ONNX's LSTM has no attribute {unknown}: expected some of {', '.join(ATTRIBUTES)}.")
    for name in ("W", "R"):
        if len(shapes.get(name, ())) != 3:
            raise ValueError(f"{name} must be [directions, 4 * hidden, features], got the shape {shapes.get(name)}.")
    attributes = {name: value for name, value in attributes.items() if value is not None}
    config = LSTMConfig(
        input_size=shapes["W"][2],
        hidden_size=attributes.get("hidden_size", shapes["R"][2]),
        direction=_text(attributes.get("direction", "forward")),
        peepholes="P" in shapes,
        clip=attributes.get("clip"),
        input_forget=attributes.get("input_forget", False),
    )
    d, hidden = config.directions, config.hidden_size
    gates = 4 * hidden
    expected = {"W": (d, gates, config.input_size), "R": (d, gates, hidden), "B": (d, 2 * gates), "P": (d, 3 * hidden)}
    for name, shape in shapes.items():
        if shape != expected[name]:
            raise ValueError(
                f"{name} has the shape {shape}, but hidden_size={hidden} and direction={config.direction!r} "
                f"need {expected[name]}. Correct the attributes or the weights."
            )
    return dataclasses.replace(config, activations=_activations(attributes, d))


def operator_layer(arrays: Mapping[str, Any]) -> LayerWeights:
    """Our layer from ONNX's W, R, B and P. NumPy's arrays stay NumPy's, and JAX's stay JAX's."""
    xp = np if isinstance(arrays["W"], np.ndarray) else jnp

    def reorder(array: Any, order: Sequence[int]) -> Any:
        blocks = xp.split(array, len(order), axis=1)
        return xp.concatenate([blocks[index] for index in order], axis=1)

    w, r = reorder(arrays["W"], _GATES), reorder(arrays["R"], _GATES)
    b: Any = xp.zeros(w.shape[:2], w.dtype)
    if "B" in arrays:
        input_bias, recurrent_bias = xp.split(arrays["B"].astype(state_dtype(arrays["B"].dtype)), 2, axis=1)
        b = reorder(input_bias + recurrent_bias, _GATES)
    return LayerWeights(w, r, b, reorder(arrays["P"], _PEEPHOLES) if "P" in arrays else None)


def is_batch_major(attributes: Mapping[str, Any]) -> bool:
    if (layout := attributes.get("layout")) not in (None, 0, 1):
        raise ValueError(f"layout must be 0 (time first) or 1 (batch first), got {layout!r}.")
    return layout == 1


def _activations(attributes: Mapping[str, Any], directions: int) -> Any:
    """Each function takes the next alpha and the next beta only if it has such a constant."""
    names = attributes.get("activations", ())
    if not len(names):
        return None
    if isinstance(names, str | bytes) or len(names) != 3 * directions:
        raise ValueError(f"activations must name 3 functions for each of {directions} direction(s), got {names!r}.")
    constants = {constant: iter(attributes.get(f"activation_{constant}", ())) for constant in ("alpha", "beta")}
    functions = []
    for name in names:
        default = Activation(_text(name))
        taken = {key: next(values, None) for key, values in constants.items() if getattr(default, key) is not None}
        if None in taken.values() and (value := _DISPUTED_DEFAULTS.get(default.name)) is not None:
            warnings.warn(
                f"{_text(name)} lacks its activation_alpha or activation_beta, on whose defaults runtimes differ. "
                f"It gets {value}: set the attribute if that is not what the model means.",
                stacklevel=4,
            )
            taken = {key: value if given is None else given for key, given in taken.items()}
        functions.append(Activation(default.name, **taken))
    return tuple(zip(functions[0::3], functions[1::3], functions[2::3], strict=True))


def _text(value: Any) -> Any:
    """onnx.helper gives string attributes as bytes."""
    return value.decode() if isinstance(value, bytes) else value
