"""Which geometry a shape gets."""

import jax
import numpy as np
import pytest
from layers import Case
from schedules import TASKS, held, holds, name, options

from pallas_kernels import plan
from pallas_kernels.device import KNOWN
from pallas_kernels.geometry import BulkGeometry, StepwiseGeometry

every_device = pytest.mark.parametrize("device", KNOWN.values(), ids=KNOWN)


@every_device
@pytest.mark.parametrize("highest", [False, True])
def test_every_size_that_the_chip_holds_gets_a_team_that_fits_the_device(device, highest):
    rng, chosen = np.random.default_rng(0), options(highest, device)
    largest = held(chosen)[-1]
    assert not holds(largest + 1, chosen) and all(holds(hidden, chosen) for hidden in range(largest, 0, -7))
    for _ in range(150):
        hidden, batch, sets = (round(size) for size in np.exp(rng.uniform(0, np.log([largest, 100_000, 8]))))
        geometry = plan(hidden, batch, sets, chosen, str(rng.choice(TASKS)))
        assert hidden <= geometry.hidden < 2 * hidden + 64 and geometry.terms == 1 + highest
        if getattr(geometry, "streamed", 0):
            assert not highest and geometry.slices > 1 and geometry.streamed <= geometry.hidden / 4
        assert highest or not isinstance(geometry, StepwiseGeometry)
        assert geometry.blocks <= (device.max_cluster if geometry.clustered else device.multiprocessors)
        assert device.has_wgmma or not getattr(geometry, "wgmma", False)


@every_device
@pytest.mark.parametrize("highest", [False, True])
def test_every_larger_size_gets_a_team_too(device, highest):
    rng, chosen = np.random.default_rng(0), options(highest, device)
    for _ in range(150):
        hidden, batch = (round(size) for size in np.exp(rng.uniform(np.log([held(chosen)[-1], 1]), np.log(20_000))))
        geometry = plan(hidden, batch, 1, chosen, str(rng.choice(TASKS)))
        assert hidden <= geometry.hidden < hidden + 384 and geometry.terms == 1 + highest
        assert isinstance(geometry, StepwiseGeometry) or geometry.blocks <= device.multiprocessors


@pytest.mark.parametrize(("highest", "largest", "in_one_launch"), [(False, 1760, 4224), (True, 1024, 2112)])
def test_the_limits_of_an_h100(highest, largest, in_one_launch):
    assert held(options(highest))[-1] == largest
    geometries = [plan(hidden, 1, 1, options(highest)) for hidden in (in_one_launch, in_one_launch + 1)]
    assert list(map(type, geometries)) == [BulkGeometry, StepwiseGeometry]


@pytest.mark.parametrize("task", TASKS)
def test_many_sequences_of_a_large_layer_get_the_fastest_product_that_the_chip_has(task):
    hopper, ampere = (plan(1000, 512, 1, options(device=KNOWN[card]), task) for card in ("H100", "A100"))
    assert hopper.wgmma and not ampere.wgmma and hopper.cuts == ampere.cuts == (4 if task == "backward" else 1)
    assert isinstance(plan(1000, 512, 1, options(highest=True), task), StepwiseGeometry)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("hidden", "streams"), [(1100, False), (1500, False), (1750, True), (2000, True)])
def test_few_sequences_of_a_large_layer_get_slices(hidden, streams, task):
    geometry = plan(hidden, 8, 1, options(), task)
    assert bool(geometry.streamed) == streams and geometry.slices == (2 if streams and geometry.cuts > 1 else 4)


def test_few_sequences_get_short_steps_and_many_get_full_blocks():
    few, many = (plan(128, batch, 2, options()) for batch in (1, 4096))
    assert few.clustered and few.blocks / few.sequences > many.blocks / many.sequences
    assert plan(768, 1, 1, options()).kind == "wide"
    assert isinstance(plan(768, 512, 1, options()), BulkGeometry)


@pytest.mark.parametrize(
    ("hidden", "batch", "highest", "stalls"),
    [
        (32, 1, False, False),
        (256, 8, False, False),
        (256, 8, True, False),
        (257, 8, True, True),
        (768, 512, False, True),
        (2113, 8, True, False),
    ],
)
def test_the_plan_knows_which_kernels_can_give_up(hidden, batch, highest, stalls):
    """Those are the ones that return a flag, and are followed by a launch that redoes them."""
    geometry = plan(hidden, batch, 1, options(highest), "backward")
    case = Case(geometry, hidden, batch=2, steps=2, direction="forward", masked=False)
    assert [result.stalled is not None for result in jax.eval_shape(case.run, *case.problem())] == [stalls, stalls]
    assert geometry.stalls == stalls


@pytest.mark.parametrize("geometry", [plan(32, 3, 1, options()), StepwiseGeometry(1)], ids=name)
def test_the_kernels_leave_no_product_to_xla(geometry):
    case = Case(geometry, 32, batch=3, steps=2)
    text = jax.jit(case.run).trace(*case.problem()).lower(lowering_platforms=("cuda",)).as_text()
    assert "_forward" in text and "_backward" in text and "dot_general" not in text
