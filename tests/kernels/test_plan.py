"""Which geometry a shape gets, and that each can be lowered for Hopper."""

import jax
import numpy as np
import pytest
from layers import Case
from schedules import DEVICE, TASKS, name, options, schedules

from pallas_kernels import Device, may_stall, plan, refusal
from pallas_kernels.geometry import BulkGeometry


@pytest.mark.parametrize("device", [DEVICE, Device(114), Device(78)], ids=["SXM", "PCIe", "H20"])
def test_a_team_holds_the_whole_layer_and_fits_the_device(device):
    rng = np.random.default_rng(0)
    for _ in range(300):
        hidden, batch, sets = (round(size) for size in np.exp(rng.uniform(0, np.log([1024, 100_000, 8]))))
        highest, task = bool(rng.integers(2)), str(rng.choice(TASKS))
        if refusal(hidden, options(highest, device)):
            assert highest and hidden > 512 and device != DEVICE
            continue
        geometry = plan(hidden, batch, sets, options(highest, device), task)
        assert hidden <= geometry.hidden < 2 * hidden + 64 and geometry.terms == 1 + highest
        assert geometry.blocks <= (16 if geometry.clustered else device.multiprocessors)
        assert may_stall(hidden, options(highest, device)) or not geometry.stalls


def test_few_sequences_get_short_steps_and_many_get_full_blocks():
    few, many = (plan(128, batch, 2, options()) for batch in (1, 4096))
    assert few.clustered and few.blocks / few.sequences > many.blocks / many.sequences
    assert plan(768, 1, 1, options()).kind == "wide"
    assert isinstance(plan(768, 512, 1, options()), BulkGeometry)


@pytest.mark.parametrize("highest", [False, True])
def test_the_limit_is_stated(highest):
    limit = 1024 if highest else 1760
    assert refusal(limit, options(highest)) is None
    assert f"at most {limit} hidden units" in refusal(limit + 1, options(highest))


@pytest.mark.parametrize("geometry", schedules(max), ids=name)
def test_a_geometry_lowers_for_hopper(geometry):
    case = Case(geometry, geometry.hidden, batch=3, steps=2, direction="forward")
    text = jax.jit(case.run).trace(*case.problem()).lower(lowering_platforms=("cuda",)).as_text()
    assert "lstm_forward" in text and "lstm_backward" in text
    assert "dot_general" not in text
