"""Which geometry a shape gets."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from layers import Case
from schedules import DEVICE, TASKS, held, holds, name, options
from tracing import no_kernels

from benchmarking.other_gpus import KNOWN
from pallas_kernels import plan
from pallas_kernels.geometry import BulkGeometry, SpecializedGeometry, StepwiseGeometry
from pallas_kernels.recurrence import spin

KB = 1 << 10
# The hardware, apart from the package's own table: multiprocessors, the shared memory that a block may have, and the
# largest cluster that launches.
CARDS = {
    "A100": (108, 163 * KB, 1),
    "RTX3060": (28, 99 * KB, 1),
    "Orin": (16, 163 * KB, 1),
    "L4": (58, 99 * KB, 1),
    "H100": (132, 227 * KB, 16),
    "H20": (78, 227 * KB, 8),
    "H100-slice": (16, 227 * KB, 8),
    "B200": (148, 227 * KB, 8),
    "B300": (148, 227 * KB, 8),
    "Thor": (20, 227 * KB, 8),
    "RTX5090": (170, 99 * KB, 8),
    "GB10": (48, 99 * KB, 8),
}
REGISTER_BYTES = 256 * KB  # of a multiprocessor


def planned_at_random(chosen, smallest, largest):
    """Pairs of a hidden size and its geometry, for any batch, ensemble and task."""
    rng = np.random.default_rng(0)
    for sizes in np.exp(rng.uniform(np.log([smallest, 1, 1]), np.log([largest, 100_000, 8]), (150, 3))):
        hidden, batch, sets = map(round, sizes)
        yield hidden, plan(hidden, batch, sets, chosen, str(rng.choice(TASKS)))


def held_bytes(geometry):
    """The float16 terms of R that a team keeps on the chip."""
    if isinstance(geometry, StepwiseGeometry):
        return 0
    return 2 * geometry.terms * 4 * geometry.hidden * (geometry.hidden - getattr(geometry, "streamed", 0))


@pytest.mark.parametrize("card", KNOWN)
@pytest.mark.parametrize("highest", [False, True])
def test_every_size_gets_a_team_that_the_card_can_run(card, highest):
    (multiprocessors, shared_bytes, cluster), chosen = CARDS[card], options(highest, KNOWN[card])
    largest = held(chosen)[-1]
    for hidden, geometry in [*planned_at_random(chosen, 1, largest), *planned_at_random(chosen, largest, 20_000)]:
        assert 0 <= geometry.hidden - hidden < min(hidden + 64, 384), "it covers the layer, and pads little"
        assert geometry.terms == (2 if highest else 1), "it has the precision that was asked for"
        assert geometry.threads <= 1024
        assert not geometry.clustered or geometry.blocks <= cluster, "a cluster that is too large ends the process"
        assert not geometry.stalls or geometry.blocks <= multiprocessors, "blocks that wait for each other run at once"
        assert card.startswith(("H100", "H20")) or not getattr(geometry, "wgmma", False)
        rooms = {BulkGeometry: shared_bytes, SpecializedGeometry: shared_bytes + REGISTER_BYTES // 2}
        room = next((each for kind, each in rooms.items() if isinstance(geometry, kind)), REGISTER_BYTES)
        assert held_bytes(geometry) < room * geometry.blocks


@pytest.mark.slow
@pytest.mark.parametrize("card", KNOWN)
def test_a_chip_holds_every_size_up_to_its_largest_and_reads_few_of_their_weights_twice(card):
    chosen, exact = (options(highest, KNOWN[card]) for highest in (False, True))
    for each in (chosen, exact):
        largest = held(each)[-1]
        assert not holds(largest + 1, each) and all(holds(hidden, each) for hidden in range(largest, 0, -7))
    assert held(exact)[-1] <= held(chosen)[-1]
    for hidden, geometry in planned_at_random(chosen, 1, held(chosen)[-1]):
        assert held_bytes(geometry) > 2 * 4 * hidden**2 / 2


@pytest.mark.parametrize(("highest", "largest", "in_one_launch"), [(False, 2112, 4224), (True, 1024, 2112)])
def test_the_limits_of_an_h100(highest, largest, in_one_launch):
    assert held(options(highest))[-1] == largest
    geometries = [plan(hidden, 1, 1, options(highest)) for hidden in (in_one_launch, in_one_launch + 1)]
    assert list(map(type, geometries)) == [BulkGeometry, StepwiseGeometry]


@pytest.mark.parametrize("task", TASKS)
def test_many_sequences_of_a_large_layer_get_the_fastest_product_that_the_chip_has(task):
    hopper, ampere = (plan(1000, 384, 1, options(device=KNOWN[card]), task) for card in ("H100", "A100"))
    assert hopper.wgmma and not ampere.wgmma and hopper.cuts == ampere.cuts == (4 if task == "backward" else 1)
    assert isinstance(plan(1000, 512, 1, options(highest=True), task), StepwiseGeometry)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("hidden", "streams"), [(1100, False), (1500, False), (1750, True), (2000, True)])
def test_few_sequences_of_a_large_layer_get_slices_without_wgmma(hidden, streams, task):
    geometry = plan(hidden, 8, 1, options(device=dataclasses.replace(DEVICE, capability=(10, 0))), task)
    assert bool(geometry.streamed) == streams and geometry.slices > 1


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("hidden", "batch"), [(900, 50), (1100, 8), (1900, 100), (2100, 700)])
def test_a_large_layer_gets_a_warp_specialized_team_on_hopper(hidden, batch, task):
    assert isinstance(plan(hidden, batch, 1, options(), task), SpecializedGeometry)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("hidden", "batch"), [(2150, 100), (2900, 50), (4000, 300)])
def test_many_sequences_of_a_layer_that_hopper_does_not_hold_stream_through_a_ring(hidden, batch, task):
    geometry = plan(hidden, batch, 1, options(), task)
    assert geometry.wgmma and geometry.streamed % geometry.ring_units == 0


def test_few_sequences_get_short_steps_and_many_get_full_blocks():
    few, many = (plan(128, batch, 2, options()) for batch in (1, 4096))
    assert few.clustered and few.blocks / few.sequences > many.blocks / many.sequences
    assert plan(768, 1, 1, options()).kind == "wide"
    assert isinstance(plan(768, 640, 1, options()), BulkGeometry)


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
    """Those are the ones that meet in a workspace, where they leave a flag for their redo."""
    geometry = plan(hidden, batch, 1, options(highest), "backward")
    case = Case(geometry, hidden, batch=2, steps=2, direction="forward", masked=False)
    with mock.patch.object(spin, "workspace", wraps=spin.workspace) as workspace:
        jax.eval_shape(case.run, *case.problem())
    assert workspace.call_count == 2 * stalls
    assert geometry.stalls == stalls


@pytest.mark.parametrize("geometry", [plan(32, 3, 1, options()), StepwiseGeometry(1)], ids=name)
def test_the_kernels_leave_no_product_to_xla(geometry):
    case = Case(geometry, 32, batch=3, steps=2)
    with no_kernels():
        text = jax.jit(case.run).trace(*case.problem()).lower(lowering_platforms=("cuda",)).as_text()
    assert "_forward" in text and "_backward" in text and "dot_general" not in text
