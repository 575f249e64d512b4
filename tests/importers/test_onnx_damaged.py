"""A model with one damaged node still runs, or gets a ValueError that names a node."""

import re

import jax
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_builder import HIDDEN, INPUT, Builder, X

import jax_lstm

F = np.float32
OPERATORS = ("Add", "Concat", "Constant", "Conv", "GRU", "Identity", "If", "LSTM", "Loop", "Mish", "Scan", "Shape")
VALUES = (-7, 0, 99, 0.5, "text", [], [1, -1, 3], [0.5], ["a"], onnx.numpy_helper.from_array(F([1, 2])))


def network():
    b, loop, scan, yes, no = map(Builder, ("v", "loop", "scan", "yes", "no"))
    y = b.Conv(b.Transpose(b.input(), perm=[1, 2, 0]), b.random(INPUT, INPUT, 3), pads=[1, 1], strides=[1])
    y = b.BatchNormalization(b.MaxPool(y, kernel_shape=[2]), *np.abs(b.random(4, INPUT)), epsilon=1e-3)
    y = b.Resize(b.Pad(y, [0, 0, 1, 0, 0, 0], mode="edge"), None, F([1, 1, 2]), mode="linear")
    zeros = b.ConstantOfShape(
        b.Concat([1], b.Slice(b.Shape(y), [0], [1]), [HIDDEN], axis=0), value=onnx.numpy_helper.from_array(F([0]))
    )
    y = b.merge(b.lstm(b.Transpose(b.HardSwish(y), perm=[2, 0, 1]), h=zeros, direction="forward"))
    y = b.merge(b.gru(y, HIDDEN))
    loop.input("i", [], onnx.TensorProto.INT64), loop.input("go", [], onnx.TensorProto.BOOL), loop.input("h", None)
    y = b.Loop(3, True, y, body=loop.graph("go", loop.Add("h", loop.Gather(y, "i", axis=0))))
    scan.input("total", None), scan.input("step", None)
    y = b.Scan(b.Gather(y, 0), y, body=scan.graph(scan.Add("total", "step")), num_scan_inputs=1)
    scale = b.Constant(value=onnx.numpy_helper.from_array(F([1, 2, 3, 4])))
    branches = {"then_branch": yes.graph(yes.Mul(y, scale)), "else_branch": no.graph(no.Softmax(y, axis=-1))}
    y = b.If(b.Greater(b.ReduceMax(y, keepdims=0), F(0)), **branches)
    return b.model(b.Cast(b.TopK(b.Split(y, axis=1, num_outputs=2, outputs=2)[0], [1], outputs=2)[1], to=1))


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def damage(model, rng):
    def pick(items):
        return items[rng.integers(len(items))]

    node = pick(nodes := list(nodes_of(model.graph)))
    fields = [node.input, node.output, node.attribute]
    fields += [field for a in node.attribute if a.HasField("g") for field in (a.g.input, a.g.output)]
    match rng.integers(7):
        case 0 if field := pick(fields):
            del field[rng.integers(len(field))]
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = ""
        case 2 if node.input:
            node.input[rng.integers(len(node.input))] = pick(model.graph.initializer).name
        case 3 if node.attribute:
            attribute, value = pick(node.attribute), pick(VALUES)
            kind = onnx.AttributeProto.INTS if value == [] else None
            attribute.CopyFrom(helper.make_attribute(attribute.name, value, attr_type=kind))
        case 4:
            node.op_type = pick([*OPERATORS, pick(nodes).op_type])
        case 5:
            node.input.append(pick(model.graph.initializer).name)
        case _:
            del pick(fields)[:]


def outcome(seed):
    damage(model := network(), np.random.default_rng(seed))
    try:
        apply, params = jax_lstm.load_onnx_model(model)
        jax.eval_shape(apply, params, {"x": X})
    except ValueError as error:
        return str(error)
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_node_is_named(seeds):
    messages = {seed: message for seed in seeds if (message := outcome(seed))}
    assert len(messages) > len(seeds) / 2
    assert {seed: text for seed, text in messages.items() if not re.search("node '|the output '", text)} == {}
