"""The weights of a stack, in gate-major form."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_lstm._core.config import Config, GRUConfig, LSTMConfig, StackConfig

type State = Float[Array, "sets batch width"]
type LSTMCarry = tuple[State, State]
type GRUCarry = State
# Below the public functions, every cell's carry is a tuple of its states, with h last.
type Carry = tuple[State, ...]
type Weights = LSTMWeights | GRUWeights


@dataclasses.dataclass(frozen=True)
class LayerWeights:
    """One layer of any cell. Row `gate * hidden + unit`, with an LSTM's gates i, f, g, o and a GRU's r, z, n.

    Attributes:
        w: The input weights.
        r: The recurrent weights.
        b: The sum of the input and recurrent biases, except for `b_hn`.
        p: An LSTM's peepholes i, f, o, if its config has them.
        proj: An LSTM's projection of h, if its config has a `proj_size`.
        b_hn: The recurrent bias of a GRU's candidate, which the reset gate scales.
    """

    w: Float[Array, "directions gates input"]
    r: Float[Array, "directions gates h"]
    b: Float[Array, "directions gates"]
    p: Float[Array, "directions peepholes"] | None = None
    proj: Float[Array, "directions h hidden"] | None = None
    b_hn: Float[Array, "directions hidden"] | None = None

    def __post_init__(self) -> None:
        # Orbax stores a pytree's `None`s and compares them on restoring, and checkpoints of a plain LSTM have
        # exactly w, r, b and p. So the later fields are children only if given; if not, the class's `None` serves.
        for name in ("proj", "b_hn"):
            if getattr(self, name) is None:
                del vars(self)[name]


def _unflatten_layer(names: tuple[str, ...], children: Iterable[Any]) -> LayerWeights:
    """Bypasses the constructor, so that mapping a leaf to `None` keeps the structure."""
    layer = object.__new__(LayerWeights)
    vars(layer).update(zip(names, children, strict=True))
    return layer


jax.tree_util.register_pytree_with_keys(
    LayerWeights,
    lambda layer: ([(jax.tree_util.GetAttrKey(name), child) for name, child in vars(layer).items()], (*vars(layer),)),
    _unflatten_layer,
    lambda layer: (vars(layer).values(), (*vars(layer),)),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LSTMWeights:
    """A stack of LSTM layers: a pytree of arrays with a static `config`."""

    layers: tuple[LayerWeights, ...]
    config: LSTMConfig = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GRUWeights:
    """A stack of GRU layers: a pytree of arrays with a static `config`."""

    layers: tuple[LayerWeights, ...]
    config: GRUConfig = dataclasses.field(metadata={"static": True})


_WEIGHTS_CLASSES: dict[str, type[Any]] = {LSTMConfig.cell: LSTMWeights, GRUConfig.cell: GRUWeights}


def make_weights(layers: Iterable[LayerWeights], config: Config) -> Weights:
    """The weights of the class that goes with the config."""
    return _WEIGHTS_CLASSES[config.cell](tuple(layers), config)


def layer_shapes(config: Config, index: int) -> dict[str, tuple[int, ...]]:
    """The shape of each array of a layer, by its name in `LayerWeights`."""
    rows, width = config.gates * config.hidden_size, config.output_size if index else config.input_size
    shapes = {"w": (rows, width), "r": (rows, config.state_sizes[-1]), "b": (rows,), **config.extra_shapes}
    return {name: (config.directions, *shape) for name, shape in shapes.items()}


def check_weights(weights: Weights, kind: type[Weights] | None = None) -> None:
    """Raises unless the weights are of the class `kind`, if given, and hold the arrays that their config describes.

    The constructor cannot check this: JAX rebuilds pytrees around leaves of any shape and type.
    """
    mismatch = f"Expected {kind.__name__ if kind else 'LSTMWeights or GRUWeights'}, got {type(weights).__name__}."
    if not isinstance(weights, tuple(_WEIGHTS_CLASSES.values())):
        raise TypeError(
            f"{mismatch} Make them with load_onnx, from_torch, from_keras, from_flax or a module's to_weights."
        )
    if not isinstance(weights.config, StackConfig) or not isinstance(weights, _WEIGHTS_CLASSES[weights.config.cell]):
        raise TypeError(f"{type(weights).__name__} cannot have a {type(weights.config).__name__} as their config.")
    if kind and not isinstance(weights, kind):
        cell = weights.config.cell
        raise TypeError(f"{mismatch} Run them with jax_lstm.{cell}, or with the module {cell.upper()}.")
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
