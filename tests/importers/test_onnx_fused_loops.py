"""A cell that is spelled out in a Loop or a Scan, and the RNN operator, on the kernels' path."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from machines import HOPPER, made_up_machine  # noqa: F401
from stand_in import stand_in  # noqa: F401

import jax_lstm
from reference import random_array, relative_error

CELL = "a = MatMul(row, w) b = MatMul(h, r) z = Add(a, b) next = {}(z) out = Identity(next)"
LOOP = """last, y = Loop(steps, "", h0) <body = step (int64 i, bool go, float[3, 4] h) => (bool on, next, out) {{
    on = Identity(go) row = Gather(x, i) {cell} }}>"""
SCAN = """last, y = Scan(h0, x) <num_scan_inputs = 1, body = step (float[3, 4] h, float[3, 5] row) => (next, out) {{
    {cell} }}>"""
UNTIL = """yes = Constant<value = bool {{1}}>()
    last = Loop(steps, yes, h0) <body = step (int64 i, bool go, float[3, 4] h) => (bool on, next) {{
    row = Gather(x, i) {cell} top = ReduceMax<keepdims = 0>(next) two = Constant<value = float {{2}}>()
    on = Less(top, two) }}> y = Identity(last)"""
RNN = """wt = Transpose(w) rt = Transpose(r) ws = Unsqueeze<axes = [0]>(wt) rs = Unsqueeze<axes = [0]>(rt)
    lengths = Constant<value = int32[3] {{6, 2, 4}}>()
    y, last = RNN<hidden_size = 4, direction = "reverse", activations = ["Relu"]>(x, ws, rs, "", lengths)"""
SHAPES = {"x": (6, 3, 5), "h0": (3, 4), "w": (5, 4), "r": (4, 4)}
INPUTS = {name: random_array(*shape, seed=n).astype("f") / 2 for n, (name, shape) in enumerate(SHAPES.items())}


def model_of(body, activation="Tanh"):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in SHAPES.items())
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 11]> model ({inputs}) => (last, y) {{
        steps = Constant<value = int64 {{6}}>() {body.format(cell=CELL.format(activation))} }}""")


def from_onnxruntime(source, inputs):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def check(source, inputs, tolerance=1e-5):
    """The results are onnxruntime's, and the gradients those of `lax.scan`."""

    def with_gradients(implementation):
        apply, params = jax_lstm.load_onnx_model(source, precision="highest", implementation=implementation)
        floats = {name: array for name, array in inputs.items() if array.dtype == np.float32}

        def loss(params, floats):
            outputs = apply(params, inputs | floats)
            return sum(jax.numpy.sin(3 * y).sum() for y in outputs.values()), outputs

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, floats)

    gradients, outputs = with_gradients("mosaic")
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    assert relative_error(outputs, from_onnxruntime(content, inputs)) < tolerance
    assert relative_error(gradients, with_gradients("xla")[0]) < tolerance


@pytest.mark.parametrize("body", [LOOP, SCAN, RNN], ids=["Loop", "Scan", "RNN"])
def test_results_and_gradients(kernels, body):
    check(model_of(body), INPUTS)
    assert {"forward with saving", "backward"} <= {name for name, *_ in kernels.traced}


@pytest.mark.parametrize("body", [LOOP, RNN], ids=["Loop", "RNN"])
def test_without_jit(kernels, body):
    apply, params = jax_lstm.load_onnx_model(model := model_of(body), implementation="mosaic")
    assert relative_error(apply(params, INPUTS), from_onnxruntime(model.SerializeToString(), INPUTS)) < 1e-5
    assert kernels.traced


def real_inputs(name):
    if name == "Nakdimon":
        return {"input": np.random.default_rng(0).integers(1, 30, (2, 20), np.int32) * (np.arange(20) < [[20], [9]])}
    return {"x": random_array(3, 7, 5).astype("f") * (random_array(3, 7, 1) > -0.5)}


@pytest.mark.parametrize("where", ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["tf2onnx_masked", pytest.param("Nakdimon", marks=pytest.mark.slow)])
def test_real_files(request, data, name, where):
    if not (path := data / f"{name}.onnx").exists():
        pytest.skip(f"needs {path.name} in JAX_LSTM_TEST_DATA")
    if where == "stand-in":
        request.getfixturevalue("kernels")
    check(path, inputs := real_inputs(name), 1e-4)
    apply, params = jax_lstm.load_onnx_model(path, implementation="mosaic")
    assert {line.partition(":")[0] for line in jax_lstm.explain(apply, params, inputs).splitlines()} == {"mosaic"}


@pytest.mark.parametrize(
    ("body", "activation", "reason"),
    [(LOOP, "Softmax", "combines several units"), (UNTIL, "Tanh", "the data decides its number of steps")],
    ids=["softmax", "ended by the data"],
)
def test_a_recurrent_loop_that_does_not_fit(machine, body, activation, reason):
    model = model_of(body, activation)
    with pytest.raises(ValueError, match=f"Loop.*cannot run this call.*{reason}"):
        apply, params = jax_lstm.load_onnx_model(model, implementation="mosaic")
        jax.jit(apply)(params, INPUTS)
    machine(HOPPER)
    apply, params = jax_lstm.load_onnx_model(model)
    with pytest.warns(UserWarning, match=reason):
        outputs = jax.jit(apply)(params, INPUTS)
    assert relative_error(outputs, from_onnxruntime(model.SerializeToString(), INPUTS)) < 1e-5


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("body", [LOOP, UNTIL], ids=["counted", "ended by the data"])
def test_another_loop_is_left_alone(cpu, body):
    model = model_of(body.replace("{cell}", CELL.replace("MatMul(h, r)", "Neg(h)").format("Tanh")))
    apply, params = jax_lstm.load_onnx_model(model, implementation="mosaic")
    assert relative_error(jax.jit(apply)(params, INPUTS), from_onnxruntime(model.SerializeToString(), INPUTS)) < 1e-5
