"""`jax_lstm.keras.fuse`, against the same model without it."""

import functools
import json
import zipfile

import jax
import numpy as np
import pytest
from compare import launches_during, with_gradients
from jax.experimental import rnn
from machines import HOPPER, TURING, made_up_machine  # noqa: F401
from stand_in import stand_in  # noqa: F401

import jax_lstm
from reference import random_array, relative_error

keras = pytest.importorskip("keras")
layers = keras.layers
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

X = random_array(3, 6, 5).astype(np.float32)
GAPS = X * (np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [0] * 6]) > 0)[..., None]
# No QR decomposition or random numbers to compile.
INITS = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
LSTM, GRU, SimpleRNN = (functools.partial(each, **INITS) for each in (layers.LSTM, layers.GRU, layers.SimpleRNN))


def model_of(*stack, batch=None):
    inputs = outputs = keras.Input((None, 5), batch_size=batch)
    for layer in stack:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    for seed, variable in enumerate(model.trainable_variables):
        variable.assign(random_array(*variable.shape, seed=seed) / variable.shape[-1] ** 0.5)
    return model


def results(model, x):
    """In training: the outputs, the new seeds and states, and the gradients by the weights and the input."""
    others = [variable.value for variable in model.non_trainable_variables]

    def call(weights, x):
        return model.stateless_call(weights, others, x, training=True)

    return jax.jit(functools.partial(with_gradients, call))([each.value for each in model.trainable_variables], x)


def ran(kernels):
    return {name for name, *_ in kernels.traced}


def assert_is_kerass(kernels, model, x):
    expected = results(model, x)
    assert not kernels.traced and jax_lstm.keras.fuse(model, "mosaic") is model
    assert relative_error(results(model, x), expected) < 1e-5
    assert {"forward with saving", "backward"} <= ran(kernels)


@pytest.mark.parametrize(
    "make",
    [functools.partial(LSTM, 50, activation="relu"), slow(functools.partial(GRU, 7)), functools.partial(SimpleRNN, 7)],
    ids=["lstm", "gru", "simple"],
)
def test_masked_bidirectional_and_with_dropout(kernels, make):
    model = model_of(layers.Masking(), layers.Bidirectional(make(return_sequences=True, dropout=0.3)))
    assert_is_kerass(kernels, model, GAPS)
    assert len(launches_during(results, model, GAPS)) == 2


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [layers.Masking(), GRU(7, return_sequences=True, return_state=True, go_backwards=True, dropout=0.3)],
        slow(lambda: [layers.Masking(), LSTM(7, return_state=True, use_bias=False)]),
        slow(lambda: [layers.Bidirectional(GRU(7, return_state=True, use_cudnn=True), merge_mode="mul")]),
        slow(lambda: [SimpleRNN(7, dropout=0.2, recurrent_dropout=0.3)]),
        slow(lambda: [LSTM(7, implementation=1)]),
        lambda: [layers.Masking(), LSTM(7, return_sequences=True, dropout=0.2, recurrent_dropout=0.3)],
        slow(lambda: [layers.Bidirectional(GRU(7, recurrent_dropout=0.3))]),
        slow(lambda: [layers.Masking(), GRU(7, reset_after=False, recurrent_dropout=0.3)]),
        slow(lambda: [keras.Sequential([layers.RNN([layers.LSTMCell(7, **INITS), layers.GRUCell(4, **INITS)])])]),
    ],
)
def test_options(kernels, stack):
    assert_is_kerass(kernels, model_of(*stack()), GAPS)


def test_a_stateful_layer_called_eagerly(kernels):
    model = model_of(layer := GRU(4, stateful=True), batch=3)
    expected = [model(X), model(GAPS)]
    layer.reset_state()
    jax_lstm.keras.fuse(model, "mosaic")
    assert relative_error([model(X), model(GAPS)], expected) < 1e-5
    assert ran(kernels) == {"forward"}


@pytest.mark.slow
def test_fit_and_predict_after_they_were_compiled(kernels):
    histories = []
    for fused in (False, True):
        model = model_of(layers.Masking(), LSTM(4, dropout=0.3, seed=1))
        model.compile("sgd", "mse")
        fit = functools.partial(model.fit, GAPS, X[:, 0, :4], epochs=2, shuffle=False, verbose=0)
        fit(), model.predict(X, verbose=0)
        if fused:
            jax_lstm.keras.fuse(model, "mosaic")
        histories.append((np.array(fit().history["loss"]), model.predict(X, verbose=0)))
    assert relative_error(*histories) < 1e-5
    assert ran(kernels) == {"forward", "forward with saving", "backward"}


def test_a_saved_file_is_plain_keras(kernels, tmp_path):
    model = model_of(layers.Bidirectional(LSTM(4)))
    model.save(tmp_path / "plain.keras")
    jax_lstm.keras.fuse(model, "mosaic").save(tmp_path / "fused.keras")
    plain, fused = (zipfile.Path(tmp_path / f"{name}.keras", "config.json").read_text() for name in ("plain", "fused"))
    assert "jax_lstm" not in fused and len(json.loads(fused)) == len(json.loads(plain))
    y = jax.jit(keras.saving.load_model(tmp_path / "fused.keras"))(X)
    assert not kernels.traced
    assert relative_error(jax.jit(model)(X), y) < 1e-5


@pytest.mark.parametrize("make", [LSTM, GRU])
@pytest.mark.parametrize("masked", [False, True])
def test_the_kernels_get_the_input_itself_and_store_only_h(kernels, make, masked):
    model = jax_lstm.keras.fuse(model_of(*[layers.Masking()] * masked, make(8, return_sequences=True)), "mosaic")
    ((launch, arguments),) = launches_during(jax.eval_shape, model, X)
    cell = launch.options.cell
    assert arguments.x.shape == X.shape and len(cell.gates) == 4 and cell.saturates
    assert cell.outputs == (cell.states - 1,) and cell.operands == (0, 0, masked, 0)


@pytest.mark.parametrize(("gpu", "line"), [(HOPPER, "mosaic:"), (TURING, None)])
def test_cudnn_is_bypassed_on_a_gpu_that_has_kernels(machine, monkeypatch, gpu, line):
    machine(gpu)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(rnn.gpu_rnn, "compute_rnn_workspace_reserve_space_sizes", lambda *_: (4, 4), raising=False)
    model = model_of(layers.Bidirectional(LSTM(8)))
    assert "rnn_fwd" in str(jax.make_jaxpr(lambda x: model(x))(X))
    jax_lstm.keras.fuse(model)
    assert ("rnn_fwd" in str(jax.make_jaxpr(lambda x: model(x))(X))) == (line is None)
    assert jax_lstm.explain(model, X).count("mosaic:") == (2 if line else 0)


def test_explain_leaves_a_model_with_dropout_usable(kernels):
    plain, fused = (model_of(SimpleRNN(4, dropout=0.3, seed=1)) for _ in range(2))
    assert jax_lstm.explain(jax_lstm.keras.fuse(fused, "mosaic"), X).startswith("mosaic:")
    assert relative_error(*([model(X, training=True) for _ in range(2)] for model in (fused, plain))) < 1e-5


def test_an_unrolled_layer(kernels):
    layer = SimpleRNN(4, unroll=True)
    layer.build(X.shape)
    layer.set_weights([random_array(*each.shape) / 2 for each in layer.weights])
    expected = jax.jit(lambda x: layer(x))(X)
    assert relative_error(jax.jit(jax_lstm.keras.fuse(layer, "mosaic"))(X), expected) < 1e-5
    assert kernels.traced and layer.get_config()["unroll"]
    with pytest.raises(ValueError, match="unroll=False"):
        layer(X, mask=X[..., 0] > 0)


class LazyCell(layers.Layer):
    """Its `Dense` is built by the first step."""

    state_size = 4

    def build(self, _):
        self.dense = layers.Dense(4, "tanh", kernel_initializer=keras.initializers.Constant(0.2))

    def call(self, x, states):
        h = self.dense(keras.ops.concatenate([x, states[0]], -1))
        return h, [h]


def test_a_users_cell_that_makes_its_weights_in_the_loop(kernels):
    layer = jax_lstm.keras.fuse(layers.RNN(LazyCell()), "mosaic")
    assert relative_error([layer(X), layer(X)], [layers.RNN(LazyCell())(X)] * 2) < 1e-5
    assert kernels.traced


def test_a_cell_that_does_not_fit(machine):
    machine(HOPPER)
    model = model_of(layers.RNN(layers.GRUCell(4, activation="softmax", **INITS)))
    expected = jax.jit(lambda x: model(x))(X)
    with pytest.warns(UserWarning, match="combines several units"):
        np.testing.assert_array_equal(jax.jit(jax_lstm.keras.fuse(model))(X), expected)
    with pytest.raises(ValueError, match="combines several units"):
        jax_lstm.keras.fuse(model, "mosaic")(X)


def test_bad_input(monkeypatch):
    for arguments, error, message in [
        ((np.sum,), TypeError, "a Keras 3 model or layer"),
        ((LSTM(4), "cudnn"), ValueError, "implementation must be"),
        ((model_of(layers.Masking()), "mosaic"), ValueError, "no recurrent layer"),
        ((keras.Sequential([layers.Masking()]),), ValueError, "Build or call it"),
    ]:
        with pytest.raises(error, match=message):
            jax_lstm.keras.fuse(*arguments)
    layer = LSTM(4)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="KERAS_BACKEND=jax"):
        jax_lstm.keras.fuse(layer)


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_on_the_kernels(masked):
    both = layers.Bidirectional(LSTM(50, activation="relu" if masked else "tanh", dropout=0.3 * masked))
    model = model_of(*[layers.Masking()] * masked, GRU(16, return_sequences=True), both)
    with jax.default_matmul_precision("highest"):
        expected = results(jax_lstm.keras.fuse(model, "xla"), GAPS)
        assert jax_lstm.explain(jax_lstm.keras.fuse(model), GAPS).count("mosaic:") == 3
        assert relative_error(results(model, GAPS), expected) < 1e-5


@pytest.mark.gpu
def test_recurrent_dropout_on_the_kernels():
    model = model_of(
        layers.Masking(), *(make(50, return_sequences=True, recurrent_dropout=0.3) for make in (LSTM, GRU))
    )
    with jax.default_matmul_precision("highest"):
        expected = results(jax_lstm.keras.fuse(model, "xla"), GAPS)
        assert relative_error(results(jax_lstm.keras.fuse(model, "mosaic"), GAPS), expected) < 1e-5
