"""Steps of several rounds, interpreted and assembled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assembler import assemble, needs_assembler
from general import General
from in_rounds import families, padded
from layers import check, interpreted
from schedules import options
from steps import IN_ROUNDS
from tracing import giving_up_after

from benchmarking.other_gpus import KNOWN
from pallas_kernels import plan, refusal
from pallas_kernels.rounds import steps
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.plan import _sweep, spilled
from reference import relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BLOCK, WIDE = RoundsGeometry("block", 32, 1), RoundsGeometry("wide", 64, 1)


@pytest.mark.parametrize(
    "case",
    [
        padded("deep", BLOCK, heads=3),
        padded("normed", RoundsGeometry("cluster", 64, 1, slices=2, tiles=2, terms=2), time_major=True),
        padded("normed", RoundsGeometry("wide", 64, 3, slices=2), direction="reverse"),
        slow(padded("normed", RoundsGeometry("block", 64, 4, slices=2, tiles=2), dtype=jnp.float16, masked=False)),
        slow(padded("deep", RoundsGeometry("cluster", 128, 1, slices=4, tiles=2), direction="forward")),
        padded("normed", RoundsGeometry("cluster", 128, 1, slices=2, tiles=2), direction="forward"),  # it scatters
        slow(padded("deep", RoundsGeometry("cluster", 256, 2, slices=2, terms=2), direction="forward")),
        slow(padded("normed", RoundsGeometry("cluster", 96, 1), ensemble=2)),
        slow(padded("deep", dataclasses.replace(WIDE, terms=2))),
        slow(padded("deep", RoundsGeometry("wide", 128, 2, slices=4, tiles=4), direction="forward")),
    ],
    ids=str,
)
def test_outputs_and_every_gradient(case):
    check(case)


@pytest.mark.sweep
@pytest.mark.parametrize("case", list(families(sizes=(32, 64, 128))), ids=str)
def test_every_family(case):
    check(case)


@pytest.mark.parametrize(("cell", "rounds"), [("normed", [(3, 0), (0, 1), (0, 1)]), ("deep", [(2, 1), (4, 0)])])
def test_the_products_and_the_sums_of_each_round(cell, rounds):
    forward, backward = steps.forward_sweep(IN_ROUNDS[cell], 32, False), steps.backward_sweep(IN_ROUNDS[cell], 32)
    assert [tuple(map(len, each)) for each in forward.rounds] == rounds
    assert len(backward.rounds) == len(rounds)


@pytest.mark.slow
@pytest.mark.parametrize("time_major", [False, True])
def test_each_part_of_a_batch_has_its_own_gradients(time_major):
    case = General(BLOCK, 29, batch=6, steps=3, cell="normed", time_major=time_major)
    ((arguments, (dys, dcarry)),) = problem = case.problem()
    back = interpreted(dataclasses.replace(case, parts=2), problem)[1]
    for part, own in enumerate(np.arange(6) // 3 == np.arange(2)[:, None]):
        cotangents = [dy * case._laid_out(own[:, None, None]) for dy in dys], [each * own[:, None] for each in dcarry]
        _, (_, dweights, _, doperands) = case._reference(arguments, tuple(map(tuple, cotangents)))
        actual = jax.tree.map(lambda array, part=part: array[0, part], (back.weights, back.operands.unit))
        assert relative_error(actual, (dweights, doperands.unit)) < 1e-3


@pytest.mark.parametrize(
    ("case", "stalling"),
    [
        (General(WIDE, 63, batch=3, steps=6, cell="normed", direction="reverse"), "forward"),
        slow(General(RoundsGeometry("wide", 64, 2, 2, 2), 62, batch=9, steps=6, cell="deep"), "backward"),
    ],
    ids=str,
)
@giving_up_after(80)
def test_a_stalled_pass_is_redone(case, stalling):
    check(case, redone=stalling == "forward", resident=lambda name: 1 if name.endswith(stalling) else None)


def test_a_layer_that_the_registers_do_not_hold_is_refused():
    assert refusal(512, options(cell="normed")) is None
    assert "do not hold 3 matrices of 2048 by 2048" in refusal(2048, options(cell="normed"))


def largest_plans(device):
    for cell, highest, task in (("normed", False, "saving"), ("deep", False, "backward"), ("normed", True, "backward")):
        limits = options(highest, device, cell)
        hidden = max(size for size in range(64, 1100, 64) if not refusal(size, limits))
        for size, batch in ((hidden, 64), (128, 32)):
            yield task, General(plan(size, batch, 2, limits, task), size - 1, batch, 3, cell=cell, device=device)


@needs_assembler
@pytest.mark.parametrize(
    "label",
    [pytest.param(each, marks=pytest.mark.slow if each in ("H100", "L4") else pytest.mark.sweep) for each in KNOWN],
)
def test_the_planned_teams_assemble_and_spill_about_what_was_estimated(label):
    """At "highest", the assembler splits more weights at once than it has registers for."""
    for task, case in largest_plans(KNOWN[label]):
        function, name = (
            (case.run, task) if task == "backward" else (functools.partial(case.infer, save=True), "forward")
        )
        (kernel,) = assemble(case.device, function, *case.problem(), named=f"rounds_{name}$")
        sweep = _sweep(case.hidden, case.options, task)
        assert case.highest or kernel.spilled_bytes <= 8 * (spilled(sweep, case.geometry, case.device) + 2), (
            case,
            kernel,
        )
