"""Layers that go to the kernels together, as a wavefront, under JAX's transformations and with stand-ins."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from machines import HOPPER, made_up_machine  # noqa: F401
from problems import answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack
from stand_in import stand_in  # noqa: F401

import jax_lstm
from jax_lstm._transforms import passes
from reference import random_array, random_weights, reference_lstm, relative_error

CLOSE = 1e-5


def long(seed=0, hidden=20, **config):
    p = problem(seed, hidden=hidden, steps=300, num_layers=2, direction="forward", **config)
    assert "wavefront of 2" in jax_lstm.explain(*p[:5], implementation="mosaic")
    return p


@pytest.mark.parametrize(("cell", "hidden"), [("lstm", 32), ("gru", 32), ("gru", 20)])
def test_both_layers_are_one_call(kernels, cell, hidden):
    p = long(hidden=hidden, cell=cell)
    assert relative_error(jax.jit(solve)(p), answer(p)) < CLOSE
    assert kernels.traced.count(("backward", 1, 4)) == 1


@pytest.mark.usefixtures("kernels")
def test_padded_units_take_an_infinite_feature_in_a_deep_stack():
    weights, x = random_weights(3, 20, num_layers=5), random_array(2, 600, 3)
    x[0, 5, 1] = np.inf
    assert "wavefront of 3" in jax_lstm.explain(weights, x, implementation="mosaic")
    assert relative_error(jax_lstm.lstm(weights, x, implementation="mosaic"), reference_lstm(weights, x)) < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize(("shared", "launch"), [(("weights",), (1, 8)), ((), (2, 4))])
def test_vmap_of_grad(kernels, shared, launch):
    problems, stacked, in_axes = share([long(seed) for seed in range(2)], *shared)
    assert relative_error(jax.jit(jax.vmap(solve, (in_axes,)))(stacked), stack(list(map(answer, problems)))) < CLOSE
    assert kernels.traced[-1] == ("backward", *launch)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_sharded_batch(kernels, axis_type):
    p = long()
    assert relative_error(jax.jit(solve)(place(p, mesh_of(axis_type), row_specs())), answer(p)) < CLOSE
    assert kernels.traced[-1] == ("backward", 1, 2)


@pytest.mark.slow
def test_forward_mode_takes_the_scan(kernels, machine, monkeypatch):
    machine(HOPPER)
    monkeypatch.setattr(passes, "by_platform", lambda _launch, kernels, _elsewhere: kernels())
    p, direction = long(), long(7)

    def tangents(implementation):
        run = functools.partial(outputs, implementation=implementation)
        return jax.jit(lambda: jax.jvp(lambda w: run(p._replace(weights=w)), (p.weights,), (direction.weights,)))()

    with pytest.warns(UserWarning, match="lax.scan.*forward-mode"):
        assert relative_error(tangents(None), tangents("xla")) < CLOSE
    assert kernels.traced
