"""A model's stacks of one cell, as `list_onnx` describes them and `load_onnx` returns them."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_lstm._core.weights import Weights
from jax_lstm._importers.arrays import as_weights
from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.nodes import CELLS, QUANTIZED_LSTM, Node, Value, unique_names
from jax_lstm._onnx.listing import OnnxSource, OnnxStack
from jax_lstm._onnx.recurrent import OPERATORS
from jax_lstm._onnx.weights import states
from jax_lstm._onnx.weights.layers import DEQUANTIZED, Layer, naming
from jax_lstm._onnx.weights.stacks import Stack, Stacks

_DECOMPOSED = (
    "load_onnx_model runs the whole model, such a cell as plain JAX. For the kernels, use an export that keeps the "
    "operator, or read the original model with from_torch or from_keras."
)
# From _warn up to the code that called load_onnx.
_CALLER = 4


class Layers:
    def __init__(self, source: OnnxSource, cell: str) -> None:
        if cell not in OPERATORS:
            raise ValueError(f"cell must be one of {list(OPERATORS)}, got {cell!r}.")
        self._operator = cell.upper()
        self._constants = Constants(source)
        self._nodes = self._constants.graph.nodes
        stacks, nodes = Stacks(self._constants), [node for node in self._nodes if CELLS.get(node.op) == cell]
        for node, name in zip(nodes, unique_names([node.name for node in nodes]), strict=True):
            self._constants.budget.operate()
            with naming(node, name):
                stacks.add(Layer.read(name, node, self._constants))
        self.stacks = stacks.found

    def describe(self, stack: Stack) -> OnnxStack:
        first = stack.layers[0]
        carry = any(isinstance(state, Value) for layer in stack.layers for state in self._states(layer))
        lengths = self._lengths(first)
        return OnnxStack(
            node=first.name,
            input_size=first.config.input_size,
            hidden_size=first.config.hidden_size,
            num_layers=len(stack.layers),
            direction=first.config.direction,
            location=" > ".join(first.node.scope.location),
            runtime_inputs=("initial_carry",) * carry + ("seq_lengths",) * (lengths is not None),
            boundary=stack.boundary,
            seq_lengths=lengths if isinstance(lengths, tuple) else None,
        )

    def select(self, node: str | None) -> Stack:
        file, operator = self._constants.file.name, self._operator
        if not self.stacks:
            raise ValueError(f"{file} has no {operator} node. {self._instead()}")
        for stack in self.stacks:
            if node == stack.layers[0].name or (node is None and len(self.stacks) == 1):
                return stack
        problem = (
            f"{len(self.stacks)} {operator} stacks" if node is None else f"no {operator} stack that begins at {node!r}"
        )
        listing = "".join(f"\n  {self.describe(stack)}" for stack in self.stacks)
        raise ValueError(f"{file} has {problem}. Pass one of these names as node:{listing}")

    def weights(self, stack: Stack) -> Weights:
        first, constants = stack.layers[0], self._constants
        layers, initial = [], []
        for layer in stack.layers:
            with naming(layer.node, layer.name):
                layers.append(layer.weights(constants))
            initial.append(self._states(layer))
        if any(layer.node.op == QUANTIZED_LSTM for layer in stack.layers):
            _warn(f"{first.name!r} {DEQUANTIZED}")
        if _resembles_cell(_in_loops(self._nodes)):
            _warn(
                f"A loop in the model looks like a further, decomposed {self._operator}, which is not loaded. "
                f"{_DECOMPOSED}"
            )
        carry = first.config.to_carry([self._default_state(first, column) for column in zip(*initial, strict=True)])
        required = self._required_inputs(first, [state for row in initial for state in row])
        config = dataclasses.replace(
            first.config, num_layers=len(layers), initial_carry=carry, required_inputs=required
        )
        return as_weights(layers, config)

    def _required_inputs(self, first: Layer, initial: Sequence[np.ndarray | Value]) -> tuple[str, ...]:
        """The arguments that the model computes or fixes, and that a config cannot hold."""

        def is_required(source: object) -> bool:
            if isinstance(source, Value):
                return not states.is_the_callers(self._constants, source, first.x)
            return isinstance(source, tuple)

        carry = any(map(is_required, initial))
        return ("initial_carry",) * carry + ("seq_lengths",) * is_required(self._lengths(first))

    def _lengths(self, layer: Layer) -> tuple[int, ...] | Value | None:
        with naming(layer.node, layer.name):
            return states.lengths(self._constants, layer)

    def _states(self, layer: Layer) -> list[np.ndarray | Value]:
        with naming(layer.node, layer.name):
            return states.initial_states(self._constants, layer)

    def _default_state(self, first: Layer, layers: Sequence[np.ndarray | Value]) -> Any:
        """One state of all the layers as one array, with zeros where the model supplies it at run time."""
        zeros = np.zeros((first.config.directions, 1, first.config.hidden_size))
        arrays = [zeros if isinstance(state, Value) else state for state in layers]
        if len(rows := {array.shape[1] for array in arrays} - {1}) > 1:
            raise ValueError(f"The layers from {first.name!r} have states for the batches {rows}. Export it again.")
        numbers = len(arrays) * max(array.size for array in arrays)
        self._constants.budget.allocate(numbers * states.BYTES_PER_PYTHON_NUMBER, "A state")
        return np.concatenate(np.broadcast_arrays(*arrays))

    def _instead(self) -> str:
        """What a model without our cell has in its place."""
        operators = sorted({node.op for node in self._nodes})
        if cell := next((CELLS[op] for op in operators if op in CELLS), None):
            return (
                f'Its recurrent layers are {cell.upper()} nodes: pass cell="{cell}", or use the module {cell.upper()}.'
            )
        if others := [op for op in operators if op == "RNN" or ("." in op and "lstm" in op.lower())]:
            return f"Its recurrent layers are {' and '.join(others)} nodes. Try the whole model, with load_onnx_model."
        if _resembles_cell(self._nodes) or any(node.op in ("MatMul", "Gemm") for node in _in_loops(self._nodes)):
            return (
                "It has the arithmetic of a recurrent cell, so its exporter probably decomposed the "
                f"{self._operator}. {_DECOMPOSED}"
            )
        return "Check that it is the right file: a model may come in several parts."


def _resembles_cell(nodes: Sequence[Node]) -> bool:
    """An LSTM's step has two tanh and three products. A GRU's has one tanh, two products and a difference."""
    counts = collections.Counter(node.op for node in nodes)
    gated = counts["Sigmoid"] + counts["HardSigmoid"] + counts["Clip"] >= 1
    is_gru = counts["Tanh"] >= 1 and counts["Mul"] >= 2 and counts["Sub"] >= 1
    return gated and (is_gru or (counts["Tanh"] >= 2 and counts["Mul"] >= 3))


def _in_loops(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if any(place.startswith("body of") for place in node.scope.location)]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=_CALLER)
