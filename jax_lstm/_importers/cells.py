"""What Keras and Flax have in common: layers made of cells, with Python functions as activations."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_lstm._activations import Activation
from jax_lstm._config import Direction, LSTMConfig
from jax_lstm._importers.arrays import Arrays, as_numpy, as_weights, join_directions
from jax_lstm._weights import LSTMWeights

# The functions of Keras and of jax.nn that ONNX has too, with their constants there.
_KNOWN = (
    *map(Activation, ("sigmoid", "tanh", "relu", "softsign", "softplus", "elu", "affine", "leakyrelu")),
    Activation("leakyrelu", 0.2),
    Activation("hardsigmoid", 0.2, 0.5),  # Keras 2
    Activation("hardsigmoid", 1 / 6, 0.5),  # Keras 3 and JAX
)
# The far points tell relu from its capped relatives. A match allows for the rounding of a bfloat16 layer.
_POINTS = np.array([-1e4, -30, -2.75, -1, -0.25, 0, 0.25, 1, 2.75, 30, 1e4], np.float32)


@dataclasses.dataclass(frozen=True)
class Cell:
    """`(w, r, b)`, gate-major, and the functions of the gates, the candidate and the output."""

    arrays: Arrays
    activations: tuple[Activation, Activation, Activation]


@dataclasses.dataclass(frozen=True)
class Layer:
    """One cell, or a forward and a backward one. `flips`: its output comes last step first."""

    name: str
    cells: Sequence[Cell]
    backwards: bool = False
    flips: bool = False


def identify(name: str, function: Any, apply: Callable[[np.ndarray], Any]) -> Activation:
    """Finds an activation by its values: a name does not say which version's function it is, or whose."""
    values = as_numpy(name, apply(_POINTS))
    for activation in _KNOWN:
        expected = activation(jnp.asarray(_POINTS))
        if values.shape == expected.shape and np.allclose(values, expected, rtol=5e-3, atol=1e-4):
            return activation
    raise ValueError(
        f"The {name} {getattr(function, '__name__', function)!r} cannot be represented. Use sigmoid, hard_sigmoid, "
        "tanh, relu, leaky_relu, elu, softsign, softplus or none, or keep this layer in its own library."
    )


def stack(layers: Sequence[Layer]) -> LSTMWeights:
    """The weights of layers that each read the one before, if they are one stack."""
    if not layers:
        raise ValueError("Expected at least one LSTM layer, got none.")
    weights = [join_directions([cell.arrays for cell in layer.cells]) for layer in layers]
    configs = []
    flipped = False
    for layer, arrays in zip(layers, weights, strict=True):
        direction: Direction = "reverse" if layer.backwards != flipped else "forward"
        configs.append(
            LSTMConfig(
                input_size=arrays.w.shape[-1],
                hidden_size=arrays.r.shape[-1],
                direction="bidirectional" if len(layer.cells) == 2 else direction,
                activations=tuple(cell.activations for cell in layer.cells),
            )
        )
        flipped ^= layer.flips
    first = configs[0]
    above = dataclasses.replace(first, input_size=first.directions * first.hidden_size)
    for layer, config in zip(layers[1:], configs[1:], strict=True):
        for field in ("hidden_size", "direction", "activations", "input_size"):
            if getattr(config, field) != getattr(above, field):
                raise ValueError(
                    f"The layers are not one stack: {layer.name} has {field}={getattr(config, field)!r}, where the "
                    f"layers before it need {getattr(above, field)!r}. Import it apart, and chain the results."
                )
    if flipped:
        warnings.warn(
            "The original layer returns its outputs last step first. Ours are aligned with the input's time: "
            "flip them to get the same array.",
            stacklevel=3,
        )
    return as_weights(weights, dataclasses.replace(first, num_layers=len(layers)))
