import jax
import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
from flax import nnx
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate

import jax_lstm
import segment_speakers as example
from _audio import SAMPLE_RATE, read_audio
from _pyannote import CLASS_SPEAKERS, FRAME_HOP, FRAMES, HOP, WINDOW


@pytest.fixture(scope="module")
def path(data):
    return data / "segmentation-3.0.onnx"


@pytest.fixture(scope="module")
def audio(data):
    return read_audio(data / "sample.wav")


@pytest.fixture(scope="module")
def expected_classes(path, audio):
    return onnxruntime_scores(path, audio).argmax(axis=-1)


def onnxruntime_scores(path, audio):
    windows = np.stack([audio[start : start + WINDOW] for start in range(0, len(audio) - WINDOW + 1, HOP)])
    return onnxruntime.InferenceSession(path).run(None, {"input": windows[:, None]})[0]


def annotation(turns):
    result = Annotation()
    for start, end, speaker in turns:
        result[Segment(start, end), speaker] = speaker
    return result


def error_rate(reference, hypothesis, seconds=30):
    return DiarizationErrorRate()(reference, hypothesis, uem=Timeline([Segment(0, seconds)]))


def run(recording, path, folder, *flags):
    """Runs the program, checks its plot, and returns the turns in its RTTM file."""
    example.main([str(recording), "--model", str(path), "--output", str(folder), *flags])
    assert (folder / f"{recording.stem}.timeline.png").read_bytes().startswith(b"\x89PNG")
    rttm = folder / f"{recording.stem}.rttm"
    return load_rttm(rttm).popitem()[1] if rttm.read_text() else Annotation()


@pytest.mark.parametrize("flax_lstm", [False, True])
def test_probabilities_match_onnxruntime(cpu, path, audio, flax_lstm):
    # Windows that share a convolution must still be normalized apart: these differ in level and in offset.
    stretch = audio[8 * HOP : 20 * HOP] * np.geomspace(0.02, 2, 12 * HOP, dtype=np.float32) + 0.05
    with jax.default_matmul_precision("highest"):
        graph, state = nnx.split(example.load_model(path, flax_lstm=flax_lstm))
        scores = jax.jit(lambda state, x: nnx.merge(graph, state)(x))(state, stretch)
    np.testing.assert_allclose(np.exp(scores), np.exp(onnxruntime_scores(path, stretch)), atol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DynamicQuantizeLSTM")
@pytest.mark.parametrize("name", ["pyannote_fp16", "pyannote_int8"])
def test_smaller_files_give_nearly_the_same_classes(cpu, data, audio, expected_classes, name):
    classify = example.compile_model(example.load_model(data / f"{name}.onnx"), 2)
    assert np.mean(classify(audio[8 * HOP : 19 * HOP]) == expected_classes[8:10]) > 0.97


@pytest.mark.slow
def test_classes_match_onnxruntime_across_batches(cpu, path, audio, expected_classes):
    classes = example.classify_windows(example.compile_model(example.load_model(path), 8), audio, 8)
    assert classes.shape == expected_classes.shape == (21, FRAMES)
    assert np.mean(classes == expected_classes) >= 0.999


@pytest.mark.gpu
def test_classes_match_onnxruntime_on_the_kernels(path, audio, expected_classes):
    assert "mosaic" in str(jax_lstm.explain(jax_lstm.load_onnx(path), jax.numpy.zeros((21, FRAMES, 60))))
    classes = example.classify_windows(example.compile_model(example.load_model(path), 21), audio, 21)
    assert np.mean(classes == expected_classes) >= 0.999


@pytest.mark.slow
def test_a_stereo_flac_at_44_khz_gives_the_reference_turns(cpu, data, path, audio, expected_classes, tmp_path, capsys):
    recording = tmp_path / "a call.flac"
    soundfile.write(recording, np.outer(soxr.resample(audio, SAMPLE_RATE, 44_100), [1.2, 0.8]), 44_100)
    found = run(recording, path, tmp_path / "new folder")
    assert found.uri == "a_call"
    assert "30.0 s of audio, 21 windows" in capsys.readouterr().out
    assert error_rate(annotation(example.find_turns(example.stitch(expected_classes), 30)), found) < 0.01
    assert error_rate(load_rttm(data / "sample.rttm")["sample"], found) < 0.1


def test_a_recording_shorter_than_a_window(cpu, path, audio, tmp_path):
    # sample.rttm has one speaker talk all through these three seconds.
    soundfile.write(tmp_path / "short.wav", audio[int(11.2 * SAMPLE_RATE) :][: 3 * SAMPLE_RATE], SAMPLE_RATE)
    found = run(tmp_path / "short.wav", path, tmp_path, "--flax-lstm")
    assert found.get_timeline().extent().end <= 3.001
    assert error_rate(annotation([(0, 3, 0)]), found, seconds=3) < 0.1


def test_a_silent_recording_has_no_turns(cpu, path, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(WINDOW + 1), SAMPLE_RATE)
    assert not run(tmp_path / "silent.wav", path, tmp_path)


@pytest.mark.parametrize(("samples", "windows"), [(1, 1), (WINDOW, 1), (WINDOW + 1, 2), (WINDOW + 2 * HOP, 3)])
def test_windows_cover_the_recording(samples, windows):
    assert example.count_windows(samples) == windows


def test_stitching_undoes_each_windows_own_numbering():
    rng = np.random.default_rng(0)
    turns = [1, 4, 2, 0, 3, 5, 1, 6]  # Two seconds of each class at most, so that nobody pauses for a whole window.
    truth = CLASS_SPEAKERS[np.repeat(turns * 9, rng.integers(40, 110, 9 * len(turns)))]
    starts = [round(window * HOP / FRAME_HOP) for window in range(50)]
    windows = [truth[start : start + FRAMES, rng.permutation(3) if start else slice(None)] for start in starts]
    classes = (np.array(windows)[:, :, None] == CLASS_SPEAKERS).all(axis=-1).argmax(axis=-1)
    np.testing.assert_array_equal(example.stitch(classes), truth[: starts[-1] + FRAMES])


def test_turns_end_with_the_recording():
    active = np.zeros((FRAMES, 3), bool)
    active[100:200, 1] = active[150:, 0] = active[400:, 2] = True
    expected = [(1.710, 3.398, 1), (2.554, 5.0, 0)]
    np.testing.assert_allclose(example.find_turns(active, duration=5.0), expected, atol=1e-3)
