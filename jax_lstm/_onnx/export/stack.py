"""A stack as a model of ONNX's LSTM or GRU nodes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from jax_lstm._core.activations import Activation
from jax_lstm._core.config import Config
from jax_lstm._core.weights import LayerWeights, Weights, check_weights, state_dtype
from jax_lstm._onnx.recurrent import OPERATORS

_OPSET = 17
_FUNCTIONS = "Sigmoid Tanh Relu Softsign Softplus Elu LeakyRelu ThresholdedRelu Affine ScaledTanh HardSigmoid"
_SPELLINGS = {name.lower(): name for name in _FUNCTIONS.split()}
# The functions with constants on whose defaults all runtimes agree.
_AGREED = tuple(map(Activation, ("elu", "leakyrelu", "hardsigmoid")))
# Where ONNX's peepholes (i, o, f) are among ours (i, f, o).
_PEEPHOLES = (0, 2, 1)


class _Graph:
    """Nodes and initializers in the making. A value is its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def constant(self, name: str, array: np.ndarray) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def add(self, op: str, name: str, *inputs: str | list[int], **attributes: Any) -> str:
        """A node with one output. A list is an int64 operand."""
        names = [
            value if isinstance(value, str) else self.constant(f"{name}/{index}", np.array(value, np.int64))
            for index, value in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name


def stack_model(weights: Weights, state: bool, lengths: bool) -> onnx.ModelProto:
    _check(weights, state, lengths)
    config, graph = weights.config, _Graph()
    dtype = state_dtype(*(array.dtype for array in jax.tree.leaves(weights)))

    # onnxruntime runs these nodes only with time first.
    y = "x" if config.time_major else graph.add("Transpose", "time_first", "x", perm=[1, 0, 2])
    finals = []
    for index, layer in enumerate(weights.layers):
        name = f"{config.cell}_{index}"
        arrays = _operator_arrays(config, jax.tree.map(lambda array: np.asarray(array, dtype), layer))
        inputs = {role: graph.constant(f"{name}/{role}", array) for role, array in arrays.items()}
        inputs |= {"X": y, "sequence_lens": "seq_lengths" if lengths else ""}
        inputs |= _initial_states(graph, config, index, state, dtype)
        finals.append({kind: f"{name}/Y_{kind}" for kind in config.state_names[::-1] if state})
        operands = [inputs.get(role, "") for role in OPERATORS[config.cell].inputs]
        while not operands[-1]:
            operands.pop()
        outputs = [f"{name}/Y", *finals[-1].values()]
        graph.nodes.append(helper.make_node(config.cell.upper(), operands, outputs, name, **_attributes(config)))
        y = graph.add("Transpose", f"{name}/directions_last", outputs[0], perm=[0, 2, 1, 3])
        y = graph.add("Reshape", f"{name}/y", y, [0, 0, config.output_size])

    if not config.keep_order and lengths:
        wide = graph.add("Cast", "int64_lengths", "seq_lengths", to=onnx.TensorProto.INT64)
        y = graph.add("ReverseSequence", "last_step_first", y, wide, time_axis=0, batch_axis=1)
    elif not config.keep_order:
        y = graph.add("Slice", "last_step_first", y, [-1], [np.iinfo(np.int64).min], [0], [-1])
    if config.time_major:
        graph.add("Identity", "y", y)
    else:
        graph.add("Transpose", "y", y, perm=[1, 0, 2])
    if state:
        _add_final_states(graph, config, finals, lengths)

    interface = _interface(config, dtype, state, lengths)
    proto = helper.make_graph(graph.nodes, config.cell, *interface, graph.initializers)
    return helper.make_model_gen_version(
        proto, opset_imports=[helper.make_opsetid("", _OPSET)], producer_name="jax-lstm"
    )


def _check(weights: Weights, state: bool, lengths: bool) -> None:
    check_weights(weights)
    if any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(weights)):
        raise TypeError("to_onnx needs the weights' values. Call it outside jit, grad and vmap.")
    if weights.layers[0].proj is not None:
        raise ValueError("ONNX's LSTM has no projection, so it cannot hold weights with a proj_size. Use to_torch.")
    for name, value, argument in (("state", state, "initial_carry"), ("lengths", lengths, "seq_lengths")):
        if not isinstance(value, bool | np.bool):
            raise TypeError(f"{name} must be True or False: it adds an input, which takes the values at run time.")
        if argument in weights.config.required_inputs and not value:
            raise ValueError(f"These weights need {argument} in every call. Pass {name}=True to make it an input.")


def _operator_arrays(config: Config, layer: LayerWeights) -> dict[str, np.ndarray]:
    """ONNX's W, R, B and P. Our bias is the sum of its two, so the recurrent one is zero but for a GRU's `b_hn`."""

    def reorder(array: Any, order: Any = None) -> np.ndarray:
        order = np.argsort(OPERATORS[config.cell].gates) if order is None else order
        blocks = np.split(array, len(order), axis=1)
        return np.concatenate([blocks[index] for index in order], axis=1)

    recurrent = np.zeros_like(layer.b)
    if layer.b_hn is not None:
        recurrent[:, -config.hidden_size :] = layer.b_hn
    arrays = {"W": reorder(layer.w), "R": reorder(layer.r), "B": np.hstack([reorder(layer.b), reorder(recurrent)])}
    return arrays | ({} if layer.p is None else {"P": reorder(layer.p, _PEEPHOLES)})


def _attributes(config: Config) -> dict[str, Any]:
    """`None` leaves an attribute out."""
    flag, field = OPERATORS[config.cell].flag
    functions = [function for direction in config.activations or () for function in direction]
    attributes: dict[str, Any] = {"hidden_size": config.hidden_size, "direction": config.direction, "clip": config.clip}
    attributes |= {flag: int(getattr(config, field)), "activations": [_SPELLINGS[f.name] for f in functions] or None}
    # An attribute is float32, so a default such as 0.2 reads back exactly only if it is left out.
    if any(function.alpha is not None and function not in _AGREED for function in functions):
        attributes["activation_alpha"] = [f.alpha for f in functions if f.alpha is not None]
        attributes["activation_beta"] = [f.beta for f in functions if f.beta is not None] or None
    return attributes


def _initial_states(graph: _Graph, config: Config, index: int, state: bool, dtype: np.dtype) -> dict[str, str]:
    """A layer's part of the model's inputs, or of the config's own state, by the operator's names for them."""
    start, stop = index * config.directions, (index + 1) * config.directions
    roles, layer = OPERATORS[config.cell].states, f"{config.cell}_{index}"
    if state:
        return {role: graph.add("Slice", f"{layer}/{role}", role, [start], [stop], [0]) for role in roles}
    if config.initial_carry is None:
        return {}
    batch = graph.add("Shape", f"{layer}/batch", "x", start=int(config.time_major), end=int(config.time_major) + 1)
    shape = graph.add("Concat", f"{layer}/state_shape", [config.directions], batch, [config.hidden_size], axis=0)
    stored = {
        role: graph.constant(f"{layer}/stored_{role}", np.array(rows[start:stop], dtype))
        for role, rows in zip(roles, config.to_states(config.initial_carry), strict=True)
    }
    return {role: graph.add("Expand", f"{layer}/{role}", name, shape) for role, name in stored.items()}


def _add_final_states(graph: _Graph, config: Config, finals: Sequence[dict[str, str]], lengths: bool) -> None:
    """A row of length 0 keeps its initial state, where onnxruntime's nodes give it zeros."""
    if lengths:
        is_read = graph.add("Cast", "is_read", "seq_lengths", to=onnx.TensorProto.BOOL)
        is_read = graph.add("Unsqueeze", "is_read_by_row", is_read, [0, 2])
    for kind in config.state_names:
        name = f"layers_{kind}" if lengths else f"final_{kind}"
        graph.add("Concat", name, *(layer[kind] for layer in finals), axis=0)
        if lengths:
            graph.add("Where", f"final_{kind}", is_read, name, f"initial_{kind}")


def _interface(
    config: Config, dtype: np.dtype, state: bool, lengths: bool
) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    """The model's inputs and outputs. A stored state with different rows fixes the batch."""
    stored = () if state or config.initial_carry is None else config.to_states(config.initial_carry)
    batch = next((len(sets[0]) for sets in stored if len(sets[0]) > 1), "batch")
    axes = ["time", batch] if config.time_major else [batch, "time"]

    def floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    def states(prefix: str) -> list[onnx.ValueInfoProto]:
        shape = config.num_layers * config.directions, batch, config.hidden_size
        return [floats(f"{prefix}_{kind}", *shape) for kind in config.state_names if state]

    inputs = [floats("x", *axes, config.input_size), *states("initial")]
    inputs += [helper.make_tensor_value_info("seq_lengths", onnx.TensorProto.INT32, [batch])] if lengths else []
    return inputs, [floats("y", *axes, config.output_size), *states("final")]
