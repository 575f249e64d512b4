"""A pass in which a team gave up is redone by solo teams, interpreted."""

import dataclasses
import functools

import jax.numpy as jnp
import pytest
from interpreter import interpret
from layers import Case, check
from schedules import DEVICE, name

from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry, SoloGeometry
from pallas_kernels.recurrence import spin

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def eighty_tries(monkeypatch):
    """No cache of traces knows about these constants, so the tests that use them have sizes of their own."""
    monkeypatch.setattr(spin, "TRIES", 80)
    monkeypatch.setattr(spin, "TRIES_PER_STEP", 0)


def check_redone(case, function, **limits):
    problem = case.problem()
    errors = case.errors(problem, interpret(function, *problem, **limits), stalled=True)
    assert all(error < 1e-3 for error in errors.values()), errors


@pytest.mark.usefixtures("eighty_tries")
@pytest.mark.parametrize(
    "geometry",
    [slow(RegisterGeometry("wide", 4, 1, slices=2)), BulkGeometry(2, 1, 2), slow(CutGeometry(4, 1, 2))],
    ids=name,
)
def test_a_team_that_cannot_run_together_ends_and_is_redone_with_a_warning(geometry, capsys):
    """Its blocks run in two waves, each of which may use up its tries once, and not at every step."""
    case = Case(geometry, geometry.hidden, batch=5, steps=7, direction="forward", masked=False)
    check_redone(case, case.run, resident=geometry.blocks - 1, rounds=3 * 80)
    assert capsys.readouterr().out == f"{WARNING}\n" * 2


@pytest.mark.slow
@pytest.mark.usefixtures("eighty_tries")
def test_a_stall_in_the_first_of_several_launches_is_redone():
    device, rooms = dataclasses.replace(DEVICE, multiprocessors=2, l2_bytes=0), [2, 1]
    case = Case(BulkGeometry(2, 1, 2), hidden=32, batch=1, steps=7, masked=False, device=device)
    check_redone(case, case.infer, resident=lambda name: rooms.pop() if "forward" in name else 2)
    assert not rooms


def test_a_team_that_runs_together_is_not_redone(capsys):
    case = Case(BulkGeometry(2, 1, 2), hidden=32, batch=1, steps=2, direction="forward")
    errors = case.errors(case.problem(), interpret(case.run, *case.problem()))
    assert all(error < 1e-3 for error in errors.values()), errors
    assert not capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case(SoloGeometry(2), hidden=131, batch=3, steps=2, direction="reverse"),
        Case(SoloGeometry(1, terms=2), hidden=22, batch=5, steps=3, cell="gru", time_major=True),
        Case(SoloGeometry(1), hidden=20, batch=2, steps=3, cell="onnx", ensemble=2, dtype=jnp.float16),
    ],
    ids=str,
)
def test_a_solo_team_needs_no_other_block(case):
    check(case, resident=1)
