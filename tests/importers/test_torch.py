import dataclasses

import numpy as np
import pytest
from onnx_builder import BATCH, HIDDEN, INPUT, X, output_of

import jax_lstm
from reference import random_carry, random_weights, relative_error

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True}, {"num_layers": 11, "bias": False}])
def test_lstm(options):
    module = torch.nn.LSTM(INPUT, HIDDEN, **options)
    weights = jax_lstm.from_torch(module.state_dict())
    c0, h0 = random_carry(weights.config, BATCH)
    y, (h, c) = module(torch.tensor(X), (torch.tensor(h0), torch.tensor(c0)))
    actual = jax_lstm.lstm(weights, X, (c0, h0), time_major=True, precision="highest", implementation="xla")
    assert relative_error(actual, ((c.numpy(), h.numpy()), y.numpy())) < 1e-5


@pytest.mark.parametrize("bias", [True, False])
def test_cell_as_numpy(bias):
    cell, state = torch.nn.LSTMCell(INPUT, HIDDEN, bias), None
    for x in torch.tensor(X):
        state = cell(x, state)
    weights = jax_lstm.from_torch({key: value.numpy() for key, value in cell.state_dict().items()})
    assert relative_error(output_of(weights)[-1], state[0].numpy()) < 1e-5


def test_prefix():
    modules = {name: torch.nn.LSTM(INPUT, HIDDEN) for name in ("lstm", "lstm2")}
    state_dict = torch.nn.ModuleDict(modules | {"head": torch.nn.Linear(2, 2)}).state_dict()
    for prefix in ("lstm", "lstm.", "lstm2"):
        expected = modules[prefix.rstrip(".")](torch.tensor(X))[0].numpy()
        assert relative_error(output_of(jax_lstm.from_torch(state_dict, prefix)), expected) < 1e-5
    for prefix in ("", "head"):
        with pytest.raises(ValueError, match=r"as prefix: \['lstm.', 'lstm2.'\]"):
            jax_lstm.from_torch(state_dict, prefix)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_nothing_is_rounded_or_shared(dtype):
    module = torch.nn.LSTM(INPUT, HIDDEN, dtype=dtype)
    expected = module.weight_ih_l0.double().numpy().copy()
    weights = jax_lstm.from_torch(dict(module.named_parameters()))
    module.weight_ih_l0.zero_()
    np.testing.assert_array_equal(weights.layers[0].w[0], expected)


def without(key):
    return {
        name: value
        for name, value in torch.nn.LSTM(3, 4, 3, bidirectional=True).state_dict().items()
        if key not in name
    }


@pytest.mark.parametrize(
    ("state_dict", "message"),
    [
        (lambda: torch.nn.LSTM(3, 4, proj_size=2).state_dict(), "proj_size"),
        (lambda: torch.nn.GRU(3, 4).state_dict(), "GRU"),
        (lambda: torch.nn.RNNCell(3, 4).state_dict(), "RNN"),
        (lambda: without("bias_hh_l1_reverse"), "lacks bias_hh_l1_reverse"),
        (lambda: without("_l1"), "weight_ih_l2.*no plain LSTM"),
        (
            lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.LSTM(3, 4), "weight_hh_l0").state_dict(),
            "lacks weight_hh_l0.*weight normalization",
        ),
        (lambda: torch.nn.LSTM(3, 4), r"Pass module\.state_dict"),
    ],
)
def test_refusals(state_dict, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax_lstm.from_torch(state_dict())


def test_to_torch():
    weights = random_weights(INPUT, HIDDEN, num_layers=2, direction="bidirectional")
    model = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(INPUT, HIDDEN, 2, bidirectional=True)})
    model.load_state_dict(jax_lstm.to_torch(weights, "rnn"))
    assert relative_error(output_of(weights), model["rnn"](torch.tensor(X))[0].numpy()) < 1e-5
    assert relative_error(jax_lstm.from_torch(model.state_dict(), "rnn"), weights) == 0


@pytest.mark.parametrize("config", [{"direction": "reverse"}, {"peepholes": True}, {"clip": 1}, {"input_forget": True}])
def test_to_torch_drops_nothing(config):
    with pytest.raises(ValueError, match=f"has no {next(iter(config))}"):
        jax_lstm.to_torch(random_weights(**config))


def test_to_torch_points_out_an_initial_state():
    weights = random_weights()
    config = dataclasses.replace(weights.config, initial_carry=random_carry(weights.config, 1))
    with pytest.warns(UserWarning, match="no initial state"):
        jax_lstm.to_torch(dataclasses.replace(weights, config=config))
