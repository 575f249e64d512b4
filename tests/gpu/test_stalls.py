"""A team that spans the device needs all its blocks to run at once, which nothing promises."""

import jax
import numpy as np
import pytest
from calls import TF32, gradients
from jax.experimental.compute_on import compute_on

import jax_lstm
import pallas_kernels
from layers import Case
from pallas_kernels import patience
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.gpu
HIDDEN, STEPS = 1024, 16


def problem(batch, seed=0):
    weights = random_weights(8, HIDDEN, direction="bidirectional", seed=seed)
    cotangents = random_carry(weights.config, batch, seed=5), random_array(batch, STEPS, 2 * HIDDEN, seed=3)
    return weights, random_array(batch, STEPS, 8), cotangents, random_carry(weights.config, batch)


def answer(weights, x, cotangents, carry):
    return reference_lstm(weights, x, carry), reference_gradients(weights, x, cotangents, carry)


@pytest.mark.parametrize("batch", [3, 70])
def test_two_at_once_on_streams_of_their_own(batch):
    problems = [problem(batch, seed)[:2] for seed in range(2)]

    @jax.jit
    def both(problems):
        def on_stream(number):
            call = jax.jit(lambda weights, x: jax_lstm.lstm(weights, x, implementation="mosaic"))
            return compute_on(call, compute_type=f"gpu_stream:{number + 1}", out_memory_spaces=jax.memory.Space.Device)

        return [on_stream(number)(*each) for number, each in enumerate(problems)]

    expected, problems = [reference_lstm(*each) for each in problems], jax.device_put(problems)
    for _ in range(10):
        assert relative_error(both(problems), expected) < TF32


def test_an_ensemble_with_more_teams_than_fit():
    problems = [problem(3, seed) for seed in range(3)]
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)  # noqa: E731
    assert relative_error(jax.vmap(gradients)(*stack(problems)), stack([answer(*each) for each in problems])) < TF32


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "TRIES", 1)
    monkeypatch.setattr(patience, "TRIES_PER_STEP", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("batch", [3, 70])
def test_a_team_that_gives_up_says_so_and_the_result_is_still_right(batch):
    case = Case(pallas_kernels.plan(HIDDEN, batch, 2, False, pallas_kernels.Device()), HIDDEN, batch, STEPS)
    assert all(result.stalled.all() for result in jax.jit(case.run)(*case.problem()))
    assert relative_error(gradients(*problem(batch)), answer(*problem(batch))) < TF32
