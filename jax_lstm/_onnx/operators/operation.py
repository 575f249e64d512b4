"""A node with its operator: whether we support it, what it will cost, and its result."""

import dataclasses
import functools
import math
import typing
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from jax_lstm._onnx.graph.files import ModelFile
from jax_lstm._onnx.graph.limits import MAX_RANK, LimitError
from jax_lstm._onnx.graph.nodes import MOVES, Node
from jax_lstm._onnx.operators.registry import Indices, Operator, Static, Tensor, cast, computing_in, find, promoting
from jax_lstm._onnx.operators.rounding import with_float64

# What NumPy, JAX and the operators raise for operands that do not fit.
FAILURES = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    MemoryError,
    AttributeError,
    AssertionError,
    NotImplementedError,
)
# A result that cannot have more elements than this is not worth measuring.
_SMALL = 4096
# In the time that it takes to write a byte. Types that BLAS lacks manage one.
_MULTIPLICATIONS_PER_BYTE = 64
# Their results are NumPy's, whatever their operands are.
_MEASURES = ("Shape", "Size", "SequenceLength")
_INT32 = np.iinfo(np.int32)


class Unsupported(ValueError):
    """A node that no operator of ours computes. The message names the operator and what it lacks."""


def read_attributes(node: Node, file: ModelFile) -> dict[str, Any]:
    """A node's attributes as Python values, with tensors as NumPy's arrays."""
    return {
        name: file.read(attribute.value) if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


@dataclasses.dataclass(frozen=True)
class Operation:
    node: Node
    operator: Operator
    attributes: dict[str, Any]

    @classmethod
    def bind(cls, node: Node, file: ModelFile) -> Self:
        if (operator := find(node.op, node.scope.opset)) is None:
            raise Unsupported(node.op)
        parameters, attributes = operator.signature.parameters, read_attributes(node, file)
        attributes |= {"outputs": len(node.outputs)} if "outputs" in parameters else {}
        attributes |= {"key": None} if "key" in parameters else {}
        lacking = [
            f"{name}={value!r:.40}"
            for name, value in attributes.items()
            if name not in parameters or not _allows(parameters[name].annotation, value)
        ]
        if lacking:
            raise Unsupported(f"{node.op} with {' and '.join(lacking)}")
        try:
            operator.signature.bind(*node.inputs, **attributes)
        except TypeError as error:
            raise Unsupported(f"{node.op} with these inputs and attributes ({error})") from error
        return cls(node, operator, attributes)

    @functools.cached_property
    def roles(self) -> list[object]:
        return [self.operator.role(index) for index in range(len(self.node.inputs))]

    def arguments(self, operands: Sequence[Tensor]) -> dict[str, Any]:
        """The operands and the attributes, by the names of the operator's parameters."""
        return self.operator.signature.bind(*operands, **self.attributes).arguments

    def on_host(self, operands: Sequence[Tensor]) -> list[Tensor]:
        with np.errstate(all="ignore"):
            return jax.tree.map(np.asarray, self._call(np, operands))

    def on_device(self, operands: Sequence[Tensor], **extras: Tensor) -> list[Tensor]:
        operands = [_as_int32(x) if role is Indices else x for x, role in zip(operands, self.roles, strict=True)]

        def call(data: Sequence[Tensor]) -> list[Tensor]:
            with computing_in(*(x.dtype for x in jax.tree.leaves(data))):
                given = [x if own is None else own for x, own in zip(operands, data, strict=True)]
                return self._call(jnp, given, **extras)

        data = self._data(operands)
        return call(data) if self.node.op in _MEASURES else with_float64(call, data)

    def cost(self, operands: Sequence[Tensor]) -> int:
        """The bytes that NumPy would write for these operands, or their worth in time. Nothing is computed."""
        data = self._data(operands)
        sizes = [x.size for x in jax.tree.leaves(data)]
        if not self.operator.grows and (bound := math.prod(size + 1 for size in sizes)) <= _SMALL:
            return 8 * bound
        if self.node.op == "SequenceAt":  # A view, whose size depends on the position.
            return 0
        static = [x if role is Static else None for x, role in zip(operands, self.roles, strict=True)]
        if self.operator.grows and any(x is not None and x.size > 2 * MAX_RANK for x in static):
            raise LimitError(f"In the model, {self.node} asks for a tensor with over {MAX_RANK} axes")

        def call(data: list[Tensor]) -> list[Tensor]:
            return self._call(jnp, [x if fixed is None else fixed for x, fixed in zip(data, static, strict=True)])

        with jax.enable_x64(), promoting():
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), data)
            results = jax.tree.leaves(jax.eval_shape(call, shapes))
        # NumPy may build a huge tensor on its way to an empty one.
        count = sum(math.prod(max(1, size) for size in result.shape) for result in results)
        dtype = results[0].dtype if results else np.dtype(np.float32)
        if self.node.op in MOVES:
            return count * dtype.itemsize
        # A reduction reads more than it writes, and narrow types are computed in float32.
        cost = max([count, *sizes]) * max(1, len(sizes) - 2) * max(4, dtype.itemsize)
        if self.node.op in ("MatMul", "Gemm"):
            multiplications = math.isqrt(sizes[0] * sizes[1] * count)
            cost += multiplications // (_MULTIPLICATIONS_PER_BYTE if dtype in (np.float32, np.float64) else 1)
        return cost

    def _data(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [None if role is Static else x for x, role in zip(operands, self.roles, strict=True)]

    def _call(self, xp: Any, operands: Sequence[Tensor], **extras: Tensor) -> list[Tensor]:
        results = self.operator.function(xp, *operands, **self.attributes | extras)
        return list(results) if isinstance(results, tuple) else [results]


def _allows(annotation: object, value: object) -> bool:
    return typing.get_origin(annotation) is not Literal or value in typing.get_args(annotation)


def _as_int32(indices: Tensor) -> Tensor:
    """An index beyond int32 stays out of range: it does not wrap around into it."""
    if indices is None or indices.dtype == np.int32:
        return indices
    xp = np if isinstance(indices, np.ndarray) else jnp
    if indices.dtype == np.int64:
        with jax.enable_x64():
            indices = xp.clip(indices, _INT32.min, _INT32.max)
    return cast(xp, indices, np.int32)
