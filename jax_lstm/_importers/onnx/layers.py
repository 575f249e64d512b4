"""One LSTM node: its cell, its weights, and what it is given as initial state and lengths."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import onnx_ir as ir

from jax_lstm._config import LSTMConfig
from jax_lstm._importers.arrays import as_numpy
from jax_lstm._importers.onnx.constants import Constants, TensorType
from jax_lstm._importers.onnx.graph import QUANTIZED_LSTM, Depends, Node, Value
from jax_lstm._importers.onnx.operators import MOVES, Unevaluable
from jax_lstm._importers.onnx.recurrent import is_batch_major, operator_config, operator_layer
from jax_lstm._weights import LayerWeights

_WEIGHTS = {"W": 1, "R": 2, "B": 3, "P": 7}
_LENGTHS = 4
_STATES = {"initial_c": 6, "initial_h": 5}
# DynamicQuantizeLSTM's scale and zero point of W and of R.
_QUANTIZATION = {"W": (8, 9), "R": (10, 11)}
# What stands in for the open time and batch sizes, and for any other, to see how a value depends on them.
# The times are extreme, to show a bound on either side. No state is as large as the longer one.
_TRIAL_SIZES = ((1, 2, 11), (2**24 - 3, 3, 13))
_LARGEST_TRIAL = 2**23
# A config keeps a state as Python floats, and copies them.
BYTES_PER_PYTHON_NUMBER = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: Node
    x: Value
    config: LSTMConfig
    batch_major: bool
    dtype: int

    @classmethod
    def read(cls, name: str, node: Node, constants: Constants) -> Self:
        if (x := node.input(0)) is None or not node.outputs:
            raise ValueError("It has no input X or no output. Export the model again.")
        # The first opset's output_sequence says only whether Y is wanted.
        attributes = {key: attribute.value for key, attribute in node.attributes.items() if key != "output_sequence"}
        shapes, dtype = {}, int(ir.DataType.FLOAT)
        for role, index in _WEIGHTS.items():
            if (value := node.input(index)) is None:
                continue
            # A stack can be listed without its weights if their shapes are known.
            if value.depends < Depends.INPUTS or (type_ := constants.type_of(value)).size is None:
                type_ = TensorType.of(_weight(constants, role, value))
            shape = tuple(map(int, type_.dims or ()))
            quantized = node.op == QUANTIZED_LSTM and role in _QUANTIZATION
            shapes[role] = shape[:1] + shape[:0:-1] if quantized else shape
            dtype = dtype if quantized else type_.dtype
        return cls(name, node, x, operator_config(shapes, attributes), is_batch_major(attributes), dtype)

    @property
    def other_inputs(self) -> list[Value]:
        return [value for value in self.node.inputs[1:] if value]

    def time_and_batch(self, constants: Constants) -> tuple[int | str, int | str]:
        y = constants.type_of(self.node.outputs[0]).dims or ()
        return (y[1], y[0]) if self.batch_major else (y[0], y[2])

    def weights(self, constants: Constants) -> LayerWeights:
        arrays = {}
        for role, index in _WEIGHTS.items():
            if value := self.node.input(index):
                array = _weight(constants, role, value)
                constants.budget.allocate(array.size * max(4, array.itemsize), f"Its {role}")
                quantized = self.node.op == QUANTIZED_LSTM and role in _QUANTIZATION
                arrays[role] = self._dequantize(constants, role, array) if quantized else as_numpy(role, array)
        return operator_layer(arrays)

    def states(self, constants: Constants) -> list[np.ndarray | Value]:
        """`c` and `h`: `[directions, rows, hidden]` if the file fixes it, with one row if all are equal."""
        return [self._state(constants, role, self.node.input(index)) for role, index in _STATES.items()]

    def lengths(self, constants: Constants) -> tuple[int, ...] | Value | None:
        """The sequence lengths: None if every row is whole, numbers if the file fixes them, or else their source."""
        value = self.node.input(_LENGTHS)
        if value is None:
            return None
        if trials := self._trials(constants, value):
            if all((lengths == time).all() for (time, _), lengths in trials):
                return None
            if not value.depends:
                constants.budget.allocate(trials[0][1].size * BYTES_PER_PYTHON_NUMBER, "Its sequence_lens")
                return tuple(trials[0][1].ravel().tolist())
        return value

    def _dequantize(self, constants: Constants, role: str, array: np.ndarray) -> np.ndarray:
        """From `[directions, features, gates]`, with a scale for each direction or for each of its gate rows."""
        parts = []
        for part, index in zip(("scale", "zero point"), _QUANTIZATION[role], strict=True):
            value = self.node.input(index)
            factor = _weight(constants, f"{role}'s {part}", value) if value else np.empty(0)
            if factor.shape not in (shapes := [array.shape[:1], array.shape[::2]]):
                raise ValueError(f"{role}'s {part} must have one of the shapes {shapes}, got {factor.shape}.")
            parts.append(factor.astype(np.float32).reshape(len(array), -1, 1))
        scale, zero_point = parts
        return (array.swapaxes(1, 2).astype(np.float32) - zero_point) * scale

    def _state(self, constants: Constants, role: str, value: Value | None) -> np.ndarray | Value:
        directions, hidden = self.config.directions, self.config.hidden_size
        if value is None or _is_zeros(constants, value):
            return np.zeros((directions, 1, hidden), np.float32)
        states = []
        for _, state in self._trials(constants, value):
            state = as_numpy(role, state.swapaxes(0, 1) if self.batch_major and state.ndim == 3 else state)
            if state.ndim != 3 or state.shape[::2] != (directions, hidden) or not state.size:
                if value.depends:
                    return value
                raise ValueError(
                    f"{role} has the shape {state.shape}, but hidden_size={hidden} and {directions} direction(s) "
                    f"need [{directions}, batch, {hidden}]. Correct the attributes or the state."
                )
            states.append(state[:, :1] if (state == state[:, :1]).all() else state)
        if not states or not np.array_equal(states[0], states[-1], equal_nan=True):
            return value
        return states[0]

    def _trials(self, constants: Constants, value: Value) -> list[tuple[tuple[int, int], np.ndarray]]:
        """A value at two different times and batches, as far as the file leaves them open. Empty if it has none."""
        if value.depends == Depends.INPUTS:
            return []
        trials = []
        time, batch = self.time_and_batch(constants)
        for trial_time, trial_batch, other in _TRIAL_SIZES:
            names = {time: trial_time, batch: trial_batch}

            def size(dim: int | str, names: dict[int | str, int] = names, other: int = other) -> int:
                return dim if isinstance(dim, int) else names.get(dim, other)

            def sizes(measured: Value, size: Callable[[int | str], int] = size) -> Sequence[int]:
                dims = constants.type_of(measured).dims
                return [size(dim) for dim in (("",) * 3 if dims is None else dims)]

            try:
                trials.append(((size(time), size(batch)), constants.evaluate(value, sizes, _LARGEST_TRIAL)))
            except Unevaluable:
                return []
        return trials


def _weight(constants: Constants, role: str, value: Value) -> np.ndarray:
    if value.depends == Depends.INPUTS:
        raise ValueError(
            f"Its {role} ({value.name!r}) is a graph input or is computed from one, so the file does not hold it. "
            "Export the model with its parameters (export_params=True in PyTorch), or pass the arrays to onnx_lstm."
        )
    try:
        return constants.evaluate(value)
    except Unevaluable as error:
        raise ValueError(
            f"Its {role} comes from {error}. Fold the model's constants first, as onnxruntime's optimizer does."
        ) from error


def _is_zeros(constants: Constants, value: Value) -> bool:
    """Whether a value only copies or sums zeros, whatever its shape. Exporters build the default state so."""

    def sources(node: Node) -> list[Value | None]:
        if node.op == "If":
            return node.inputs[1:]
        return node.inputs if node.op == "Concat" else node.inputs[:1] if node.op in (*MOVES, "ReduceSum") else []

    values = [value, *(source for node in constants.graph.upstream([value], sources) for source in sources(node))]
    for origin in values:
        node = origin and origin.producer
        if node and node.op == "ConstantOfShape":
            if "value" in node.attributes and constants.stored(node.attribute("value")).any():
                return False
        elif not (node and sources(node)) and (
            not origin or origin.tensor is None or constants.stored(origin.tensor).any()
        ):
            return False
    return True
