"""The kernel for a single step, on each kind of tiles that the card has."""

import jax
import numpy as np
import pytest
from single_step import TILES, SingleStep

import jax_lstm
from benchmarking.other_gpus import KNOWN, on_card
from devices import card
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("cell", "hidden"), [("lstm", 512), ("gru", 301), ("onnx", 130)])
@pytest.mark.parametrize(("name", "terms", "tile_rows"), TILES)
def test_results_match_float64_and_repeat_bit_for_bit(name, terms, tile_rows, cell, hidden):
    if (device := on_card(KNOWN[name], card())) is None:
        pytest.skip(f"this GPU cannot run the kernels of the {name}")
    case = SingleStep.of(terms, hidden=hidden, width=235, batch=4001, device=device, tile_rows=tile_rows, cell=cell)
    problem, run = jax.device_put(case.problem()), jax.jit(case.infer)
    first = run(*problem)
    errors = case.errors(jax.device_get(problem), first)
    assert all(error < (1e-5 if case.highest else 2e-3) for error in errors.values()), errors
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, run(*problem), first)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_acting_agent_gets_it_inside_a_scan_and_can_be_differentiated(cell):
    weights, x = random_weights(35, 128, cell=cell, num_layers=2), random_array(1030, 6, 35)
    carry, resets = random_carry(weights.config, 1030), random_array(1030, 6, seed=4) > 1
    assert "single step" in jax_lstm.explain(weights, x[:, :1])

    def act(weights, x, carry):
        def step(carry, inputs):
            carry, y = getattr(jax_lstm, cell)(weights, inputs[0][:, None], carry, resets=inputs[1][:, None])
            return carry, y[:, 0]

        carry, y = jax.lax.scan(step, carry, (x.swapaxes(0, 1), resets.T))
        return carry, y.swapaxes(0, 1)

    compiled, expected = (
        jax.jit(act).lower(weights, x, carry).compile(),
        reference_lstm(weights, x, carry, None, resets),
    )
    assert "lstm_single_step" in compiled.as_text()
    assert relative_error(compiled(weights, x, carry), expected) < 2e-3
    cotangents = jax.tree.map(np.float32, expected)
    gradients = jax.jit(lambda *arguments: jax.vjp(act, *arguments)[1](cotangents))(weights, x, carry)
    assert relative_error(gradients, reference_gradients(weights, x, cotangents, carry, None, resets)) < 2e-3
