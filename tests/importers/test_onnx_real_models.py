"""Real models, against onnxruntime on the tensors that each model feeds its LSTMs."""

import contextlib
import subprocess
import sys
import wave

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_builder import run

import jax_lstm
from reference import relative_error


@pytest.fixture(scope="module")
def speech(data):
    with wave.open(str(data / "sample.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)[7 * 16000 :].astype(np.float32) / 32768


@pytest.fixture(scope="module")
def kokoro():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", etag_timeout=5)
    except OSError as error:
        pytest.skip(f"needs Kokoro from Hugging Face: {error}")


def lstm_nodes(graph):
    return [node for node in graph.node if node.op_type.endswith("LSTM")]


def observe(model, nodes, feeds):
    """For each node: X, initial_h, initial_c, Y, Y_h and Y_c, or None where it has none."""
    names = [[node.input[0], *[*node.input[5:7], "", ""][:2], *[*node.output, "", ""][:3]] for node in nodes]
    wanted = sorted({name for row in names for name in row if name})
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, wanted))
    values = dict(zip(wanted, run(model, **feeds), strict=True))
    return [[values.get(name) for name in row] for row in names]


def error_of(path, node, observed):
    """Runs a stack as a user would: it is given a carry only if the listing says that it needs one."""
    [stack] = [stack for stack in jax_lstm.list_onnx(path) if stack.node == node]
    assert stack.num_layers == len(observed) and "seq_lengths" not in stack.runtime_inputs
    x, h0, c0, y, h, c = zip(*observed, strict=True)
    carry = (np.concatenate(c0), np.concatenate(h0)) if stack.runtime_inputs else None
    weights = jax_lstm.load_onnx(path, node)
    assert not weights.config.required_inputs
    final, output = jax_lstm.lstm(weights, x[0], carry, time_major=True, precision="highest", implementation="xla")
    error = relative_error(output, y[-1].swapaxes(1, 2).reshape(output.shape))
    print(f"{node}: {error:.1e}")
    if stack.runtime_inputs:
        error = np.maximum(error, relative_error(final, (np.concatenate(c), np.concatenate(h))))
    return error


def error_of_only_stack(path, feeds):
    model = onnx.load(path)
    nodes = lstm_nodes(model.graph)
    return error_of(path, nodes[0].name, observe(model, nodes, feeds))


@pytest.mark.parametrize(
    ("name", "bar"), [("segmentation-3.0", 1e-4), ("pyannote_fp16", 1e-3), ("pyannote_int8", 5e-2)]
)
def test_pyannote(data, speech, name, bar):
    with pytest.warns(UserWarning, match="float model's") if "int8" in name else contextlib.nullcontext():
        assert error_of_only_stack(data / f"{name}.onnx", {"input": speech[:320000].reshape(2, 1, -1)}) < bar


def test_pytorchs_default_export(data, speech):
    model = onnx.load(data / "segmentation-3.0.onnx")
    [[features, *_]] = observe(model, lstm_nodes(model.graph)[:1], {"input": speech[:320000].reshape(2, 1, -1)})
    assert error_of_only_stack(data / "torch213_default.onnx", {"x": features[100:112].swapaxes(0, 1)}) < 1e-4


def test_dtln(data, speech):
    path, state = data / "dtln_model_1.onnx", np.zeros((1, 2, 128, 2), np.float32)
    for start in (8000, 8128, 8256):
        feeds = {"input_2": np.abs(np.fft.rfft(speech[start : start + 512]))[None, None], "input_3": state}
        state = run(path, **feeds)[1]
    assert error_of_only_stack(path, feeds) < 1e-4


def test_aecmos(data, speech):
    path, model = data / "aecmos.onnx", onnx.load(data / "aecmos.onnx")
    frames = np.lib.stride_tricks.sliding_window_view(speech, 318)[::160][:1200]
    spectra = np.log10(np.abs(np.fft.rfft(frames)) + 1e-4).reshape(1, 3, -1, 160) / 2 + 1
    nodes = [node for node in model.graph.node if node.op_type == "GRU"]
    feeds = {"input": spectra, "h0": np.random.default_rng(0).uniform(-1, 1, (4, 1, 64)).astype(np.float32)}
    x, h0, _, y, h, _ = zip(*observe(model, nodes, feeds), strict=True)
    [stack] = jax_lstm.list_onnx(path, cell="gru")
    assert (stack.num_layers, stack.runtime_inputs) == (2, ("initial_carry",))
    weights = jax_lstm.load_onnx(path, cell="gru")
    assert not weights.config.required_inputs
    final, output = jax_lstm.gru(weights, x[0], np.concatenate(h0), time_major=True, precision="highest")
    error = relative_error((final, output), (np.concatenate(h), y[-1].swapaxes(1, 2).reshape(output.shape)))
    print(f"{stack.node}: {error:.1e}")
    assert error < 1e-5


def silero_feeds(speech):
    frames = np.lib.stride_tricks.sliding_window_view(speech, 576)[::512][:120]
    return {"input": frames, "h": np.zeros((1, 1, 128), np.float32), "c": np.zeros((1, 1, 128), np.float32)}


def test_sileros_sequence(data, speech):
    assert error_of_only_stack(data / "silero_vad_16k_sequence.onnx", silero_feeds(speech)) < 1e-4


@pytest.mark.parametrize("implementation", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_sileros_sequence_in_chunks_is_one_long_call(data, speech, implementation):
    model = onnx.load(data / "silero_vad_16k_sequence.onnx")
    [[x, *_]] = observe(model, lstm_nodes(model.graph), silero_feeds(speech))
    weights, options = jax_lstm.load_onnx(model), {"time_major": True, "implementation": implementation}
    carry, chunks = (np.zeros((1, 1, 128), np.float32),) * 2, []
    whole = jax_lstm.lstm(weights, x, carry, **options)
    for chunk in np.split(x, 4):
        carry, y = jax_lstm.lstm(weights, chunk, carry, **options)
        chunks.append(y)
    # At the default precision on a GPU, a last-bit difference can move an operand by one TF32 step.
    bar = 1e-5 if next(iter(y.devices())).platform == "cpu" else 1e-3
    assert relative_error((carry, np.concatenate(chunks)), whole) < bar


def with_branches_taken(graph, target):
    """The graph's nodes, with each If on the way to the node `target` replaced by the branch that holds it."""
    for index, node in enumerate(graph.node):
        if node.name == target:
            return graph.node[: index + 1]
        for attribute in node.attribute if node.op_type == "If" else ():
            if inner := with_branches_taken(attribute.g, target):
                return [*graph.node[:index], *inner]
    return []


def test_silero_v5(data, speech):
    path = data / "silero_vad_v5.onnx"
    stacks = jax_lstm.list_onnx(path)
    assert len({stack.location for stack in stacks}) == 4
    with pytest.raises(ValueError, match="4 LSTM stacks"):
        jax_lstm.load_onnx(path)
    for stack in stacks:
        step = 1 if stack.location.startswith("then_branch") else 2
        audio = speech[8000 : 8000 + 3 * 576 : step].reshape(3, -1)
        feeds = {"input": audio, "sr": np.array(16000 // step), "state": np.zeros((2, 3, 128), np.float32)}
        feeds["state"] = run(path, **feeds)[1]
        model = onnx.load(path)
        nodes = with_branches_taken(model.graph, stack.node)
        model.graph.CopyFrom(onnx.helper.make_graph(nodes, "taken", model.graph.input, [], model.graph.initializer))
        assert error_of(path, stack.node, observe(model, nodes[-1:], feeds)) < 1e-4


def test_sileros_decomposed_export(data):
    with pytest.raises(ValueError, match=r"no LSTM node.*exporter probably decomposed.*load_onnx_model.*from_torch"):
        jax_lstm.load_onnx(data / "silero_vad_16k_op15.onnx")


@pytest.mark.slow
def test_kokoro(kokoro):
    model = onnx.load(kokoro)
    nodes = lstm_nodes(model.graph)
    assert len(nodes) == 6
    feeds = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.15, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    observed = observe(model, nodes, feeds)
    for node, tensors in zip(nodes, observed, strict=True):
        assert error_of(model, node.name, [tensors]) < 1e-4


@pytest.mark.slow
def test_kokoros_waveform_is_as_near_onnxruntimes_as_that_is_after_one_rounding(kokoro):
    def spectrogram(waveform):
        frames = np.lib.stride_tricks.sliding_window_view(np.ravel(waveform), 1024)[::256]
        return np.log(abs(np.fft.rfft(frames * np.hanning(1024))) + 1e-5)

    rng, session = np.random.default_rng(0), onnxruntime.InferenceSession(kokoro, providers=["CPUExecutionProvider"])
    style = rng.normal(0, 0.15, (1, 256)).astype(np.float32)
    feeds = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), "style": style, "speed": np.float32([1])}
    styles = style, *np.nextafter(style, rng.choice(np.float32([-9, 9]), (3, 1, 256)))
    expected, *moved = (spectrogram(session.run(None, feeds | {"style": each})[0]) for each in styles)
    apply, params = jax_lstm.load_onnx_model(kokoro, precision="highest")
    (waveform,) = apply(params, feeds).values()
    ours, *own = (abs(each - expected).mean() for each in (spectrogram(waveform), *moved))
    assert ours < 1.25 * max(own)  # onnxruntime's own changes differ from each other by a quarter


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_kokoros_peak_memory(kokoro):
    program = """if True:
        import os, re, sys, jax, jax_lstm
        def read(field): return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
        jax.numpy.zeros(1).block_until_ready()
        before = read("VmRSS")
        for stack in jax_lstm.list_onnx(sys.argv[1])[:2]:
            jax_lstm.load_onnx(sys.argv[1], stack.node)
        print((read("VmHWM") - before) / os.path.getsize(sys.argv[1]))
    """
    ratio = float(subprocess.run([sys.executable, "-c", program, kokoro], capture_output=True, check=True).stdout)
    print(f"peak: {ratio:.2f} times the file")
    assert ratio < 2.5
