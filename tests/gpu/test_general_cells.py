"""Cells that are neither an LSTM nor a GRU, on each kind of team that this card plans for them, and in a redo."""

import dataclasses

import jax
import numpy as np
import pytest
from calls import TF32
from general import General
from schedules import kind, schedules
from steps import STEPS

from devices import card
from pallas_kernels.geometry import RegisterGeometry, StepwiseGeometry

pytestmark = pytest.mark.gpu
LAYOUTS = {}, {"heads": 3}, {"time_major": True, "ensemble": 2}


def cases():
    """The smallest team of each kind. Every other one has the float16 gates of a large batch."""
    if (own := card()) is None:
        return
    for number, cell in enumerate(STEPS):
        planned = [StepwiseGeometry(3, 1 + number % 2), *schedules(min, own, cell)]
        smallest_last = sorted(planned, key=lambda each: -each.hidden)
        kinds = {(kind(each), each.terms, getattr(each, "wgmma", False)): each for each in smallest_last}
        for n, each in enumerate(kinds.values(), number):
            device = dataclasses.replace(own, l2_bytes=0) if n % 2 else own
            yield General(each, each.hidden - 3, each.sequences + 3, 9, device=device, cell=cell, **LAYOUTS[n % 3])


def check(case, problem, repeats, redone=False):
    arguments, run = jax.device_put(problem), jax.jit(case.run)
    first = jax.device_get(run(*arguments))
    errors = case.errors(problem, first, redone)
    assert all(error < (1e-5 if case.highest else TF32) for error in errors.values()), errors
    for _ in range(min(repeats, 20) - 1):
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*arguments)), first)


@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_results_match_float64_and_repeat_bit_for_bit(case, pytestconfig):
    check(case, case.problem(), pytestconfig.getoption("repeats"))


@pytest.mark.parametrize("cell", STEPS)
def test_a_redo_matches_float64_and_repeats_bit_for_bit(cell, pytestconfig):
    case = General(RegisterGeometry("block", 1, 3), 91, batch=19, steps=9, device=card(), cell=cell)
    problem, rows = case.problem(), [0, 10]
    check(case, case.with_unread_feature(problem, rows), pytestconfig.getoption("repeats"), case.among(rows))
