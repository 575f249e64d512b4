"""Values far outside float16's range, which the kernels' scales must carry or a redo must mend."""

import dataclasses
import functools
import re

import gates_apart
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import ranges
import saturated_tanh
from calls import TF32, gradients, run, shape_of

import jax_lstm
from devices import card
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.gpu
WIDTH, STEPS = 60, 60


# For each kind of geometry, the hidden sizes and batches to try.
SHAPES = {
    "block": ([28], [9]),
    "cluster": ([128], [9]),
    "wide": ([516, 260], [9]),
    "bulk": ([324, 260], [70, 200, 330]),
    "cut": ([516, 772], [260, 130, 600]),
    "specialized": ([644], [130]),
}


@pytest.fixture(
    params=[pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in [*SHAPES, "halved", "fused"]]
)
def shape(request):
    """A hidden size, batch and width that get a kind of geometry, projected gates of float16, or no stored gates."""
    if request.param == "halved":
        hidden, batch = 128, card().l2_bytes // (2 * 16 * 128 * STEPS) + 9
        assert re.search(rf"f16\[\d+,{4 * hidden}\]", traced(hidden, batch, WIDTH))
        return hidden, batch, WIDTH
    if request.param == "fused":
        hidden, batch, width = 64, 8 * card().multiprocessors - 1, 30
        assert "lstm_projection" not in traced(hidden, batch, width)
        return hidden, batch, width
    hidden, batch, geometry = shape_of(request.param, *SHAPES[request.param])
    x = jax.ShapeDtypeStruct((batch, STEPS, WIDTH), np.float32)
    assert jax_lstm.explain(random_weights(WIDTH, hidden), x, implementation="mosaic") == f"mosaic: {geometry}"
    return hidden, batch, WIDTH


def traced(hidden, batch, width):
    return str(jax.make_jaxpr(run)(random_weights(width, hidden), np.zeros((batch, STEPS, width), np.float32)))


def problem_of(shape, **config):
    hidden, batch, width = shape
    weights = random_weights(width, hidden, **config)
    cotangents = random_carry(weights.config, batch, seed=5), random_array(batch, STEPS, hidden, seed=3)
    return weights, random_array(batch, STEPS, width), random_carry(weights.config, batch), cotangents


@pytest.fixture
def problem(shape):
    return problem_of(shape)


def with_layer(weights, **arrays):
    return dataclasses.replace(weights, layers=(dataclasses.replace(weights.layers[0], **arrays),))


STACKS = {
    "lstm": ({}, None),
    "two gru layers": ({"cell": "gru", "num_layers": 2}, None),
    "highest": ({"direction": "bidirectional"}, "highest"),
}


@pytest.mark.parametrize("stack", STACKS)
def test_the_rule_holds_for_every_kind_of_extreme_and_for_random_scales(shape, stack):
    (hidden, batch, width), (config, precision) = shape, STACKS[stack]
    sizes, found = (batch, 33 if hidden <= 64 else 6, width, hidden), {}
    run = jax.jit(functools.partial(ranges.solve, precision=precision))
    for change in ranges.CHANGES:
        change(problem := ranges.Problem.of(*sizes, **config), np.random.default_rng(hidden))
        found[change.__name__] = ranges.breaches_on_gpu(problem, run(*problem.arguments))
    for seed in range(hidden, hidden + (100 if hidden * batch < 2000 else 10)):
        problem, changes = ranges.draw(seed, *sizes, **config)
        found[seed, *changes] = ranges.breaches_on_gpu(problem, run(*problem.arguments))
    assert not any(found.values()), "\n".join(f"{name}: {[*each.items()][:2]}" for name, each in found.items() if each)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_each_gates_own_arrays_keep_the_rule(precision):
    solve, found = jax.jit(gates_apart.gradients), {}
    for change in gates_apart.CHANGES:
        change(problem := gates_apart.problem())
        with jax.default_matmul_precision(precision):
            found[change.__name__] = gates_apart.breaches(problem, solve(problem))
    assert not any(found.values()), found


@pytest.mark.parametrize("name", saturated_tanh.CELLS)
def test_a_tanh_keeps_its_slope_where_every_unit_is_saturated(name):
    assert saturated_tanh.error(name, jax.jit) < 1e-3


def test_a_nan_stays_in_its_row(problem):
    weights, x, carry, cotangents = problem
    (_, clean), (_, clean_dx, _) = gradients(weights, x, cotangents, carry)
    x[3, 10, 0] = np.nan
    (_, y), (_, dx, _) = gradients(weights, x, cotangents, carry)
    assert np.isnan(y[3, 10:]).all() and np.array_equal(y[3, :10], clean[3, :10])
    assert np.array_equal(np.delete(y, 3, 0), np.delete(clean, 3, 0))
    assert np.array_equal(np.delete(dx, 3, 0), np.delete(clean_dx, 3, 0))


def test_gradients_follow_the_scale_of_the_cotangents(problem):
    weights, x, carry, cotangents = problem
    expected = reference_gradients(weights, x, cotangents, carry)
    for scale in (1e-20, 1.0, 1e20):
        _, actual = gradients(weights, x, jax.tree.map(lambda array, by=scale: array * by, cotangents), carry)
        assert relative_error(jax.tree.map(lambda array, by=scale: np.float64(array) / by, actual), expected) < TF32


def test_a_vanishing_gradient_keeps_its_precision(problem):
    weights, x, carry, (dcarry, dy) = problem
    cotangents = jax.tree.map(np.zeros_like, dcarry), dy * (np.arange(STEPS) == STEPS - 1)[:, None]
    dx, expected = gradients(weights, x, cotangents, carry)[1][1], reference_gradients(weights, x, cotangents, carry)[1]
    assert np.abs(expected[:, :5]).max() < 1e-6 * np.abs(expected).max()
    assert relative_error(dx[:, :5], expected[:, :5]) < 1e-2


def test_padding_reaches_no_value_and_no_gradient(problem):
    weights, x, carry, cotangents = problem
    rng = np.random.default_rng(0)
    masks = rng.integers(0, STEPS + 1, len(x)), rng.random(x.shape[:2]) < 0.05
    clean = gradients(weights, x, cotangents, carry, *masks)
    expected = reference_lstm(weights, x, carry, *masks), reference_gradients(weights, x, cotangents, carry, *masks)
    assert relative_error(clean, expected) < TF32
    padding = np.arange(STEPS) >= masks[0][:, None]
    x[padding] = cotangents[1][padding] = np.nan
    assert jax.tree.all(jax.tree.map(jnp.array_equal, gradients(weights, x, cotangents, carry, *masks), clean))


def test_an_infinite_feature_saturates_the_gates(problem):
    weights, x, carry, _ = problem
    x[1, 5, 2] = -np.inf
    expected = reference_lstm(weights, x, carry)
    assert relative_error(run(weights, x, carry), expected) < TF32
    if weights.config.hidden_size <= 128:
        assert relative_error(run(weights, x, carry, precision="highest"), expected) < 2e-6


@pytest.mark.parametrize("size", [1e10, np.inf, np.nan])
def test_an_initial_h_that_nothing_reads_has_no_effect(problem, size):
    weights, x, (c, h), cotangents = problem
    lengths, resets = np.full(len(x), STEPS), np.zeros(x.shape[:2], bool)
    lengths[0], resets[1, 0] = 0, True
    clean = gradients(weights, x, cotangents, (c, h), lengths, resets)[1]
    h[0, :2] = size
    assert jax.tree.all(
        jax.tree.map(jnp.array_equal, gradients(weights, x, cotangents, (c, h), lengths, resets)[1], clean)
    )


@pytest.mark.parametrize(("precision", "tolerance"), [(None, TF32), ("highest", 1e-5)])
def test_a_gru_from_an_initial_h_of_any_size(shape, precision, tolerance):
    """r shrinks as h grows: otherwise any rounding of R h flips gates, and no two programs agree."""
    weights, x, h, cotangents = problem_of(shape, cell="gru")
    for size in (1e-6, 10.0, 1e5):
        scaled = with_layer(weights, r=weights.layers[0].r / max(size, 1))
        expected = reference_lstm(scaled, x, h * size), reference_gradients(scaled, x, cotangents, h * size)
        error = relative_error(gradients(scaled, x, cotangents, h * size, precision=precision), expected)
        print(f"{size:g}: {error:.1e}")
        assert error < tolerance, size
