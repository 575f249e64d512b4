"""The redo, interpreted: of the sequences that float16 cannot hold, and of all after a team gave up."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest
from layers import Case, check, interpreted
from schedules import DEVICE, name
from single_step import SingleStep
from tracing import giving_up_after

from benchmarking.other_gpus import KNOWN
from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry
from reference import reference_lstm, relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BLOCK = RegisterGeometry("block", 1, 1)


@giving_up_after(80)
@pytest.mark.parametrize(
    "geometry",
    [slow(RegisterGeometry("wide", 4, 1, slices=2)), BulkGeometry(2, 1, 2), slow(CutGeometry(4, 1, 2))],
    ids=name,
)
def test_a_team_that_cannot_run_together_ends_and_is_redone_in_silence(geometry, capfd):
    """Its blocks run in two waves, each of which may use up its tries once, and not at every step."""
    case = Case(geometry, geometry.hidden, batch=5, steps=7, direction="forward", masked=False)
    resident = {f"lstm_{name}{redo}": geometry.blocks - 1 for name in ("forward", "backward") for redo in ("", "_redo")}
    check(case, redone=True, resident=resident.get, rounds=3 * 80)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@giving_up_after(80)
def test_a_stall_of_the_backward_pass_alone_is_redone():
    case = Case(BulkGeometry(2, 1, 2), hidden=31, batch=3, steps=7, direction="reverse")
    problem = case.problem()
    results = interpreted(case, problem, redone=None, resident=lambda name: 1 if name == "lstm_backward" else 2)
    assert all(error < 1e-3 for error in case.errors(problem, results).values())


@pytest.mark.slow
@giving_up_after(80)
def test_a_stall_in_the_first_of_several_launches_is_redone():
    device, rooms = dataclasses.replace(DEVICE, multiprocessors=2, l2_bytes=0), [2, 1]
    case = Case(BulkGeometry(2, 1, 2), hidden=32, batch=1, steps=7, masked=False, device=device)
    check(case, backward=False, redone=True, resident=lambda name: rooms.pop() if name == "lstm_forward" else 2)
    assert not rooms


def spoiled(case, rows):
    """Those rows are two steps long at least, and the others are as they were."""
    problem = case.problem()
    for _, x, masks, _ in problem:
        masks["seq_lengths"][rows] = np.maximum(masks["seq_lengths"][rows], min(2, case.steps))
        x[np.isnan(x)] = 0.5
    return case.with_unread_feature(problem, rows)


@pytest.mark.parametrize(
    "case",
    [
        Case(RegisterGeometry("block", 1, 3), hidden=67, batch=11, steps=3, width=37),
        slow(Case(RegisterGeometry("block", 1, 1, terms=2), 21, batch=11, steps=3, cell="gru", time_major=True)),
        slow(Case(BLOCK, hidden=20, batch=10, steps=3, cell="onnx", ensemble=2, parts=2, direction="reverse")),
    ],
    ids=str,
)
def test_only_the_sequences_that_need_it_are_redone(case):
    """The first has a cluster of four blocks: two for each direction."""
    check(case, spoiled(case, [0, 9]), redone=case.among([0, 9]))


@pytest.mark.slow
def test_without_clusters_one_block_takes_all_turns():
    case = Case(RegisterGeometry("block", 1, 3), hidden=67, batch=3, steps=3, width=70, device=KNOWN["L4"])
    check(case, spoiled(case, [2]), redone=case.among([2]), resident=1)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float16, 1e-3), (jnp.bfloat16, 4e-3)])
def test_a_16_bit_input(dtype, tolerance):
    """A weight of R is too large. The tolerance is the rounding of the output."""
    case = Case(BLOCK, hidden=21, batch=3, steps=3, width=13, dtype=dtype)
    ((weights, *rest),) = case.problem()
    layer = dataclasses.replace(weights.layers[0], r=weights.layers[0].r.at[0, 5, 7].set(1e12))
    problem = [(dataclasses.replace(weights, layers=(layer,)), *rest)]
    errors = case.errors(problem, interpreted(case, problem, redone=True), redone=True)
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("cell", ["lstm", slow("gru")])
def test_after_a_single_step(cell):
    case = SingleStep.of(hidden=67, batch=11, ensemble=2, cell=cell)
    check(case, spoiled(case, [0, 9]), backward=False, redone=case.among([0, 9]))


@pytest.mark.parametrize("time_major", [False, slow(True)])
def test_a_handover_has_a_redone_sequence_with_its_own_scales_and_in_float32(time_major):
    """Nothing but an input of 1e-13 moves that sequence from zero."""
    case = Case(BLOCK, hidden=16, batch=3, steps=3, masked=False, time_major=time_major, hands_over=True)
    ((weights, x, *rest),) = case.problem()
    weights = dataclasses.replace(weights, layers=(dataclasses.replace(weights.layers[0], b=0 * weights.layers[0].b),))
    case._laid_out(x)[1] *= np.float32(1e-13)
    (out,) = interpreted(case, [(weights, x, *rest)], backward=False, redone=case.among([1]))
    term, inv_scale, float32, _ = (case._laid_out(each[0]) for each in out.handover)
    expected = case._laid_out(reference_lstm(weights, x, time_major=time_major)[1])
    assert relative_error(list(term * inv_scale), list(expected)) < 1e-3
    assert relative_error(float32[1], expected[1]) < 1e-6


@pytest.mark.slow
def test_a_redo_reads_an_input_that_was_handed_over():
    case = Case(BLOCK, hidden=21, batch=3, steps=3, width=32, direction="forward", takes_handover=True)
    ((_, x, masks, _),) = problem = case.problem()
    x[np.isnan(x)], masks["resets"][0, 0], masks["seq_lengths"][1] = 0, False, 2
    masks["initial_carry"][1][0, 0, 0] = 100
    check(case, problem, backward=False, redone=case.among([0]))
