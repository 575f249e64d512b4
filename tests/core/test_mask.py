"""`mask`, which lies above the layers and so is the same on every path."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_lstm
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.usefixtures("strict_cpu")

# Padding on the left, no step at all, holes, and every step.
MASK = np.array([[0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1], [1, 1, 1, 1, 1, 1]], bool)
RESETS = np.array([[1, 0, 0, 1, 0, 0], [1, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 1], [0, 1, 0, 0, 0, 1]], bool)
LENGTHS = np.array([5, 6, 6, 3])
X = random_array(4, 6, 5)

lstm = functools.partial(jax_lstm.lstm, implementation="xla")


@pytest.mark.parametrize(("cell", "time_major"), [("lstm", False), ("gru", True)])
def test_values_and_gradients_with_nan_in_the_skipped_steps(cell, time_major):
    weights = random_weights(cell=cell, num_layers=2, direction="bidirectional", scale=2.0)
    skipped = ~MASK | (np.arange(6) >= LENGTHS[:, None])
    arrays = X.copy(), random_array(4, 6, 8, seed=4), MASK, RESETS, skipped
    x, dy, mask, resets, skipped = (array.swapaxes(0, int(time_major)) for array in arrays)
    carry, cotangents = random_carry(weights.config, 4), (random_carry(weights.config, 4, seed=3), dy)
    options = {"seq_lengths": LENGTHS, "resets": resets, "mask": mask, "time_major": time_major}
    expected = reference_lstm(weights, x, carry, **options)
    expected_gradients = reference_gradients(weights, x, cotangents, carry, **options)

    @jax.jit
    def run(cotangents, *inputs):
        outputs, vjp = jax.vjp(functools.partial(getattr(jax_lstm, cell), implementation="xla", **options), *inputs)
        return outputs, vjp(cotangents)

    x[skipped], dy[skipped] = np.nan, np.nan
    outputs, gradients = jax.device_get(run(cotangents, weights, x, carry))
    assert relative_error((outputs, gradients), (expected, expected_gradients)) < 1e-5
    assert not outputs[1][skipped].any() and not gradients[1][skipped].any()


def test_a_row_equals_its_true_steps_alone():
    weights = random_weights(direction="bidirectional")
    (c, h), y = jax.device_get(lstm(weights, X, mask=MASK))
    assert relative_error((c[:, 2:3], h[:, 2:3], y[2:3, MASK[2]]), reference_lstm(weights, X[2:3, MASK[2]])) < 1e-5


def test_one_step_moves_nothing():
    weights = random_weights()
    run = jax.jit(lambda x, mask: lstm(weights, x, mask=mask))
    arguments = X[:, :1], MASK[:, :1]
    assert relative_error(run(*arguments), reference_lstm(weights, X[:, :1], mask=MASK[:, :1])) < 1e-5
    assert not any(name in run.lower(*arguments).as_text() for name in ("gather", "scatter", "while"))


@pytest.mark.slow
def test_vmap_over_masks_and_a_second_derivative():
    weights = random_weights(direction="reverse")

    def loss(run, scale, mask):
        return (run(weights, scale * X, mask=mask)[1] ** 2).sum()

    masks, step = np.stack([MASK, ~MASK]), 1e-3
    curvature = jax.jit(jax.vmap(jax.jacfwd(jax.grad(functools.partial(loss, lstm))), (None, 0)))(np.float32(1), masks)
    below, at, above = (
        np.array([loss(reference_lstm, np.float64(1 + k * step), mask) for mask in masks]) for k in (-1, 0, 1)
    )
    assert relative_error(curvature, (above - 2 * at + below) / step**2) < 1e-4


@pytest.mark.parametrize(
    ("how", "mask_spec"),
    [
        ("explicit", P("data")),
        pytest.param("explicit", P(None, "data"), marks=pytest.mark.slow),
        pytest.param("auto", P("data"), marks=pytest.mark.slow),
        pytest.param("shard_map", P("data"), marks=pytest.mark.slow),
    ],
)
def test_a_sharded_batch(how, mask_spec):
    weights = random_weights()
    axis = AxisType.Auto if how == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("data",), (axis,), devices=jax.devices("cpu")[:2])
    specs = P(), P("data"), P("data"), mask_spec

    def run(weights, x, resets, mask):
        return lstm(weights, x, resets=resets, mask=mask)[1]

    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=P("data"))
    inputs = jax.device_put((weights, X, RESETS, MASK), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(lambda *inputs: (run(*inputs) ** 2).sum() / 2, (0, 1))).lower(*inputs).compile()
        gradients = compiled(*inputs)
    assert "all-gather" not in compiled.as_text()
    carry, y = reference_lstm(weights, X, resets=RESETS, mask=MASK)
    expected = reference_gradients(weights, X, (np.zeros_like(carry[0]),) * 2 + (y,), resets=RESETS, mask=MASK)
    assert relative_error(gradients, expected[:2]) < 1e-5
