"""One step for many sequences gets a kernel of its own, and the scan for its derivatives."""

import functools

import jax
import numpy as np
import pytest
from interpreter import interpret
from machines import HOPPER, TURING, made_up_machine  # noqa: F401
from problems import answer, outputs, problem, solve
from stand_in import forget_layers
from tracing import empty_redos

import jax_lstm
from jax_lstm._transforms import passes
from pallas_kernels import single_step
from reference import random_weights, relative_error

pytestmark = pytest.mark.filterwarnings("error:jax_lstm runs")


def explain(hidden, batch, steps=1, **config):
    weights = jax.eval_shape(lambda: random_weights(235, hidden, **config))
    return jax_lstm.explain(weights, jax.ShapeDtypeStruct((batch, steps, 235), np.float32))


def test_which_steps_get_the_kernel(machine):
    machine(HOPPER)
    assert all("single step" in each for each in (explain(512, 4096), explain(64, 2048, cell="gru")))
    others = explain(128, 64), explain(2048, 256), explain(512, 4096, steps=2), explain(512, 4096, proj_size=64)
    assert all(each.startswith("xla") for each in others)


def test_a_gpu_without_the_kernels_takes_its_single_steps_in_silence(machine):
    machine(TURING)
    weights = jax.eval_shape(lambda: random_weights(5, 512))
    jax.eval_shape(jax_lstm.lstm, weights, jax.ShapeDtypeStruct((4096, 1, 5), np.float32))
    assert "Tesla T4" in explain(512, 4096)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@empty_redos()
def test_a_stack_runs_on_the_kernel_and_its_gradient_on_the_scan(machine, monkeypatch, cell):
    machine(HOPPER)
    monkeypatch.setattr(single_step, "pays", lambda *_: True)
    monkeypatch.setattr(passes, "by_platform", lambda _launch, kernels, _elsewhere: kernels())
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    p = problem(steps=2, hidden=16, num_layers=2, cell=cell, extras=("carry", "resets"))
    p = p._replace(x=p.x[:, :1], resets=p.resets[:, :1], cotangents=(p.cotangents[0], p.cotangents[1][:, :1]))
    infer, train = (functools.partial(function, implementation=None) for function in (outputs, solve))
    try:
        assert "lstm_single_step" in str(jax.make_jaxpr(infer)(p))
        assert relative_error(interpret(infer, p), answer(p)[0]) < 2e-3
        assert relative_error(jax.jit(train)(p), answer(p)) < 1e-5
    finally:
        forget_layers()
