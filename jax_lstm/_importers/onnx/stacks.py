"""A model's LSTM nodes, grouped into stacks by their data flow."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_lstm._importers.arrays import as_weights
from jax_lstm._importers.onnx.constants import Constants
from jax_lstm._importers.onnx.files import ModelFile
from jax_lstm._importers.onnx.graph import LSTM_OPERATORS, QUANTIZED_LSTM, Depends, Graph, Node, Value
from jax_lstm._importers.onnx.layers import BYTES_PER_PYTHON_NUMBER, Layer
from jax_lstm._importers.onnx.limits import Budget
from jax_lstm._importers.onnx.listing import OnnxSource, OnnxStack
from jax_lstm._importers.onnx.rearrangement import REARRANGING, data_inputs, why_not_rearranged
from jax_lstm._weights import LSTMWeights

_SHARED = ("hidden_size", "direction", "peepholes", "activations", "clip", "input_forget")
_UNDECOMPOSE = "Use an export that keeps the LSTM operator, or read the original model with from_torch or from_keras."
# From _warn up to the code that called load_onnx.
_CALLER = 5


@dataclasses.dataclass
class _Stack:
    layers: list[Layer]
    boundary: str


def describe_all(source: OnnxSource) -> list[OnnxStack]:
    model = _Model(source)
    return [model.describe(stack) for stack in model.stacks]


def load(source: OnnxSource, node: str | None) -> LSTMWeights:
    model = _Model(source)
    return model.weights(model.select(node))


class _Model:
    def __init__(self, source: OnnxSource) -> None:
        self._budget = Budget()
        self._file = ModelFile(source, self._budget)
        self._graph = Graph(self._file.model, self._budget)
        self._constants = Constants(self._graph, self._file, self._budget)
        self.stacks: list[_Stack] = []
        self._stack_of: dict[Node, _Stack] = {}
        nodes = [node for node in self._graph.nodes if node.op in LSTM_OPERATORS]
        for node, name in zip(nodes, _unique([node.name for node in nodes]), strict=True):
            self._budget.operate()
            with _naming(name):
                self._add(Layer.read(name, node, self._constants))

    def describe(self, stack: _Stack) -> OnnxStack:
        first = stack.layers[0]
        with _naming(first.name):
            carry = any(isinstance(state, Value) for layer in stack.layers for state in layer.states(self._constants))
            lengths = first.lengths(self._constants) is not None
        return OnnxStack(
            node=first.name,
            input_size=first.config.input_size,
            hidden_size=first.config.hidden_size,
            num_layers=len(stack.layers),
            direction=first.config.direction,
            location=" > ".join(first.node.scope.location),
            runtime_inputs=("initial_carry",) * carry + ("seq_lengths",) * lengths,
            boundary=stack.boundary,
        )

    def select(self, node: str | None) -> _Stack:
        if not self.stacks:
            raise ValueError(f"{self._file.name} has no LSTM node. {_instead_of_lstm(self._graph.nodes)}")
        for stack in self.stacks:
            if node == stack.layers[0].name or (node is None and len(self.stacks) == 1):
                return stack
        problem = (
            f"has {len(self.stacks)} LSTM stacks" if node is None else f"has no LSTM stack that begins at {node!r}"
        )
        listing = "".join(f"\n  {self.describe(stack)}" for stack in self.stacks)
        raise ValueError(f"{self._file.name} {problem}. Pass one of these names as node:{listing}")

    def weights(self, stack: _Stack) -> LSTMWeights:
        first = stack.layers[0]
        layers, states = [], []
        for layer in stack.layers:
            with _naming(layer.name):
                layers.append(layer.weights(self._constants))
                states.append(layer.states(self._constants))
        if any(layer.node.op == QUANTIZED_LSTM for layer in stack.layers):
            _warn(
                f"{first.name!r} is a DynamicQuantizeLSTM. Its weights are dequantized, so the result is the float "
                "model's: onnxruntime also quantizes the activations, and differs by that error."
            )
        if _resembles_cell(_in_loops(self._graph.nodes)):
            _warn(f"A loop in the model looks like a further, decomposed LSTM, which is not loaded. {_UNDECOMPOSE}")
        lengths = first.lengths(self._constants)
        if isinstance(lengths, tuple):
            _warn(
                f"The model fixes {first.name!r}'s sequence_lens: pass seq_lengths={list(lengths)} to get its result."
            )
        for value in (lengths, *(state for pair in states for state in pair)):
            if isinstance(value, Value) and value.depends < Depends.INPUTS:
                argument = "seq_lengths" if value is lengths else "initial_carry"
                _warn(f"The model computes {value.name!r} in a way that weights cannot hold: pass it in {argument}.")
        c, h = (self._default_state(first, column) for column in zip(*states, strict=True))
        return as_weights(layers, dataclasses.replace(first.config, num_layers=len(layers), initial_carry=(c, h)))

    def _default_state(self, first: Layer, states: Sequence[np.ndarray | Value]) -> Any:
        """The layers' `c` or `h` as one array, with zeros where the model supplies it at run time."""
        zeros = np.zeros((first.config.directions, 1, first.config.hidden_size))
        arrays = [zeros if isinstance(state, Value) else state for state in states]
        if len(rows := {array.shape[1] for array in arrays} - {1}) > 1:
            raise ValueError(f"The layers from {first.name!r} have states for the batches {rows}. Export it again.")
        self._budget.allocate(len(arrays) * max(array.size for array in arrays) * BYTES_PER_PYTHON_NUMBER, "A state")
        return np.concatenate(np.broadcast_arrays(*arrays))

    def _add(self, layer: Layer) -> None:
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
        self.stacks.append(_Stack([layer], reason))
        self._stack_of[layer.node] = self.stacks[-1]

    def _why_not_stacked(self, stack: list[Layer], before: Node, feeding: list[Node], layer: Layer) -> str:
        last, constants = stack[-1], self._constants
        between = [node for node in feeding if node is not before]
        if before is not last.node or self._has_other_readers(before, layer.node):
            return "other nodes read that one's output too"
        if layer.node.scope.block is not before.scope.block:
            return "they are in different branches or loop bodies"
        if differing := [name for name in _SHARED if getattr(layer.config, name) != getattr(last.config, name)]:
            return f"they differ in {' and '.join(differing)}"
        if reason := why_not_rearranged(constants, stack, between, layer):
            return reason
        if layer.config.input_size != (width := last.config.directions * last.config.hidden_size):
            raise ValueError(
                f"Its W takes {layer.config.input_size} features, but it is given {width}. Export it again."
            )
        if not self._same(last.lengths(constants), layer.lengths(constants)):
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
            value = pending.pop()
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


def _unique(names: Sequence[str]) -> list[str]:
    """The second node of a name becomes `name#2`, and so on."""
    taken, counts, unique = set(names), collections.Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}#{counts[name]}" in taken:
            counts[name] += 1
        unique.append(f"{name}#{counts[name]}" if counts[name] > 1 else name)
    return unique


def _instead_of_lstm(nodes: Sequence[Node]) -> str:
    operators = sorted({node.op for node in nodes})
    if others := [op for op in operators if op in ("GRU", "RNN") or ("." in op and "lstm" in op.lower())]:
        return f"Its recurrent layers are {' and '.join(others)} nodes, which need another library."
    if _resembles_cell(nodes) or any(node.op in ("MatMul", "Gemm") for node in _in_loops(nodes)):
        return (
            f"It has the arithmetic of a recurrent cell, so its exporter probably decomposed the LSTM. {_UNDECOMPOSE}"
        )
    return "Check that it is the right file: a model may come in several parts."


def _resembles_cell(nodes: Sequence[Node]) -> bool:
    counts = collections.Counter(node.op for node in nodes)
    return (
        counts["Sigmoid"] + counts["HardSigmoid"] + counts["Clip"] >= 1 and counts["Tanh"] >= 2 and counts["Mul"] >= 3
    )


def _in_loops(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if any(place.startswith("body of") for place in node.scope.location)]


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read the LSTM node {name!r}. {error}") from error


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=_CALLER)
