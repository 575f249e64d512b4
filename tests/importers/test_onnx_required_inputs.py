"""A state or lengths that an ONNX model computes must be passed, and then give the model's result."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_loads, output_of, run

import jax_lstm
from reference import random_array, relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SHAPE = (1, BATCH, HIDDEN)
STATE = random_array(*SHAPE)


def one_layer(**inputs):
    """The model's outputs are the layer's, and then what it was given."""
    b = Builder()
    x = b.input()
    given = {name: b.Identity(make(b)) for name, make in inputs.items()}
    return b.model(b.merge(b.lstm(x, **given)), *given.values())


def as_lengths(b, length):
    return b.Cast(b.Expand(length, b.Shape("x", start=1, end=2)), to=TensorProto.INT32)


STATES = {
    "computed from x": (lambda b: b.MatMul(b.ReduceMean("x", [0]), b.random(INPUT, HIDDEN)), {}),
    "cut from x": (lambda b: b.Slice("x", [0, 0], [1, HIDDEN], [0, 2]), {}),
    "computed from another input": (lambda b: b.Sigmoid(b.input("z", SHAPE)), {"z": STATE}),
    "partly stored": (lambda b: b.Concat(STATE[..., :2], b.input("z", (1, BATCH, 2)), axis=2), {"z": STATE[..., 2:]}),
    "picked by an input": (
        lambda b: b.Gather(STATE, b.input("z", [BATCH], TensorProto.INT64), axis=1),
        {"z": np.array([2, 0, 0])},
    ),
    "following the length": (lambda b: b.Div(STATE, b.Cast(b.Shape("x", end=1), to=TensorProto.FLOAT)), {}),
    "random": (lambda b: b.RandomNormal(shape=SHAPE), {}),
}
LENGTHS = {
    "fixed": lambda b: np.int32([2, 6, 1]),
    "fixed and equal": lambda b: np.int32([5, 5, 5]),
    "counted in x": lambda b: b.ReduceSum(
        b.Cast(b.Greater(b.Gather("x", 0, axis=2), np.float32(-0.5)), to=TensorProto.INT32), [0], keepdims=0
    ),
    "capped": lambda b: as_lengths(b, b.Min(b.Shape("x", end=1), [1000])),
    "at least two": lambda b: as_lengths(b, b.Max(b.Shape("x", end=1), [2])),
    "one short": lambda b: as_lengths(b, b.Sub(b.Shape("x", end=1), [1])),
}


@pytest.mark.parametrize("name", STATES)
def test_a_computed_state(name):
    make, feeds = STATES[name]
    model = one_layer(h=make)
    weights = jax_lstm.load_onnx(model)
    with pytest.raises(ValueError, match=r"need initial_carry:.*load_onnx_model"):
        output_of(weights)
    y, h = run(model, x=X, **feeds)
    assert relative_error(output_of(weights, initial_carry=(0 * h, h)), y) < 1e-5


@pytest.mark.parametrize("name", LENGTHS)
def test_computed_lengths(name):
    model = one_layer(lengths=LENGTHS[name])
    weights = jax_lstm.load_onnx(model)
    with pytest.raises(ValueError, match="need seq_lengths:"):
        output_of(weights)
    y, lengths = run(model, x=X)
    assert relative_error(output_of(weights, seq_lengths=lengths), y) < 1e-5
    assert jax_lstm.list_onnx(model)[0].seq_lengths == (tuple(lengths) if "fixed" in name else None)


def test_what_the_models_caller_chooses_keeps_its_default():
    model = one_layer(
        h=lambda b: b.Unsqueeze(b.Gather(b.input("state", (2, BATCH, HIDDEN)), 1), [0]),
        lengths=lambda b: b.Cast(b.input("n", [BATCH], TensorProto.INT64), to=TensorProto.INT32),
    )
    assert_loads(model, feeds={"state": np.zeros((2, BATCH, HIDDEN), np.float32), "n": np.full(BATCH, TIME)})


def test_a_decoder_needs_its_encoders_state():
    b = Builder()
    _, h, c = b.lstm(b.input("source"), outputs=3, name="encoder")
    model = b.model(b.lstm(b.input(), h=h, c=c, name="decoder"))
    assert jax_lstm.load_onnx(model, "encoder").config.required_inputs == ()
    assert jax_lstm.load_onnx(model, "decoder").config.required_inputs == ("initial_carry",)
