"""The inner layers of a stack write the next one's operand, on the real kernels in the interpreter."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from interpreter import interpret
from problems import answer, outputs, problem, solve
from stand_in import forget_layers
from tracing import empty_redos, launches

import jax_lstm
from jax_lstm._transforms import passes
from reference import relative_error


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    yield
    forget_layers()


def handed_over(function, *arguments):
    """For each layer, whether its input is float16, and whether its output is."""
    named = [(each.params["call"].kernel.name, each) for each in launches(function, *arguments)]
    takes = [each.invars[1].aval.dtype == jnp.float16 for name, each in named if name == "lstm_forward_redo"]
    gives = [each.outvars[0].aval.dtype == jnp.float16 for name, each in named if name == "lstm_forward"]
    return list(zip(takes, gives, strict=True))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"cell": "gru"}, marks=pytest.mark.slow)],
    ids=["lstm", "gru"],
)
def test_a_stack_and_its_gradients(options):
    p = problem(steps=3, hidden=16, num_layers=3, **options)
    assert handed_over(outputs, p) == [(False, True), (True, True), (True, False)]
    with empty_redos():
        assert relative_error(interpret(solve, p), answer(p)) < 2e-3


@pytest.mark.slow
def test_a_redone_sequence_is_handed_over_with_scales_of_its_own():
    """A GRU's output is as large as its initial h, for which the weights that read it make up."""
    p = problem(steps=3, hidden=16, num_layers=2, cell="gru", extras=("carry",))
    first, second = p.weights.layers
    layers = dataclasses.replace(first, r=first.r / 1e6), dataclasses.replace(second, w=second.w / 1e6)
    p = p._replace(weights=dataclasses.replace(p.weights, layers=layers))
    p.carry[:2, 1] *= 1e6
    assert handed_over(outputs, p) == [(False, True), (True, False)]
    assert relative_error(interpret(solve, p), answer(p)) < 2e-3


@pytest.mark.parametrize(
    ("options", "precision"),
    [({"hidden": 17}, None), ({"proj_size": 8}, None), ({}, "highest")],
    ids=["odd rows", "projected", "highest"],
)
def test_what_cannot_be_handed_over(options, precision):
    p = problem(steps=3, num_layers=2, **{"hidden": 16} | options)
    assert handed_over(lambda p: outputs(p, precision=precision), p) == [(False, False)] * 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_dropout_comes_between_the_layers_of_a_module(deterministic):
    x, options = jnp.ones((2, 3, 4)), {"num_layers": 2, "dropout_rate": 0.9, "implementation": "mosaic"}
    linen, key = jax_lstm.linen.LSTM(32, deterministic=deterministic, **options), jax.random.key(0)
    variables = linen.clone(implementation="xla").init(key, x)

    def with_nnx(x):
        return jax_lstm.nnx.LSTM(4, 32, rngs=nnx.Rngs(0), **options)(x, deterministic=deterministic)

    for function in (lambda x: linen.apply(variables, x, rngs={"dropout": key}), with_nnx):
        assert handed_over(function, x) == [(False, deterministic), (deterministic, False)]
