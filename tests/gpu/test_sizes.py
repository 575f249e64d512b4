"""The public function at small, odd and very large sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from calls import TF32, gradients, run, torch_lstm
from schedules import held, options

import jax_lstm
from devices import card
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("batch", "steps", "width"),
    [
        (batch, steps, (1, 60, 257)[(m + n) % 3])
        for m, batch in enumerate((1, 7, 33))
        for n, steps in enumerate((1, 2, 589))
    ],
)
def test_edge_sizes(batch, steps, width):
    weights, x = random_weights(width, 128, direction="bidirectional"), random_array(batch, steps, width)
    first = run(weights, x)
    assert relative_error(first, reference_lstm(weights, x)) < TF32
    assert jax.tree.all(jax.tree.map(jnp.array_equal, run(weights, x), first))


@pytest.mark.parametrize(
    ("hidden", "dtype", "precision", "tolerance"),
    [
        *((hidden, jnp.float32, None, TF32) for hidden in (1, 50, 200, 265, 1024, 1150, 2048)),
        *((hidden, jnp.float32, "highest", 2e-6) for hidden in (50, 1024, 2048)),
        *((hidden, dtype, None, 2 * jnp.finfo(dtype).eps) for hidden, dtype in [(64, jnp.bfloat16), (51, jnp.float16)]),
    ],
)
def test_a_stack_and_its_gradients(hidden, dtype, precision, tolerance):
    weights = random_weights(20, hidden, direction="bidirectional", num_layers=2)
    x, dy = (random_array(5, 11, width, seed=width).astype(dtype) for width in (20, 2 * hidden))
    carry, cotangents = random_carry(weights.config, 5), (random_carry(weights.config, 5, seed=5), dy)
    actual = gradients(weights, x, cotangents, carry, precision=precision)
    assert actual[0][1].dtype == actual[1][1].dtype == dtype
    expected = reference_lstm(weights, x, carry), reference_gradients(weights, x, cotangents, carry)
    assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("batch", [40, 130])
def test_many_sequences_of_a_layer_that_the_chip_does_not_hold(batch):
    hidden = held(options(device=card()))[-1] + 70
    weights, x = random_weights(8, hidden), random_array(batch, 4, 8)
    assert "streams" in jax_lstm.explain(weights, x, implementation="mosaic")
    carry, lengths = random_carry(weights.config, batch), np.arange(batch) % 5
    cotangents = random_carry(weights.config, batch, seed=5), random_array(batch, 4, hidden, seed=3)
    expected = reference_lstm(weights, x, carry, lengths), reference_gradients(weights, x, cotangents, carry, lengths)
    assert relative_error(gradients(weights, x, cotangents, carry, lengths), expected) < TF32


@pytest.mark.parametrize(("precision", "units", "tolerance"), [(None, 32, TF32), ("highest", 16, 2e-6)])
def test_a_layer_too_large_for_any_team(precision, units, tolerance):
    """A bulk team has at most these `units` on each multiprocessor."""
    hidden = units * card().multiprocessors + 1
    weights, x = random_weights(8, hidden), random_array(5, 4, 8)
    assert "launches for each step" in jax_lstm.explain(weights, x, precision=precision, implementation="mosaic")
    carry = random_carry(weights.config, 5)
    cotangents = random_carry(weights.config, 5, seed=5), random_array(5, 4, hidden, seed=3)
    expected = reference_lstm(weights, x, carry), reference_gradients(weights, x, cotangents, carry)
    assert relative_error(gradients(weights, x, cotangents, carry, precision=precision), expected) < tolerance


@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "width"),
    [(2, 100_000, 32, 4), (600_000, 3, 32, 4), (8400, 1000, 64, 4), (8400, 1000, 64, 65)],
    ids=["steps", "batch", "saved-gates-past-2**31", "projected-gates-past-2**31"],
)
def test_very_large_calls(batch, steps, hidden, width):
    if 64 * batch * steps * hidden > torch.cuda.get_device_properties(0).total_memory:
        pytest.skip("needs more memory than this GPU has")
    weights, rows = random_weights(width, hidden), np.array([0, batch - 1])
    x = jax.random.normal(jax.random.key(0), (batch, steps, width))
    zeros = jnp.zeros((1, batch, hidden))
    dy = jnp.zeros((batch, steps, hidden)).at[rows, -50:].set(1.0)
    (_, y), (dweights, dx, _) = gradients(weights, x, ((zeros, zeros), dy))
    assert relative_error(y[rows], reference_lstm(weights, x[rows])[1]) < TF32

    # These weights forget within a few dozen steps, so the last steps decide the gradients.
    end = rows, slice(-250, None)
    expected = reference_gradients(weights, x[end], ((zeros[:, rows],) * 2, dy[end]))
    assert relative_error((dweights, dx[end]), expected[:2]) < TF32


@pytest.mark.parametrize(
    ("width", "hidden", "batch", "steps", "config"),
    [(60, 128, 256, 589, {"direction": "bidirectional", "num_layers": 4}), (235, 512, 4096, 24, {})],
    ids=["on chip", "can stall"],
)
def test_a_gradient_takes_no_more_memory_than_cudnn_and_is_linear_in_the_steps(width, hidden, batch, steps, config):
    weights = random_weights(width, hidden, **config)
    sizes, states = (width, weights.config.output_size), weights.config.num_layers * weights.config.directions

    def ours(steps):
        x, dy, state = (
            jax.ShapeDtypeStruct(s, jnp.float32)
            for s in [*((batch, steps, each) for each in sizes), (states, batch, hidden)]
        )
        memory = gradients.lower(weights, x, ((state, state), dy)).compile().memory_analysis()
        return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes

    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated()
    y = torch_lstm(weights, torch.float32)(torch.randn(batch, steps, width, device="cuda", requires_grad=True))[0]
    y.backward(torch.randn_like(y))
    cudnn, once, twice = torch.cuda.max_memory_allocated() - others, ours(steps), ours(2 * steps)
    print(f"{once / 1e9:.2f} GB, {twice / 1e9:.2f} GB at twice the steps; cuDNN {cudnn / 1e9:.2f} GB")
    assert once <= cudnn and twice < 2.05 * once


def test_many_waves_of_wide_teams_share_one_workspace():
    weights, batch = random_weights(8, 512, direction="bidirectional"), 301
    x, carry = random_array(batch, 3, 8), random_carry(weights.config, batch)
    cotangents = random_carry(weights.config, batch, seed=5), random_array(batch, 3, 1024, seed=3)
    compiled = gradients.lower(weights, x, cotangents, carry, precision="highest").compile()
    expected = reference_lstm(weights, x, carry), reference_gradients(weights, x, cotangents, carry)
    assert relative_error(compiled(weights, x, cotangents, carry), expected) < 2e-6
