"""A function of scalars as a flat list of operations, with no call, no duplicate and nothing unused."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

_CALLS = {"jit", "closed_call", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"broadcast_in_dim", "copy", "name", "reshape", "squeeze", "stop_gradient"}
_WORDS = {np.dtype("float32"), np.dtype("int32")}  # the only types whose registers hold just their own bits
SHIFTS = frozenset({"add", "sub", "neg", "min", "max", "select_n"})  # they pass on an absolute error as it is
_LEAST_FACTOR = 0.01  # that leaves a gate at the end of float16's range saturated


class Constant(NamedTuple):
    value: float | int | bool
    dtype: np.dtype


type Value = int | Constant
"""A number stands for an argument, or after those for an operation's result."""


class Operation(NamedTuple):
    """A primitive, by its name. `parameters` are those that are numbers, and `dtype` is its result's."""

    name: str
    operands: tuple[Value, ...]
    parameters: tuple[tuple[str, int], ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Program:
    """`has_custom_vjp` says that its derivative need not be linear in the cotangents."""

    arity: int
    operations: Mapping[int, Operation]
    results: Sequence[Value]
    has_custom_vjp: bool = False

    @classmethod
    def of(cls, function: Callable[..., Sequence[Any]], arity: int) -> "Program":
        builder = _Builder(arity)
        results = builder.call(trace(function, arity), range(arity))
        operations = {number: operation for operation, number in builder.numbers.items()}
        return cls(arity, operations, results, builder.has_custom_vjp).part(results)

    def part(self, results: Sequence[Value], known: Container[Value] = ()) -> "Program":
        """The operations that lead to some values from the arguments, or from values that are `known` already."""
        needed, operations = set(results), {}
        for number, operation in reversed(list(self.operations.items())):
            if number in needed and number not in known:
                needed.update(operation.operands)
                operations[number] = operation
        return dataclasses.replace(self, operations=dict(reversed(operations.items())), results=results)

    @functools.cached_property
    def read(self) -> set[Value]:
        """Every value that a result depends on."""
        return {*self.results, *(value for operation in self.operations.values() for value in operation.operands)}

    @functools.cached_property
    def bounded(self) -> set[Value]:
        """The sigmoids, the tanhs and their products."""
        values = set[Value]()
        for number, (name, operands, *_) in self.operations.items():
            if name in ("logistic", "tanh") or (name == "mul" and values.issuperset(operands)):
                values.add(number)
        return values

    def operations_on(self, argument: int) -> set[str]:
        """The names of those that take an argument, or take it shifted and scaled."""
        values, names = set[Value]([argument]), set[str]()
        for number, (name, operands, *_) in self.operations.items():
            if not values.isdisjoint(operands):
                names.add(name)
                if name in SHIFTS or name in ("mul", "div"):
                    values.add(number)
        return names

    def saturates(self, arguments: Sequence[int], apart: Sequence[int]) -> bool:
        """Whether the arguments are only added up, clipped and gated until a function that levels off takes them.

        That is a sigmoid, a tanh or a hard sigmoid. A kink at zero does not count: float16 loses a tiny value's sign.
        No two of those that must stay `apart` may meet on the way, where they might cancel.
        """
        raw, level, shifted, floored = set[Value](arguments), set[Value](), set[Value](), set[Value]()
        sources: dict[Value, set[int]] = {each: {each} for each in apart}
        for number, (name, operands, *_) in self.operations.items():
            others = [each for each in operands if each not in raw]
            constant = any(isinstance(each, Constant) for each in others)
            if name in ("logistic", "tanh") or (name == "min" and constant and floored.intersection(operands)):
                level.add(number)
            elif len(others) < len(operands):
                gated = name == "mul" and any(each in level or _is_large(each) for each in others)
                if not gated and name not in SHIFTS:
                    return False
                raw.add(number)
                sources[number] = set().union(*(sources.get(each, ()) for each in operands))
                if len(sources[number]) > 1:
                    return False
                if name == "add" and any(map(_is_large, others)):
                    shifted.add(number)
                elif name == "max" and constant and shifted.intersection(operands):
                    floored.add(number)
        return raw.isdisjoint(self.results)


def trace(function: Callable[..., Sequence[Any]], arity: int) -> Any:
    """The jaxpr of a function of float32 scalars."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.enable_x64(False):
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), jnp.float32)] * arity)


def _is_large(value: Value) -> bool:
    return isinstance(value, Constant) and abs(value.value) >= _LEAST_FACTOR


class _Builder:
    def __init__(self, arity: int) -> None:
        self.arity, self.numbers, self.has_custom_vjp = arity, dict[Operation, int](), False

    def call(self, jaxpr: Any, arguments: Iterable[Value]) -> list[Value]:
        values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[variable] = _constant(constant, variable.aval.dtype)

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            return _constant(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, tuple(map(read, equation.invars))
            self.has_custom_vjp |= name == "custom_vjp_call"
            if name in _CALLS:
                (inner,) = jaxprs_in_params(equation.params)
                values.update(zip(equation.outvars, self.call(inner, operands), strict=True))
            else:
                (result,) = equation.outvars
                if name == "bitcast_convert_type" and {equation.invars[0].aval.dtype, result.aval.dtype} == _WORDS:
                    name = "reinterpret"
                parameters = tuple((key, value) for key, value in equation.params.items() if isinstance(value, int))
                values[result] = self._add(Operation(name, operands, parameters, result.aval.dtype))
        return list(map(read, jaxpr.outvars))

    def _add(self, operation: Operation) -> Value:
        name, operands, _, dtype = operation
        if name in _IDENTITIES:
            return operands[0]
        if name == "convert_element_type" and isinstance(operands[0], Constant):
            return _constant(operands[0].value, dtype)
        one = Constant(1, dtype)
        if name == "mul" and one in operands:
            return operands[1 - operands.index(one)]
        if name == "mul" and self.numbers.get(Operation("sub", (one, operands[0]), (), dtype)) == operands[1]:
            square = self._add(operation._replace(operands=(operands[0], operands[0])))
            return self._add(Operation("sub", (operands[0], square), (), dtype))  # a sigmoid's slope, as one FMA
        return self.numbers.setdefault(operation, self.arity + len(self.numbers))


def _constant(value: Any, dtype: np.dtype) -> Constant:
    return Constant(np.asarray(value).astype(dtype).item(), dtype)
