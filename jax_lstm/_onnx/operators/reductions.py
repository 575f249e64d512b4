"""What works along an axis: reductions, softmaxes, ranks and running sums."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.elementwise import absolute, sqrt
from jax_lstm._onnx.operators.registry import (
    Namespace,
    Static,
    Tensor,
    cast,
    ints,
    is_float,
    operator,
    widened,
)
from jax_lstm._onnx.operators.rounding import divide, saturate


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """A type's lowest and highest values."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == np.bool else (-np.inf, np.inf)


def mean(xp: Namespace, x: Tensor, **where: Any) -> Tensor:
    total = xp.sum(x, **where)
    return divide(xp, total, x.size // max(1, total.size))


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": lambda xp, x, **where: xp.sum(x, **where),
    "ReduceProd": lambda xp, x, **where: xp.prod(x, **where),
    "ReduceMean": mean,
    "ReduceMax": lambda xp, x, **where: xp.max(x, **where, initial=None if x.size else extremes(x.dtype)[0]),
    "ReduceMin": lambda xp, x, **where: xp.min(x, **where, initial=None if x.size else extremes(x.dtype)[1]),
    "ReduceL1": lambda xp, x, **where: xp.sum(absolute(xp, x), **where),
    "ReduceL2": lambda xp, x, **where: sqrt(xp, xp.sum(x * x, **where)),
    "ReduceSumSquare": lambda xp, x, **where: xp.sum(x * x, **where),
    "ReduceLogSum": lambda xp, x, **where: xp.log(xp.sum(x, **where)),
    "ReduceLogSumExp": lambda xp, x, **where: jax.nn.logsumexp(x, **where),
}


def _declare_reduction(name: str) -> None:
    @operator(name, on_host=name != "ReduceLogSumExp")
    def reduce(
        xp: Namespace, x: Tensor, axes: Static = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axis = tuple(ints(axes)) or (() if noop_with_empty_axes else None)
        reduction = functools.partial(_REDUCTIONS[name], xp, axis=axis, keepdims=bool(keepdims))
        is_exact = name in ("ReduceMax", "ReduceMin") or (name in ("ReduceSum", "ReduceProd") and x.dtype.itemsize == 8)
        if is_float(x.dtype) or is_exact:
            return reduction(widened(x)).astype(x.dtype)
        with jax.enable_x64():  # As onnxruntime reduces integers.
            return saturate(xp, reduction(cast(xp, x, np.float64)), x.dtype)


def _position(x: Tensor, axis: int, of_largest: bool) -> Tensor:
    """JAX compiles argmax after the 64-bit mode has ended, so neither its operand nor its result may be that wide."""
    if x.dtype.itemsize == 8:
        x, of_largest = x == (jnp.max if of_largest else jnp.min)(x, axis, keepdims=True), True
    return (lax.argmax if of_largest else lax.argmin)(x, axis % x.ndim, np.int32)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The sum leaves out the largest term's 1, which would round away a log-probability close to zero."""
    x = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=-np.inf))
    rest = jnp.sum(jnp.where(x == 0, jnp.expm1(x), jnp.exp(x)), axis, keepdims=True)
    return x - jnp.log1p(rest + (jnp.sum(x == 0, axis, x.dtype, keepdims=True) - 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return jax.nn.one_hot(_position(x, axis, True), x.shape[axis], dtype=x.dtype, axis=axis)


def _declare_softmax(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, since=13, on_host=False)
    def along_one_axis(xp: Namespace, x: Tensor, *, axis: int = -1) -> Tensor:
        return function(widened(x), axis).astype(x.dtype)

    @operator(name, on_host=False)
    def along_all_later_axes(xp: Namespace, x: Tensor, *, axis: int = 1) -> Tensor:
        return along_one_axis(xp, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


def _declare_arg(name: str) -> None:
    @operator(name)
    def find(xp: Namespace, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        x = xp.flip(x, axis) if select_last_index else x
        index = getattr(np, name.lower())(x, axis) if xp is np else _position(x, axis, name == "ArgMax")
        index = x.shape[axis] - 1 - index if select_last_index else index
        return cast(xp, xp.expand_dims(index, axis) if keepdims else index, np.int64)


for _name in _REDUCTIONS:
    _declare_reduction(_name)
_declare_softmax("Softmax", jax.nn.softmax)
_declare_softmax("LogSoftmax", _log_softmax)
_declare_softmax("Hardmax", _hardmax)
_declare_arg("ArgMax")
_declare_arg("ArgMin")


@operator("TopK", on_host=False, outputs=2)
def _top_k(
    xp: Namespace, x: Tensor, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    x = jnp.moveaxis(x, axis, -1)
    ranks = x if largest else -x if is_float(x.dtype) else ~x
    _, indices = lax.top_k(jnp.where(ranks == 0, 0, ranks), *ints(k))  # XLA would put -0 below 0.
    values = jnp.take_along_axis(x, indices, -1)
    return jnp.moveaxis(values, -1, axis), cast(xp, jnp.moveaxis(indices, -1, axis), np.int64)


def _declare_running(name: str, neutral: int) -> None:
    @operator(name)
    def accumulate(xp: Namespace, x: Tensor, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        [axis] = ints(axis)
        y = xp.moveaxis(widened(x), axis, 0)[:: -1 if reverse else 1]
        y = xp.concatenate([xp.full_like(y[:1], neutral), y[:-1]]) if exclusive else y
        return xp.moveaxis(getattr(xp, name.lower())(y, axis=0)[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


_declare_running("CumSum", 0)
_declare_running("CumProd", 1)
