"""The kernel for a single step, on each kind of tiles that the card has."""

import jax
import numpy as np
import pytest
from single_step import TILES, SingleStep

from devices import card
from pallas_kernels.device import KNOWN, on_card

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
