import re

import jax
import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
from pyannote.core import Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.detection import DetectionErrorRate

import stream_voice_activity as example
from _audio import SAMPLE_RATE, read_audio


@pytest.fixture(scope="module")
def path(data):
    return data / "silero_vad_16k_sequence.onnx"


@pytest.fixture(scope="module")
def audio(data):
    return read_audio(data / "sample.wav")


def check_against_onnxruntime(path, audio):
    chunks, zeros = example.split_chunks(audio), np.zeros((1, 1, 128), np.float32)
    expected = onnxruntime.InferenceSession(path).run(None, {"input": chunks.copy(), "h": zeros, "c": zeros})[0]
    model = example.Silero(path, "highest")
    latencies = []
    streamed = list(example.stream(example.compile_detector(model, 1), chunks, latencies))
    _, whole = example.compile_detector(model, len(chunks))(example.initial_carry(), chunks)
    assert len(latencies) == len(chunks)
    np.testing.assert_allclose(streamed, expected, rtol=0, atol=1e-3)
    np.testing.assert_allclose(whole, expected, rtol=0, atol=1e-3)
    assert list(example.speech_spans(streamed, 30)) == list(example.speech_spans(whole.tolist(), 30))


def run(recording, path, capsys, *flags):
    """Runs the program, checks that both of its runs print the same spans, and returns them."""
    example.main([str(recording), "--model", str(path), *flags])
    output = capsys.readouterr().out
    assert "chunk latency" in output
    streamed, whole = (re.findall(r"speech +(\S+) to +(\S+) s", part) for part in output.split("In one call:"))
    assert streamed == whole
    return [Segment(float(start), float(end)) for start, end in whole]


def test_probabilities_match_onnxruntime(cpu, path, audio):
    check_against_onnxruntime(path, audio)


@pytest.mark.gpu
def test_probabilities_match_onnxruntime_on_a_gpu(path, audio):
    check_against_onnxruntime(path, audio)


def test_highest_precision_covers_every_product(cpu, path):
    model = example.Silero(path, "highest")
    text = jax.jit(lambda *args: model(*args)).lower(example.initial_carry(), np.zeros((9, 576), np.float32)).as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    assert len(products) >= 7
    assert all("HIGHEST" in product for product in products)


def test_a_stereo_flac_at_44_khz_gives_the_reference_speech(cpu, data, path, audio, tmp_path, capsys):
    soundfile.write(tmp_path / "call.flac", np.outer(soxr.resample(audio, SAMPLE_RATE, 44_100), [1.2, 0.8]), 44_100)
    found = Timeline(run(tmp_path / "call.flac", path, capsys)).to_annotation()
    reference = load_rttm(data / "sample.rttm")["sample"]
    assert DetectionErrorRate()(reference, found, uem=Timeline([Segment(0, 30)])) < 0.05


@pytest.mark.parametrize("samples", [100, SAMPLE_RATE])
def test_a_silent_recording_has_no_speech(cpu, path, tmp_path, capsys, samples):
    soundfile.write(tmp_path / "silent.wav", np.zeros(samples), SAMPLE_RATE)
    assert run(tmp_path / "silent.wav", path, capsys, "--precision", "default") == []


def test_a_chunk_is_512_new_samples_after_64_of_context():
    audio = np.arange(1, 601, dtype=np.float32)
    first, second = example.split_chunks(audio)
    np.testing.assert_array_equal(first, np.r_[np.zeros(64), audio[:512]])
    np.testing.assert_array_equal(second, np.r_[audio[448:], np.zeros(424)])


@pytest.mark.parametrize(
    ("runs", "spans"),
    [
        ([(0.4, 30)], []),  # Never loud enough to start.
        ([(0.9, 7), (0.0, 23)], []),  # Too short.
        ([(0.0, 2), (0.9, 5), (0.4, 5), (0.0, 18)], [(2, 12)]),  # Between the thresholds, speech goes on.
        ([(0.9, 10), (0.0, 3), (0.9, 10), (0.0, 7)], [(0, 23)]),  # A short pause.
        ([(0.9, 10), (0.0, 4), (0.9, 16)], [(0, 10), (14, 29.5)]),  # A long one, and speech to the last sample.
    ],
)
def test_speech_spans(runs, spans):
    probabilities = [probability for probability, chunks in runs for _ in range(chunks)]
    found = list(example.speech_spans(probabilities, duration=29.5 * example.CHUNK_SECONDS))
    np.testing.assert_allclose(found, np.array(spans) * example.CHUNK_SECONDS)
