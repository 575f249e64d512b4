"""`onnx_lstm` and `onnx_gru` against onnxruntime and the ONNX project's own cases."""

import importlib
import warnings
from itertools import product

import jax
import numpy as np
import onnx
import pytest
from onnx_builder import Builder, run

import jax_lstm
from reference import random_array, relative_error

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# Each function, and how many of alpha and beta it takes.
GATE_FUNCTIONS = {"Sigmoid": 0, "HardSigmoid": 2, "softsign": 0}
FUNCTIONS = GATE_FUNCTIONS | {"Tanh": 0, "RELU": 0, "Softplus": 0, "Elu": 1, "LeakyRelu": 1, "ThresholdedRelu": 1}
FUNCTIONS |= {"Affine": 2, "ScaledTanh": 2}


def onnxruntime_lstm(inputs, attributes, op="LSTM"):
    b = Builder()
    names = [name if name in inputs else None for name in INPUTS[: 8 if op == "LSTM" else 6]]
    for name, array in inputs.items():
        b.input(name, array.shape, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    attributes = {"hidden_size": inputs["R"].shape[2], "outputs": 3 if op == "LSTM" else 2} | attributes
    return run(b.model(*getattr(b, op)(*names, **attributes)), **inputs)


def random_case(seed, gates=4):
    rng = np.random.default_rng(seed)
    time, batch, width, hidden = (int(size) for size in rng.integers(1, 8, 4))
    attributes = {"direction": ("forward", "reverse", "bidirectional")[seed % 3]}
    d = 1 + (seed % 3 == 2)
    shapes = {"X": (time, batch, width), "W": (d, gates * hidden, width), "R": (d, gates * hidden, hidden)}
    optional = {"B": (d, 2 * gates * hidden), "P": (d, 3 * hidden)} | dict.fromkeys(INPUTS[5:7], (d, batch, hidden))
    optional = {name: shape for name, shape in optional.items() if gates == 4 or name in INPUTS[:6]}
    shapes |= {name: shape for name, shape in optional.items() if rng.random() < 0.6}
    inputs = {name: rng.uniform(-0.7, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
    if rng.random() < 0.6:
        inputs["sequence_lens"] = rng.integers(0, time + 1, batch, np.int32)
    if rng.random() < 0.4:
        attributes["clip"] = rng.uniform(0.2, 1)
    if rng.random() < (0.3 if gates == 4 else 0.6):
        attributes["input_forget" if gates == 4 else "linear_before_reset"] = 1
    if rng.random() < 0.6:
        names = [str(rng.choice(list(choices))) for choices in (GATE_FUNCTIONS, FUNCTIONS, FUNCTIONS)[: gates - 1] * d]
        attributes["activations"] = names
        for least, constant in enumerate(("activation_alpha", "activation_beta")):
            if count := sum(FUNCTIONS[name] > least for name in names):
                attributes[constant] = rng.uniform(0.1, 0.6, count).tolist()
    return inputs, attributes


@pytest.mark.slow
@pytest.mark.parametrize(("op", "seed"), [*product(["LSTM"], range(30)), *product(["GRU"], range(18))])
def test_random_cases_agree_with_onnxruntime(op, seed):
    inputs, attributes = random_case(seed, 4 if op == "LSTM" else 3)
    y, *states = expected = onnxruntime_lstm(inputs, attributes, op)
    if layout := seed % 2:  # onnxruntime has no layout=1.
        inputs = {name: a.swapaxes(0, 1) if name in ("X", *INPUTS[5:7]) else a for name, a in inputs.items()}
        expected = (y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states))
    options = {"precision": "highest", "implementation": "xla", "layout": layout}
    function = jax_lstm.onnx_lstm if op == "LSTM" else jax_lstm.onnx_gru
    actual = jax.jit(lambda inputs: function(**inputs, **attributes, **options))(inputs)
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", [name for name, constants in FUNCTIONS.items() if constants])
def test_default_constants(name):
    inputs = {"X": random_array(3, 2, 5), "W": random_array(1, 8, 5), "R": random_array(1, 8, 2)}
    attributes = {"activations": ["Sigmoid", name, "Tanh"]}
    if name == "ThresholdedRelu":
        with pytest.raises(ValueError, match=r"runtimes disagree.*Set activation_alpha"):
            jax_lstm.onnx_lstm(**inputs, **attributes)
        return
    with warnings.catch_warnings(action="error"):
        actual = jax_lstm.onnx_lstm(**inputs, **attributes, precision="highest", implementation="xla")
    assert relative_error(actual, onnxruntime_lstm(inputs, attributes)) < 1e-5


def test_the_onnx_projects_cases():
    cases = importlib.import_module("onnx.backend.test.case.node")
    importlib.import_module("onnx.backend.test.case.node.lstm")
    found = [case for case in cases._NodeTestCases if case.name.startswith("test_lstm")]
    assert len(found) >= 4
    for case in found:
        [node], [(arrays, expected)] = case.model.graph.node, case.data_sets
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        inputs = dict(zip((role for role, name in zip(INPUTS, node.input, strict=False) if name), arrays, strict=True))
        outputs = jax_lstm.onnx_lstm(**inputs, **attributes, precision="highest", implementation="xla")
        wanted = [output for output, name in zip(outputs, node.output, strict=False) if name]
        for actual, value in zip(wanted, expected, strict=True):
            np.testing.assert_allclose(actual, value, rtol=case.rtol, atol=case.atol, strict=True, err_msg=case.name)


def plain_case(hidden=64):
    shapes = {"X": (9, 3, 16), "W": (2, 4 * hidden, 16), "R": (2, 4 * hidden, hidden), "B": (2, 8 * hidden)}
    inputs = {name: random_array(*shape, seed=len(name) + shape[-1]) / 8 for name, shape in shapes.items()}
    return inputs, {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Tanh"] * 2}


def test_the_defaults_reach_the_kernels():
    inputs, attributes = plain_case()
    call = jax.jit(lambda inputs: jax_lstm.onnx_lstm(**inputs, **attributes, implementation="mosaic"))
    assert "mosaic_gpu" in call.trace(inputs).lower(lowering_platforms=("cuda",)).as_text()
    arrays = inputs["X"], inputs["W"][:1, :192], inputs["R"][:1, :192]
    assert "in rounds" in jax_lstm.explain(jax_lstm.onnx_gru, *arrays, implementation="mosaic")


@pytest.mark.gpu
def test_the_kernels_agree_with_onnxruntime():
    inputs, attributes = plain_case()
    inputs["sequence_lens"] = np.int32([4, 0, 9])
    actual = jax.jit(lambda inputs: jax_lstm.onnx_lstm(**inputs, **attributes, implementation="mosaic"))(inputs)
    assert relative_error(actual, onnxruntime_lstm(inputs, attributes)) < 2e-3


# Together they have every function, and h stays bounded.
ON_THE_KERNELS = [
    ("LSTM", ["HardSigmoid", "Tanh", "Tanh"], {"clip": 0.8}),
    ("LSTM", ["Sigmoid", "Relu", "Softsign"], {"input_forget": 1}),
    ("LSTM", ["Sigmoid", "Elu", "ScaledTanh", "Sigmoid", "LeakyRelu", "Tanh"], {}),
    ("LSTM", ["Softsign", "Softplus", "Sigmoid"], {"direction": "reverse"}),
    ("LSTM", ["Sigmoid", "Affine", "Tanh", "HardSigmoid", "ThresholdedRelu", "Tanh"], {}),
    ("GRU", ["Sigmoid", "Tanh"], {"direction": "reverse"}),
    ("GRU", ["HardSigmoid", "Softsign", "Sigmoid", "ScaledTanh"], {"clip": 0.8}),
    ("GRU", ["Sigmoid", "Tanh", "Sigmoid", "Tanh"], {"linear_before_reset": 0}),
]


@pytest.mark.parametrize(
    "device", [pytest.param("lowered", marks=pytest.mark.slow), pytest.param("run", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("op", "names", "attributes"), ON_THE_KERNELS)
def test_attributes_on_the_kernels(op, names, attributes, device):
    gates, hidden, rng = 4 if op == "LSTM" else 3, 40, np.random.default_rng(len(names[1]))
    d, known = len(names) // (gates - 1), {name.lower(): count for name, count in FUNCTIONS.items()}
    attributes = {"activations": names, "direction": "bidirectional" if d == 2 else "forward"} | attributes
    for least, constant in enumerate(("activation_alpha", "activation_beta")):
        if count := sum(known[name.lower()] > least for name in names):
            attributes[constant] = rng.uniform(0.2, 0.6, count).tolist()
    rows = gates * hidden
    shapes = {
        "X": (9, 3, 16),
        "W": (d, rows, 16),
        "R": (d, rows, hidden),
        "B": (d, 2 * rows),
        "initial_h": (d, 3, hidden),
    }
    shapes |= {"P": (d, 3 * hidden)} if op == "LSTM" else {}
    attributes = ({"linear_before_reset": 1} if op == "GRU" else {}) | attributes
    inputs = {
        name: rng.uniform(-1, 1, shape).astype(np.float32) / (1 if name == "X" else 3) for name, shape in shapes.items()
    }
    lengths, function = (
        {"sequence_lens": np.int32([4, 0, 9])},
        jax_lstm.onnx_lstm if op == "LSTM" else jax_lstm.onnx_gru,
    )

    def loss(inputs, implementation, precision):
        outputs = function(**inputs, **lengths, **attributes, implementation=implementation, precision=precision)
        return sum((output * random_array(*output.shape)).sum() for output in outputs), outputs

    if device == "lowered":
        staged = jax.jit(loss, static_argnums=(1, 2)).trace(inputs, "mosaic", None)
        assert "mosaic_gpu" in staged.lower(lowering_platforms=("cuda",)).as_text()
        return
    # A rounded pre-activation may fall on the other side of a kink or a jump, so those are compared at "highest".
    gradient, expected = (
        jax.jit(jax.grad(loss, has_aux=True), static_argnums=(1, 2)),
        onnxruntime_lstm(inputs | lengths, attributes, op),
    )
    if "ThresholdedRelu" not in names:
        assert relative_error(jax.jit(loss, static_argnums=(1, 2))(inputs, "mosaic", None)[1], expected) < 2e-3
    slopes, outputs = gradient(inputs, "mosaic", "highest")
    assert relative_error(outputs, expected) < 1e-5
    assert relative_error(slopes, gradient(inputs, "xla", "highest")[0]) < 2e-3


def test_dtypes_and_empty_input():
    inputs, attributes = plain_case(2)
    half = {name: array.astype(np.float16) for name, array in inputs.items()}
    assert {a.dtype.name for a in jax_lstm.onnx_lstm(**half, **attributes, implementation="xla")} == {"float16"}
    with jax.enable_x64():
        double = {name: array.astype(np.float64) for name, array in inputs.items()}
        assert {a.dtype.name for a in jax_lstm.onnx_lstm(**double, **attributes, implementation="xla")} == {"float64"}
    empty = jax_lstm.onnx_lstm(**inputs | {"X": inputs["X"][:, :0]}, **attributes)
    assert [a.shape for a in empty] == [(9, 2, 0, 2), (2, 0, 2), (2, 0, 2)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 3}, "hidden_size=3"),
        ({"layout": 2}, "layout must be"),
        ({"clipping": 1.0}, "no attribute.*clipping"),
        ({"activations": ["Tanh"]}, "3 functions for each of 2"),
        ({"initial_h": np.zeros((3, 2, 2), np.float32)}, r"initial_h must have the shape \(2, 3, 2\)"),
        ({"W": np.zeros((8, 16), np.float32)}, r"W must be \[directions"),
        ({"sequence_lens": np.int32([1, 2, 10])}, r"0\.\.9"),
    ],
)
def test_bad_arguments(change, message):
    inputs, attributes = plain_case(2)
    with pytest.raises(ValueError, match=message):
        jax_lstm.onnx_lstm(**inputs | attributes | change)
