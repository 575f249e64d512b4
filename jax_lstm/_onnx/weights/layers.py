"""One LSTM or GRU node: its cell and its weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from jax_lstm._core.config import Config
from jax_lstm._core.weights import LayerWeights
from jax_lstm._importers.arrays import as_numpy
from jax_lstm._onnx.graph.constants import Constants, TensorType, Unevaluable
from jax_lstm._onnx.graph.nodes import CELLS, QUANTIZED_LSTM, Depends, Node, Value
from jax_lstm._onnx.recurrent import (
    OPERATORS,
    WEIGHTS,
    Cell,
    is_batch_major,
    operator_config,
    operator_layer,
)

# DynamicQuantizeLSTM's inputs for the scale and the zero point of W and of R.
QUANTIZATION = {"W": (8, 9), "R": (10, 11)}
DEQUANTIZED = (
    "is a DynamicQuantizeLSTM. Its weights are dequantized, so the result is the float model's: "
    "onnxruntime also quantizes the activations, and differs by that error."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: Node
    x: Value
    config: Config
    batch_major: bool
    dtype: int

    @classmethod
    def read(cls, name: str, node: Node, constants: Constants) -> Self:
        if (x := node.input(0)) is None or not node.outputs:
            raise ValueError("It has no input X or no output. Export the model again.")
        shapes, dtype = {}, int(ir.DataType.FLOAT)
        for role, value in weight_inputs(node).items():
            # A stack can be listed without its weights if their shapes are known.
            if value.depends < Depends.INPUTS or (type_ := constants.type_of(value)).size is None:
                type_ = TensorType.of(_weight(constants, node, role, value))
            shape = tuple(map(int, type_.dims or ()))
            quantized = node.op == QUANTIZED_LSTM and role in QUANTIZATION
            shapes[role] = shape[:1] + shape[:0:-1] if quantized else shape
            dtype = dtype if quantized else type_.dtype
        attributes = attributes_of(node)
        layer = cls(
            name, node, x, operator_config(cell_of(node), shapes, attributes), is_batch_major(attributes), dtype
        )
        layer._check_sizes(constants)
        return layer

    @property
    def other_inputs(self) -> list[Value]:
        return [value for value in self.node.inputs[1:] if value]

    def input(self, role: str) -> Value | None:
        return self.node.input(cell_of(self.node).inputs.index(role))

    def time_and_batch(self, constants: Constants) -> tuple[int | str, int | str]:
        y = constants.type_of(self.node.outputs[0]).dims or ()
        return (y[1], y[0]) if self.batch_major else (y[0], y[2])

    def weights(self, constants: Constants) -> LayerWeights:
        arrays = {}
        for role, value in weight_inputs(self.node).items():
            array = _weight(constants, self.node, role, value)
            constants.budget.allocate(array.size * max(4, array.itemsize), f"Its {role}")
            if self.node.op == QUANTIZED_LSTM and role in QUANTIZATION:
                factors = map(self.node.input, QUANTIZATION[role])
                array = dequantize(role, array, *(v and _weight(constants, self.node, role, v) for v in factors))
            arrays[role] = as_numpy(role, array)
        return operator_layer(cell_of(self.node), arrays)

    def check_shape(self, role: str, shape: Sequence[int | str], batch: int | str = "batch") -> None:
        """Raises if an input other than a weight does not fit the weights and the batch. A name fits any size."""
        config = self.config
        first, second, width = (
            ("time", batch, config.input_size) if role == "X" else (config.directions, batch, config.hidden_size)
        )
        expected = (
            [batch]
            if role == "sequence_lens"
            else [second, first, width]
            if self.batch_major
            else [first, second, width]
        )
        pairs = [pair for pair in zip(shape, expected, strict=False) if not any(isinstance(size, str) for size in pair)]
        if len(shape) != len(expected) or any(size != wanted for size, wanted in pairs):
            projected = role == "initial_c" and len(shape) == 3 and shape[2] != config.hidden_size
            raise ValueError(
                f"{role} has the shape {_text(shape)}, but the node's weights and its other inputs need "
                f"{_text(expected)}. "
                + (
                    "PyTorch's exporter writes such a node for proj_size, without the projection: use from_torch."
                    if projected
                    else "Export the model again."
                )
            )

    def _check_sizes(self, constants: Constants) -> None:
        """Checks what the file says of the other inputs' shapes."""
        batch: int | str = "batch"
        for role in ("X", "sequence_lens", *cell_of(self.node).states):
            dims = constants.type_of(value).dims if (value := self.input(role)) else None
            # An exporter may keep a branch for inputs of another rank, which can never run.
            if dims is not None and (len(dims) == (1 if role == "sequence_lens" else 3) or not self.node.scope.block):
                self.check_shape(role, dims, batch)
                batch = batch if isinstance(batch, int) else dims[0 if self.batch_major or len(dims) == 1 else 1]


def cell_of(node: Node) -> Cell:
    return OPERATORS[CELLS[node.op]]


def attributes_of(node: Node) -> dict[str, Any]:
    # The first opset's output_sequence says only whether Y is wanted.
    return {name: attribute.value for name, attribute in node.attributes.items() if name != "output_sequence"}


def weight_inputs(node: Node) -> dict[str, Value]:
    inputs = zip(cell_of(node).inputs, node.inputs, strict=False)
    return {role: value for role, value in inputs if value and role in WEIGHTS}


def dequantize(role: str, array: Any, scale: Any, zero_point: Any) -> Any:
    """From `[directions, features, gates]`, with a scale for each direction or for each of its gate rows."""
    for part, factor in (("scale", scale), ("zero point", zero_point)):
        if np.shape(factor) not in (shapes := [array.shape[:1], array.shape[::2]]):
            raise ValueError(f"{role}'s {part} must have one of the shapes {shapes}, got {np.shape(factor)}.")
    scale, zero_point = (factor.astype(np.float32).reshape(len(array), -1, 1) for factor in (scale, zero_point))
    return (array.swapaxes(1, 2).astype(np.float32) - zero_point) * scale


@contextlib.contextmanager
def naming(node: Node, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read the {CELLS[node.op].upper()} node {name!r}. {error}") from error


def _text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def _weight(constants: Constants, node: Node, role: str, value: Value) -> np.ndarray:
    if value.depends == Depends.INPUTS:
        raise ValueError(
            f"Its {role} ({value.name!r}) is a graph input or is computed from one, so the file does not hold it. "
            "Export the model with its parameters (export_params=True in PyTorch), or pass the arrays to "
            f"onnx_{CELLS[node.op]}."
        )
    try:
        return constants.evaluate(value)
    except Unevaluable as error:
        raise ValueError(
            f"Its {role} comes from {error}. Fold the model's constants first, as onnxruntime's optimizer does."
        ) from error
