"""`save_onnx_model`: onnxruntime computes from the saved file what `apply` does, and nothing else changes."""

import os
import warnings

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx_builder import run
from test_onnx_whole_models import MODELS, ROUNDED, speech  # noqa: F401

import jax_lstm
from reference import random_array, relative_error

X = random_array(2, 3)
# Weights in an initializer, a Constant, both branches of an If under one name, a function and a call's attribute.
EVERYWHERE = """
<ir_version: 9, opset_import: ["": 17, "local": 1], producer_name: "test", metadata_props: ["labels": "a,b"]>
g (float[N, 3] x, bool which) => (float[N, 3] y) <float[3] first = {1, 2, 3}, float[2] unused = {7, 8}> {
    second = Constant<value = float[3] {4, 5, 6}>()
    a = Mul(x, first)
    b = Add(a, second)
    c = If(which) <
        then_branch = yes () => (float[N, 3] t) <float[3] w = {1, 3, 5}> { t = Mul(b, w) },
        else_branch = no () => (float[N, 3] e) <float[3] w = {2, 4, 6}> { e = Sub(b, w) }>
    d = local.layer<gain = float[3] {1, 1, 2}>(c)
    y = local.layer<gain = float[3] {3, 1, 1}>(d)
}
<domain: "local", opset_import: ["": 17]>
layer <gain> (input) => (output) {
    shift = Constant<value = float[3] {9, 8, 7}>()
    scale = Constant<value: tensor = @gain>()
    shifted = Add(input, shift)
    output = Mul(shifted, scale)
}
"""


def changed(params, by=0.3):
    rng = np.random.default_rng(0)
    return {name: np.float32(np.asarray(x) * rng.uniform(1 - by, 1 + by, x.shape)) for name, x in params.items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(path, location=None):
    """The model above, with every tensor in the data file `location` if that is given."""
    model = onnx.parser.parse_model(EVERYWHERE)
    if location:
        for tensor in onnx.external_data_helper._get_all_tensors(model):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
        options = {"location": location, "size_threshold": 0, "convert_attribute": True}
        onnx.external_data_helper.convert_model_to_external_data(model, **options)
    onnx.save(model, path)
    return path


def assert_saved(apply, params, path):
    for which in map(np.array, (False, True)):
        actual = run(onnx.load(path), x=X, which=which)
        assert relative_error(actual, apply(params, {"x": X, "which": which})["y"]) < 1e-6


@pytest.mark.parametrize("location", [None, "weights.bin"])
def test_weights_wherever_they_lie(cpu, tmp_path, location):
    source, tuned = write(tmp_path / "source.onnx", location), tmp_path / "out" / "tuned.onnx"
    before, (apply, params) = contents(tmp_path), jax_lstm.load_onnx_model(source)
    assert len(params) == 7
    tuned.parent.mkdir()
    jax_lstm.save_onnx_model(source, changed(params), tuned)
    assert_saved(apply, changed(params), tuned)
    jax.tree.map(np.testing.assert_array_equal, jax_lstm.load_onnx_model(tuned)[1], changed(params))
    assert sorted(contents(tuned.parent)) == ["tuned.onnx", "tuned.onnx.data"][: 1 + bool(location)]
    assert all((tmp_path / name).read_bytes() == data for name, data in before.items())

    jax_lstm.save_onnx_model(tuned, params, tuned)
    assert onnx.printer.to_text(onnx.load(tuned)) == onnx.printer.to_text(onnx.load(source))


def test_unchanged_parameters_give_the_same_bytes_and_a_proto_is_not_modified(tmp_path):
    model = onnx.parser.parse_model(EVERYWHERE)
    before, params = model.SerializeToString(), jax_lstm.load_onnx_model(model)[1]
    jax_lstm.save_onnx_model(model, changed(params), tmp_path / "tuned.onnx")
    jax_lstm.save_onnx_model(model, params, str(tmp_path / "same.onnx"))
    assert model.SerializeToString() == (tmp_path / "same.onnx").read_bytes() == before


def test_some_tensors_alone_and_one_that_does_not_train_beside_an_unknown_operator(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "mine": 1]> g (float[N, 2] x) => (float[N, 2] y)
        <float[2] scale = {1, 2}, float[2] shift = {3, 4}, float[2] mean = {5, 6}, float[2] variance = {7, 8}> {
            normal = BatchNormalization(x, scale, shift, mean, variance)
            y = mine.Unknown(normal)
        }""")
    jax_lstm.save_onnx_model(model, {"mean": np.float32([0, 1])}, tmp_path / "tuned.onnx")
    tensors = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    assert [numpy_helper.to_array(tensor).tolist() for tensor in tensors] == [[1, 2], [3, 4], [0, 1], [7, 8]]


def scaling(dtype):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(name, kind, [2]) for name in "xy")
    w = helper.make_tensor("w", kind, [2], [1.0, 2.0])
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "g", [x], [y], [w])
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_parameters_are_rounded_to_the_files_type(tmp_path, dtype):
    w = np.array([1 / 3, -np.inf])
    jax_lstm.save_onnx_model(scaling(dtype), {"w": w}, tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    (saved,) = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(saved), w.astype(dtype), strict=True)


def test_a_renamed_source_keeps_its_data(cpu, tmp_path):
    source = write(tmp_path / "original.onnx", "model.onnx.data")
    before, (apply, params) = contents(tmp_path), jax_lstm.load_onnx_model(source)
    jax_lstm.save_onnx_model(source, changed(params), tmp_path / "model.onnx")
    assert_saved(apply, changed(params), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="holds the source's external data"):
        jax_lstm.save_onnx_model(source, params, tmp_path / "model.onnx.data")
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("function", "call"), [("fsync", 0), ("fsync", 1), ("replace", 0), ("replace", -1)])
def test_a_failure_leaves_the_folder_as_it_was(tmp_path, monkeypatch, exists, function, call):
    source, tuned = write(tmp_path / "source.onnx", "weights.bin"), tmp_path / "tuned.onnx"
    params = jax_lstm.load_onnx_model(source)[1]
    if exists:
        jax_lstm.save_onnx_model(source, params, tuned)
    before, real, calls = contents(tmp_path), getattr(os, function), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call + 1 or (call == -1 and arguments[1] == tuned):
            raise OSError("No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, function, failing)
    with pytest.raises(OSError, match="No space"):
        jax_lstm.save_onnx_model(source, changed(params), tuned)
    assert contents(tmp_path) == before


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    source = write(tmp_path / "source.onnx")
    source.chmod(0o640)
    jax_lstm.save_onnx_model(source, {"first": np.zeros(3)}, source)
    assert source.stat().st_mode & 0o777 == 0o640


def test_bad_input(tmp_path):
    model, tuned, w = scaling("float16"), tmp_path / "tuned.onnx", np.ones(2)
    tuned.write_bytes(b"earlier")
    for source, params, destination, error, message in [
        (model, {"ww": w}, tuned, ValueError, "no float tensor named 'ww', only 'w'"),
        (model, {"params": {"w": w}}, tuned, ValueError, "flat dict"),
        (model, [w], tuned, TypeError, "must be a dict"),
        (model, {"w": np.ones(3)}, tuned, ValueError, r"shape \(2,\), got \(3,\)"),
        (model, {"w": None}, tuned, TypeError, "array of floats"),
        (model, {"w": 1e5 * w}, tuned, ValueError, "outside the range of the file's float16"),
        (model, {"w": w}, tmp_path, IsADirectoryError, "is a folder"),
        (model, {"w": w}, tmp_path / "missing" / "tuned.onnx", FileNotFoundError, "does not exist"),
        (model, {"w": w}, None, TypeError, "must be a path"),
        (tmp_path / "missing.onnx", {"w": w}, tuned, FileNotFoundError, "does not exist"),
    ]:
        with pytest.raises(error, match=message):
            jax_lstm.save_onnx_model(source, params, destination)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda params: jax_lstm.save_onnx_model(model, params, tuned))({"w": w})
    assert contents(tmp_path) == {"tuned.onnx": b"earlier"}


@pytest.mark.parametrize(
    "name", [name if name == "silero_vad_v5" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_real_models(data, speech, tmp_path, name):  # noqa: F811
    if not (source := data / f"{name}.onnx").exists():
        pytest.skip(f"needs {source.name} in JAX_LSTM_TEST_DATA")
    with warnings.catch_warnings(action="ignore"):
        apply, params = jax_lstm.load_onnx_model(source, precision="highest")
    tuned, inputs = changed(params, by=0.1), MODELS[name](speech, 2)
    jax_lstm.save_onnx_model(source, tuned, tmp_path / "tuned.onnx")

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    sessions = [onnxruntime.InferenceSession(path, options) for path in (source, tmp_path / "tuned.onnx")]
    names = [output.name for output in sessions[0].get_outputs()]
    before, after = (dict(zip(names, session.run(None, inputs), strict=True)) for session in sessions)
    static = {"sr": inputs.pop("sr")} if "sr" in inputs else {}
    error = relative_error(jax.jit(lambda params, inputs: apply(params, inputs | static))(tuned, inputs), after)
    print(f"{name}: {error:.1e}, after a change of {relative_error(before, after):.1e}")
    assert error < ROUNDED.get(name, 1e-4) < relative_error(before, after)
