"""The weights of a stack, in gate-major form."""

import dataclasses

import jax
from jaxtyping import Array, Float

from jax_lstm._config import LSTMConfig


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
