"""Files that cannot be loaded get an error with the cause and the remedy, at a bounded cost."""

import contextlib
import io
import pickle
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_builder import HIDDEN, INPUT, Builder, assert_loads

import jax_lstm
from reference import random_array

W, R = random_array(1, 4 * HIDDEN, INPUT), random_array(1, 4 * HIDDEN, HIDDEN)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5983836\n"


def model_with(w=lambda b: W, functions=(), **arguments):
    b = Builder()
    return b.model(b.merge(b.lstm(b.input(), weights=(w(b), R, None), name="cell", **arguments)), functions=functions)


def zip_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "weights")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
        (b"", "empty"),
        (model_with().SerializeToString()[:400], "truncated.*again"),
        (zip_archive(), "zip archive.*from_torch"),
        (pickle.dumps({"weight": 1}), "pickle.*from_torch"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5.*from_keras"),
        (b'\x10\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (numpy_helper.from_array(W).SerializeToString(), "another format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    for read in (jax_lstm.load_onnx, jax_lstm.list_onnx):
        with pytest.raises(ValueError, match=f"model.onnx .*{message}"):
            read(path)


def test_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx does not exist"):
        jax_lstm.load_onnx(tmp_path / "absent.onnx")
    with pytest.raises(FileNotFoundError, match="is not a file"):
        jax_lstm.load_onnx(tmp_path)
    with pytest.raises(TypeError, match=r"path of an ONNX file or an onnx\.ModelProto, got dict"):
        jax_lstm.load_onnx({})


def test_no_lstm():
    b = Builder()
    model = b.model(b.GRU(b.input(), W[:, :12], R[:, :12], hidden_size=HIDDEN))
    assert jax_lstm.list_onnx(model) == []
    with pytest.raises(ValueError, match=r'no LSTM node.*GRU nodes: pass cell="gru"'):
        jax_lstm.load_onnx(model)
    with pytest.raises(ValueError, match=r'no GRU node.*pass cell="lstm"'):
        jax_lstm.load_onnx(model_with(), cell="gru")
    with pytest.raises(ValueError, match=r"cell must be one of \['lstm', 'gru'\]"):
        jax_lstm.list_onnx(model, cell="rnn")


def test_weights_that_are_inputs_are_listed_and_not_loaded():
    model = model_with(lambda b: b.Neg(b.input("w", W.shape)))
    assert jax_lstm.list_onnx(model)[0].input_size == INPUT
    with pytest.raises(ValueError, match=r"'cell'.*W .* is a graph input.*onnx_lstm"):
        jax_lstm.load_onnx(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_size": 3}, r"W has the shape \(1, 16, 5\), but hidden_size=3 .* need \(1, 12, 5\)"),
        ({"direction": "bidirectional"}, r"need \(2, 16, 5\)"),
        ({"direction": "sideways"}, "direction must be"),
        ({"p": random_array(1, 5)}, "P has the shape"),
        ({"h": random_array(1, 2, 3)}, "initial_h has the shape"),
        ({"activations": ["Sigmoid", "Gelu", "Tanh"]}, "Unknown activation 'Gelu'"),
        ({"forget_bias": 1.0}, "no attribute.*forget_bias"),
        ({"w": lambda b: W.astype(np.int8)}, "W must hold floating-point"),
        ({"w": lambda b: b.RandomNormal(shape=W.shape)}, "W comes from the RandomNormal node.*Fold"),
        ({"w": lambda b: b.Where(b.Less(b.Shape("x", end=1), 99), W, -W)}, "W comes from the Less node.*run time"),
        ({"w": lambda b: b.Reshape(W, [1, 7, -1])}, "W comes from the Reshape node"),
    ],
)
def test_contradictory_nodes(arguments, message):
    with pytest.raises(ValueError, match=f"(?s)LSTM node 'cell'.*{message}"):
        jax_lstm.load_onnx(model_with(**arguments))


def sized_by_batch(b, directions, hidden):
    return b.Concat([directions], b.Shape("x", start=1, end=2), [hidden], axis=0)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((6, 3, INPUT), lambda b: {"c": np.zeros((1, 3, 8), np.float32)}, r"initial_c .*\[1, 3, 8\].*proj_size"),
        (None, lambda b: {"h": np.zeros((2, 3, HIDDEN), np.float32)}, "initial_h has the shape"),
        (None, lambda b: {"h": np.zeros((3, HIDDEN), np.float32)}, "initial_h has the shape"),
        (None, lambda b: {"c": b.ConstantOfShape(sized_by_batch(b, 1, 8))}, "initial_c has the shape"),
        (None, lambda b: {"h": b.Expand(np.float32(1), sized_by_batch(b, 2, HIDDEN))}, "initial_h has the shape"),
        (None, lambda b: {"h": b.input("h", (1, "batch", 8))}, "initial_h has the shape"),
        (None, lambda b: {"h": b.random(1, 2, HIDDEN), "c": b.random(1, 3, HIDDEN)}, "initial_h has the shape"),
        ((6, 3, INPUT), lambda b: {"h": b.random(1, 2, HIDDEN)}, "initial_h has the shape"),
        ((6, 3, INPUT), lambda b: {"lengths": np.int32([6, 6])}, "sequence_lens has the shape"),
        (("time", "batch", INPUT + 1), lambda b: {}, "X has the shape"),
        (("time", INPUT), lambda b: {}, "X has the shape"),
    ],
)
def test_operands_that_disagree_about_sizes(shape, arguments, message):
    b = Builder()
    model = b.model(b.lstm(b.input(shape=shape), name="cell", **arguments(b)))
    for read in (jax_lstm.load_onnx, jax_lstm.list_onnx):
        with pytest.raises(ValueError, match=f"LSTM node 'cell'.*{message}"):
            read(model)


def test_a_tensor_with_too_little_data():
    model = model_with()
    model.graph.initializer[0].dims[2] = 10**9
    with pytest.raises(ValueError, match=r"does not hold.*damaged"):
        jax_lstm.load_onnx(model)


def saved_with_data(folder, model=None):
    folder.mkdir()
    options = {
        "save_as_external_data": True,
        "location": "model.data",
        "size_threshold": 200,
        "convert_attribute": True,
    }
    onnx.save(model or model_with(), folder / "model.onnx", **options)
    return folder / "model.onnx", folder / "model.data"


def test_external_data(tmp_path, monkeypatch):
    path, data = saved_with_data(tmp_path / "m", model_with(lambda b: b.Constant(value=numpy_helper.from_array(W))))
    monkeypatch.chdir(path.parent)
    assert_loads("model.onnx")
    with pytest.raises(ValueError, match="Pass the model's path"):
        jax_lstm.load_onnx(onnx.load(path, load_external_data=False))
    for content, message in ((data.read_bytes()[:-1], "truncated"), (LFS_POINTER, "Git LFS pointer")):
        data.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.data.*{message}"):
            jax_lstm.load_onnx(path)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"model\.data.*missing\. Put that file in"):
        jax_lstm.load_onnx(path)


def test_external_data_in_a_hubs_cache(tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for index, file in enumerate(saved_with_data(tmp_path / "blobs")):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(str(index))))
    np.testing.assert_array_equal(jax_lstm.load_onnx(snapshot / "model.onnx").layers[0].w[0, 0], W[0, 0])


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path, data = saved_with_data(tmp_path / "m")
    data.symlink_to(outside := data.rename(tmp_path / "model.data"))
    model = onnx.load(path, load_external_data=False)
    location = {"parent": "../model.data", "absolute": str(outside), "link": "model.data"}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    for read in (jax_lstm.load_onnx, jax_lstm.load_onnx_model):
        with pytest.raises(ValueError, match="outside the model's folder"):
            read(path)


def repeated(step, count, start=W):
    def make(b):
        value = b.constant(start)
        for _ in range(count):
            value = step(b, value)
        return value

    return make


def doubling_functions(depth, calls):
    functions = []
    for level in range(depth):
        f, value = Builder("f"), "a"
        for _ in range(calls):
            value = getattr(f, f"F{level + 1}")(value, domain="local") if level + 1 < depth else f.Neg(value)
        functions.append(f.function(f"F{level}", ["a"], value))
    return model_with(lambda b: b.F0(W, domain="local"), functions)


def recursive_function():
    f = Builder("f")
    return model_with(lambda b: b.F(W, domain="local"), [f.function("F", ["a"], f.F("a", domain="local"))])


def cyclic_graph():
    model = model_with(lambda b: b.Neg(b.Neg(W)))
    model.graph.node[0].input[0] = model.graph.node[1].output[0]
    return model


def nested_branches():
    model = model_with()
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    graph.name = "innermost"
    return model


def tied_layers():
    b = Builder()
    y, tied = b.input(shape=("time", "batch", 1024)), b.ConstantOfShape([1, 4096, 1024])
    for _ in range(100):
        y = b.merge(b.lstm(y, weights=(tied, tied, None), hidden_size=1024))
    return b.model(y)


HUGE = 10**6
EXCESSIVE = {
    "fill": lambda: model_with(lambda b: b.ConstantOfShape([1, HUGE, HUGE])),
    "expand": lambda: model_with(lambda b: b.Expand(W, [HUGE * HUGE, 1, 1])),
    "tile": lambda: model_with(lambda b: b.Tile(W, [1, HUGE, HUGE])),
    "range": lambda: model_with(lambda b: b.Range(*np.float32([0, 1e12, 1]))),
    "pad": lambda: model_with(lambda b: b.Pad(W, [HUGE, HUGE, 0, 0, 0, 0])),
    "broadcast": lambda: model_with(lambda b: b.Add(b.ConstantOfShape([HUGE, 1]), b.ConstantOfShape([HUGE]))),
    "product": lambda: model_with(lambda b: b.MatMul(*[b.ConstantOfShape([4000, 4000])] * 2)),
    "doubling": lambda: model_with(repeated(lambda b, w: b.Concat(w, w, axis=1), 60)),
    "axes": lambda: model_with(lambda b: b.ConstantOfShape(b.Expand([1], [HUGE]))),
    "deep functions": lambda: doubling_functions(2000, 1),
    "deep branches": nested_branches,
    "tied layers": tied_layers,
}


@contextlib.contextmanager
def bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", EXCESSIVE)
def test_a_small_file_cannot_ask_for_much(name):
    model = EXCESSIVE[name]()
    # In a whole model, tied layers share their tensor.
    for read in (jax_lstm.load_onnx, jax_lstm.load_onnx_model)[: 1 if name == "tied layers" else 2]:
        with bounded_memory(), pytest.raises(ValueError, match=r"past the limit|nested too deeply"):
            read(model)


def test_functions_cannot_expand_without_end():
    with pytest.raises(ValueError, match=r"functions expand.*past the limit"):
        jax_lstm.load_onnx(doubling_functions(30, 2))


def column(b, dtype=np.float32):
    return b.Expand(dtype(1), [HUGE, 1])


# Inference predicts a small result for each, and NumPy would build a huge one.
MISLEADING = {
    "empty expansion": lambda b: b.Expand(np.float32([]), [HUGE, HUGE, 1]),
    "empty tiling": lambda b: b.Tile(W, [HUGE * HUGE, 1, 0]),
    "padded and cropped": lambda b: b.Pad(W, [HUGE * HUGE, 0, 0, 1 - HUGE * HUGE, 0, 0]),
    "clipped by a row": lambda b: b.Clip(column(b), b.ConstantOfShape([HUGE])),
    "scaled by a row": lambda b: b.DequantizeLinear(column(b, np.int8), b.ConstantOfShape([HUGE])),
    "one long block": lambda b: b.DequantizeLinear(np.int8([[1, 2]]), np.float32([[1]]), block_size=HUGE * HUGE),
    "many parts": lambda b: b.Split(W, num_outputs=10**9, outputs=2)[0],
}


@pytest.mark.parametrize("name", MISLEADING)
def test_nor_on_the_way_to_a_small_result(name):
    with bounded_memory(), pytest.raises(ValueError, match="Cannot read the LSTM node"):
        jax_lstm.load_onnx(model_with(MISLEADING[name]))


def test_a_decomposed_layer_beside_a_node_is_pointed_out():
    b, body = Builder(), Builder("body")
    z = body.MatMul(body.input("step"), b.constant(W[0].T))
    c = body.Add(body.Mul(body.Sigmoid(z), body.input("c")), body.Mul(body.Sigmoid(z), body.Tanh(z)))
    graph = body.graph(c, body.Mul(body.Sigmoid(z), body.Tanh(c)))
    y = b.Scan(b.input("c0"), b.input(), body=graph, num_scan_inputs=1, outputs=2)[1]
    with pytest.raises(ValueError, match=r"decomposed.*load_onnx_model.*plain JAX"):
        jax_lstm.load_onnx(b.model(y))
    with pytest.warns(UserWarning, match="further, decomposed LSTM"):
        jax_lstm.load_onnx(b.model(b.lstm(y, 4 * HIDDEN)))


@pytest.mark.parametrize("model", [cyclic_graph, recursive_function])
def test_cycles(model):
    with pytest.raises(ValueError, match="cycle"):
        jax_lstm.load_onnx(model())


def test_a_long_chain_needs_no_recursion():
    assert_loads(model_with(repeated(lambda b, w: b.Neg(w), 1201)))


def test_only_the_weights_are_evaluated():
    b = Builder()
    x = b.Unknown(b.Add(b.input(), b.ConstantOfShape([HUGE, HUGE, 1])), domain="local")
    assert jax_lstm.load_onnx(b.model(b.lstm(b.merge(b.lstm(x)), HIDDEN))).config.num_layers == 2
