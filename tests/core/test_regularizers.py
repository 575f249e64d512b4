"""The modules' `recurrent_dropout_rate`, `zoneout_rate` and `forget_bias`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import in_float64, with_gradients
from flax import nnx
from interpreter import interpret
from stand_in import forget_layers, stand_in  # noqa: F401
from tracing import empty_redos

import jax_lstm
from reference import random_array, random_carry, random_weights, reference_lstm, relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KEY, X, LENGTHS = jax.random.key(0), random_array(3, 4, 5), np.array([4, 0, 3])
DROPOUT, ZONEOUT = 0.4, 0.3
CELLS = {
    "lstm": {},
    "gru": {"cell": "gru"},
    "reset first": {"cell": "gru", "reset_after": False},
    "projected": {"proj_size": 2},
}


def draw(key, rate, shape):
    """Stands in for `bernoulli`, so that the reference knows the masks."""
    return jnp.asarray(np.random.default_rng(len(shape)).random(shape) < rate)


def by_hand(config, trains, params, x, carry):
    """One bidirectional layer, as the papers have it."""
    p, hidden, sigmoid = params["params"]["layer_0"], config.hidden_size, jax.nn.sigmoid
    masks = draw(None, 1 - DROPOUT, (2, len(x), hidden)) / (1 - DROPOUT) if trains else jnp.ones((2, 1, hidden))
    zoned = draw(None, ZONEOUT, (len(config.state_sizes), *x.shape[:2], 2 * hidden))

    def direction(d):
        def step(old, t):
            h = old[-1] * masks[d, :, : old[-1].shape[1]]
            from_x, r = x[:, t] @ p["w"][d].T + p["b"][d], p["r"][d].T
            if config.cell == "lstm":
                i, f, g, o = jnp.split(from_x + h @ r, 4, 1)
                c = sigmoid(f) * old[0] + sigmoid(i) * jnp.tanh(g)
                new = c, sigmoid(o) * jnp.tanh(c) @ (p["proj"][d].T if "proj" in p else jnp.eye(hidden))
            else:
                (xr, xz, xn), (rr, rz, rn) = jnp.split(from_x, 3, 1), jnp.split(r, 3, 1)
                reset, z = sigmoid(xr + h @ rr), sigmoid(xz + h @ rz)
                n = xn + (reset * (h @ rn + p["b_hn"][d]) if config.reset_after else reset * h @ rn + p["b_hn"][d])
                new = (z * old[0] + (1 - z) * jnp.tanh(n),)
            kept = [
                zoned[n, :, t, d * hidden : d * hidden + each.shape[1]] if trains else ZONEOUT
                for n, each in enumerate(old)
            ]
            new = [keep * before + (1 - keep) * after for keep, before, after in zip(kept, old, new, strict=True)]
            live = (t < LENGTHS)[:, None]
            return [jnp.where(live, *each) for each in zip(new, old, strict=True)], new[-1] * live

        return jax.lax.scan(step, [each[d] for each in jax.tree.leaves(carry)], jnp.arange(x.shape[1]), reverse=d == 1)

    carries, ys = zip(direction(0), direction(1), strict=True)
    return config.to_carry([jnp.stack(each) for each in zip(*carries, strict=True)]), jnp.dstack(ys).swapaxes(0, 1)


@pytest.fixture
def error(monkeypatch):
    def measure(cell, trains, run=jax.jit, implementation="mosaic"):
        weights = random_weights(direction="bidirectional", **CELLS[cell])
        options = {"recurrent_dropout_rate": DROPOUT, "zoneout_rate": ZONEOUT, "deterministic": not trains}
        model = getattr(jax_lstm.linen, weights.config.cell.upper()).from_weights(
            weights, precision="highest", implementation=implementation, return_carry=True, **options
        )

        def apply(params, x, carry):
            return model.apply(params, x, initial_carry=carry, seq_lengths=LENGTHS, rngs={"dropout": KEY})

        arguments = model.init(KEY, X), X, random_carry(weights.config, len(X))
        expected = in_float64(functools.partial(by_hand, weights.config, trains), *arguments)
        return relative_error(run(functools.partial(with_gradients, apply))(*arguments), expected)

    monkeypatch.setattr(jax.random, "bernoulli", draw)
    return measure


@pytest.mark.parametrize("trains", [True, slow(False)])
@pytest.mark.parametrize("cell", CELLS)
def test_results_and_gradients(kernels, error, cell, trains):
    assert error(cell, trains) < 1e-5
    assert ("backward", 1, len(X)) in kernels.traced


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
@empty_redos()
def test_in_the_interpreter(error, cell, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    try:
        assert error(cell, True, lambda function: functools.partial(interpret, function)) < 1e-5
    finally:
        forget_layers()


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
def test_on_a_gpu(error, cell):
    assert error(cell, True) < 1e-5


def test_each_call_layer_and_row_has_its_own_masks(cpu):
    options = {"recurrent_dropout_rate": 0.5, "time_major": True, "rngs": nnx.Rngs(0)}
    weights, x = random_weights(hidden_size=16, num_layers=2), np.repeat(X[:, :1], 2, axis=1)
    layer, run = jax_lstm.nnx.LSTM.from_weights(weights, **options), nnx.jit(lambda layer: layer(x))
    first, second = run(layer), run(layer)
    assert layer.dropout.rngs.count[...] == 4
    assert np.array_equal(first[0], second[0]), "the first step starts from zeros"
    assert not np.allclose(first[1], second[1]) and not np.allclose(first[1, 0], first[1, 1])
    layer.eval()
    assert relative_error(run(layer), reference_lstm(layer.to_weights(), x, time_major=True)[1]) < 1e-5


def test_forget_bias_is_added_to_fresh_forget_gates():
    options = {"bidirectional": True, "forget_bias": 2.0, "bias_init": jax.nn.initializers.ones}
    options |= {"recurrent_kernel_init": jax.nn.initializers.zeros, "kernel_init": jax.nn.initializers.zeros}
    model = jax_lstm.linen.LSTM(2, **options)
    for weights in (
        model.to_weights(model.init(KEY, X)),
        jax_lstm.nnx.LSTM(5, 2, rngs=nnx.Rngs(0), **options).to_weights(),
    ):
        np.testing.assert_array_equal(weights.layers[0].b, [[1, 1, 3, 3, 1, 1, 1, 1]] * 2)


@pytest.mark.parametrize("library", [jax_lstm.linen, jax_lstm.nnx])
def test_bad_options(library):
    make = functools.partial(library.LSTM.from_weights, random_weights())
    for name in ("recurrent_dropout_rate", "zoneout_rate"):
        with pytest.raises(ValueError, match=f"{name} must be between 0 and 1"):
            make(**{name: 1.5})
    with pytest.raises(ValueError, match="is given its weights"):
        make(forget_bias=1.0)
    with pytest.raises(TypeError, match="forget_bias"):
        library.GRU.from_config(random_weights(cell="gru").config, forget_bias=1.0)
    model = make(zoneout_rate=0.1)
    with pytest.raises(ValueError, match="weights cannot say so"):
        model.to_weights(*[{}] * (library is jax_lstm.linen))
    with pytest.raises(ValueError, match="deterministic"):
        model(X) if library is jax_lstm.nnx else model.apply(model.init(KEY, X), X)
