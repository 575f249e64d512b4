"""Arithmetic, comparisons, logic, casts and activations."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.operators.registry import Namespace, Setting, Static, Tensor, cast, is_float, operator

# ONNX's numbers of the types that a model may compute in: bool, and integers and floats of 8 or 16 to 64 bits.
ElementType = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16]

_UNARY = {name: name.lower() for name in ("Abs", "Sign", "Sqrt", "Exp", "Log", "Floor", "Ceil", "Round", "Reciprocal")}
_UNARY |= {name: name.lower() for name in ("Sin", "Cos", "Tan", "Atan", "Tanh", "IsNaN", "Log1p", "Expm1")}
_UNARY |= {"Neg": "negative", "Not": "logical_not"}
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_BINARY |= {"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"}
_BINARY |= {"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal"}
_BINARY |= {"Greater": "greater", "GreaterOrEqual": "greater_equal"}
_VARIADIC = {"Sum": "add", "Min": "minimum", "Max": "maximum"}
_ON_DEVICE: dict[str, Callable[[Tensor], Tensor]] = {
    "Erf": jax.lax.erf,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "HardSwish": jax.nn.hard_swish,
    "Mish": jax.nn.mish,
}


def _declare_all() -> None:
    def unary(name: str) -> Callable[..., Tensor]:
        return lambda xp, x: getattr(xp, name)(x)

    def binary(name: str) -> Callable[..., Tensor]:
        return lambda xp, a, b: getattr(xp, name)(a, b)

    def variadic(name: str) -> Callable[..., Tensor]:
        return lambda xp, *xs: functools.reduce(getattr(xp, name), xs)

    def on_device(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
        return lambda xp, x: function(x)

    for names, make in ((_UNARY, unary), (_BINARY, binary), (_VARIADIC, variadic)):
        for name, in_numpy in names.items():
            operator(name)(make(in_numpy))
    for name, function in _ON_DEVICE.items():
        operator(name, on_host=False)(on_device(function))


_declare_all()


@operator("Mean")
def _mean(xp: Namespace, *xs: Tensor) -> Tensor:
    return functools.reduce(xp.add, xs) / len(xs)


@operator("Div")
def _div(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    """An integer quotient is rounded toward zero."""
    return xp.divide(a, b) if is_float(a.dtype) else (a - xp.fmod(a, b)) // b


@operator("Mod")
def _mod(xp: Namespace, a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


@operator("Pow")
def _pow(xp: Namespace, x: Tensor, exponent: Setting) -> Tensor:
    is_number = isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim
    if is_number and exponent.item() in (1, 2, 3, 4):
        return x ** int(exponent.item())  # Exact products.
    return xp.power(x, exponent.astype(x.dtype) if is_float(x.dtype) else exponent).astype(x.dtype)


@operator("IsInf")
def _is_inf(xp: Namespace, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return xp.isinf(x) & xp.where(x > 0, bool(detect_positive), bool(detect_negative))


@operator("Where")
def _where(xp: Namespace, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return xp.where(condition, a, b)


@operator("Clip")
def _clip(xp: Namespace, x: Tensor, min: Setting = None, max: Setting = None) -> Tensor:
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


# The last two attributes matter only to 8-bit floats.
@operator("Cast")
def _cast(xp: Namespace, x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(xp, x, ir.DataType(to).numpy())


@operator("CastLike")
def _cast_like(xp: Namespace, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(xp, x, like.dtype)


def _in_training(ratio: Static = ..., training_mode: Static = False, **_: object) -> str | None:
    is_off = any(x is not ... and not np.any(x) for x in (training_mode, 0.5 if ratio is None else ratio))
    return None if is_off else "a training_mode that may be true"


@operator("Dropout", outputs=2, refusal=_in_training)
def _dropout(
    xp: Namespace, x: Tensor, ratio: Setting = None, training_mode: Setting = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    return x, np.broadcast_to(True, x.shape)


@operator("Relu")
def _relu(xp: Namespace, x: Tensor) -> Tensor:
    return xp.where(x <= 0, 0, x)


@operator("Sigmoid")
def _sigmoid(xp: Namespace, x: Tensor) -> Tensor:
    return 1 / (1 + np.exp(-x)) if xp is np else jax.nn.sigmoid(x)


@operator("PRelu")
def _prelu(xp: Namespace, x: Tensor, slope: Tensor) -> Tensor:
    return xp.where(x < 0, slope * x, x)


@operator("LeakyRelu", on_host=False)
def _leaky_relu(xp: Namespace, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return jax.nn.leaky_relu(x, alpha)


@operator("ThresholdedRelu", on_host=False)
def _thresholded_relu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jnp.where(x > alpha, x, 0)


@operator("HardSigmoid", on_host=False)
def _hard_sigmoid(xp: Namespace, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("Elu", on_host=False)
def _elu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.elu(x, alpha)


@operator("Celu", on_host=False)
def _celu(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.celu(x, alpha)


@operator("Selu", on_host=False)
def _selu(xp: Namespace, x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * jax.nn.elu(x, alpha)


@operator("Gelu", on_host=False)
def _gelu(xp: Namespace, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return jax.nn.gelu(x, approximate == "tanh")


@operator("Swish", on_host=False)
def _swish(xp: Namespace, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * jax.nn.sigmoid(alpha * x)
