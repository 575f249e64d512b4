"""Steps of several rounds on each family of teams, with this card's source and with the A100's."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from calls import TF32, and_equal, another_kernel_running
from in_rounds import families, padded
from tracing import giving_up_after

from benchmarking import other_gpus
from devices import card
from pallas_kernels.rounds.geometry import RoundsGeometry

pytestmark = pytest.mark.gpu


def cases():
    """Every other wide team gets the A100's source, if this card can run that."""
    if (own := card()) is None:
        return
    other = other_gpus.on_card(other_gpus.KNOWN["A100"], own)
    for number, case in enumerate(families(own)):
        yield pytest.param("A100" if other and case.geometry.stalls and number % 2 else None, case, id=str(case))


def check(case, results, problem, redone=False):
    errors = case.errors(problem, results, redone)
    assert all(error < (1e-5 if case.highest else TF32) for error in errors.values()), errors


@pytest.mark.parametrize(("label", "case"), list(cases()))
def test_results_match_float64_and_repeat_bit_for_bit(label, case, pytestconfig, tmp_path_factory):
    problem, repeats = case.problem(), pytestconfig.getoption("repeats")
    with other_gpus.emulate(label) if label else contextlib.nullcontext():
        run = jax.jit(case.run).lower(*problem).compile()
    arguments = jax.device_put(problem)
    first, same = run(*arguments), jnp.bool(True)
    check(case, jax.device_get(first), problem)
    jax.block_until_ready(and_equal(same, first, first))  # compiled before the other kernel starts
    with another_kernel_running(tmp_path_factory.getbasetemp().parent) if repeats > 1 else contextlib.nullcontext():
        for _ in range(repeats - 1):
            same = and_equal(same, run(*arguments), first)
        assert same


@pytest.mark.parametrize(
    "case",
    [
        padded("normed", RoundsGeometry("wide", 256, 3, slices=4, tiles=2), steps=12),
        padded("deep", RoundsGeometry("wide", 96, 1, terms=2), steps=12),
    ],
    ids=str,
)
@giving_up_after(1)
def test_a_team_that_gives_up_is_redone(case):
    problem = case.problem()
    check(case, jax.jit(case.run)(*problem), problem, redone=True)
