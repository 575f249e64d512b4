"""Everything that a node is given travels with its weights, wherever the node is."""

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_loads, output_of, run

import jax_lstm
from reference import random_array, relative_error

FLOAT, BOOL, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL, onnx.TensorProto.INT64
GATES = 4 * HIDDEN
W, R, B = (random_array(*shape) / 2 for shape in [(1, GATES, INPUT), (1, GATES, HIDDEN), (1, 2 * GATES)])
STATE = random_array(1, 1, HIDDEN, seed=5)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def one_layer(make, opset=18, shape=("time", "batch", INPUT)):
    b = Builder(opset=opset)
    b.input(shape=shape)
    return b.model(b.merge(b.lstm("x", **make(b))))


@pytest.mark.parametrize(
    "arguments",
    [
        {"direction": "reverse"},
        {"weights": (W, R, None)},
        {"direction": "bidirectional", "p": random_array(2, 3 * HIDDEN), "clip": 0.7, "input_forget": 1},
        {
            "direction": "bidirectional",
            "activations": ["HardSigmoid", "Tanh", "LeakyRelu", "sigmoid", "ScaledTanh", "Softsign"],
            "activation_alpha": [0.3, 0.1, 1.5],
            "activation_beta": [0.4, 0.8],
        },
    ],
)
def test_attributes(arguments):
    assert_loads(one_layer(lambda b: arguments))


def test_hidden_size_may_be_left_out():
    model = one_layer(lambda b: {})
    expected = run(model, x=X)[0]
    del model.graph.node[0].attribute[:]
    assert relative_error(output_of(jax_lstm.load_onnx(model)), expected) < 1e-5


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_loading_rounds_nothing(dtype):
    w = (W.astype(np.float64) / 3).astype(dtype)
    weights = jax_lstm.load_onnx(one_layer(lambda b: {"weights": (w, R.astype(dtype), B.astype(dtype))}))
    np.testing.assert_array_equal(np.asarray(weights.layers[0].w[:, :HIDDEN], np.float64), w[:, :HIDDEN].astype(float))


QUANTIZED = np.round(W * 50).astype(np.int8)
COMPUTED = {
    "slices": lambda b: b.Unsqueeze(b.Concat(b.Slice(W[0], [4], [99]), b.Slice(W[0], [0], [4]), axis=0), [0]),
    "transposed half": lambda b: b.Transpose(b.Cast(W.swapaxes(1, 2).astype(np.float16), to=FLOAT), perm=(0, 2, 1)),
    "cast like the input": lambda b: b.CastLike(W.astype(np.float64), "x"),
    "constant node": lambda b: b.Constant(value=numpy_helper.from_array(W)),
    "list of floats": lambda b: b.Reshape(b.Constant(value_floats=W.ravel().tolist()), b.Shape(W)),
    "sized by the input's width": lambda b: b.Reshape(W, b.Concat([1, -1], b.Gather(b.Shape("x"), [2]), axis=0)),
    "gathered": lambda b: b.Gather(W, b.Range(GATES - 1, -1, -1), axis=1),
    "dequantized": lambda b: b.DequantizeLinear(QUANTIZED, np.float32(0.02), np.int8(3)),
    "dequantized by row": lambda b: b.DequantizeLinear(QUANTIZED, b.random(GATES) / 20, QUANTIZED[0, :, 0], axis=1),
    "onnxruntime's twin": lambda b: b.DequantizeLinear(QUANTIZED, np.float32(0.02), np.int8(3), domain="com.microsoft"),
    "fake quantized": lambda b: b.DequantizeLinear(
        b.QuantizeLinear(W, np.float32(0.1), np.int8(0)), np.float32(0.1), np.int8(0)
    ),
    "weight norm": lambda b: b.Mul(b.Div(W, b.ReduceL2(W, [2])), b.random(GATES, 1)),
    "low rank": lambda b: b.Add(W, b.MatMul(b.random(1, GATES, 2), b.random(2, INPUT))),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_computed_weights(name):
    assert_loads(one_layer(lambda b: {"weights": (COMPUTED[name](b), R, B)}))


@pytest.mark.parametrize("flag", [False, True])
def test_weights_chosen_by_a_constant(flag):
    yes, no = Builder("yes"), Builder("no")
    branches = {"then_branch": yes.graph(yes.Identity(W)), "else_branch": no.graph(no.Neg(W))}
    assert_loads(one_layer(lambda b: {"weights": (b.If(flag, **branches), R, B)}))


def test_an_initializer_may_be_an_input_too_and_nodes_may_be_out_of_order():
    model = one_layer(lambda b: {"weights": (b.Neg(W), R, B)})
    model.graph.input.append(helper.make_tensor_value_info(model.graph.initializer[0].name, FLOAT, W.shape))
    model.graph.node.reverse()
    assert_loads(model)


def per_row(b, source="x"):
    return b.Concat([1], b.Unsqueeze(b.Gather(b.Shape(source), 1), [0]), [1], axis=0)


STATES = {
    "expanded": lambda b: b.Expand(STATE, per_row(b)),
    "tiled after tanh": lambda b: b.Tile(b.Tanh(STATE), per_row(b)),
    "filled": lambda b: b.ConstantOfShape(
        b.Mul(per_row(b), [1, 1, HIDDEN]), value=numpy_helper.from_array(np.float32([0.5]))
    ),
    "added to zeros": lambda b: b.Add(b.ConstantOfShape(per_row(b)), STATE),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("shape", [("time", "batch", INPUT), None])
def test_a_learned_state_spread_over_the_batch_is_the_default_carry(name, shape):
    model = one_layer(lambda b: {"h": STATES[name](b)}, shape=shape)
    assert assert_loads(model).config.initial_carry is not None
    assert jax_lstm.list_onnx(model)[0].runtime_inputs == ()


def order(b):
    """What sorts a packed batch."""
    return b.TopK(b.input("n", ["batch"], INT64), b.Shape("n"), outputs=2)[1]


def zeros_from(b, x):
    return b.Mul(b.Slice(x, [0, 0], [1, HIDDEN], [0, 2]), np.float32(0))


@pytest.mark.parametrize(
    ("state", "is_learned"),
    [
        (lambda b: b.Gather(b.Tile(STATE, per_row(b)), order(b), axis=1), True),
        (lambda b: b.Tanh(b.Gather(STATE.repeat(BATCH, 1), order(b), axis=1)), True),
        (lambda b: b.Slice(b.Gather(b.Expand(np.r_[STATE, -STATE], per_row(b)), order(b), axis=1), [1], [2]), True),
        (lambda b: b.Add(zeros_from(b, "x"), STATE), True),
        (lambda b: b.Gather(b.Expand(0 * STATE, per_row(b)), order(b), axis=1), False),
        (lambda b: zeros_from(b, "x"), False),
    ],
)
def test_inputs_that_make_no_difference_to_a_state_are_not_asked_for(state, is_learned):
    model = one_layer(lambda b: {"h": state(b)})
    feeds = {"n": np.array([2, 6, 4])} if len(model.graph.input) > 1 else {}
    assert (assert_loads(model, feeds=feeds).config.initial_carry is not None) == is_learned
    assert jax_lstm.list_onnx(model)[0].runtime_inputs == ()


def test_a_baked_batch_of_equal_rows_serves_any_batch():
    model = one_layer(lambda b: {"c": STATE.repeat(BATCH, 1), "h": np.zeros((1, BATCH, HIDDEN), np.float32)})
    assert relative_error(output_of(assert_loads(model), X[:, :2]), run(model, x=X)[0][:, :2]) < 1e-5


def test_each_layer_keeps_its_own_state():
    b = Builder()
    given = b.random(2, BATCH, HIDDEN)
    y = b.lstm(b.input(), direction="bidirectional", h=b.random(2, BATCH, HIDDEN))
    y = b.lstm(b.merge(y), 2 * HIDDEN, direction="bidirectional")
    y = b.lstm(b.merge(y), 2 * HIDDEN, direction="bidirectional", c=given, h=b.Expand(given[:, :1], per_row(b)))
    assert_loads(b.model(b.merge(y)), 3)


def test_a_batch_major_state():
    state = random_array(2, BATCH, HIDDEN)
    expected = run(one_layer(lambda b: {"direction": "bidirectional", "c": state}), x=X)[0]
    model = one_layer(lambda b: {"direction": "bidirectional", "c": state.swapaxes(0, 1), "layout": 1})
    assert relative_error(output_of(jax_lstm.load_onnx(model)), expected) < 1e-5


def test_a_state_that_is_an_input_is_the_callers():
    model = one_layer(lambda b: {"h": b.input("h", (1, "batch", HIDDEN))})
    h = random_array(1, BATCH, HIDDEN)
    assert assert_loads(model, feeds={"h": h}, initial_carry=(0 * h, h)).config.initial_carry is None
    assert jax_lstm.list_onnx(model)[0].runtime_inputs == ("initial_carry",)


def test_fixed_lengths_of_the_whole_input_need_not_be_passed():
    assert_loads(one_layer(lambda b: {"lengths": np.int32([TIME] * BATCH)}, shape=X.shape))


def test_in_the_branches_of_an_if():
    b, yes, no = Builder(), Builder("yes"), Builder("no")
    outer = (b.constant(W), b.Neg(R), None)
    branches = {
        "then_branch": yes.graph(yes.merge(yes.lstm("x", weights=outer, name="lstm"))),
        "else_branch": no.graph(no.merge(no.lstm("x", weights=outer, direction="reverse", name="lstm"))),
    }
    b.input()
    model = b.model(b.If(b.input("flag", [], BOOL), name="choice", **branches))
    stacks = {stack.location: stack.node for stack in jax_lstm.list_onnx(model)}
    for flag, branch in ((True, "then_branch"), (False, "else_branch")):
        assert_loads(model, feeds={"flag": np.array(flag)}, node=stacks[f"{branch} of If 'choice'"])


def loop(update):
    """Runs an LSTM whose W is carried by a loop, and returns the last run's output."""
    b, body = Builder(), Builder("body")
    body.input("step", [], INT64), body.input("go", [], BOOL), body.input("w", W.shape)
    y = body.merge(body.lstm("x", weights=("w", b.constant(R), B)))
    b.input()
    graph = body.graph(body.Identity("go"), getattr(body, update)("w"), y)
    return b.model(b.Gather(b.Loop(2, True, W, body=graph, outputs=2)[1], 1))


def test_in_a_loop_that_hands_its_weights_on():
    assert_loads(loop("Identity"))
    with pytest.raises(ValueError, match="graph input"):
        jax_lstm.load_onnx(loop("Neg"))


def test_in_a_scan():
    b, body = Builder(), Builder("body")
    body.input("w", W.shape), body.input("chunk")
    y = body.merge(body.lstm(body.merge(body.lstm("chunk", weights=("w", R, B))), HIDDEN))
    graph = body.graph(body.Identity("w"), y)
    model = b.model(b.Gather(b.Scan(W, b.Unsqueeze(b.input(), [0]), body=graph, num_scan_inputs=1, outputs=2)[1], 0))
    assert_loads(model, 2)
    assert "body of Scan" in jax_lstm.list_onnx(model)[0].location


def test_in_a_function_called_twice_with_its_attributes():
    f = Builder("f")
    y = f.merge(f.lstm("input", weights=("w", "r", None), name="cell"))
    f.nodes[0].attribute.append(onnx.AttributeProto(name="clip", ref_attr_name="limit", type=onnx.AttributeProto.FLOAT))
    function = f.function("Layer", ["input", "w", "r"], y, ["limit"])

    def model(limit):
        b = Builder()
        y = b.Layer(b.input(), W, R, limit=0.5, domain="local", name="one")
        return b.model(b.Layer(y, R, -R, limit=limit, domain="local", name="two"), functions=[function])

    assert assert_loads(model(0.5), 2).config.clip == 0.5
    assert [(stack.node, stack.location) for stack in jax_lstm.list_onnx(model(0.25))] == [
        ("cell", "function 'Layer' called by 'one'"),
        ("cell#2", "function 'Layer' called by 'two'"),
    ]


@pytest.mark.parametrize("scales", [(2,), (2, GATES)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_weights_are_the_float_models(scales, dtype):
    b, floats, quantized, factors = Builder(), [], [], []
    for width in (INPUT, HIDDEN):
        q = b.rng.integers(0, 100, (2, width, GATES)).astype(dtype)
        scale, zero = (
            b.rng.uniform(0.005, 0.02, scales).astype(np.float32),
            b.rng.integers(40, 60, scales).astype(dtype),
        )
        floats.append(((q.astype(np.float32) - zero.reshape(2, 1, -1)) * scale.reshape(2, 1, -1)).swapaxes(1, 2))
        quantized.append(q)
        factors += [scale, zero]
    bias, attributes = b.random(2, 2 * GATES), {"direction": "bidirectional", "hidden_size": HIDDEN}
    y = b.DynamicQuantizeLSTM(b.input(), *quantized, bias, *[None] * 4, *factors, domain="com.microsoft", **attributes)
    with pytest.warns(UserWarning, match="the float model's"):
        weights = jax_lstm.load_onnx(b.model(y))
    expected = run(one_layer(lambda b: {"weights": (*floats, bias), **attributes}), x=X)[0]
    assert relative_error(output_of(weights), expected) < 1e-5


def test_weights_loaded_during_tracing_are_concrete():
    loaded = []
    jax.jit(lambda: loaded.append(jax_lstm.load_onnx(one_layer(lambda b: {}))))()
    assert np.asarray(loaded[0].layers[0].w).shape == W.shape
