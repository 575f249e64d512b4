"""Cells that are neither an LSTM nor a GRU, interpreted. Between them, they meet every kind of team."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from general import General
from layers import check
from schedules import DEVICE, options
from steps import STEPS

from benchmarking.other_gpus import KNOWN
from pallas_kernels import Cell, Gate, refusal
from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry, SpecializedGeometry, StepwiseGeometry

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BLOCK, EXACT = RegisterGeometry("block", 1, 1), RegisterGeometry("block", 1, 1, terms=2)
# With no cache to hold them, gates are projected to float16 if the cell saturates.
HOPPER, ADA = (dataclasses.replace(KNOWN[card], l2_bytes=0) for card in ("H100", "L4"))
TEAMS = [
    BLOCK,
    EXACT,
    RegisterGeometry("block", 1, 4),
    RegisterGeometry("cluster", 2, 1, microbatches=2),
    RegisterGeometry("cluster", 2, 2, slices=2, terms=2, thread_sequences=1),
    RegisterGeometry("wide", 4, 1, slices=2),
    BulkGeometry(2, 1, 2),
    BulkGeometry(4, 3, 2, slices=2),
    BulkGeometry(4, 1, 2, terms=2, streamed=32),
    CutGeometry(4, 1, 2),
    CutGeometry(4, 8, 2, wgmma=True),
    CutGeometry(16, 4, 1, streamed=96, wgmma=True),
    SpecializedGeometry(4, 2, 1, 1),
    StepwiseGeometry(1),
    StepwiseGeometry(2, terms=2),
]


def padded(cell, geometry, **keywords):
    return General(geometry, geometry.hidden - 3, batch=5, steps=4, cell=cell, **keywords)


def test_the_cells_differ_in_all_that_the_kernels_ask_of_them():
    cells = STEPS.values()
    assert not any(refusal(64, options(cell=each)) for each in STEPS)
    assert {len(each.gates) for each in cells} == {1, 2, 3, 4}
    for name in ("saturates", "is_bounded", "reads_h"):
        assert {getattr(each, name) for each in cells} == {False, True}, name


@pytest.mark.parametrize(
    "case",
    [
        padded("elman", BLOCK, heads=3, device=ADA),
        padded("timed", BulkGeometry(2, 1, 2), time_major=True, device=HOPPER),
        padded("normalized", EXACT, direction="reverse"),
        slow(padded("elman", CutGeometry(4, 8, 2, wgmma=True), ensemble=2)),
        slow(padded("leaky", RegisterGeometry("wide", 4, 1, slices=2), direction="reverse")),
        slow(padded("leaky", StepwiseGeometry(1, terms=2), heads=3, device=ADA)),
        slow(padded("timed", RegisterGeometry("cluster", 2, 1, microbatches=2), masked=False, device=HOPPER)),
        slow(padded("squashed", CutGeometry(4, 1, 2), device=ADA)),
        slow(padded("squashed", RegisterGeometry("cluster", 2, 2, slices=2, terms=2, thread_sequences=1))),
        slow(padded("normalized", BulkGeometry(4, 3, 2, slices=2), heads=3, dtype=jnp.float16)),
    ],
    ids=str,
)
def test_outputs_and_every_gradient(case):
    check(case)


@pytest.mark.sweep
@pytest.mark.parametrize("cell", STEPS)
@pytest.mark.parametrize("number", range(len(TEAMS)))
def test_every_cell_on_every_kind_of_team(cell, number):
    geometry, turn = TEAMS[number], number + list(STEPS).index(cell)
    if isinstance(geometry, SpecializedGeometry) and STEPS[cell].slots < 4:
        geometry = dataclasses.replace(geometry, groups=4)
    device = (DEVICE, HOPPER, ADA)[turn % (2 if geometry.clustered or getattr(geometry, "wgmma", False) else 3)]
    layout = ({"direction": "reverse"}, {"heads": 3}, {"time_major": True}, {"ensemble": 2, "masked": False})[turn % 4]
    check(padded(cell, geometry, device=device, **layout))


@pytest.mark.parametrize(
    ("cell", "keywords"),
    [
        slow("elman", {"heads": 3}),
        slow("timed", {"time_major": True, "device": ADA}),
        slow("normalized", {"direction": "reverse"}),
        *(pytest.param(cell, {}, marks=pytest.mark.sweep) for cell in ("leaky", "squashed")),
    ],
)
def test_a_redo(cell, keywords):
    case = padded(cell, BLOCK, **keywords)
    check(case, case.with_unread_feature(case.problem(), [0]), redone=case.among([0]))


@pytest.mark.slow
def test_an_h_with_no_bound_is_redone_where_it_outgrows_float16():
    case = padded("leaky", BLOCK, direction="forward", masked=False)
    ((arguments, _),) = problem = case.problem()
    (noise,) = arguments.operands.element
    noise[1, 2] *= 30
    noise[3, 2] *= 1e6
    check(case, problem, redone=case.among([3]))


def test_gates_that_may_cancel_are_kept_in_float32():
    def cell(*gates):
        return Cell(lambda z, *_: [jnp.tanh(z[0] + jax.nn.sigmoid(z[2]) * z[1])], (*gates, Gate()), states=1)

    assert cell(Gate(recurrent=False), Gate(input=False)).saturates
    assert not cell(Gate(), Gate()).saturates
