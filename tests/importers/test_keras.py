import inspect

import jax
import numpy as np
import pytest
from imported import HIDDEN, X, output_of

import jax_lstm
from reference import random_array, relative_error

keras = pytest.importorskip("keras")
layers = keras.layers
# Keras warns that its recurrent layers destroy a mask, although they use it.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Layer .* was passed an input with a mask")


def lstm(units=HIDDEN, **options):
    return layers.LSTM(units, **{"return_sequences": True} | options)


def gru(units=HIDDEN, **options):
    return layers.GRU(units, **{"return_sequences": True} | options)


def built(*stack):
    """The model with random weights, since Keras's own biases would hide a wrong gate order, and its output."""
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack])
    model.set_weights([random_array(*w.shape, seed=seed) / 2 for seed, w in enumerate(model.weights)])
    with jax.default_matmul_precision("highest"):
        return model, np.asarray(model(X))


def keras_2_hard_sigmoid(x):
    return keras.ops.clip(0.2 * x + 0.5, 0, 1)


keras_2_hard_sigmoid.__name__ = "hard_sigmoid"
MODELS = {
    "stack": lambda: [lstm(), layers.Dropout(0.5), lstm(use_bias=False)],
    "bidirectional": lambda: [layers.Bidirectional(lstm()), layers.Bidirectional(lstm())],
    "own backward layer": lambda: [
        layers.Bidirectional(lstm(), backward_layer=lstm(activation="softsign", go_backwards=True))
    ],
    "cells": lambda: [layers.RNN([layers.LSTMCell(HIDDEN), layers.LSTMCell(HIDDEN)], return_sequences=True)],
    "keras 3's hard sigmoid": lambda: [lstm(recurrent_activation="hard_sigmoid", activation="relu")],
    "keras 2's hard sigmoid": lambda: [lstm(recurrent_activation=keras_2_hard_sigmoid, activation=None)],
    "go_backwards": lambda: [gru(go_backwards=True)],
    "a layer above go_backwards": lambda: [lstm(go_backwards=True), lstm()],
    "leaky": lambda: [lstm(activation="leaky_relu")],
    "grus": lambda: [layers.Bidirectional(gru(), backward_layer=gru(use_bias=False, go_backwards=True))],
    "grus that reset before": lambda: [gru(reset_after=False), gru(reset_after=False, use_bias=False)],
    "keras 1's gru": lambda: [gru(reset_after=False, recurrent_activation=keras_2_hard_sigmoid, implementation=1)],
    "gru cells": lambda: [layers.RNN([layers.GRUCell(HIDDEN, "relu") for _ in range(2)], return_sequences=True)],
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_keras(name):
    model, expected = built(*MODELS[name]())
    for source in (model, model.layers):
        assert relative_error(output_of(jax_lstm.from_keras(source)), expected) < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Bidirectional(lstm()),
        lambda: gru(zero_output_for_mask=True),
        lambda: gru(zero_output_for_mask=True, go_backwards=True),
    ],
)
def test_the_advice_for_masking_gives_kerass_result(make):
    model, _ = built(layers.Masking(-1.0), make())
    with pytest.raises(TypeError, match=r"mask=\(x != -1.0\).any\(axis=-1\)"):
        jax_lstm.from_keras(model)
    rows = [row[: 1 + index % 3] for index, row in enumerate(X)]
    x = keras.utils.pad_sequences(rows, dtype="float32", value=-1.0)
    x[2, 1] = x[5, 2] = -1.0  # Beside the padding on the left, a gap and padding on the right
    actual = output_of(jax_lstm.from_keras(model.layers[1]), x, mask=(x != -1.0).any(axis=-1))
    with jax.default_matmul_precision("highest"):
        assert relative_error(actual, model(x)) < 1e-5


def test_go_backwards_to_a_single_output():
    model, expected = built(lstm(go_backwards=True, return_sequences=False))
    assert relative_error(output_of(jax_lstm.from_keras(model.layers[0]))[:, 0], expected) < 1e-5


@pytest.mark.parametrize(
    ("stack", "message"),
    [
        (lambda: [lstm(), lstm(3)], "not one stack.*hidden_size=3"),
        (lambda: [lstm(), layers.Bidirectional(lstm())], "not one stack.*direction"),
        (lambda: [lstm(go_backwards=True), lstm(go_backwards=True)], "not one stack.*direction"),
        (lambda: [lstm(), lstm(activation="relu")], "not one stack.*activations"),
        (lambda: [lstm(return_sequences=False), lstm()], "not one stack.*return_sequences"),
        (lambda: [layers.Bidirectional(lstm(), merge_mode="sum")], "merge_mode='sum'"),
        (lambda: [layers.Bidirectional(lstm(go_backwards=True), backward_layer=lstm())], "one forward cell"),
        (lambda: [lstm(activation="gelu")], "activation 'gelu'"),
        (lambda: [lstm(activation="relu6")], "activation 'relu6'"),
        (lambda: [layers.SimpleRNN(HIDDEN)], "got SimpleRNN"),
        (lambda: [lstm(), gru()], "not one stack.*cell='gru'"),
        (lambda: [gru(), gru(reset_after=False)], "not one stack.*reset_after=False"),
        (
            lambda: [layers.Bidirectional(gru(), backward_layer=gru(reset_after=False, go_backwards=True))],
            "same cell.*reset_after",
        ),
        (lambda: [layers.Embedding(9, HIDDEN, mask_zero=True), lstm()], r"Embedding.*mask=\(tokens != 0\)"),
        (lambda: [lstm(), layers.Dense(HIDDEN), lstm()], "got Dense"),
        (list, "at least one"),
    ],
)
def test_refusals(stack, message):
    stack = stack()
    for layer in stack:
        layer.build((None, None, HIDDEN))
    with pytest.raises((ValueError, TypeError), match=message):
        jax_lstm.from_keras(stack)


NAMED = {
    "dropout": 0.25,
    "recurrent_dropout": 0.5,
    "trainable": False,
    "dtype": "mixed_bfloat16",
    **{f"{name}_regularizer": "l2" for name in ("kernel", "recurrent", "bias", "activity")},
    **{f"{name}_constraint": "non_neg" for name in ("kernel", "recurrent", "bias")},
}
USED = {"units", "activation", "recurrent_activation", "use_bias", "reset_after", "go_backwards", "merge_mode"}
USED |= {"stateful", "cell", "layer", "backward_layer"}
# These choose among results that ours always returns, set the first weights, or change only how the work is done.
IDLE = {"return_sequences", "return_state", "zero_output_for_mask", "unroll", "use_cudnn", "seed", "name", "weights"}
IDLE |= {"unit_forget_bias", *(f"{name}_initializer" for name in ("kernel", "recurrent", "bias"))}


@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell", "RNN", "Bidirectional"])
def test_keras_has_no_option_that_we_do_not_know(name):
    assert set(inspect.signature(getattr(layers, name)).parameters) - {"kwargs"} <= {*NAMED, *USED, *IDLE}


@pytest.mark.parametrize("option", NAMED)
def test_options_that_are_not_imported_are_named(option):
    options = {option: NAMED[option]}
    sources = [
        lstm(**options),
        layers.Bidirectional(gru(), backward_layer=gru(go_backwards=True, **options)),
        layers.RNN([layers.GRUCell(HIDDEN), layers.GRUCell(HIDDEN, **options)]),
    ]
    for source in sources:
        source.build(X.shape)
        with pytest.warns(UserWarning, match=rf"{source.name}' are not imported:\n  {option}=[^\n]*$") as caught:
            jax_lstm.from_keras(source)
        assert [warning.filename for warning in caught] == [__file__]


def test_dropout_leaves_inference_alone():
    model, expected = built(gru(dropout=0.5, recurrent_dropout=0.25))
    with pytest.warns(UserWarning, match=r"dropout=0.5.*\n  recurrent_dropout=0.25"):
        assert relative_error(output_of(jax_lstm.from_keras(model)), expected) < 1e-5


def test_a_further_variable_is_refused():
    layer = lstm()
    layer.cell.add_weight(shape=(HIDDEN,), name="peephole")
    layer.build(X.shape)
    with pytest.raises(ValueError, match=r"variables.*peephole"):
        jax_lstm.from_keras(layer)


@pytest.mark.parametrize("name", ["LSTMCell", "RNN", "Dropout", "Sequential"])
def test_a_subclass_of_the_same_name_is_refused(name):
    classes = {
        "LSTMCell": layers.LSTMCell,
        "RNN": layers.RNN,
        "Dropout": layers.Dropout,
        "Sequential": keras.Sequential,
    }
    classes[name] = type(name, (classes[name],), {"__module__": __name__})
    model = classes["Sequential"]([classes["Dropout"](0.5), classes["RNN"](classes["LSTMCell"](HIDDEN))])
    model.build(X.shape)
    with pytest.raises(TypeError, match=f"{name} is not keras's own class"):
        jax_lstm.from_keras(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [lstm(), lstm(stateful=True)],
        pytest.param(lambda: [layers.Bidirectional(gru(stateful=True))], marks=pytest.mark.slow),
        pytest.param(
            lambda: [layers.RNN([layers.LSTMCell(HIDDEN) for _ in range(2)], return_sequences=True, stateful=True)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_stateful_layer_goes_on_from_its_state(make):
    model = keras.Sequential([keras.Input(batch_shape=X.shape), *make()])
    with jax.default_matmul_precision("highest"):
        model(X)
        weights = jax_lstm.from_keras(model)
        assert relative_error(output_of(weights), model(X)) < 1e-5


def test_a_traced_state_must_be_passed():
    layer = gru(stateful=True)
    layer.build(X.shape)

    def run(h):
        with keras.StatelessScope([(layer.states[0], h)]):
            return output_of(jax_lstm.from_keras(layer))

    with pytest.raises(ValueError, match="need initial_carry"):
        jax.jit(run)(layer.states[0].value)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lstm, gru])
def test_gradients_through_the_import(make):
    model, _ = built(make(activation="softsign"))
    values = [variable.value for variable in model.trainable_variables]

    def ours(values):
        with keras.StatelessScope(list(zip(model.trainable_variables, values, strict=True))):
            return output_of(jax_lstm.from_keras(model))

    def theirs(values):
        return model.stateless_call(values, model.non_trainable_variables, X)[0]

    with jax.default_matmul_precision("highest"):
        actual, expected = (jax.jit(jax.grad(lambda v, f=f: (f(v) ** 2).sum()))(values) for f in (ours, theirs))
    assert relative_error(actual, expected) < 1e-5


def test_an_unbuilt_layer():
    with pytest.raises(ValueError, match="no weights yet"):
        jax_lstm.from_keras(lstm())
