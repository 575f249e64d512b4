"""The kernels' numbers, on a CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import Case, check, interpreted
from schedules import DEVICE, covering, family, name, schedules, with_fewest_blocks

from benchmarking.other_gpus import KNOWN
from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry
from reference import reference_lstm, relative_error

CASES = [
    Case(RegisterGeometry("block", 1, 1), hidden=21, batch=11, steps=4, direction="reverse", width=70),
    Case(RegisterGeometry("block", 1, 1, terms=2, thread_sequences=1), hidden=20, batch=3, steps=3, time_major=True),
    Case(RegisterGeometry("block", 1, 2), hidden=64, batch=2, steps=2, masked=False),
    Case(RegisterGeometry("block", 1, 4), hidden=127, batch=9, steps=6, direction="reverse"),
    Case(BulkGeometry(1, 2, 4), hidden=29, batch=19, steps=3, direction="forward"),
]
TEAMS = [
    RegisterGeometry("cluster", 2, 2, slices=2),
    RegisterGeometry("cluster", 2, 1, microbatches=2),
    RegisterGeometry("cluster", 2, 2, slices=2, thread_sequences=1),
    RegisterGeometry("wide", 4, 1, slices=2),
    RegisterGeometry("wide", 2, 2),
    BulkGeometry(2, 1, 2),
    BulkGeometry(4, 3, 2, slices=2),
    CutGeometry(4, 1, 2),
]


@pytest.mark.smoke
def test_a_cluster_against_finite_differences():
    """The reference's own gradients need PyTorch. This takes the loss's slope along a direction of x, and one of R."""
    case = Case(RegisterGeometry("cluster", 2, 1), hidden=61, batch=5, steps=3, masked=False)
    ((weights, x, _, cotangents),) = problem = case.problem()
    forward, backward = interpreted(case, problem)
    assert all(error < 1e-3 for error in case.errors(problem, [forward]).values())
    (layer,), dx, dr = weights.layers, np.float64(backward.x[0]), np.float64(backward.weights.r[0, 0])

    def loss(along_x, along_r):
        moved = dataclasses.replace(layer, r=np.float64(layer.r) + along_r * dr)
        outputs = reference_lstm(dataclasses.replace(weights, layers=(moved,)), x + along_x * dx)
        return sum(map(np.vdot, jax.tree.leaves(outputs), jax.tree.leaves(cotangents)))

    slopes = [(loss(*step) - loss(*-step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert relative_error([np.vdot(dx, dx), np.vdot(dr, dr)], slopes) < 1e-3


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_single_block(case):
    check(case)


@pytest.mark.parametrize("geometry", TEAMS, ids=name)
def test_blocks_exchange_their_results(geometry):
    """Five steps use each slot with both of its tags or phases. The second team starts as the first makes room."""
    case = Case(geometry, geometry.hidden - 2, batch=geometry.sequences + 1, steps=5, direction="reverse")
    check(case, resident=geometry.blocks + 1)


@pytest.mark.slow
def test_a_bulk_team_with_more_operands_than_it_loads_ahead():
    check(Case(BulkGeometry(9, 1, 4), hidden=288, batch=3, steps=2, direction="forward"))


@pytest.mark.slow
def test_a_bulk_teams_weights_take_their_scale_from_the_whole_contraction():
    """The last unit's row and column are the largest, and another warp lays them out than the first's."""
    case = Case(BulkGeometry(4, 1, 2), hidden=64, batch=3, steps=2, direction="forward", masked=False)
    ((weights, *rest),) = case.problem()
    (layer,), sizes = weights.layers, np.where(np.arange(64) == 63, 1, 1 / 64).astype(np.float32)
    r = layer.r * np.maximum(np.tile(sizes, 4)[:, None], sizes)
    check(case, [(dataclasses.replace(weights, layers=(dataclasses.replace(layer, r=r),)), *rest)])


@pytest.mark.slow
def test_slices_that_have_no_group_only_multiply():
    check(Case(CutGeometry(8, 1, 2, slices=4), hidden=125, batch=17, steps=3, direction="reverse"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("geometry", "hidden"), [(BulkGeometry(4, 1, 3), 90), (BulkGeometry(4, 1, 2), 56), (BulkGeometry(4, 1, 2), 64)]
)
def test_halved_gates_have_the_scale_of_their_own_tile(geometry, hidden):
    """The first two have blocks whose units lie in two tiles."""
    device = dataclasses.replace(DEVICE, l2_bytes=0)
    check(Case(geometry, hidden, batch=9, steps=3, masked=False, device=device), backward=False)


@pytest.mark.slow
def test_warpgroups_take_turns_at_wgmma():
    """Both have sequences, and a cut has two senders."""
    check(Case(CutGeometry(8, 8, 2, wgmma=True), hidden=125, batch=70, steps=3, direction="reverse"))


@pytest.mark.parametrize(
    "geometry",
    [
        CutGeometry(16, 4, 1, streamed=96, wgmma=True),
        pytest.param(CutGeometry(32, 8, 1, streamed=192, wgmma=True), marks=pytest.mark.slow),
        pytest.param(CutGeometry(16, 4, 3, streamed=288, wgmma=True), marks=pytest.mark.sweep),
    ],
    ids=name,
)
def test_weights_that_stream_through_a_ring(geometry):
    check(Case(geometry, geometry.hidden - 3, batch=geometry.sequences // 2 + 3, steps=2, direction="reverse"))


@pytest.mark.slow
def test_a_cut_whose_senders_differ_greatly_in_size():
    case = Case(CutGeometry(8, 1, 1, terms=2), hidden=64, batch=3, steps=3, direction="forward", masked=False)
    ((weights, x, masks, (dcarry, dy)),) = case.problem()
    sizes = np.float32(100) ** (np.arange(64) // 8 % 3) * np.float32([1e-20, 1, 1e20])[:, None, None]
    check(case, [(weights, x, masks, (jax.tree.map(np.zeros_like, dcarry), (dy * sizes).astype(np.float32)))])


@pytest.mark.parametrize(
    "geometry",
    [BulkGeometry(8, 1, 2, streamed=96), CutGeometry(8, 2, 2, slices=2, terms=2, streamed=64)],
    ids=name,
)
def test_a_bulk_team_that_streams_its_weights(geometry):
    check(Case(geometry, geometry.hidden - 3, batch=geometry.sequences - 1, steps=3, direction="reverse"))


@pytest.mark.slow
@pytest.mark.parametrize("geometry", [RegisterGeometry("block", 1, 1), BulkGeometry(2, 1, 2)], ids=name)
def test_members_of_an_ensemble_and_parts_of_a_batch_keep_apart(geometry):
    time_major = isinstance(geometry, BulkGeometry)
    check(Case(geometry, hidden=28, batch=6, steps=3, ensemble=2, parts=2, time_major=time_major))


@pytest.mark.slow
@pytest.mark.parametrize("geometry", [RegisterGeometry("wide", 2, 2), BulkGeometry(2, 1, 2)], ids=name)
def test_teams_whose_workspace_would_outgrow_the_cache_take_several_launches(geometry):
    """Three teams in launches of two."""
    device = dataclasses.replace(DEVICE, multiprocessors=4, l2_bytes=0)
    batch = 2 * geometry.sequences + 2
    check(Case(geometry, geometry.hidden, batch, steps=3, direction="forward", device=device), resident=4)


@pytest.mark.parametrize(("sequences", "dtype"), [(1, jnp.float32), (2, jnp.float16)])
def test_halved_gates_and_a_16_bit_input(sequences, dtype):
    device = dataclasses.replace(DEVICE, l2_bytes=0)
    case = Case(
        RegisterGeometry("block", 1, 1, thread_sequences=sequences),
        hidden=30,
        batch=3,
        steps=3,
        direction="forward",
        dtype=dtype,
        device=device,
    )
    check(case)


@pytest.mark.parametrize("geometry", [RegisterGeometry("block", 1, 2), BulkGeometry(2, 1, 2)], ids=name)
def test_a_forward_pass_that_saves_nothing(geometry):
    check(Case(geometry, geometry.hidden - 1, batch=5, steps=11, dtype=jnp.float16), backward=False)


@pytest.mark.parametrize(
    "pick",
    [pytest.param(covering, marks=pytest.mark.slow, id="some"), pytest.param(list, marks=pytest.mark.sweep, id="all")],
)
@pytest.mark.parametrize("streaming", [False, True], ids=["holding", "streaming"])
def test_the_planned_families(streaming, pick):
    cards = [KNOWN[card] for card in ("H100", "L4", "A100")]
    planned = {family(each): each for card in cards for each in schedules(min, card, streaming=streaming)}
    geometries = pick(map(with_fewest_blocks, planned.values()))
    assert geometries
    for each in geometries:
        check(Case(each, each.hidden - 3, batch=min(each.sequences, 17), steps=3, direction="reverse"))
