"""The arithmetic that must round as onnxruntime's does, because a jump follows it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.graph.nodes import MOVES, Node, Value, upstream
from jax_lstm._onnx.operators.elementwise import sqrt
from jax_lstm._onnx.operators.operation import Operation
from jax_lstm._onnx.operators.registry import Namespace, Tensor
from jax_lstm._onnx.operators.rounding import rounded_once

_JUMPS = {"Ceil", "Floor", "Round", "Mod", "Sign", "Range", "QuantizeLinear", "com.microsoft.QuantizeLinear"}
_JUMPS |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "CastLike"}
_JUMPS |= {"Atan"}  # That of a quotient is a phase, which jumps where the divisor crosses 0.
_TRANSFORMS = ("DFT", "STFT")
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {"Add": jnp.add, "Sub": jnp.subtract, "Mul": jnp.multiply}
_ARITHMETIC |= {"Sqrt": functools.partial(sqrt, jnp)}
# Given the same operands, these give onnxruntime's result to the last bit. Quotients always do.
_REPRODUCIBLE = {*_ARITHMETIC, *MOVES, "Div", "Reciprocal", "Abs", "Neg", "Min", "Max", "Clip", "Relu", "Where", "If"}
_FLOATS = {dtype.value for dtype in ir.DataType if dtype.is_floating_point()}


def before_jumps(nodes: Sequence[Node]) -> set[Node]:
    """The arithmetic whose last bit may decide a rounding, a comparison or a cast to integers."""

    def is_jump(node: Node) -> bool:
        return node.op in _JUMPS or (node.op == "Cast" and node.attribute("to") not in _FLOATS)

    def operands(node: Node) -> list[Value]:
        return node.element_inputs() if node.op in _REPRODUCIBLE else []

    decisive = [value for node in nodes if is_jump(node) for value in node.element_inputs()]
    return {node for node in upstream(decisive, operands) if node.op in _ARITHMETIC or node.op in _TRANSFORMS}


def exactly(operation: Operation) -> Operation:
    """The same operation, rounded as in onnxruntime. XLA can neither fuse it with its neighbours nor regroup it."""
    if operation.node.op in _TRANSFORMS:
        return dataclasses.replace(operation, attributes=operation.attributes | {"for_phases": True})

    def function(xp: Namespace, *xs: Tensor) -> Tensor:
        if xp is jnp and xs[0].dtype == np.float32:
            return rounded_once(_ARITHMETIC[operation.node.op], *xs)
        return operation.operator.function(xp, *xs)

    return dataclasses.replace(operation, operator=dataclasses.replace(operation.operator, function=function))
