"""What the examples share: reading audio, finding a model, and their command lines."""

import hashlib
import http.server
import importlib
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

import _model_files
from _audio import SAMPLE_RATE, read_audio


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "gains", "seconds"),
    [
        ("mono.wav", 16_000, [1], 1),
        ("telephone.wav", 8_000, [1], 1),
        ("stereo.wav", 44_100, [1.5, 0.5], 25),  # More than one block.
        ("surround.flac", 48_000, [1.8, 0.2, 1, 1, 1.5, 0.5], 1),
    ],
)
def test_audio_becomes_16_khz_mono(tmp_path, name, rate, gains, seconds):
    soundfile.write(tmp_path / name, np.outer(tone(rate, seconds), gains), rate)
    audio = read_audio(tmp_path / name)
    assert audio.dtype == np.float32
    assert audio.shape == (SAMPLE_RATE * seconds,)
    np.testing.assert_allclose(audio[500:-500], tone(SAMPLE_RATE, seconds)[500:-500], atol=1e-4)


def test_reading_never_holds_the_whole_source(tmp_path):
    frames = 96_000 * 120
    soundfile.write(tmp_path / "long.wav", np.zeros((frames, 2), np.int16), 96_000)
    tracemalloc.start()
    read_audio(tmp_path / "long.wav")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames * 2 * 4 / 2


@pytest.mark.parametrize("example", ["segment_speakers", "stream_voice_activity"])
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "The file is empty"),
        (lambda path: path.write_text("Minutes of the meeting. " * 9), "Cannot read .* as audio.* Give a WAV"),
        (lambda path: soundfile.write(path, np.zeros(0), 16_000), "no samples"),
        (lambda path: soundfile.write(path, np.full(9, np.nan), 16_000, "FLOAT"), "NaN"),
    ],
    ids=["missing", "folder", "empty", "text", "header only", "nan"],
)
def test_bad_audio_gets_a_message(tmp_path, example, write, message):
    write(tmp_path / "bad.wav")
    with pytest.raises(SystemExit, match=message) as error:
        importlib.import_module(example).main([str(tmp_path / "bad.wav"), "--model", "unread.onnx"])
    assert "bad.wav" in str(error.value)


@pytest.mark.parametrize(
    ("example", "model", "message"),
    [
        ("segment_speakers", "silero_vad_16k_sequence.onnx", "not those of pyannote's segmentation-3.0"),
        ("segment_speakers", "missing.onnx", "missing.onnx"),
        ("stream_voice_activity", "segmentation-3.0.onnx", "not those of silero_vad_16k_sequence.onnx"),
        ("stream_voice_activity", "silero_vad_v5.onnx", "not those of silero_vad_16k_sequence.onnx"),
        ("stream_voice_activity", "sample.rttm", "sample.rttm"),
    ],
)
def test_a_wrong_model_gets_a_message(data, example, model, message):
    with pytest.raises(SystemExit, match=message):
        importlib.import_module(example).main([str(data / "sample.wav"), "--model", str(data / model)])


@pytest.mark.parametrize("example", ["segment_speakers", "stream_voice_activity", "train"])
def test_help(example, capsys):
    with pytest.raises(SystemExit) as error:
        importlib.import_module(example).main(["--help"])
    assert error.value.code == 0
    assert "usage:" in capsys.readouterr().out


def test_an_incomplete_hub_address_gets_a_message():
    with pytest.raises(ValueError, match="hf://OWNER/REPOSITORY/FILE"):
        _model_files.find_model("hf://owner/repository")


def test_a_hub_model_is_downloaded_once(tmp_path):
    content, downloads = b"the model's bytes", []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/owner/repository/resolve/main/onnx/model.onnx" else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            downloads.append(self.path)
            self.do_HEAD()
            self.wfile.write(content)

    program = """
from _model_files import find_model
for _ in range(2):
    print(find_model("hf://owner/repository/onnx/model.onnx").read_text())
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        folder = Path(_model_files.__file__).parent
        result = subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True)
        server.shutdown()
    assert result.stdout.splitlines() == [content, content], result.stderr
    assert downloads.count("/owner/repository/resolve/main/onnx/model.onnx") == 1
