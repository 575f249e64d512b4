"""Arithmetic that rounds as onnxruntime's does.

XLA multiplies by a divisor's reciprocal, regroups constants, and fuses a product with a sum, and a GPU's division is
approximate. One rounding error is enough to make `ceil(960 / 480)` 3.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_lstm._onnx.operators.registry import Namespace, Tensor, computing_in, promoting, widened


def _through_float64(function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """XLA's liberties in float64 are too small to change a narrower result. It cannot drop `reduce_precision`."""
    dtype = xs[0].dtype
    with jax.enable_x64(), promoting():
        y = function(*(x.astype(np.float64) for x in xs))
        return lax.reduce_precision(y, jnp.finfo(np.float64).nexp, jnp.finfo(dtype).nmant).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def rounded_once(function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """A function of floats narrower than float64: its true value, rounded to the type of the first."""
    exact = jax.custom_jvp(functools.partial(_through_float64, function))
    exact.defjvp(lambda xs, tangents: (exact(*xs), jax.jvp(promoting()(function), xs, tangents)[1]))
    return exact(*xs)


@jax.custom_jvp
def _quotient(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != np.float64:
        return _through_float64(jnp.divide, a, b)
    with jax.enable_x64():  # XLA cannot see through the barrier that a divisor is constant or repeated.
        return lax.div(*lax.optimization_barrier((a, b)))


@_quotient.defjvp
def _quotient_slopes(operands: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """JAX's own rule squares the divisor, which overflows for the tiny ones that guard a norm."""
    quotient = _quotient(*operands)
    return quotient, (tangents[0] - quotient * tangents[1]) / operands[1]


@jax.jit
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return _quotient(*jnp.broadcast_arrays(widened(a), b.astype(widened(a).dtype))).astype(a.dtype)


def divide(xp: Namespace, a: Tensor, b: Tensor | int) -> Tensor:
    """The quotient of floats, correctly rounded to `a`'s type."""
    if xp is np:
        return np.divide(a, b).astype(a.dtype)
    return _divide(a, np.array(b, widened(a).dtype) if isinstance(b, int) else b)


def truncate(xp: Namespace, x: Tensor, dtype: DTypeLike) -> Tensor:
    """Floats as integers. ONNX leaves open what those out of range become, and this is onnxruntime's choice on x86.

    They pass through a signed integer of 32 or 64 bits, and become its lowest value if they do not fit that.
    """
    signed = np.iinfo(np.int64 if np.dtype(dtype).itemsize == 8 else np.int32)
    with computing_in(x.dtype, dtype):
        x, limit = widened(xp.asarray(x)), -float(signed.min)

        def convert(x: Tensor) -> Tensor:
            return xp.where(xp.abs(x) < limit, x.astype(signed.dtype), signed.dtype.type(signed.min)).astype(dtype)

        if np.dtype(dtype) not in (np.uint32, np.uint64):
            return convert(x)
        return xp.where(x >= limit, convert(x - limit) ^ np.array(-signed.min, dtype), convert(x))


def saturate(xp: Namespace, x: Tensor, dtype: DTypeLike) -> Tensor:
    """float64 as integers, with the nearest for those out of range."""
    limits = np.iinfo(np.dtype(dtype))
    lowest, highest = np.array([limits.min, limits.max], dtype)
    return xp.where(x >= float(highest), highest, xp.where(x > float(lowest), x.astype(dtype), lowest))


def with_float64(function: Callable[[Any], Any], operands: Any) -> Any:
    """`function(operands)`, in JAX's 64-bit mode if they hold float64. So is its gradient, which JAX takes later."""
    leaves, structure = jax.tree.flatten(operands)
    if jax.enable_x64.value or not any(x.dtype == np.float64 for x in leaves):
        return function(operands)
    traced = {index: x for index, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

    def call(traced: dict[int, Tensor]) -> Any:
        with jax.enable_x64(), promoting():
            return function(jax.tree.unflatten(structure, [traced.get(index, x) for index, x in enumerate(leaves)]))

    def forward(traced: dict[int, Tensor]) -> Any:
        with jax.enable_x64():
            return jax.vjp(call, traced)

    def backward(pull_back: Callable[[Any], Any], cotangents: Any) -> Any:
        with jax.enable_x64():
            return pull_back(cotangents)

    differentiable = jax.custom_vjp(call)
    differentiable.defvjp(forward, backward)
    return differentiable(traced) if traced else call({})
