"""Runs a cell's program on one register of each thread. Floats are float32, and integers int32."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.cell.program import Constant, Operation, Program, Value
from pallas_kernels.ptx import Lanes, splat

_LOG2_E = math.log2(math.e)
_LOGISTIC_GAIN = -_LOG2_E


def _exp(x: Lanes) -> Lanes:
    return ptx.approximate("ex2", x * _LOG2_E)


def _logistic(gained: Lanes) -> Lanes:
    """A sigmoid made of a tanh is one instruction, but it loses its digits towards zero."""
    return ptx.approximate("rcp", 1.0 + ptx.approximate("ex2", gained))


def _divide(x: Lanes, y: Lanes) -> Lanes:
    return ptx.divide(x, y) if x.dtype == jnp.float32 else lax.div(x, y)


def _integer_power(x: Lanes, *, y: int) -> Lanes:
    one = splat(1, x.dtype)
    power = functools.reduce(operator.mul, [x] * abs(y), one)
    return power if y >= 0 else _divide(one, power)


def _polynomial(x: Lanes, *ascending: Lanes, **_: int) -> Lanes:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(ascending))


def _select(which: Lanes, *cases: Lanes) -> Lanes:
    if which.dtype == jnp.bool:
        return lax.select_n(which, *cases)
    return functools.reduce(lambda rest, n: jnp.where(which == n, cases[n], rest), range(1, len(cases)), cases[0])


def _sign(x: Lanes) -> Lanes:
    return jnp.where(x > 0, splat(1, x.dtype), jnp.where(x < 0, splat(-1, x.dtype), x))


def _round(x: Lanes, *, rounding_method: int) -> Lanes:
    return ptx.math_function("roundeven" if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN else "round", x)


def _convert(x: Lanes, dtype: Any) -> Lanes:
    if x.dtype == jnp.bool and dtype != jnp.bool:
        return jnp.where(x, splat(1, _register_type(dtype)), splat(0, _register_type(dtype)))
    if dtype == jnp.bool:
        return x if x.dtype == jnp.bool else x != 0
    x = x.astype(_register_type(dtype))
    return ptx.unpack(ptx.pack([x, x], dtype), dtype)[0] if dtype in (jnp.float16, jnp.bfloat16) else x


_TRIGONOMETRY = "acos acosh asin asinh atan atan2 atanh cos cosh sin sinh tan tanh"
_LIBRARY = f"{_TRIGONOMETRY} cbrt ceil erf erfc expm1 floor log log1p log2"
_PLAIN = "abs add eq ge gt le lt max min mul ne neg sub"
_RULES: dict[str, Callable[..., Lanes]] = {
    **{name: functools.partial(ptx.math_function, name) for name in _LIBRARY.split()},
    **{name: getattr(lax, name) for name in _PLAIN.split()},
    "add_any": lax.add,
    "and": lax.bitwise_and,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "div": _divide,
    "exp": _exp,
    "exp2": functools.partial(ptx.approximate, "ex2"),
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "logistic": lambda x: _logistic(x * _LOGISTIC_GAIN),
    "not": lax.bitwise_not,
    "one_minus_square": lambda x: 1.0 - x * x,
    "or": lax.bitwise_or,
    "polynomial": _polynomial,
    "pow": lambda x, y: ptx.math_function("powf", x, y.astype(x.dtype)),
    "reinterpret": lambda x: lax.bitcast_convert_type(x, jnp.int32 if x.dtype == jnp.float32 else jnp.float32),
    "round": _round,
    "rsqrt": functools.partial(ptx.approximate, "rsqrt"),
    "select_n": _select,
    "sign": _sign,
    "sqrt": functools.partial(ptx.approximate, "sqrt"),
    "square": lambda x: x * x,
    "xor": lax.bitwise_xor,
}
OPERATIONS = frozenset({*_RULES, "convert_element_type"})
"""The primitives that a step and its derivative may use."""


def lacking(*programs: Program) -> str | None:
    """Why the kernels cannot run some programs, if they cannot."""
    names = {each.name for program in programs for each in program.operations.values()} - OPERATIONS
    return f"the kernels have no {min(names)}, which the step or its derivative uses" if names else None


def gains(program: Program, gates: int) -> tuple[float, ...]:
    """For each gate, the factor with which it is quickest to use. The kernels fold that into the products' scales."""
    others = {value for each in program.operations.values() if each.name != "logistic" for value in each.operands}
    return tuple(_LOGISTIC_GAIN if n in program.read - others - {*program.results} else 1.0 for n in range(gates))


def run(program: Program, arguments: Sequence[Any], exact_tanh: bool, gains: Sequence[float] = ()) -> list[Lanes]:
    """The first arguments come times their `gains`. One that the program does not read may be anything."""
    return resume(program, dict(enumerate(arguments)), exact_tanh, gains)


def resume(program: Program, values: dict[Value, Any], exact_tanh: bool, gains: Sequence[float] = ()) -> list[Lanes]:
    """`run` from some values, to which it adds all that it computes."""
    gained = {n for n, gain in enumerate(gains) if gain != 1}

    def read(value: Value) -> Lanes:
        if isinstance(value, Constant):
            return splat(value.value, _register_type(value.dtype))
        return values[value] * (1 / gains[value]) if value in gained else values[value]

    for number, operation in program.operations.items():
        if operation.name == "logistic" and operation.operands[0] in gained:
            values[number] = _logistic(values[operation.operands[0]])
        else:
            values[number] = _apply(operation, list(map(read, operation.operands)), exact_tanh)
    return list(map(read, program.results))


def _apply(operation: Operation, operands: Sequence[Lanes], exact_tanh: bool) -> Lanes:
    if operation.name == "convert_element_type":
        return _convert(operands[0], operation.dtype)
    if operation.name == "tanh" and not exact_tanh:
        return ptx.approximate("tanh", operands[0])
    return _RULES[operation.name](*operands, **dict(operation.parameters))


def _register_type(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.bool if dtype == jnp.bool else jnp.int32
