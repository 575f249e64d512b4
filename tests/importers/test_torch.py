import dataclasses
import functools

import imported
import jax
import numpy as np
import pytest
from imported import HIDDEN, INPUT, X

import jax_lstm
from reference import random_carry, random_weights, relative_error

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:LSTM with projections")
output_of = functools.partial(imported.output_of, time_major=True)
MODULES = {
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
    "projected": functools.partial(torch.nn.LSTM, proj_size=3),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True}, {"num_layers": 11, "bias": False}])
@pytest.mark.parametrize("kind", MODULES)
def test_agrees_with_torch(kind, options):
    module = MODULES[kind](INPUT, HIDDEN, **options)
    weights = jax_lstm.from_torch(module.state_dict())
    carry = random_carry(weights.config, X.shape[1])
    y, final = module(torch.tensor(X), torch.tensor(carry) if kind == "gru" else tuple(map(torch.tensor, carry[::-1])))
    expected = jax.tree.map(torch.Tensor.numpy, (final if kind == "gru" else final[::-1], y))
    assert relative_error(imported.run(weights, X, carry, time_major=True), expected) < 1e-5


@pytest.mark.parametrize("kind", MODULES)
def test_gradients_through_the_import(kind):
    module = MODULES[kind](INPUT, HIDDEN, bidirectional=True)
    with torch.enable_grad():
        module(torch.tensor(X))[0].square().sum().backward()
    arrays = {name: value.numpy() for name, value in module.state_dict().items()}
    actual = jax.jit(jax.grad(lambda arrays: (output_of(jax_lstm.from_torch(arrays)) ** 2).sum()))(arrays)
    assert relative_error(actual, {name: value.grad.numpy() for name, value in module.named_parameters()}) < 1e-5


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_cell_as_numpy(kind, bias):
    cell, state = kind(INPUT, HIDDEN, bias), None
    for x in torch.tensor(X):
        state = cell(x, state)
    weights = jax_lstm.from_torch({key: value.numpy() for key, value in cell.state_dict().items()})
    assert relative_error(output_of(weights)[-1], (state[0] if kind is torch.nn.LSTMCell else state).numpy()) < 1e-5


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_cell_with_one_bias(cell):
    expected = random_weights(cell=cell)
    w, r, b, *b_hn = (array[0] for array in jax.tree.leaves(expected))
    state_dict = {"weight_ih": w, "weight_hh": r, "bias": b, "bias_n": b_hn[0] if b_hn else None}
    assert relative_error(jax_lstm.from_torch(state_dict), expected) == 0


@pytest.mark.parametrize("prefix", ["", "encoder.rnn."])
@pytest.mark.parametrize(
    "key", ["layernorm_i.weight", "h0", "bias", "forget_bias", "weight_ch", "raw_weight_hh", "inner.weight_ih"]
)
def test_keys_that_are_not_read_are_refused(prefix, key):
    state_dict = torch.nn.LSTMCell(INPUT, HIDDEN).state_dict(prefix=prefix)
    with pytest.raises(ValueError, match=rf"keys \['{prefix}{key}'\].*leave them out"):
        jax_lstm.from_torch(state_dict | {prefix + key: torch.ones(4 * HIDDEN)}, prefix)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_passes_its_layout_on(kind, batch_first):
    layer = MODULES[kind](INPUT, HIDDEN, batch_first=batch_first)
    model = torch.nn.ModuleDict({"rnn": layer, "head": torch.nn.Linear(2, 2)})
    for weights in (jax_lstm.from_torch(layer), jax_lstm.from_torch(model, "rnn")):
        assert relative_error(imported.output_of(weights), layer(torch.tensor(X))[0].numpy()) < 1e-5
    assert not jax_lstm.from_torch(layer.state_dict()).config.time_major
    with pytest.raises(ValueError, match=r"as prefix: \['rnn.'\]"):
        jax_lstm.from_torch(model)


def test_a_modules_dropout_leaves_inference_alone():
    layer = torch.nn.GRU(INPUT, HIDDEN, 2, dropout=0.5).eval()
    with pytest.warns(UserWarning, match="dropout_rate=0.5") as caught:
        weights = jax_lstm.from_torch(layer)
    assert [warning.filename for warning in caught] == [__file__]
    assert relative_error(imported.output_of(weights), layer(torch.tensor(X))[0].numpy()) < 1e-5


@pytest.mark.parametrize("raw", ["rnns.0.weight_hh_l0_raw", "rnns.0.module.weight_hh_l0_raw"])
@pytest.mark.parametrize("keeps_the_copy", [True, False])
def test_weight_dropout_gives_the_trained_matrix(raw, keeps_the_copy):
    module, other = torch.nn.LSTM(INPUT, HIDDEN), torch.nn.LSTM(HIDDEN, HIDDEN)
    state_dict = module.state_dict(prefix="rnns.0.module.") | other.state_dict(prefix="rnns.1.module.")
    state_dict[raw] = state_dict.pop("rnns.0.module.weight_hh_l0")
    state_dict[raw.replace("rnns.0", "rnns.1")] = other.weight_hh_l0
    if keeps_the_copy:
        state_dict["rnns.0.module.weight_hh_l0"] = torch.nn.functional.dropout(module.weight_hh_l0)
    with pytest.raises(ValueError, match=r"as prefix: \['rnns.0.module.', 'rnns.1.module.'\]"):
        jax_lstm.from_torch(state_dict, "rnns.0")
    with pytest.warns(UserWarning, match=rf"keys \['{raw}'\] are read in place"):
        weights = jax_lstm.from_torch(state_dict, "rnns.0.module")
    assert relative_error(output_of(weights), module(torch.tensor(X))[0].numpy()) < 1e-5


@pytest.mark.parametrize("key", ["rnn.raw_weight_hh_l0", "rnn.originals.weight_hh_l0", "rnn.weight_hh_l0_raw"])
def test_a_wrappers_copy_that_may_be_the_layers_is_refused(key):
    modules = torch.nn.ModuleDict({name: torch.nn.GRU(INPUT, HIDDEN) for name in "ab"})
    state_dict = modules.state_dict(prefix="rnn.") | modules["a"].state_dict(prefix="other.")
    state_dict[key] = modules["b"].weight_hh_l0
    with pytest.raises(ValueError, match=rf"keys \['{key}'\]"):
        jax_lstm.from_torch(state_dict, "rnn.a")
    assert jax_lstm.from_torch(state_dict, "other").config.hidden_size == HIDDEN


REPARAMETRIZATIONS = {
    "pruning": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "old weight_norm": torch.nn.utils.weight_norm,
    "old spectral_norm": torch.nn.utils.spectral_norm,
    "weight_norm": torch.nn.utils.parametrizations.weight_norm,
    "any": lambda module, name: torch.nn.utils.parametrize.register_parametrization(module, name, torch.nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("names", ["weight_ih_l0", "bias_", "_l1", "_reverse", "weight_hr", "_l"])
@pytest.mark.parametrize("kind", REPARAMETRIZATIONS)
def test_renamed_parameters_are_refused(kind, names):
    """Also if all of a kind are renamed, so that the rest looks like a whole layer."""
    module = MODULES["projected"](INPUT, HIDDEN, 2, bidirectional=True)
    for name in [name for name in module.state_dict() if names in name]:
        REPARAMETRIZATIONS[kind](module, name)
    with pytest.raises(ValueError, match=rf"lacks rnn.\w*{names}.*, but has.*{names}.*remove_parametrizations"):
        jax_lstm.from_torch(module.state_dict(prefix="rnn."), "rnn")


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


def altered(change):
    change(layer := torch.nn.GRU(3, 4))
    return layer


def without(key):
    return {
        name: value
        for name, value in torch.nn.LSTM(3, 4, 3, bidirectional=True).state_dict().items()
        if key not in name
    }


@pytest.mark.parametrize(
    ("state_dict", "message"),
    [
        (lambda: torch.nn.GRUCell(3, 4).state_dict() | {"bias_hh": torch.ones(1)}, "biases.*shape"),
        (lambda: torch.nn.RNNCell(3, 4).state_dict(), "RNN"),
        (lambda: without("bias_hh_l1_reverse"), "lacks bias_hh_l1_reverse"),
        (lambda: without("_l1"), "weight_ih_l2.*no plain LSTM"),
        (lambda: torch.nn.LSTMCell(3, 4, bias=False).state_dict() | {"bias": torch.ones(4)}, "biases.*shape"),
        (lambda: torch.nn.GRUCell(3, 4, bias=False).state_dict() | {"bias": torch.ones(12)}, "lacks bias_n"),
        (lambda: torch.nn.GRUCell(3, 4, bias=False).state_dict() | {"bias_n": torch.ones(4)}, "keys.*bias_n"),
        (lambda: torch.nn.LSTM(3, 4, 2, bias=False).state_dict() | {"bias_l0": torch.ones(16)}, "lacks bias_l1"),
        (lambda: "model.pt", "Module or a state dict, got str"),
        (lambda: torch.nn.RNN(3, 4), "plain RNN"),
        (lambda: type("LSTM", (torch.nn.LSTM,), {})(3, 4), r"LSTM is not torch.*own class.*state_dict\(\)"),
        (lambda: altered(lambda layer: layer.register_forward_hook(print)), "forward hook"),
        (lambda: altered(lambda layer: layer.register_forward_pre_hook(print)), "forward hook"),
        (lambda: altered(lambda layer: setattr(layer, "forward", print)), "replaced forward"),
        (lambda: altered(lambda layer: prune.identity(layer, "weight_hh_l0")), "prune.remove"),
    ],
)
def test_refusals(state_dict, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax_lstm.from_torch(state_dict())


@pytest.mark.parametrize(("kind", "config"), [("lstm", {}), ("gru", {"cell": "gru"}), ("projected", {"proj_size": 3})])
def test_to_torch(kind, config):
    weights = random_weights(INPUT, HIDDEN, num_layers=2, direction="bidirectional", **config)
    model = torch.nn.ModuleDict({"rnn": MODULES[kind](INPUT, HIDDEN, 2, bidirectional=True)})
    model.load_state_dict(jax_lstm.to_torch(weights, "rnn"))
    assert relative_error(output_of(weights), model["rnn"](torch.tensor(X))[0].numpy()) < 1e-5
    assert relative_error(jax_lstm.from_torch(model.state_dict(), "rnn"), weights) == 0


@pytest.mark.parametrize(
    "config",
    [
        {"direction": "reverse"},
        {"peepholes": True},
        {"clip": 1},
        {"input_forget": True},
        {"proj_size": 4},
        {"reset_after": False, "cell": "gru"},
        {"clip": 1, "cell": "gru"},
    ],
)
def test_to_torch_drops_nothing(config):
    with pytest.raises(ValueError, match=f"has no {next(iter(config))}"):
        jax_lstm.to_torch(random_weights(**config))


def test_to_torch_refuses_an_initial_state():
    weights = random_weights()
    config = dataclasses.replace(weights.config, initial_carry=random_carry(weights.config, 1))
    with pytest.raises(ValueError, match=r"no initial state.*\(h, c\)"):
        jax_lstm.to_torch(dataclasses.replace(weights, config=config))
