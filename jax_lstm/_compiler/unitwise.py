"""Reads unit-wise code: from an array's elements back to the elements of the inputs that they are computed from."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_lstm._compiler.graph import CUSTOM_RULES, Node, Value, flatten, is_float
from jax_lstm._compiler.groups import is_product
from jax_lstm._compiler.indices import Index, Rearrangement, broadcast_index, line_positions, numbered, product_lines
from jax_lstm._compiler.source import Refusal, name_of, refusal
from jax_lstm._compiler.step import Caller, Function, WithRule
from jax_lstm._compiler.terms import FLOAT, Apply, Argument, Pick, Term, cast, constant, leaf, term
from jax_lstm._core.dispatch import KERNEL_DTYPES
from pallas_kernels.cell import MOST_GATES, OPERATIONS

ELEMENTWISE = OPERATIONS | {"stop_gradient"}
UNITS_APART = "combine a row's units only in sums and in products with fixed matrices"
_COMBINING = ("reduce_", "cum", "arg", "conv_", "sort", "top_k", "fft", "gather", "scatter")
_DEEPEST_RULE = 4  # a rule may call a function that has another, and so on without end


class Reader:
    """A subclass says what its inputs are, and may read more operations."""

    def __init__(self, opaque: Container[Node] = (), callers: tuple[tuple[str, Function], ...] = ()) -> None:
        """Within a derivative rule, `callers` has the name and the body of each function that led there."""
        self.terms: dict[tuple[Value, Index], Term] = {}
        self.rearrangement = functools.cache(lambda node: None if node in opaque else Rearrangement.of(node))
        self._callers = callers

    def input(self, value: Value, index: Index) -> Term | None:
        """The term of a value that is not to be read any further."""
        raise NotImplementedError

    def read(self, value: Value, index: Index) -> Term:
        if (value, index) not in self.terms:
            origin, place = self.origin(value, index)
            if origin.literal and not origin.node:
                found = constant(origin.given, origin.dtype)
            else:
                found = self.terms.get((origin, place)) or self.input(origin, place) or self.operation(origin, place)
            self.terms[value, index] = self.terms[origin, place] = found
        return self.terms[value, index]

    def origin(self, value: Value, index: Index) -> tuple[Value, Index]:
        """Follows elements back through the operations that only move them."""
        while value.node and (moved := self.rearrangement(value.node)):
            if not (source := moved.source(value.node.outputs.index(value), index)):
                break
            value, index = source
        return value, index

    def operation(self, value: Value, index: Index) -> Term:
        node = value.node
        assert node
        check_dtype(node, value)
        if node.name in CUSTOM_RULES:
            return term(Pick(node.outputs.index(value)), self._call(node, index))
        if node.name == "dot_general" and not is_product(node):
            places = (Index(line_positions(node, n)[product_lines(node, n, index), 0]) for n in range(2))
            factors = (cast(self.read(*each), value.dtype) for each in zip(node.inputs, places, strict=True))
            return term(Apply(lax.mul_p, (("out_dtype", None),)), *factors, dtype=value.dtype)
        if node.name == "reduce_sum" and 0 < node.inputs[0].aval.size <= MOST_GATES * value.aval.size:
            return self._short_sum(node, index)
        if node.name not in ELEMENTWISE:
            raise self._refusal(node)
        arguments = [self.read(each, broadcast_index(index, value, each)) for each in node.inputs]
        if node.name == "convert_element_type":
            return cast(arguments[0], value.dtype)
        params = node.params | dict.fromkeys(node.params.keys() & {"out_dtype"})
        return term(Apply(node.equation.primitive, tuple(params.items())), *arguments, dtype=value.dtype)

    def _short_sum(self, node: Node, index: Index) -> Term:
        """A sum over a few arrays that are stacked, such as gates."""
        (operand,), (result,), axes = node.inputs, node.outputs, node.params["axes"]
        layers = np.moveaxis(numbered(operand.shape), axes, range(len(axes))).reshape(-1, result.aval.size)
        try:
            summands = [self.read(operand, Index(layer[index.positions])) for layer in layers]
        except Refusal:
            raise self._refusal(node) from None
        return functools.reduce(lambda total, each: term(Apply(lax.add_p), total, each, dtype=result.dtype), summands)

    def _refusal(self, node: Node) -> Refusal:
        if self.rearrangement(node):
            return refusal(node.source, "gives the units of one state values from different arrays", UNITS_APART)
        if node.name in ("cond", "while", "scan"):
            return refusal(node.source, "is control flow that depends on a state", "take `jnp.where` in its place")
        if node.name.startswith(_COMBINING) and node.name != "reduce_precision":
            return refusal(node.source, "combines several units of a state", UNITS_APART)
        known = "have arithmetic, comparisons, `where`, casts, `exp`, `log`, trigonometry and `jax.nn`'s activations"
        return refusal(node.source, "is applied to a state", known)

    def _call(self, node: Node, index: Index) -> Term:
        """A function with a derivative rule. The rule has to be unit-wise too."""
        if any(not is_float(each.dtype) or each.shape != node.outputs[0].shape for each in node.outputs):
            raise refusal(node.source, "has a derivative rule and results of several kinds", UNITS_APART)
        inputs = [Value.input(each.aval) for each in node.inputs]
        reader, count = _RuleReader(node.source, self._callers), len(inputs)
        reader.declare(inputs, range(count))
        body = [reader.read(each, index) for each in flatten(node.params["call_jaxpr"], inputs, node.source)]
        function = Function.of(list(map(Argument, range(count))), body)
        caller = name_of(node.equation), function
        if caller in self._callers:
            head: Any = Caller(self._callers.index(caller))
        elif len(self._callers) == _DEEPEST_RULE:
            raise refusal(node.source, "has derivative rules that call ever new ones", "take a rule in plain `jnp`")
        else:
            reader = _RuleReader(node.source, (*self._callers, caller), reader.places)
            reverse = node.name == "custom_vjp_call"
            rule = reader.vjp(node, index) if reverse else reader.jvp(node, index)
            head = WithRule(function, rule, reverse, node.order if node.nonlinear else None)
        places = reader.places
        arguments = (self.read(each, places[n]) if n in places else constant(0) for n, each in enumerate(node.inputs))
        return term(head, *(cast(each, FLOAT) for each in arguments))


class _RuleReader(Reader):
    """Reads a function or its derivative rule. Both may read only one element of each argument: that in `places`."""

    def __init__(self, source: JaxprEqn, callers: Any, places: dict[int, Index] | None = None) -> None:
        super().__init__(callers=callers)
        self.places, self._source, self._inputs = dict(places or {}), source, dict[Value, tuple[int, int]]()

    def declare(self, inputs: Sequence[Value], places: Sequence[int], first: int = 0) -> None:
        """Each input is the next argument from `first`, and is read where the argument in `places` is."""
        self._inputs |= zip(inputs, enumerate(places, first), strict=True)

    def input(self, value: Value, index: Index) -> Term | None:
        if value in self._inputs:
            number, place = self._inputs[value]
            if self.places.setdefault(place, index) != index:
                raise refusal(self._source, "or its derivative rule combines several units", UNITS_APART)
            return leaf(Argument(number), value.dtype)
        if value.node:
            return None
        if value.aval.size != 1 or isinstance(value.given, jax.core.Tracer):
            raise refusal(self._source, "has a derivative rule that closes over an array", "take it as an argument")
        return constant(value.given, value.dtype)

    def jvp(self, node: Node, index: Index) -> Function:
        def rule(call: Callable[..., Any], primals: list[Any], tangents: list[Any]) -> list[Any]:
            return jax.jvp(call, primals, [tangents[n] for n in node.floats])[1]

        results = self._trace(node, rule, node.inputs, range(len(node.inputs)))
        return self._function(2 * len(node.inputs), [self.read(each, index) for each in results])

    def vjp(self, node: Node, index: Index) -> Function:
        count, self.places[-1] = len(node.inputs), index

        def rule(call: Callable[..., Any], primals: list[Any], cotangents: list[Any]) -> list[Any]:
            return jax.vjp(call, *primals)[1](cotangents)

        results = dict(zip(node.floats, self._trace(node, rule, node.outputs, [-1] * len(node.outputs)), strict=True))
        cotangents = [constant(0)] * count
        for n, result in results.items():
            if result.literal and self.read(result, Index(numbered(result.shape))) is constant(0):
                continue
            if result.shape == node.outputs[0].shape:
                cotangents[n] = self.read(result, self.places.setdefault(n, index))
            elif result.aval.size == node.outputs[0].aval.size and n in self.places:
                cotangents[n] = self.read(result, self.places[n])
            elif node.inputs[n].differentiable:
                remedy = "take such an argument if it is first broadcast to the state's shape"
                raise refusal(self._source, "has a derivative rule that sums an argument's gradient", remedy)
        return self._function(count + len(node.outputs), cotangents)

    def _trace(self, node: Node, rule: Callable[..., Any], others: Sequence[Value], places: Sequence[int]) -> list:
        """The graph of a rule, which is given the node as a function of its floats, those, and some `others`."""
        count = len(node.inputs)

        def traced(*arrays: Any) -> list[Any]:
            return rule(node.of_floats(arrays[:count]), [arrays[n] for n in node.floats], list(arrays[count:]))

        inputs = [Value.input(each.aval) for each in (*node.inputs, *others)]
        self.declare(inputs, [*range(count), *places])
        try:
            jaxpr = jax.make_jaxpr(traced)(*(each.aval for each in inputs))
        except Exception as error:  # the user's code, which `lax.scan` would not run until a derivative is taken
            problem = f"has a derivative rule that raises {type(error).__name__}"
            raise refusal(self._source, problem, "need the rule, even where no derivative is taken") from error
        return flatten(jaxpr, inputs, self._source)

    def _function(self, arity: int, results: Sequence[Term]) -> Function:
        return Function.of(list(map(Argument, range(arity))), results)


def check_dtype(node: Node, value: Value) -> None:
    """A weak type is a Python scalar's, which is 64 bits wide under `jax_enable_x64`."""
    scalar = (value.literal or value.aval.weak_type) and value.dtype in (jnp.float64, jnp.int64)
    if not scalar and value.dtype not in (*KERNEL_DTYPES, jnp.int32, jnp.bool):
        raise refusal(node.source, f"works in {value.dtype}", "take float32, bfloat16, float16, int32 and bool")
