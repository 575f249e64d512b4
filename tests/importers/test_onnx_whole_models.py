"""Real models, whole and under `jit`, against onnxruntime. docs/onnx.md says which package holds each file."""

import contextlib
import wave

import jax
import numpy as np
import onnxruntime
import optax
import pytest

import jax_lstm
from reference import random_array, relative_error


@pytest.fixture(scope="module")
def speech(data):
    with wave.open(str(data / "sample.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768


def noise(*shape):
    return random_array(*shape, seed=sum(shape)) / 3


def rows(speech, count, samples):
    return speech[7 * 16000 :][: count * samples].reshape(count, samples)


def pyannote(speech, n):
    return {"input": rows(speech, n, 50_001 // n)[:, None]}


def silero(speech, n, rate=16000):
    return {"input": rows(speech, n, 576 * rate // 16000), "state": noise(2, n, 128), "sr": np.array(rate)}


def silero_sequence(speech, n):
    return {"input": rows(speech, 20 * n, 576), "h": noise(1, 1, 128), "c": noise(1, 1, 128)}


def masked(speech, n):
    return {"x": noise(1 + n, 7 * n, 5) * (noise(1 + n, 7 * n, 1) > -0.2)}


def line_of_text(speech, n):
    return {"input1": np.abs(noise(1, 1, 64, 60 * n))}


def gtcrn(speech, n):
    caches = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16), "inter_cache": (2, 1, 33, 16)}
    return {name: noise(*shape) / n for name, shape in {"mix": (1, 257, 1, 2), **caches}.items()}


# Each file's inputs, at the size 1 or 2.
MODELS = {
    "segmentation-3.0": pyannote,
    "pyannote_fp16": pyannote,
    "pyannote_int8": pyannote,
    "torch213_default": lambda speech, n: {"x": noise(2, 12, 60) / n},
    "silero_vad_v5": lambda speech, n: silero(speech, n, 8000 * n),
    "silero_vad_16k_op15": silero,
    "silero_vad_16k_sequence": silero_sequence,
    "dtln_model_1": lambda speech, n: {"input_2": n * np.abs(noise(1, 1, 257)), "input_3": noise(1, 2, 128, 2)},
    "aecmos": lambda speech, n: {"input": np.abs(noise(1, 3, 80 * n, 160)), "h0": noise(4, 1, 64)},
    "tf2onnx_masked": masked,
    "common": line_of_text,
    "common_old": line_of_text,
    "ch_PP-OCRv2_rec_infer": lambda speech, n: {"x": noise(n, 3, 32, 100 * n)},
    "en_ppstructure_mobile_v2_SLANet": lambda speech, n: {"x": noise(1, 3, 96 * n, 96)},
    "gtcrn_simple": gtcrn,
    "denoiser_model": lambda speech, n: {
        "input_frame": rows(speech, 2, 512)[n - 1],
        "states": np.abs(noise(46136)) * (n - 1),
        "atten_lim_db": np.zeros((), np.float32),
    },
    "plcmos_v2": lambda speech, n: {"degraded_audio": noise(1, 1, 45 * n, 257), "rater_embed": noise(1, 64)},
    "silero_vad": lambda speech, n: {
        "input": rows(speech, n, 768 * n),
        "sr": np.array(16000),
        "h": noise(2, n, 64),
        "c": noise(2, n, 64),
    },
    "Nakdimon": lambda speech, n: {"input": np.random.default_rng(0).integers(0, 30, (n, 20 * n), np.int32)},
    "decoder_model": lambda speech, n: {
        "input_2": noise(n, 5 * n, 32),
        "input_3": noise(n, 256),
        "input_4": -noise(n, 256),
    },
}
# Their own rounding. onnxruntime computes float16 models in float32, and quantizes an int8 LSTM's activations.
ROUNDED = {"pyannote_fp16": 5e-3, "pyannote_int8": 2e-2, "common_old": 2e-2}
QUICK = ("silero_vad_v5", "tf2onnx_masked")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_against_onnxruntime(data, speech, name):
    if not (path := data / f"{name}.onnx").exists():
        pytest.skip(f"needs {path.name} in JAX_LSTM_TEST_DATA")
    with pytest.warns(match="float model's") if name in ("pyannote_int8", "common_old") else contextlib.nullcontext():
        apply, params = jax_lstm.load_onnx_model(path, precision="highest")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session, errors = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]), []
    for inputs in (MODELS[name](speech, n) for n in (1, 2)):
        expected = zip(session.get_outputs(), session.run(None, inputs), strict=True)
        static = {"sr": inputs.pop("sr")} if "sr" in inputs else {}
        outputs = jax.jit(lambda params, inputs, static=static: apply(params, inputs | static))(params, inputs)
        errors += [relative_error(outputs[output.name], array) for output, array in expected]
    print(f"{name}: {max(errors):.1e}")
    assert np.max(errors) < ROUNDED.get(name, 1e-4)


def test_sileros_sample_rate_must_be_static(data, speech):
    apply, params = jax_lstm.load_onnx_model(data / "silero_vad_v5.onnx")
    with pytest.raises(ValueError, match=r"the If node 'If_0' must know.*Make 'sr' static"):
        jax.jit(apply)(params, silero(speech, 1))


@pytest.mark.parametrize(
    "implementation", [pytest.param("xla", marks=pytest.mark.slow), pytest.param("mosaic", marks=pytest.mark.gpu)]
)
def test_fine_tuning_pyannote(data, speech, implementation):
    """In these two seconds one person talks. The model learns to give them the label that it likes least."""
    apply, params = jax_lstm.load_onnx_model(data / "segmentation-3.0.onnx", implementation=implementation)
    x, optimizer = speech[int(11.2 * 16000) :][None, None, :32000], optax.adam(1e-4)
    label = 1 + np.argmin(jax.jit(apply)(params, {"input": x})["output"][0, :, 1:4].mean(axis=0))

    @jax.jit
    def step(params, state):
        loss, gradient = jax.value_and_grad(lambda p: -apply(p, {"input": x})["output"][..., label].mean())(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, loss

    trained, state, losses = params, optimizer.init(params), []
    for _ in range(8):
        trained, state, loss = step(trained, state)
        losses.append(float(loss))
    assert losses[-1] < 0.9 * losses[0], losses
    assert all((trained[name] != params[name]).any() for name in params if params[name].ndim > 1)


@pytest.mark.slow
def test_pyannotes_gradient_is_on_the_kernels(data):
    apply, params = jax_lstm.load_onnx_model(data / "segmentation-3.0.onnx", implementation="mosaic")

    def loss(params):
        return apply(params, {"input": jax.numpy.ones((2, 1, 160000))})["output"].sum()

    forward, both = (
        jax.jit(f).trace(params).lower(lowering_platforms=("cuda",)).as_text() for f in (loss, jax.grad(loss))
    )
    assert 0 < forward.count("@mosaic_gpu") < both.count("@mosaic_gpu")
