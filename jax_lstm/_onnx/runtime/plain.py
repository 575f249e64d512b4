"""The evaluators of nodes without subgraphs: our operators, and the user's."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.graph.nodes import RANDOM, Node, Value
from jax_lstm._onnx.operators.indexing import slice_ranges
from jax_lstm._onnx.operators.operation import Operation
from jax_lstm._onnx.operators.registry import Static, Tensor, cast, computing_in
from jax_lstm._onnx.operators.rounding import with_float64
from jax_lstm._onnx.runtime.frame import Frame, Iteration, is_traced, on_device

# Work on known values that costs more bytes than this is left to XLA.
_LARGEST_ON_HOST = 2**22


@dataclasses.dataclass(frozen=True)
class OperatorEvaluator:
    operation: Operation

    @property
    def needs(self) -> Sequence[Value | None]:
        return self.operation.node.inputs

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        return zip(self.operation.node.outputs, self._results(frame), strict=False)

    def _results(self, frame: Frame) -> list[Tensor]:
        operation, node = self.operation, self.operation.node
        static = [value for value, role in zip(node.inputs, operation.roles, strict=True) if value and role is Static]
        if frame.iteration and any(is_traced(frame[value]) for value in static):
            return self._in_loop(frame, frame.iteration, static)
        return self._compute(frame, {value: frame.static(node, value) for value in static})

    def _compute(self, frame: Frame, static: dict[Value, np.ndarray]) -> list[Tensor]:
        operation = self.operation
        operands = [static[value] if value in static else frame[value] for value in operation.node.inputs]
        if operation.node.op in RANDOM:
            return operation.on_device(operands, key=frame.key_of(operation.node))
        is_known = all(isinstance(x, np.ndarray) for x in jax.tree.leaves(operands))
        if is_known and operation.operator.on_host and operation.cost(operands) <= _LARGEST_ON_HOST:
            return operation.on_host(operands)
        return operation.on_device(operands)

    def _in_loop(self, frame: Frame, iteration: Iteration, static: list[Value]) -> list[Tensor]:
        """A static input may follow the loop's counter, as in `x[i : i + 1]`, if the result's shape does not."""
        node = self.operation.node
        if steps := iteration.foresee(static):
            if all(all(map(np.array_equal, step, steps[0])) for step in steps):
                return self._compute(frame, dict(zip(static, steps[0], strict=True)))
            if node.op == "Slice":
                x, bounds = frame[node.inputs[0]], [dict(zip(static, step, strict=True)) for step in steps]
                cuts = [slice_ranges(x.shape, *(v and known[v] for v in node.inputs[1:])) for known in bounds]
                sizes = {tuple(map(len, cut)) for cut in cuts}
                if len(sizes) == 1 and all(kept.step == 1 for cut in cuts for kept in cut):
                    starts = jnp.array([[kept.start for kept in cut] for cut in cuts], np.int32)[iteration.index]
                    return [with_float64(functools.partial(_cut, sizes.pop()), (x, starts))]
            elif (steps := iteration.foresee(node.outputs)) and len(
                {tuple(map(np.shape, step)) for step in steps}
            ) == 1:
                tables = on_device([np.stack(column) for column in zip(*steps, strict=True)])
                with computing_in(*(table.dtype for table in tables)):
                    return [lax.dynamic_index_in_dim(table, iteration.index, keepdims=False) for table in tables]
        raise frame.not_static(node, next(value for value in static if is_traced(frame[value])), "it decides a shape")


def _cut(sizes: tuple[int, ...], operands: tuple[Tensor, jax.Array]) -> jax.Array:
    x, starts = operands
    with computing_in(x.dtype):
        return lax.dynamic_slice(x, jnp.unstack(starts), sizes)


def counts_nonzeros(node: Node) -> bool:
    """Whether a node is the Shape of a NonZero, which is how PyTorch exports `len(x.nonzero())`."""
    source = node.inputs[0].producer if node.op == "Shape" and node.inputs[0] else None
    return source is not None and source.op == "NonZero"


class CountEvaluator:
    """Such a count can be traced, though the NonZero itself cannot."""

    def __init__(self, node: Node) -> None:
        assert node.inputs[0] and node.inputs[0].producer
        self.node, self.needs = node, node.inputs[0].producer.inputs

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        x, node = frame[self.needs[0]], self.node
        xp = jnp if is_traced(x) else np
        shape = xp.array([max(1, x.ndim), xp.count_nonzero(x)])[node.attribute("start") : node.attribute("end")]
        return [(node.outputs[0], cast(xp, shape, np.int64))]


@dataclasses.dataclass(frozen=True)
class UserEvaluator:
    """The model reads the first `outputs` of the node's results."""

    node: Node
    function: Callable[..., Any]
    attributes: dict[str, Any]
    outputs: int

    @property
    def needs(self) -> Sequence[Value | None]:
        return self.node.inputs

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        results = with_float64(lambda xs: self.function(*xs, **self.attributes), [frame[v] for v in self.needs])
        results = results if isinstance(results, tuple | list) else [results]
        if any(x is None for x in results) or len(results) < self.outputs:
            raise ValueError(f"your operator must return an array for each of its {self.outputs} output(s)")
        return zip(self.node.outputs, (x if isinstance(x, jax.Array) else np.asarray(x) for x in results), strict=False)
