"""A model's LSTM or GRU nodes, grouped into stacks by their data flow."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.nodes import Node, Value
from jax_lstm._onnx.weights import states
from jax_lstm._onnx.weights.layers import Layer
from jax_lstm._onnx.weights.rearrangement import REARRANGING, data_inputs, why_not_rearranged


@dataclasses.dataclass(eq=False)
class Stack:
    layers: list[Layer]
    boundary: str


class Stacks:
    """The stacks of one cell's layers, which are added in running order. No stack hides one of the values `kept`."""

    def __init__(self, constants: Constants, kept: Collection[Value | None] = ()) -> None:
        self.found: list[Stack] = []
        self._constants, self._graph, self._budget = constants, constants.graph, constants.budget
        self._kept = set(kept)
        self._stack_of: dict[Node, Stack] = {}

    def add(self, layer: Layer) -> None:
        """Puts a layer on top of the stack that feeds it, or begins a new one."""
        feeding = self._graph.upstream([layer.x], data_inputs)
        before = next((node for node in reversed(feeding) if node in self._stack_of), None)
        reason = ""
        if before is not None:
            stack = self._stack_of[before]
            if not (reason := self._why_not_stacked(stack.layers, before, feeding, layer)):
                stack.layers.append(layer)
                self._stack_of[layer.node] = stack
                return
            reason = f"apart from {stack.layers[0].name!r} because {reason}"
        self.found.append(Stack([layer], reason))
        self._stack_of[layer.node] = self.found[-1]

    def _why_not_stacked(self, stack: list[Layer], before: Node, feeding: list[Node], layer: Layer) -> str:
        last, constants = stack[-1], self._constants
        between = [node for node in feeding if node is not before]
        if before is not last.node or self._has_other_readers(before, layer.node):
            return "other nodes read that one's output too"
        if layer.node.scope.block is not before.scope.block:
            return "they are in different branches or loop bodies"
        shared = [name for name in vars(layer.config) if name != "input_size"]
        if differing := [name for name in shared if getattr(layer.config, name) != getattr(last.config, name)]:
            return f"they differ in {' and '.join(differing)}"
        if reason := why_not_rearranged(constants, stack, between, layer):
            return reason
        if layer.config.input_size != (width := last.config.directions * last.config.hidden_size):
            raise ValueError(
                f"Its W takes {layer.config.input_size} features, but it is given {width}. Export it again."
            )
        if not self._same(states.lengths(constants, last), states.lengths(constants, layer)):
            return "they differ in sequence_lens"
        start = stack[0].node.order
        sources = self._graph.upstream(layer.other_inputs, lambda node: node.element_inputs() * (node.order > start))
        if any(self._stack_of.get(node) is self._stack_of[before] for node in sources):
            return "its initial state or another of its inputs comes from that one's results"
        return ""

    def _has_other_readers(self, before: Node, after: Node) -> bool:
        """Whether the model computes anything else from a layer's output, which a stack would hide."""
        pending, seen = [before.outputs[0]], {after}
        while pending:
            if (value := pending.pop()) in self._kept:
                return True
            for reader in value.readers:
                self._budget.visit(len(reader.inputs))
                if reader not in seen and value in reader.element_inputs():
                    if reader.op not in REARRANGING:
                        return True
                    seen.add(reader)
                    pending += reader.outputs
        return False

    def _same(self, first: object, second: object) -> bool:
        """Whether two layers' lengths are equal, or are computed alike from the same values."""
        pending, seen = [(first, second)], set()
        while pending:
            self._budget.visit(1)
            if (pair := pending.pop()) in seen or pair[0] == pair[1]:
                continue
            seen.add(pair)
            a, b = pair
            if not isinstance(a, Value) or not isinstance(b, Value):
                return False
            if a.tensor is not None and b.tensor is not None:
                if not np.array_equal(self._constants.stored(a.tensor), self._constants.stored(b.tensor)):
                    return False
            elif a.producer and b.producer and _signature(a.producer, a) == _signature(b.producer, b):
                pending += zip(a.producer.inputs, b.producer.inputs, strict=True)
            else:
                return False
        return True


def _signature(node: Node, output: Value) -> object:
    """Equal for two outputs that are equal whenever their nodes' inputs are."""
    if node.op.startswith("Random") or node.op in ("Bernoulli", "Multinomial", "Dropout"):
        return output
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return node.op, len(node.inputs), node.outputs.index(output), attributes
