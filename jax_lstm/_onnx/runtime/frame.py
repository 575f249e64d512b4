"""The values of one run of a graph or subgraph, and their evaluation."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.graph.limits import Budget, LimitError
from jax_lstm._onnx.graph.nodes import Body, Node, Value, upstream
from jax_lstm._onnx.operators.operation import FAILURES
from jax_lstm._onnx.operators.registry import Tensor, cast


class NotStatic(ValueError):
    """A value that must be known while tracing, and is not."""


class NodeError(ValueError):
    """A node's failure, which the nodes around it pass on as it is."""


class Evaluator(Protocol):
    """How a node runs."""

    @property
    def needs(self) -> Sequence[Value | None]:
        """The values that must be in the frame first."""

    def run(self, frame: "Frame") -> Iterable[tuple[Value, Tensor]]: ...


@dataclasses.dataclass(frozen=True)
class Iteration:
    """Within a loop that is traced once: the step's number, and what gives some values' NumPy arrays at every step."""

    index: jax.Array
    foresee: Callable[[Sequence[Value]], list[list[np.ndarray]] | None]


@dataclasses.dataclass(frozen=True)
class Frame:
    """A run of a graph.

    Attributes:
        values: Its last map holds the file's constants.
        changed: What follows from tensors that are usually constants, and that this call was given in `params`.
        steps: The step of each loop around it, from the outermost.
    """

    evaluators: Mapping[Node, Evaluator]
    inputs: Sequence[Value]
    values: collections.ChainMap[Value, Tensor]
    budget: Budget
    key: jax.Array | None = None
    changed: frozenset[Value] = frozenset()
    steps: tuple[Tensor, ...] = ()
    iteration: Iteration | None = None

    def __getitem__(self, value: Value | None) -> Tensor:
        return None if value is None else self.values[value]

    def child(self, values: Iterable[tuple[Value, Tensor]] = (), **changes: Any) -> Self:
        """A frame that sees this one's values, and keeps its own to itself."""
        return dataclasses.replace(self, values=self.values.new_child(dict(values)), **changes)

    def key_of_step(self) -> jax.Array | None:
        return None if self.key is None else functools.reduce(jax.random.fold_in, self.steps, self.key)

    def key_of(self, node: Node) -> jax.Array:
        """Each node draws other numbers, and does so at each step."""
        key = self.key_of_step()
        assert key is not None
        return jax.random.fold_in(key, node.order)

    def evaluate(self, targets: Sequence[Value | None]) -> list[Tensor]:
        def missing(values: Iterable[Value | None]) -> list[Value]:
            return [value for value in values if value and value not in self.values]

        for node in upstream(missing(targets), lambda node: missing(self.evaluators[node].needs)):
            try:
                self.values.update(self.evaluators[node].run(self))
            except (NotStatic, NodeError, LimitError):
                raise
            except FAILURES as error:
                raise NodeError(self._describe_failure(node, error)) from error
        return [self[value] for value in targets]

    def static(self, node: Node, value: Value, because: str = "it decides a shape") -> np.ndarray:
        """A value as NumPy's array, for a node that cannot take a traced one."""
        if is_traced(self[value]):
            raise self.not_static(node, value, because)
        return np.asarray(self[value])

    def not_static(self, node: Node, value: Value | None, because: str) -> NotStatic:
        nodes = upstream([value], Node.element_inputs)
        sources = {value, *(source for node in nodes for source in node.element_inputs())}
        names = [v.name for v in self.inputs if v in sources and not isinstance(self[v], np.ndarray)]
        remedy = "If it must follow the data or the weights, call apply without jit, grad and vmap."
        is_trained = any(v and v.tensor is not None and isinstance(self.values.get(v), jax.Array) for v in sources)
        if names and not is_trained:
            remedy = (
                f"Make {' and '.join(map(repr, names))} static, as a number or a NumPy array from outside the traced "
                f"function: jax.jit(lambda params, inputs: apply(params, inputs | {{{names[0]!r}: value}})). {remedy}"
            )
        return NotStatic(
            f"In the model, {node} must know {value.name if value else 'its condition'!r} while tracing, because "
            f"{because}. But that depends on the data. {remedy}"
        )

    def _describe_failure(self, node: Node, error: Exception) -> str:
        operands = [self.values.get(value) for value in node.own_inputs() if value]
        shapes = ", ".join(str(list(x.shape)) for x in jax.tree.leaves(operands))
        inputs = ", ".join(f"{value.name!r} {list(self[value].shape)}" for value in self.inputs)
        return (
            f"In the model, {node} fails on operands of the shapes {shapes}: {str(error).rstrip('.')}. "
            f"The model's inputs have the shapes {inputs}: check that they fit it and one another."
        )


def is_traced(x: Tensor) -> bool:
    return isinstance(x, jax.core.Tracer)


def on_device(tree: Any) -> Any:
    """JAX's arrays of the same types, as its control flow needs them."""
    return jax.tree.map(lambda x: cast(jnp, x, x.dtype), tree)


def types_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{jax.dtypes.canonicalize_dtype(x.dtype)}{list(x.shape)}", tree)


def read_inside(node: Node) -> list[Value]:
    """The values that a node's subgraphs read or return."""

    def read(body: Body) -> list[Value | None]:
        inside = upstream(body.outputs, lambda inner: inner.inputs * (inner.order >= body.start))
        return [*body.outputs, *(value for inner in inside if inner.order >= body.start for value in inner.inputs)]

    return [value for body in node.bodies.values() for value in read(body) if value]


def outer_needs(node: Node) -> list[Value | None]:
    """A node's own inputs, and the results of earlier nodes that its subgraphs read."""
    start = min(body.start for body in node.bodies.values())
    return [*node.own_inputs(), *(v for v in read_inside(node) if v.producer and v.producer.order < start)]
