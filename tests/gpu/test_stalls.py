"""A team that spans the device needs all its blocks to run at once, which nothing promises."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import jax
import numpy as np
import pytest
from calls import TF32, gradients, run, shape_of
from jax._src import xla_bridge
from layers import Case
from schedules import for_both_passes, schedules, with_fewest_blocks
from tracing import giving_up_after

from devices import card
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.gpu
STEPS = 16


@pytest.fixture(params=["wide", "bulk", "cut", "specialized"])
def shape(request):
    """The largest hidden size that gets a kind of team, a batch, and the team."""
    return shape_of(request.param, range(1024, 128, -64), [3, 70, 200, 300], sets=2)


def problem(shape, seed=0):
    hidden, batch, _ = shape
    weights = random_weights(8, hidden, direction="bidirectional", seed=seed)
    cotangents = random_carry(weights.config, batch, seed=5), random_array(batch, STEPS, 2 * hidden, seed=3)
    return weights, random_array(batch, STEPS, 8), cotangents, random_carry(weights.config, batch)


def answer(weights, x, cotangents, carry):
    return reference_lstm(weights, x, carry), reference_gradients(weights, x, cotangents, carry)


def test_two_at_once(shape):
    """A second client of the GPU has a stream of its own in the same context, so their blocks compete."""
    _, batch, geometry = shape
    assert 2 * 2 * geometry.teams(batch) * geometry.blocks > card().multiprocessors, "both would fit"
    devices, in_flight, overlaps = (jax.devices()[0], xla_bridge._init_backend("cuda").devices()[0]), set(), []

    def repeat(seed):
        weights, x = problem(shape, seed)[0], random_array(batch, 300, 8, seed=seed)
        expected, outputs = reference_lstm(weights, x[-1:])[1], []
        arguments = jax.device_put(jax.device_get((weights, x)), devices[seed])
        jax.block_until_ready(run(*arguments))
        for _ in range(20):
            together.wait(120)
            in_flight.add(seed)
            y = jax.block_until_ready(run(*arguments))[1]
            overlaps.append(len(in_flight) == 2)
            in_flight.remove(seed)
            outputs.append(y[-1:])
        return relative_error(outputs, [expected] * len(outputs))

    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        # A thread that fails ends first. The other then reports only a broken barrier.
        assert all(each.result() < TF32 for each in as_completed(pool.submit(repeat, seed) for seed in range(2)))
    assert sum(overlaps) >= 10, "one call ended before the other began"


def test_an_ensemble_with_more_teams_than_fit(shape):
    _, batch, geometry = shape
    assert 3 * 2 * geometry.teams(batch) * geometry.blocks > card().multiprocessors
    problems = [problem(shape, seed) for seed in range(3)]

    def stack(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    assert relative_error(jax.vmap(gradients)(*stack(problems)), stack([answer(*each) for each in problems])) < TF32


@giving_up_after(1)
def test_a_team_that_gives_up_is_redone_in_silence(shape, capfd):
    hidden, batch, geometry = shape
    case = Case(for_both_passes(geometry), hidden, batch, STEPS, device=card())
    arguments, run = case.problem(), jax.jit(case.run)
    for _ in range(2):
        assert all(error < TF32 for error in case.errors(arguments, run(*arguments), redone=True).values())
    ctypes.CDLL(None).fflush(None)
    assert not capfd.readouterr().out
    assert relative_error(gradients(*problem(shape)), answer(*problem(shape))) < TF32


@giving_up_after(1)
def test_a_team_that_streams_through_a_ring_ends_when_it_gives_up():
    rings = [each for each in schedules(max, card(), streaming=True) if getattr(each, "ring_units", 0)]
    if not rings:
        pytest.skip("this GPU has no wgmma")
    geometry = with_fewest_blocks(rings[0])
    case = Case(geometry, geometry.hidden, 70, STEPS, device=card())
    arguments = case.problem()
    assert all(error < TF32 for error in case.errors(arguments, jax.jit(case.run)(*arguments), redone=True).values())
