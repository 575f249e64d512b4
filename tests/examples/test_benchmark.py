import dataclasses
import json

import jax
import numpy as np
import pytest
from jax.experimental import rnn

import benchmark
import benchmark_peers
import benchmark_report
import benchmark_shapes
from reference import random_array, random_weights, reference_lstm, relative_error


def run(tmp_path, *arguments):
    path = tmp_path / "results.json"
    status = benchmark.main([*arguments, "--seconds", "0.001", "--json", str(path)])
    return status, json.loads(path.read_text())


def test_the_peers_agree_and_are_timed_and_plotted(tmp_path):
    status, report = run(tmp_path, "2bi,3,8,5,2", "--passes", "train", "--peers", "jax-lstm", "cudnn", "flax")
    (row,) = report["rows"]
    assert status == 0
    assert [result["ms"] > 0 for result in row["results"].values()] == [True] * 3
    benchmark_report.plot(report, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_masks_and_a_narrow_dtype(tmp_path):
    options = "--passes forward --peers jax-lstm-nnx --dtype bfloat16 --lengths --resets 0.3"
    status, report = run(tmp_path, "1,3,8,5,2", *options.split())
    assert status == 0
    assert list(report["rows"][0]["results"]) == ["jax-lstm-nnx", "jax-lstm+lengths", "jax-lstm+resets"]


def test_a_wrong_or_broken_peer_is_not_timed_and_spares_the_rest(tmp_path, monkeypatch):
    def wrong(shape, precision):
        right = benchmark_peers.function(shape, precision, "xla")
        return dataclasses.replace(right, apply=lambda *arguments: 1.01 * right.apply(*arguments))

    monkeypatch.setitem(benchmark_peers.JAX_PEERS, "jax-lstm", wrong)
    monkeypatch.setitem(benchmark_peers.JAX_PEERS, "flax", lambda *_: 1 / 0)
    status, report = run(tmp_path, "1,3,8,5,2", "--passes", "forward", "--peers", "jax-lstm", "flax", "cudnn")
    ours, flax, cudnn = report["rows"][0]["results"].values()
    assert status == 1
    assert list(ours) == ["failure"]
    assert "wrong result" in ours["failure"]
    assert "ZeroDivisionError" in flax["failure"]
    assert cudnn["ms"] > 0


def test_weights_are_packed_as_jax_experimental_rnn_reads_them():
    weights, x = random_weights(3, 8, num_layers=2, direction="bidirectional"), random_array(2, 5, 3)
    packed = benchmark_peers.experimental_rnn(benchmark_shapes.parse("2bi,3,8,5,2"), None).pack(weights)
    zeros = np.zeros((4, 2, 8), np.float32)
    with jax.default_matmul_precision("highest"):
        unpacked = rnn.unpack_lstm_weights(packed, 3, 8, 2, True)
        y, *_ = rnn.lstm_ref(x, zeros, zeros, *unpacked, np.full(2, 5, np.int32), 3, 8, 2, 0.0, True)
    assert relative_error(y, reference_lstm(weights, x)[1]) < 1e-5


def test_random_shapes_keep_to_their_ranges():
    shapes = benchmark_shapes.random_shapes(30)
    assert len(set(shapes)) == 30
    assert shapes[:5] == benchmark_shapes.random_shapes(5)
    for shape in shapes:
        assert 32 <= min(shape.hidden, shape.input) <= max(shape.hidden, shape.input) <= 1024
        assert 100 <= shape.steps <= 2000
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


def test_a_malformed_shape_is_explained(capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["2,0,8,5"])
    assert "LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH, such as" in capsys.readouterr().err
