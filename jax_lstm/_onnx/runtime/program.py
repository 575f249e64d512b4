"""A graph that is ready to run: the nodes that some outputs need, their evaluators, and the constants."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_lstm._core.arguments import Implementation
from jax_lstm._onnx.graph import validity
from jax_lstm._onnx.graph.constants import Constants, Unevaluable
from jax_lstm._onnx.graph.nodes import CELLS, Depends, Node, Value, upstream
from jax_lstm._onnx.operators.operation import Operation, Unsupported, read_attributes
from jax_lstm._onnx.operators.registry import find
from jax_lstm._onnx.recurrent import attributes_config, is_batch_major
from jax_lstm._onnx.runtime import support
from jax_lstm._onnx.runtime.control import IfEvaluator, ScanEvaluator
from jax_lstm._onnx.runtime.definitions import DefinedEvaluator, find_definition
from jax_lstm._onnx.runtime.exact import before_jumps, exactly
from jax_lstm._onnx.runtime.frame import Evaluator
from jax_lstm._onnx.runtime.loop import LoopEvaluator
from jax_lstm._onnx.runtime.plain import CountEvaluator, OperatorEvaluator, UserEvaluator, counts_nonzeros
from jax_lstm._onnx.runtime.recurrent import on_kernels, recurrent_evaluators
from jax_lstm._onnx.weights.layers import attributes_of, cell_of

type Operators = Mapping[str, Callable[..., Any]]

CONTROL: dict[str, Callable[[Node, Implementation], Evaluator]] = {
    "If": lambda node, _: IfEvaluator(node),
    "Loop": LoopEvaluator,
    "Scan": ScanEvaluator,
}


class Program:
    """Computes the outputs with these `names`, or all. Raises once, for everything in them that we lack."""

    def __init__(
        self,
        constants: Constants,
        names: Sequence[str] | None = None,
        implementation: Implementation = None,
        operators: Operators | None = None,
    ) -> None:
        self._operators, self._implementation = operators or {}, implementation
        self.outputs = _choose_outputs(constants, names)
        self.nodes = constants.graph.upstream(self.outputs.values(), lambda node: node.inputs)
        self.read = dict.fromkeys(filter(None, [*self.outputs.values(), *(v for n in self.nodes for v in n.inputs)]))
        given = [value for value in constants.graph.main.inputs if value.tensor is None]
        self.inputs = [value for value in given if names is None or value in self.read]
        self._check_defined(constants)
        for node in self.nodes:
            if node.op not in self._operators:
                validity.check_node(node)
        self.known = self._fold(constants)
        self.evaluators = self._plain_evaluators(constants)
        layers = [node for node in self.nodes if node not in self.evaluators]
        self.evaluators |= recurrent_evaluators(constants, layers, self.known, implementation)

    def _check_defined(self, constants: Constants) -> None:
        inputs = {*self.inputs, *(v for node in self.nodes for body in node.bodies.values() for v in body.inputs)}
        for value in self.read:
            if value.tensor is None and value.producer is None and value not in inputs:
                readers = [str(node) for node in value.readers if node in self.nodes]
                readers += [f"the output {name!r}" for name, output in self.outputs.items() if output is value]
                raise ValueError(
                    f"{constants.file.name} reads {value.name!r} for {readers[0]}, and nothing defines it. "
                    "Export it again."
                )

    def _fold(self, constants: Constants) -> dict[Value, np.ndarray]:
        """The stored tensors, and what follows from them alone. Computing that now holds it to the limits."""
        known = {value: constants.stored(value.tensor) for value in self.read if value.tensor is not None}
        for node in self.nodes:
            is_constant = node.outputs[0].depends == Depends.NOTHING and node.outputs[0].tensor is None
            if is_constant and node.op not in self._operators and all(v in known for v in node.element_inputs()):
                # What fails here fails again, with its operands' shapes, if a call ever reaches it.
                with contextlib.suppress(Unevaluable):
                    known |= {value: constants.evaluate(value) for value in node.outputs if value.name}
        return known

    def _plain_evaluators(self, constants: Constants) -> dict[Node, Evaluator]:
        """The evaluators of all nodes but our layers."""
        evaluators, exact = dict[Node, Evaluator](), before_jumps(self.nodes)
        interface = support.interface_refusals(self.inputs, self.outputs.values())
        refusals = collections.defaultdict[str, list[Node]](list, {what: [] for what in interface})
        for node in self.nodes:
            try:
                with validity.reading(node):
                    if (evaluator := self._evaluator(constants, node, node in exact)) is not None:
                        evaluators[node] = evaluator
            except Unsupported as error:
                refusals[str(error)].append(node)
        if refusals:
            others = self.outputs_without(itertools.chain(*refusals.values())) if all(refusals.values()) else []
            raise support.Refused(constants.file.name, refusals, others)
        return evaluators

    def _evaluator(self, constants: Constants, node: Node, is_exact: bool) -> Evaluator | None:
        outputs = max((i + 1 for i, value in enumerate(node.outputs) if value in self.read), default=0)
        if node.op in self._operators and not node.bodies:
            return UserEvaluator(node, self._operators[node.op], read_attributes(node, constants.file), outputs)
        evaluator: Evaluator | None = None
        if node.op in CONTROL:
            evaluator = CONTROL[node.op](node, self._implementation)
        elif node.op in CELLS:
            try:
                attributes_config(cell_of(node), attributes_of(node))
                is_batch_major(attributes_of(node))
            except ValueError as error:
                raise Unsupported(f"{node.op} ({str(error).rstrip('.')})") from error
        elif node.bodies:
            raise Unsupported(f"{node.op} with a subgraph")
        elif find(node.op, node.scope.opset) is None and (schema := find_definition(node.op, node.scope.opset)):
            evaluator = DefinedEvaluator(node, schema, constants, Program)
        else:
            operation = Operation.bind(node, constants.file)
            support.check_operation(operation, self.known, outputs)
            if counts_nonzeros(node) and "NonZero" not in self._operators:
                evaluator = CountEvaluator(node)
            elif node.op == "RNN":
                evaluator = OperatorEvaluator(on_kernels(operation, self._implementation))
            else:
                evaluator = OperatorEvaluator(exactly(operation) if is_exact else operation)
        support.check_version(node)
        support.check_tensors(node)
        return evaluator

    def outputs_without(self, nodes: Iterable[Node]) -> list[str]:
        """The outputs that need none of these nodes."""
        unwanted = set(nodes)
        return [name for name, v in self.outputs.items() if unwanted.isdisjoint(upstream([v], lambda n: n.inputs))]


def _choose_outputs(constants: Constants, names: Sequence[str] | None) -> dict[str, Value | None]:
    pairs = zip(constants.file.model.graph.outputs, constants.graph.main.outputs, strict=True)
    outputs = {output.name or "": value for output, value in pairs}
    if missing := [name for name, value in outputs.items() if value is None]:
        raise ValueError(
            f"{constants.file.name} has the output {missing[0]!r}, which nothing defines. Export it again."
        )
    if names is None:
        return outputs
    if isinstance(names, str) or not isinstance(names, Collection):
        raise TypeError(f"outputs must be a list of names, such as {list(outputs)[:1]}, got {names!r:.80}.")
    if not names or any(name not in outputs for name in names):
        raise ValueError(f"outputs must name some of the model's outputs, {list(outputs)}, got {list(names)}.")
    return {name: outputs[name] for name in names}
