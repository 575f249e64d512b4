"""The evaluators of recurrent nodes. The first LSTM or GRU node of a stack runs all of it."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_lstm._compiler.functions import fuse_loops
from jax_lstm._core.arguments import Implementation
from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.nodes import CELLS, QUANTIZED_LSTM, Node, Value
from jax_lstm._onnx.operators.operation import Operation
from jax_lstm._onnx.operators.registry import Tensor
from jax_lstm._onnx.operators.rounding import with_float64
from jax_lstm._onnx.recurrent import WEIGHTS, as_output, is_batch_major, operator_config, run_stack
from jax_lstm._onnx.runtime.frame import Evaluator, Frame
from jax_lstm._onnx.weights.layers import (
    QUANTIZATION,
    Layer,
    attributes_of,
    cell_of,
    dequantize,
    naming,
    weight_inputs,
)
from jax_lstm._onnx.weights.stacks import Stacks
from jax_lstm._onnx.weights.states import is_zeros


def recurrent_evaluators(
    constants: Constants, nodes: Sequence[Node], known: Collection[Value], implementation: Implementation
) -> dict[Node, Evaluator]:
    """A node whose weights are not `known` from the file runs alone."""
    stacks = {cell: Stacks(constants, kept=constants.graph.main.outputs) for cell in CELLS.values()}
    groups = []
    for node in nodes:
        if all(value in known for value in weight_inputs(node).values()):
            with naming(node, node.name):
                stacks[CELLS[node.op]].add(Layer.read(node.name, node, constants))
        else:
            groups.append([node])
    groups += [[layer.node for layer in stack.layers] for found in stacks.values() for stack in found.found]

    evaluators: dict[Node, Evaluator] = {}
    for group in groups:
        zeros = frozenset(value for node in group for value in state_inputs(node) if is_zeros(constants, value))
        evaluators[group[0]] = _StackEvaluator(group, zeros, implementation)
        evaluators |= dict.fromkeys(group[1:], _UpperLayerEvaluator(group[0].outputs[:1]))
    return evaluators


def on_kernels(rnn: Operation, implementation: Implementation) -> Operation:
    """A plain RNN, with its `lax.scan` fused."""

    @functools.wraps(rnn.operator.function)
    def function(*inputs: Any, **attributes: Any) -> Any:
        return fuse_loops(lambda: rnn.operator.function(*inputs, **attributes), implementation)

    return dataclasses.replace(rnn, operator=dataclasses.replace(rnn.operator, function=function))


def state_inputs(node: Node) -> list[Value]:
    cell = cell_of(node)
    return [value for role, value in zip(cell.inputs, node.inputs, strict=False) if value and role in cell.states]


@dataclasses.dataclass(frozen=True)
class _UpperLayerEvaluator:
    needs: Sequence[Value | None]

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        return ()


@dataclasses.dataclass(frozen=True)
class _StackEvaluator:
    nodes: Sequence[Node]
    zeros: frozenset[Value]
    implementation: Implementation

    @property
    def needs(self) -> Sequence[Value | None]:
        return self.nodes[0].inputs

    def run(self, frame: Frame) -> Iterator[tuple[Value, Tensor]]:
        first, x = self.nodes[0], frame[self.nodes[0].inputs[0]]
        layouts = [is_batch_major(attributes_of(node)) for node in self.nodes]
        if x.ndim != 3:
            raise ValueError("X must have three axes")
        time, batch = x.shape[1::-1] if layouts[0] else x.shape[:2]

        # The inputs of the upper layers may take their sizes, and nothing else, from the results of the lower ones.
        sizes, inputs, configs = frame.child(), [], []
        for node, batch_major in zip(self.nodes, layouts, strict=True):
            inputs.append(arrays := self._inputs(node, sizes, time, batch))
            shapes = {role: arrays[role].shape for role in WEIGHTS if role in arrays}
            configs.append(config := operator_config(cell_of(node), shapes, attributes_of(node)))
            d, hidden = config.directions, config.hidden_size
            whole = (batch, time, d, hidden) if batch_major else (time, d, batch, hidden)
            state = (batch, d, hidden) if batch_major else (d, batch, hidden)
            zero = np.zeros((), x.dtype)
            sizes.values.update(
                zip(node.outputs, (np.broadcast_to(zero, s) for s in (whole, state, state)), strict=False)
            )

        # An exporter that puts time first for ONNX's sake is undone, so that XLA cancels the transposes.
        swap = not layouts[0] and _puts_batch_second(first.inputs[0])

        def run(operands: tuple[Tensor, list[dict[str, Any]]]) -> tuple[Tensor, list[list[Tensor]]]:
            x, nodes = operands[0], list(zip(operands[1], layouts, strict=True))
            x, batch_major = x.swapaxes(0, 1) if swap else x, swap or layouts[0]
            y, finals = run_stack(configs[0], nodes, x, batch_major, None, self.implementation)
            return as_output(configs[0], y, batch_major, layouts[-1]), finals

        y, finals = with_float64(run, (x, inputs))
        outputs = [*(sizes[node.outputs[0]] for node in self.nodes[:-1]), y]
        for node, output, states in zip(self.nodes, outputs, finals, strict=True):
            yield from zip(node.outputs, [output, *states], strict=False)

    def _inputs(self, node: Node, frame: Frame, time: int, batch: int) -> dict[str, Any]:
        """A node's inputs other than X, without those that say only what is the default."""
        operands = [None, *frame.evaluate(node.inputs[1:]), *[None] * 12]
        named = zip(cell_of(node).inputs, node.inputs, operands, strict=False)
        arrays = {role: x for role, value, x in named if x is not None and value not in self.zeros - frame.changed}
        if node.op == QUANTIZED_LSTM:
            for role, (scale, zero_point) in QUANTIZATION.items():
                arrays[role] = dequantize(role, arrays[role], operands[scale], operands[zero_point])
        lengths = arrays.get("sequence_lens")
        if isinstance(lengths, np.ndarray) and lengths.tolist() == [time] * batch:
            del arrays["sequence_lens"]
        return arrays


def _puts_batch_second(x: Value | None) -> bool:
    node = x.producer if x else None
    return node is not None and node.op == "Transpose" and list(node.attribute("perm", ()))[1:2] == [0]
