"""A team that spans the device needs all its blocks to run at once, which nothing promises."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from calls import TF32, gradients, run
from jax._src import xla_bridge
from layers import Case
from schedules import options

import pallas_kernels
from pallas_kernels.recurrence import spin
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
def test_two_at_once(batch):
    """A second client of the GPU has a stream of its own in the same context, so their blocks compete."""
    devices = jax.devices()[0], xla_bridge._init_backend("cuda").devices()[0]

    def repeat(seed):
        weights, x = problem(batch, seed)[0], random_array(batch, 300, 8, seed=seed)
        expected, arguments = (
            reference_lstm(weights, x[-1:])[1],
            jax.device_put(jax.device_get((weights, x)), devices[seed]),
        )
        jax.block_until_ready(run(*arguments))
        together.wait(60)
        outputs = [run(*arguments)[1] for _ in range(20)]
        return max(relative_error(np.asarray(y)[-1:], expected) for y in outputs)

    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(error < TF32 for error in pool.map(repeat, range(2)))


def test_an_ensemble_with_more_teams_than_fit():
    problems = [problem(3, seed) for seed in range(3)]

    def stack(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    assert relative_error(jax.vmap(gradients)(*stack(problems)), stack([answer(*each) for each in problems])) < TF32


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(spin, "TRIES", 1)
    monkeypatch.setattr(spin, "TRIES_PER_STEP", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("batch", [3, 70])
def test_a_team_that_gives_up_says_so_and_the_result_is_still_right(batch):
    case = Case(pallas_kernels.plan(HIDDEN, batch, 2, options()), HIDDEN, batch, STEPS)
    assert all(result.stalled.all() for result in jax.jit(case.run)(*case.problem()))
    assert relative_error(gradients(*problem(batch)), answer(*problem(batch))) < TF32
