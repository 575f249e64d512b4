"""The activation functions of ONNX's LSTM operator."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Each function, with the constants that it takes and their defaults.
_FUNCTIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "sigmoid": (jax.nn.sigmoid, {}),
    "tanh": (jnp.tanh, {}),
    "relu": (jax.nn.relu, {}),
    "softsign": (jax.nn.soft_sign, {}),
    "softplus": (jax.nn.softplus, {}),
    "elu": (jax.nn.elu, {"alpha": 1.0}),
    "leakyrelu": (lambda x, alpha: jax.nn.leaky_relu(x, alpha), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x <= alpha, 0, x), {"alpha": 1.0}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """One of ONNX's activation functions, by its name in any letter case.

    A constant that the function takes and that is left out gets its default. The others stay `None`.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        name = str(self.name).lower()
        if name not in _FUNCTIONS:
            raise ValueError(f"Unknown activation {self.name!r}: expected one of {', '.join(_FUNCTIONS)}.")
        object.__setattr__(self, "name", name)
        _, defaults = _FUNCTIONS[name]
        for constant in ("alpha", "beta"):
            value = getattr(self, constant)
            if constant in defaults:
                object.__setattr__(self, constant, defaults[constant] if value is None else float(value))
            elif value is not None:
                raise ValueError(f"The activation {name} takes no {constant}, got {value!r}.")

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        function, constants = _FUNCTIONS[self.name]
        return function(x, **{constant: getattr(self, constant) for constant in constants})


STANDARD_ACTIVATIONS = (Activation("sigmoid"), Activation("tanh"), Activation("tanh"))
