"""The recurrences that project their own input, on each kind of team and with each cell."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from narrow import is_fused, widest

from devices import card

pytestmark = pytest.mark.gpu


def cases():
    """Each geometry with the standard cell, and the largest block and cluster with the others."""
    if (own := card()) is None:
        return
    standard = list(widest(own, "lstm"))
    yield from standard
    for cell in ("gru", "onnx"):
        largest = {case.geometry.kind: case for case in widest(own, cell)}
        yield from (dataclasses.replace(case, time_major=True, ensemble=2) for case in largest.values())
    block = [case for case in standard if case.geometry.kind == "block"][-1]
    yield dataclasses.replace(block, hidden=block.geometry.hidden, steps=100, width=5, masked=False, dtype=jnp.float16)


@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_results_match_float64_and_repeat_bit_for_bit(case):
    assert is_fused(case)
    problem, run = case.problem(), jax.jit(lambda *members: (case.infer(*members), case.run(*members)))
    compiled = run.lower(*problem).compile()
    first, second = (jax.device_get(compiled(*problem)) for _ in range(2))
    for results in first:
        errors = case.errors(problem, results)
        assert all(error < 2e-3 for error in errors.values()), errors
    jax.tree.map(np.testing.assert_array_equal, first, second)
