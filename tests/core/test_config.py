import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_lstm
from jax_lstm import Activation, GRUConfig, LSTMConfig

STANDARD = [Activation("Sigmoid"), Activation("TANH"), Activation("tanh")]


def test_json_keeps_every_field():
    config = LSTMConfig(
        np.int64(3),
        2,
        direction="bidirectional",
        peepholes=True,
        activations=[STANDARD, [Activation("HardSigmoid", 1 / 6), Activation("Elu"), Activation("Relu")]],
        clip=np.float32(0.3),
        input_forget=1,
        time_major=True,
        required_inputs=["seq_lengths"],
        initial_carry=tuple(np.random.default_rng(0).standard_normal((2, 2, 1, 2), np.float32)),
    )
    assert json.loads(config.to_json())["activations"][1][0] == {"name": "hardsigmoid", "alpha": 1 / 6, "beta": 0.5}
    assert {config: "found"}[LSTMConfig.from_json(config.to_json())] == "found"


def test_each_cell_reads_only_its_own_json():
    gru = GRUConfig(3, 2, 1, "reverse", False, [STANDARD[1:]], 0.5, np.ones((1, 1, 2)), keep_order=False)
    projected = LSTMConfig(3, 2, proj_size=1, initial_carry=(np.ones((1, 1, 2)), np.ones((1, 1, 1))))
    for config, other in [(gru, LSTMConfig), (projected, GRUConfig)]:
        assert {config: "found"}[type(config).from_json(config.to_json())] == "found"
        with pytest.raises(ValueError, match=f"{other.__name__}.to_json"):
            other.from_json(config.to_json())


def test_spelling_out_the_defaults_gives_an_equal_config():
    assert LSTMConfig(3, 2, activations=[STANDARD], initial_carry=np.zeros((2, 1, 5, 2))) == LSTMConfig(3, 2)
    assert LSTMConfig(3, 2, keep_order=False) == LSTMConfig(3, 2)
    assert LSTMConfig(3, 2, proj_size=0) == LSTMConfig(3, 2)
    assert GRUConfig(3, 2, activations=[STANDARD[:2]], initial_carry=np.zeros((1, 5, 2))) == GRUConfig(3, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive integer, got 0"),
        ({"input_size": 2.5}, "input_size must be a positive integer, got 2.5"),
        ({"num_layers": True}, "num_layers must be a positive integer"),
        ({"direction": "backward"}, "'reverse'.*got 'backward'"),
        ({"proj_size": -1}, "proj_size must be a positive integer"),
        ({"time_major": None}, "time_major must be True or False"),
        ({"required_inputs": "mask"}, "required_inputs must be some of"),
        ({"clip": -1}, "clip must be positive"),
        ({"clip": float("nan")}, "clip must be positive"),
        ({"peepholes": "no"}, "peepholes must be True or False"),
        ({"activations": [STANDARD] * 2}, "3 Activations for each of 1"),
        ({"activations": [["sigmoid", "tanh", "tanh"]]}, "3 Activations"),
        ({"initial_carry": np.ones((2, 1, 1, 3))}, r"h as \[1\]\[rows\]\[2\], got \[\(1, 1, 3\)"),
    ],
)
def test_bad_field(fields, message):
    with pytest.raises(ValueError, match=message):
        LSTMConfig(**{"input_size": 3, "hidden_size": 2} | fields)


@pytest.mark.parametrize("text", ["", "[1]", '{"input_size": 3}', '{"input_size": 3, "hidden_size": 2, "proj": 1}'])
def test_bad_json(text):
    with pytest.raises(ValueError, match="Expected the text that"):
        LSTMConfig.from_json(text)


def test_bad_activation():
    with pytest.raises(ValueError, match=r"'gelu'.*softsign"):
        Activation("gelu")
    with pytest.raises(ValueError, match="tanh takes no alpha"):
        Activation("tanh", alpha=2.0)


def test_import_loads_neither_flax_nor_onnx():
    code = "import sys, jax_lstm; print(*{'flax', 'onnx', 'onnx_ir', 'torch', 'keras'} & set(sys.modules))"
    root = Path(jax_lstm.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == ""
