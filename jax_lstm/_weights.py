"""The weights of a stack, in gate-major form."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_lstm._config import LSTMConfig

type Carry = tuple[Float[Array, "states batch hidden"], Float[Array, "states batch hidden"]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerWeights:
    """One layer. Row `gate * hidden + unit`, gates i, f, g, o; peepholes i, f, o."""

    w: Float[Array, "directions gates input"]
    r: Float[Array, "directions gates hidden"]
    b: Float[Array, "directions gates"]
    p: Float[Array, "directions peepholes"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LSTMWeights:
    """A stack of layers: a pytree of arrays with a static `config`."""

    layers: tuple[LayerWeights, ...]
    config: LSTMConfig = dataclasses.field(metadata={"static": True})


def layer_shapes(config: LSTMConfig, index: int) -> dict[str, tuple[int, ...]]:
    """The shape of each array of a layer, by its name in `LayerWeights`."""
    directions, hidden = config.directions, config.hidden_size
    width = directions * hidden if index else config.input_size
    shapes = {
        "w": (directions, 4 * hidden, width),
        "r": (directions, 4 * hidden, hidden),
        "b": (directions, 4 * hidden),
    }
    return shapes | {"p": (directions, 3 * hidden)} if config.peepholes else shapes


def check_weights(weights: LSTMWeights) -> None:
    """Raises unless the arrays are those that the config describes.

    The constructor cannot check this: JAX rebuilds pytrees around leaves of any shape and type.
    """
    if not isinstance(weights, LSTMWeights):
        raise TypeError(
            f"Expected LSTMWeights, got {type(weights).__name__}. "
            "Make them with load_onnx, from_torch, from_keras, from_flax or a module's to_weights."
        )
    if len(weights.layers) != weights.config.num_layers:
        raise ValueError(f"The config has {weights.config.num_layers} layer(s), but got {len(weights.layers)}.")
    for index, layer in enumerate(weights.layers):
        arrays = {name: array for name, array in vars(layer).items() if array is not None}
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != (expected := layer_shapes(weights.config, index)):
            raise ValueError(f"Layer {index} must have the shapes {expected} for its config, got {shapes}.")
        for name, array in arrays.items():
            if not jnp.issubdtype(array.dtype, jnp.floating):
                raise TypeError(f"Layer {index}'s {name} must be floating-point, got {array.dtype}.")


def state_dtype(*dtypes: DTypeLike) -> jnp.dtype:
    """The dtype of sums and of the carry: float32, or float64 if any operand is."""
    return jnp.dtype("float64" if any(jnp.dtype(dtype) == "float64" for dtype in dtypes) else "float32")
