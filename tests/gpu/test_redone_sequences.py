"""Sequences that float16 cannot hold are redone: by clusters where the card has them, and by single blocks."""

import dataclasses

import jax
import numpy as np
import pytest
from calls import TF32
from layers import Case
from schedules import options

from devices import card
from pallas_kernels import plan

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("clusters", [True, False], ids=["clusters", "blocks"])
@pytest.mark.parametrize(("cell", "highest", "hidden"), [("lstm", False, 301), ("gru", True, 130), ("onnx", False, 61)])
def test_results_match_float64_and_repeat_bit_for_bit(cell, highest, hidden, clusters):
    device, rows = card() if clusters else dataclasses.replace(card(), max_cluster=1), [0, 9, 18]
    geometry = plan(hidden, 19, 4, options(highest, device, cell), "backward")
    case = Case(geometry, hidden, batch=19, steps=11, ensemble=2, time_major=highest, device=device, cell=cell)
    problem, run = case.problem(), jax.jit(case.run)
    for _, x, masks, _ in problem:
        masks["seq_lengths"][rows], x[np.isnan(x)] = [11, 4, 1], 0.5
    problem = case.with_unread_feature(problem, rows)
    first = jax.device_get(run(*problem))
    errors = case.errors(problem, first, case.among(rows))
    assert all(error < (2e-6 if highest else TF32) for error in errors.values()), errors
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*problem)), first)
