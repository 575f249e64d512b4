"""Small ONNX models with random weights, and onnxruntime as their reference."""

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import jax_lstm
from reference import random_array, relative_error

TIME, BATCH, INPUT, HIDDEN = 6, 3, 5, 4
X = random_array(TIME, BATCH, INPUT)


class Builder:
    """`b.Transpose(x, perm=...)` adds a node and returns its output's name. An array or a list becomes a constant."""

    def __init__(self, prefix="v", opset=18, seed=0):
        self.nodes, self.initializers, self.inputs = [], [], []
        self.prefix, self.opset, self.rng = prefix, opset, np.random.default_rng(seed)

    def input(self, name="x", shape=("time", "batch", INPUT), dtype=onnx.TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def constant(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        self.initializers.append(numpy_helper.from_array(np.asarray(value), f"{self.prefix}_{len(self.initializers)}_"))
        return self.initializers[-1].name

    def random(self, *shape):
        return self.rng.uniform(-0.6, 0.6, shape).astype(np.float32)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{self.prefix}_{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, [self.constant(value) for value in inputs], names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def lstm(self, x, width=INPUT, *, lengths=None, h=None, c=None, p=None, weights=None, **attributes):
        d = 1 + (attributes.get("direction") == "bidirectional")
        n = attributes.setdefault("hidden_size", HIDDEN)
        weights = weights or (self.random(d, 4 * n, width), self.random(d, 4 * n, n), self.random(d, 8 * n))
        return self.LSTM(x, *weights, lengths, h, c, p, **attributes)

    def gru(self, x, width=INPUT, *, lengths=None, h=None, **attributes):
        d = 1 + (attributes.get("direction") == "bidirectional")
        weights = self.random(d, 3 * HIDDEN, width), self.random(d, 3 * HIDDEN, HIDDEN), self.random(d, 6 * HIDDEN)
        return self.GRU(x, *weights, lengths, h, **{"hidden_size": HIDDEN, "linear_before_reset": 1} | attributes)

    def merge(self, y):
        """ONNX's `[time, directions, batch, hidden]` as `[time, batch, features]`."""
        return self.Reshape(self.Transpose(y, perm=(0, 2, 1, 3)), [0, 0, -1])

    def graph(self, *outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, self.prefix, self.inputs, outputs, self.initializers)

    def model(self, *outputs, functions=()):
        opsets = [helper.make_opsetid(*pair) for pair in (("", self.opset), ("local", 1), ("com.microsoft", 1))]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, functions=functions, ir_version=10)

    def function(self, name, inputs, output, attributes=()):
        constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in self.initializers]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, inputs, [output], constants + self.nodes, opsets, attributes)


def run(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def output_of(weights, x=X, time_major=True, **arguments):
    function = getattr(jax_lstm, weights.config.cell)
    return function(weights, x, time_major=time_major, precision="highest", implementation="xla", **arguments)[1]


def assert_loads(model, num_layers=1, x=X, feeds=None, node=None, cell="lstm", **arguments):
    """The model's first output, `[time, batch, features]`, is what its loaded stack computes."""
    weights = jax_lstm.load_onnx(model, node, cell)
    assert weights.config.num_layers == num_layers
    assert relative_error(output_of(weights, x, **arguments), run(model, x=x, **feeds or {})[0]) < 1e-5
    return weights


def assert_runs(model, feeds, static=(), bar=1e-5, **options):
    """Under `jit`, the whole model gives onnxruntime's outputs. Returns its jaxpr."""
    apply, params = jax_lstm.load_onnx_model(model, precision="highest", **options)
    fixed = {name: feeds[name] for name in static}
    traced = {name: array for name, array in feeds.items() if name not in static}
    staged = jax.jit(lambda params, inputs: list(apply(params, inputs | fixed).values())).trace(params, traced)
    outputs = staged.lower().compile()(params, traced)
    for actual, expected in zip(outputs, run(model, **feeds), strict=True):
        assert actual.shape == expected.shape
        if expected.dtype.kind == "f" and expected.any():
            assert relative_error(actual, expected) < bar
        else:
            np.testing.assert_array_equal(actual, expected)
    return staged.jaxpr
