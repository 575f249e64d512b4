"""Arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.operators.registry import Namespace, Setting, Tensor, cast, is_float, operator, widened
from jax_lstm._onnx.operators.rounding import divide, truncate

# ONNX's numbers of the types that a model may compute in: bool, and integers and floats of 8 or 16 to 64 bits.
ElementType = Literal[1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16]

_UNARY = {name: name.lower() for name in ("Sign", "Exp", "Log", "Floor", "Ceil", "Round", "IsNaN", "Log1p", "Expm1")}
_UNARY |= {name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")}
_UNARY |= {name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")}
_UNARY |= {"Neg": "negative", "Not": "logical_not", "BitwiseNot": "invert"}
_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply"}
_BINARY |= {"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor"}
_BINARY |= {"BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor"}
_BINARY |= {"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal"}
_BINARY |= {"Greater": "greater", "GreaterOrEqual": "greater_equal"}
_VARIADIC = {"Sum": "add", "Min": "minimum", "Max": "maximum"}


def _declare_all() -> None:
    def unary(name: str) -> Callable[..., Tensor]:
        return lambda xp, x: getattr(xp, name)(x)

    def binary(name: str) -> Callable[..., Tensor]:
        return lambda xp, a, b: getattr(xp, name)(a, b)

    def variadic(name: str) -> Callable[..., Tensor]:
        return lambda xp, *xs: functools.reduce(getattr(xp, name), xs)

    for names, make in ((_UNARY, unary), (_BINARY, binary), (_VARIADIC, variadic)):
        for name, in_numpy in names.items():
            operator(name)(make(in_numpy))


_declare_all()


@operator("Mean")
def _mean(xp: Namespace, *xs: Tensor) -> Tensor:
    return functools.reduce(xp.add, xs) * np.array(1 / len(xs), xs[0].dtype)


@operator("Abs")
def absolute(xp: Namespace, x: Tensor) -> Tensor:
    """Its slope at 0 is 0, as in PyTorch."""
    return xp.where(x == 0, 0, xp.abs(x))


@operator("Sqrt")
def sqrt(xp: Namespace, x: Tensor) -> Tensor:
    """Its slope at 0 is taken as 0, since an infinite one makes the gradient of a zero vector's norm NaN."""
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


@operator("Erf", on_host=False)
def _erf(xp: Namespace, x: Tensor) -> Tensor:
    return jax.lax.erf(x)


@operator("Reciprocal")
def _reciprocal(xp: Namespace, x: Tensor) -> Tensor:
    return divide(xp, xp.ones((), x.dtype), x)


@operator("Div")
def _div(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    """An integer quotient is rounded toward zero."""
    return divide(xp, a, b) if is_float(a.dtype) else (a - xp.fmod(a, b)) // b


@operator("Mod")
def _mod(xp: Namespace, a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


@operator("Pow")
def _pow(xp: Namespace, x: Tensor, exponent: Setting) -> Tensor:
    is_number = isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim
    if is_number and exponent.item() in ((1, 2, 3, 4) if is_float(x.dtype) else (2, 3)):
        return x ** int(exponent.item())  # Exact products.
    if not is_float(x.dtype):
        return _integer_power(xp, x, exponent)
    base, exponent = widened(x), exponent.astype(widened(x).dtype)
    is_root_of_zero = (base == 0) & (exponent > 0) & (exponent < 1)  # Its slope is taken as 0, as Sqrt's is.
    return xp.where(is_root_of_zero, 0, xp.power(xp.where(is_root_of_zero, 1, base), exponent)).astype(x.dtype)


def _integer_power(xp: Namespace, x: Tensor, exponent: Tensor) -> Tensor:
    """In float64, as onnxruntime's is. A whole power is rounded first, in case it came out just too small."""
    with jax.enable_x64():
        base, exponent = (cast(xp, operand, np.float64) for operand in (x, exponent))
        exponent = exponent if xp is np else jax.lax.stop_gradient(exponent)
        power = xp.power(base, exponent)
        return truncate(xp, xp.where((exponent >= 0) & (exponent % 1 == 0), xp.round(power), power), x.dtype)


@operator("BitShift")
def _bit_shift(xp: Namespace, x: Tensor, bits: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return (xp.left_shift if direction == "LEFT" else xp.right_shift)(x, bits)


@operator("IsInf")
def _is_inf(xp: Namespace, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return xp.isinf(x) & xp.where(x > 0, bool(detect_positive), bool(detect_negative))


@operator("Where")
def _where(xp: Namespace, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return xp.where(condition, a, b)


@operator("Clip")
def _clip(xp: Namespace, x: Tensor, min: Setting = None, max: Setting = None) -> Tensor:
    """The bounds of floats default to the largest finite numbers."""
    if is_float(x.dtype):
        largest = np.array(jnp.finfo(x.dtype).max, x.dtype)
        min, max = -largest if min is None else min, largest if max is None else max
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


def _convert(xp: Namespace, x: Tensor, dtype: np.dtype) -> Tensor:
    return (truncate if is_float(x.dtype) and jnp.issubdtype(dtype, jnp.integer) else cast)(xp, x, dtype)


# The last two attributes matter only to 8-bit floats.
@operator("Cast")
def _cast(xp: Namespace, x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(xp, x, ir.DataType(to).numpy())


@operator("CastLike")
def _cast_like(xp: Namespace, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(xp, x, like.dtype)
