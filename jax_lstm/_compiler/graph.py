"""A jaxpr as one flat graph, in which each value knows what it depends on."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_lstm._compiler.source import is_layer

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr", "remat2"})


@dataclasses.dataclass(eq=False)
class Value:
    """An array of one step.

    Attributes:
        node: What computes it, unless it is an input.
        given: An input's array, if it is the same at every step.
        carries: The numbers of the carries that it depends on.
        varies: Whether it may differ from step to step.
        literal: Whether it comes from scalars in the program's text alone.
        differentiable: Whether a gradient can pass through it to an input.
    """

    aval: Any
    node: "Node | None" = None
    given: Any = None
    carries: frozenset[int] = frozenset()
    varies: bool = False
    literal: bool = False
    differentiable: bool = False

    @classmethod
    def input(cls, aval: Any, **facts: Any) -> "Value":
        return cls(aval, differentiable=is_float(aval.dtype) and not facts.get("literal"), **facts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


@dataclasses.dataclass(eq=False)
class Node:
    """An operation.

    Attributes:
        source: The user's call that it is part of.
        order: Its place in the step.
        nonlinear: Whether it has a rule that is not linear, such as one that clips gradients. That has to see each
            cotangent by itself, so the call is neither moved out of the steps nor merged with an equal one.
    """

    equation: JaxprEqn
    source: JaxprEqn
    order: int
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    nonlinear: bool = False

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def floats(self) -> list[int]:
        """The inputs that its derivative rule applies to, which leaves out what its function closes over."""
        return [n for n, value in enumerate(self.inputs) if is_float(value.dtype) and n >= self.params["num_consts"]]

    def __call__(self, *arrays: Any) -> list[Any]:
        return bind(self.equation, arrays)

    def of_floats(self, arrays: Sequence[Any]) -> Callable[..., list[Any]]:
        """The operation as a function of its `floats`, with its other inputs from `arrays`."""
        return lambda *floats: self(*(dict(enumerate(arrays)) | dict(zip(self.floats, floats, strict=True))).values())


@dataclasses.dataclass(frozen=True)
class Body:
    """The step of a scan. `old` and `new` are the carry before and after it."""

    old: Sequence[Value]
    xs: Sequence[Value]
    new: Sequence[Value]
    ys: Sequence[Value]

    @classmethod
    def of(cls, scan: JaxprEqn, arguments: Sequence[Any]) -> "Body":
        jaxpr = scan.params["jaxpr"]
        constants, carries, xs = split_arguments(scan, jaxpr.in_avals)
        old = [Value.input(aval, carries=frozenset({n}), varies=True) for n, aval in enumerate(carries)]
        xs = [Value.input(aval, varies=True) for aval in xs]
        outputs = flatten(jaxpr, [*map(_constant, constants, arguments), *old, *xs])
        return cls(old, xs, outputs[: len(old)], outputs[len(old) :])


def split_arguments[T](scan: JaxprEqn, arguments: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """A scan's constants, carry and xs."""
    constants, carries, _ = map(len, scan.params["ft_in"].unpack())
    return arguments[:constants], arguments[constants : constants + carries], arguments[constants + carries :]


def flatten(jaxpr: Jaxpr, inputs: Sequence[Value], within: JaxprEqn | None = None) -> list[Value]:
    """The outputs, with calls inlined and each operation once. Within a derivative rule, all is blamed on its call."""
    nodes, literals, in_step = dict[Hashable, Node](), dict[Hashable, Value](), within is None

    def literal(atom: Any) -> Value:
        if atom.aval.shape:
            return _constant(atom.aval, atom.val)
        return literals.setdefault((atom.aval, str(atom.val)), Value.input(atom.aval, given=atom.val, literal=True))

    def add(equation: JaxprEqn, operands: Sequence[Value], source: JaxprEqn) -> list[Value]:
        has_rule = equation.primitive.name in CUSTOM_RULES
        key = len(nodes) if has_rule else (equation.primitive, tuple(equation.params.items()), tuple(operands))
        if key not in nodes:
            nodes[key] = node = Node(equation, source, len(nodes), operands)
            node.nonlinear = in_step and node.name == "custom_vjp_call" and not _has_linear_rule(node)
            node.outputs = [_result(node, each.aval) for each in equation.outvars]
        return list(nodes[key].outputs)

    def inline(jaxpr: Jaxpr, inputs: Sequence[Value], within: JaxprEqn | None) -> list[Value]:
        constants = (_constant(each.aval, array) for each, array in zip(jaxpr.constvars, jaxpr.consts, strict=True))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> Value:
            return literal(atom) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if equation.primitive.name in _CALLS and not is_layer(equation):
                (inner,) = jaxprs_in_params(equation.params)
                outputs = inline(inner, operands, within or (equation if _is_part_of_jax(inner) else None))
            else:
                outputs = add(equation, operands, within or equation)
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    return inline(jaxpr, inputs, within)


def ancestors(values: Iterable[Value], follow: Callable[[Value], Any] = lambda _: True) -> list[Node]:
    """The nodes that compute the values, in order. The search passes only through values that it should `follow`."""
    found, pending = set[Node](), list(values)
    while pending:
        value = pending.pop()
        if value.node and value.node not in found and follow(value):
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.order)


def evaluate(values: Sequence[Value], known: dict[Value, Any], run: Callable[..., list[Any]] = Node.__call__) -> list:
    """Computes the values, and adds to `known` all that it computes on the way."""
    for node in ancestors(values, lambda value: value not in known):
        arrays = run(node, *(known.get(value, value.given) for value in node.inputs))
        known.update((value, array) for value, array in zip(node.outputs, arrays, strict=True) if value not in known)
    return [known.get(value, value.given) for value in values]


def bind(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with in_place_of(equation):
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def in_place_of(equation: JaxprEqn) -> Iterator[None]:
    """Gives what is traced the equation's source line, name scope and mesh."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
        yield


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _constant(aval: Any, array: Any) -> Value:
    return Value.input(aval, given=array)


def _result(node: Node, aval: Any) -> Value:
    inputs = node.inputs
    passes_gradient = jnp.issubdtype(aval.dtype, np.inexact) and node.name != "stop_gradient"
    return Value(
        aval,
        node,
        carries=frozenset[int]().union(*(each.carries for each in inputs)),
        varies=any(each.varies or (node.nonlinear and each.differentiable) for each in inputs),
        literal=bool(inputs) and all(each.literal for each in inputs),
        differentiable=passes_gradient and any(each.differentiable for each in inputs),
    )


def _has_linear_rule(node: Node) -> bool:
    """A `custom_vjp` that JAX can transpose is linear in its cotangents."""

    def transpose(*arrays: Any) -> None:
        results, pull_back = jax.vjp(node.of_floats(arrays), *(arrays[n] for n in node.floats))
        jax.linear_transpose(pull_back, results)(tuple(arrays[n] for n in node.floats))

    try:
        jax.make_jaxpr(transpose)(*(value.aval for value in node.inputs))
    except Exception:  # JAX has no one error for this, and the rule is the user's code
        return False
    return True


def _is_part_of_jax(jaxpr: Jaxpr) -> bool:
    """JAX traces its own functions once, so the lines in their jaxprs are those of whoever called them first."""
    return (jaxpr.debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep)
