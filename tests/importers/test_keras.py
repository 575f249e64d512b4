import jax
import numpy as np
import pytest
from onnx_builder import HIDDEN, X, output_of

import jax_lstm
from reference import random_array, relative_error

keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def lstm(units=HIDDEN, **options):
    return layers.LSTM(units, **{"return_sequences": True} | options)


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
    "leaky": lambda: [lstm(activation="leaky_relu")],
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_keras(name):
    model, expected = built(*MODELS[name]())
    for source in (model, model.layers):
        assert relative_error(output_of(jax_lstm.from_keras(source), time_major=False), expected) < 1e-5


def test_go_backwards():
    model, expected = built(lstm(go_backwards=True), lstm())
    with pytest.warns(UserWarning, match="last step first"):
        weights = jax_lstm.from_keras(model)
    assert relative_error(output_of(weights, time_major=False)[:, ::-1], expected) < 1e-5
    model, expected = built(lstm(go_backwards=True, return_sequences=False))
    assert relative_error(output_of(jax_lstm.from_keras(model.layers[0]), time_major=False)[:, 0], expected) < 1e-5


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
        (lambda: [layers.GRU(HIDDEN)], "got GRU"),
        (lambda: [layers.Masking(), lstm()], "Masking.*seq_lengths"),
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


def test_an_unbuilt_layer():
    with pytest.raises(ValueError, match="no weights yet"):
        jax_lstm.from_keras(lstm())
