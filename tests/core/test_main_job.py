"""From an ONNX file to a module to its output."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_lstm
import quickstart
from devices import has_kernels
from reference import reference_lstm, relative_error

PATH = "mosaic" if has_kernels() else "xla"


def report(capsys, *arguments):
    quickstart.main([str(argument) for argument in arguments])
    lines = dict(re.findall(r"^(\w+): +(.*)$", capsys.readouterr().out, re.MULTILINE))
    return lines["Path"].split(":")[0], float(lines["Error"].split()[0])


@pytest.mark.smoke
def test_quickstart_without_a_download(capsys):
    path, error = report(capsys, "--batch", 2)
    assert path == PATH and 0 < error < 1e-3


@pytest.mark.parametrize(("model", "bar"), [("segmentation-3.0.onnx", 1e-4), ("pyannote_fp16.onnx", 1e-3)])
def test_quickstart_on_pyannote(capsys, data, model, bar):
    pytest.importorskip("soundfile")
    path, error = report(capsys, data / model, data / "sample.wav", "--batch=2", "--precision=highest")
    assert path == PATH and 0 < error < bar


@pytest.mark.parametrize("model", ["dtln_model_1.onnx", "torch213_default.onnx"])
def test_quickstart_refuses_a_model_that_takes_no_audio(capsys, data, model):
    pytest.importorskip("soundfile")
    with pytest.raises(SystemExit):
        quickstart.main([str(data / model), str(data / "sample.wav")])
    assert "not like pyannote's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["model.onnx"], "give a recording too"), (["--batch", "0"], "at least 1"), (["a.onnx", "b.wav"], "b.wav")],
)
def test_quickstart_explains_bad_arguments(capsys, arguments, message):
    pytest.importorskip("soundfile")
    with pytest.raises(SystemExit) as stop:
        quickstart.main(arguments)
    assert stop.value.code and message in capsys.readouterr().err


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    quickstart.write_model(path := tmp_path_factory.mktemp("model") / "model.onnx")
    return path


def linen_call(path, x, **options):
    model = jax_lstm.linen.LSTM.from_onnx(path, **options)
    return jax.jit(model.apply), model.init(jax.random.key(0), x)


def nnx_call(path, x, **options):
    return jax.jit(lambda layer, x: layer(x)), jax_lstm.nnx.LSTM.from_onnx(path, **options)


@pytest.mark.smoke
@pytest.mark.parametrize("make", [linen_call, nnx_call])
def test_on_hopper_a_module_is_kernels_alone(model_file, make):
    x = jnp.zeros((32, 589, 60))
    call, state = make(model_file, x, implementation="mosaic")
    text = call.trace(state, x).lower(lowering_platforms=("cuda",)).as_text()
    operations = set(re.findall(r"stablehlo\.(\w+)", text))
    assert "mosaic_gpu" in text
    assert not operations & {"dot_general", "dot", "convolution", "while", "reduce_precision"}


@pytest.mark.usefixtures("strict_cpu")
def test_from_onnx_takes_a_node_and_runs_abstractly(model_file):
    x = jax.random.normal(jax.random.key(0), (1, 3, 60))
    call, layer = nnx_call(model_file, x, node="lstm0", precision="highest", implementation="xla")
    assert relative_error(call(layer, x), reference_lstm(jax_lstm.load_onnx(model_file), x)[1]) < 1e-5
    assert nnx.eval_shape(lambda: jax_lstm.nnx.LSTM.from_onnx(model_file)).layer_3.w.shape == (2, 512, 256)
    with pytest.raises(ValueError, match="lstm0"):
        jax_lstm.linen.LSTM.from_onnx(model_file, node="decoder")
