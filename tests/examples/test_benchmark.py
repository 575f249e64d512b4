import dataclasses
import json

import jax
import numpy as np
import pytest
from jax.experimental import rnn

import benchmark
import benchmark_report
from benchmarking import cell_peers, jax_peers
from benchmarking import shapes as benchmark_shapes
from benchmarking.cases import Case
from benchmarking.report import table_row
from benchmarking.targets import targets
from reference import random_array, random_weights, reference_lstm, relative_error

TORCH = "cudnn" if jax.default_backend() == "gpu" else "torch-cpu"


def run(tmp_path, command):
    """The exit status and the last row's results. A flag in the command overrides these."""
    path = tmp_path / "results.json"
    status = benchmark.main(["--seconds", "0.001", "--processes", "1", "--json", str(path), *command.split()])
    return status, json.loads(path.read_text())["rows"][-1]["results"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "others"),
    [("2bi,3,8,5,2", ["flax"]), ("gru:1bi,3,8,5,2", ["flax"]), ("1bi,3,8p4,5,2", [])],
    ids=["lstm", "gru", "projection"],
)
def test_the_peers_that_have_the_cell_agree_and_are_timed(tmp_path, capsys, shape, others):
    status, results = run(tmp_path, f"{shape} --passes train --peers jax-lstm cudnn flax")
    assert status == 0
    assert [peer for peer, result in results.items() if result["ms"] > 0] == ["jax-lstm", TORCH, *others]
    written = capsys.readouterr().out + (tmp_path / "results.json").read_text()
    assert ("cudnn" in written.lower()) == (jax.default_backend() == "gpu")


@pytest.mark.parametrize(("shape", "timed"), [("2,3,8,5,2", True), ("gru:1,3,8,5,2", True), ("1bi,3,8,5,2", False)])
def test_a_call_for_each_step_agrees_where_there_is_one_direction(tmp_path, shape, timed):
    status, results = run(tmp_path, f"{shape} --passes train --peers jax-lstm-steps")
    assert status == 0
    assert [result["ms"] > 0 for result in results.values()] == [True] * timed


@pytest.mark.slow
def test_variants_and_a_narrow_dtype(tmp_path):
    options = "--passes forward --peers jax-lstm-nnx --dtype bfloat16 --lengths --resets 0.3 --mask --onnx-cell"
    status, results = run(tmp_path, f"1,3,8,5,2 {options}")
    assert status == 0
    assert list(results) == ["jax-lstm-nnx", *(f"jax-lstm+{x}" for x in ("lengths", "resets", "mask", "onnx-cell"))]


@pytest.mark.slow
def test_calls_compiled_in_other_processes(tmp_path):
    status, results = run(tmp_path, "gru:1,3,8,5,2 --peers jax-lstm jax-lstm-drop-in jax-lstm-linen --processes 2")
    assert status == 0
    assert [result["ms"] > 0 for result in results.values()] == [True] * 3


@pytest.mark.parametrize(
    "cell", ["spiking", *(pytest.param(x, marks=pytest.mark.slow) for x in ("light_gru", "zoneout_lstm"))]
)
def test_a_cell_is_timed_beside_our_lstm(tmp_path, cell):
    status, results = run(tmp_path, f"{cell}:3,8,7,2 --passes train")
    assert status == 0
    assert [peer for peer, each in results.items() if each["first_s"] > 0] == ["jax-lstm-scan", "lax-scan", "jax-lstm"]


@pytest.mark.parametrize("cell", ["elman", "light_gru", "spiking"])
def test_a_wrong_scan_is_not_timed(tmp_path, monkeypatch, cell):
    monkeypatch.setitem(cell_peers.SCANS, "jax-lstm-scan", lambda *args: (None, 1.01 * jax.lax.scan(*args)[1]))
    status, results = run(tmp_path, f"{cell}:3,8,7,2 --passes forward --peers jax-lstm-scan")
    assert status == 1
    assert "wrong result" in results["jax-lstm-scan"]["failure"]


def test_the_drop_in_takes_lengths(tmp_path):
    status, results = run(tmp_path, "1bi,3,8,5,4 --passes forward --peers jax-lstm-drop-in --lengths")
    assert status == 0
    assert results["jax-lstm-drop-in+lengths"]["ms"] > 0


def test_a_cell_is_held_to_a_multiple_of_our_lstm():
    shape = benchmark_shapes.parse("elman:hydrology")
    assert (shape.input, shape.hidden, shape.steps, shape.batch) == (32, 256, 365, 256)
    results = {"jax-lstm-scan": {"ms": 4, "first_s": 7}, "lax-scan": {"ms": 40}, "jax-lstm": {"ms": 2}}
    row = {"shape": dataclasses.asdict(shape), "pass": "train", "floor_ms": 1, "results": results}
    assert "| 10.00x | 3.06 ms (missed) | 7.0 |" in table_row(row | targets(shape, True, None), list(results))


def test_a_wrong_or_broken_peer_is_not_timed_and_spares_the_rest(tmp_path, monkeypatch):
    def wrong(case):
        right = jax_peers.function(case, "xla")
        return dataclasses.replace(right, apply=lambda *arguments: 1.01 * right.apply(*arguments))

    monkeypatch.setitem(jax_peers.JAX_PEERS, "jax-lstm", wrong)
    monkeypatch.setitem(jax_peers.JAX_PEERS, "flax", lambda _: 1 / 0)
    status, results = run(tmp_path, "1,3,8,5,2 --passes forward --peers jax-lstm flax cudnn")
    ours, flax, torch = results.values()
    assert status == 1
    assert list(ours) == ["failure"]
    assert "wrong result" in ours["failure"]
    assert "ZeroDivisionError" in flax["failure"]
    assert torch["ms"] > 0


def test_weights_are_packed_as_jax_experimental_rnn_reads_them():
    weights, x = random_weights(3, 8, num_layers=2, direction="bidirectional"), random_array(2, 5, 3)
    packed = jax_peers.experimental_rnn(Case(benchmark_shapes.parse("2bi,3,8,5,2"), False, None, "")).pack(weights)
    zeros = np.zeros((4, 2, 8), np.float32)
    with jax.default_matmul_precision("highest"):
        unpacked = rnn.unpack_lstm_weights(packed, 3, 8, 2, True)
        y, *_ = rnn.lstm_ref(x, zeros, zeros, *unpacked, np.full(2, 5, np.int32), 3, 8, 2, 0.0, True)
    assert relative_error(y, reference_lstm(weights, x)[1]) < 1e-5


def write_run(path, times, device="H100"):
    results = {peer: {"ms": ms} for peer, ms in times.items()}
    row = {"shape": {"name": "a"}, "pass": "train", "floor_ms": 0.5, "target_ms": 1.5, "results": results}
    path.write_text(json.dumps({"device": device, "settings": {"precision": "default"}, "rows": [row]}))
    return str(path)


def test_the_report_merges_runs_and_gives_both_speed_ups(tmp_path, capsys):
    first = write_run(tmp_path / "a.json", {"jax-lstm": 2, "cudnn": 8, "cudnn-fp16": 1})
    second = write_run(tmp_path / "b.json", {"cudnn": 9, "flax": 30})
    benchmark_report.main([first, second, "--plot", str(tmp_path / "plot.png")])
    header, _, row = capsys.readouterr().out.splitlines()
    assert "| flax ms | H100 floor ms | Over cudnn | Over the faster cudnn |" in header
    assert "| 2.000 | 8.000 | 1.000 | 30.000 | 0.500 | 4.00x | 0.50x | 1.5 ms (missed) |" in row
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    with pytest.raises(SystemExit):
        benchmark_report.main([first, write_run(tmp_path / "c.json", {"flax": 1}, "A100")])
    assert "device and precision" in capsys.readouterr().err


def test_a_cell_in_front_of_a_name_keeps_its_sizes():
    gru, lstm = benchmark_shapes.parse("gru-crnn"), benchmark_shapes.parse("lstm:gru-crnn")
    assert dataclasses.astuple(gru) == ("gru-crnn", 2, 2, 128, 128, 250, 32, "gru", None, "")
    assert lstm == dataclasses.replace(gru, name="lstm:gru-crnn", cell="lstm")


def test_random_shapes_keep_to_their_ranges():
    shapes = benchmark_shapes.random_shapes(30)
    assert len(set(shapes)) == 30
    assert shapes[:5] == benchmark_shapes.random_shapes(5)
    assert {shape.layers for shape in shapes} == {1, 2, 3, 4} and {shape.cell for shape in shapes} == {"lstm", "gru"}
    for shape in shapes:
        assert 16 <= shape.hidden <= 3000 and 16 <= shape.input <= 1024
        assert 20 <= shape.steps <= 2000
        assert shape.steps * shape.batch * shape.hidden <= 2**27


@pytest.mark.parametrize(
    ("shape", "seconds"),
    [
        ("4bi,60,128,589,1", 4 * 589 * 0.14e-6),
        ("1,1024,1024,100,1000", 2 * 1e5 * 4096 * 2048 / 989e12),
        ("1,16,16,100,100000", (1e7 * 32 + 64 * 32) * 4 / 3.35e12),
    ],
    ids=["latency", "operations", "bytes"],
)
def test_the_floor_is_the_largest_of_three_limits(shape, seconds):
    assert benchmark_shapes.parse(shape).floor_seconds(train=False, highest=False, itemsize=4) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("2,0,8,5", "LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH, such as"),
        ("rnn:1,2,3,4,5", "with gru: in front"),
        ("gru:1,2,8p4,4,5", "projects only an LSTM"),
        ("elman:encodec", "one layer and direction"),
        ("slstm:8,8,8,8", "12 heads"),
        ("--as-gpu V100", "must be one of A100"),
        ("--random -1", "0 or more"),
        ("--resets 1.5", "from 0 to 1"),
        ("--seconds nan", "0 or more"),
        ("--json missing/results.json", "a folder that exists"),
        ("--json .", "a file that can be written"),
    ],
)
def test_a_bad_flag_is_explained_before_anything_is_compiled(capsys, monkeypatch, command, message):
    monkeypatch.delattr(benchmark, "compile_all")
    with pytest.raises(SystemExit):
        benchmark.main(command.split())
    assert message in capsys.readouterr().err
