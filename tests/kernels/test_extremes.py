"""Values far from one, interpreted: each row has a scale of its own, and what nothing reads has no effect."""

import dataclasses

import jax
import numpy as np
import pytest
from layers import Case, check, interpreted
from schedules import DEVICE

from pallas_kernels.geometry import BulkGeometry, RegisterGeometry, StepwiseGeometry
from reference import reference_gradients, relative_error

BLOCK = Case(RegisterGeometry("block", 1, 1), hidden=21, batch=6, steps=4)
EXACT = dataclasses.replace(BLOCK, geometry=RegisterGeometry("block", 1, 1, terms=2))
BULK = dataclasses.replace(BLOCK, geometry=BulkGeometry(2, 1, 2), device=dataclasses.replace(DEVICE, l2_bytes=0))
STEPWISE = dataclasses.replace(BULK, geometry=StepwiseGeometry(1))
GRU = dataclasses.replace(BLOCK, cell="gru")


@pytest.mark.parametrize("case", [BLOCK, EXACT, BULK, STEPWISE, GRU], ids=str)
def test_an_infinite_feature_saturates_the_gates(case):
    ((_, x, _, _),) = problem = case.problem()
    x[0, 1, 3] = -np.inf
    check(case, problem, backward=False, redone=case.among([0]))


@pytest.mark.slow
@pytest.mark.parametrize("case", [BLOCK, BULK, STEPWISE, GRU], ids=str)
def test_an_initial_h_that_nothing_reads_has_no_effect(case):
    """The second sequence is empty, and two others start with a reset."""
    case = dataclasses.replace(case, direction="forward")
    ((_, _, masks, _),) = problem = case.problem()
    (large, nan, *_), h = np.flatnonzero(masks["seq_lengths"]), jax.tree.leaves(masks["initial_carry"])[-1]
    masks["resets"][[large, nan], 0] = True
    h[0, [large, 1]], h[0, nan] = 1e30, np.nan
    check(case, problem)


@pytest.mark.slow
@pytest.mark.parametrize("case", [EXACT, BULK, STEPWISE], ids=str)
def test_weights_and_inputs_far_outside_the_range_of_float16(case):
    ((weights, x, masks, cotangents),) = case.problem()
    (layer,), (c, h) = weights.layers, masks["initial_carry"]
    weights = dataclasses.replace(weights, layers=(dataclasses.replace(layer, w=layer.w * 1e-12, r=layer.r * 1e-7),))
    check(
        case,
        [(weights, x * np.float32(1e12), masks | {"initial_carry": (c, h * np.float32(1e7))}, cotangents)],
        redone=masks["seq_lengths"] > 0,
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [BLOCK, BULK, STEPWISE], ids=str)
def test_a_sequence_with_tiny_cotangents_keeps_its_precision_beside_large_ones(case):
    ((weights, x, masks, (dcarry, dy)),) = case.problem()
    sizes = np.logspace(-20, 15, case.batch, dtype=np.float32)[:, None]
    cotangents = tuple(each * sizes for each in dcarry), dy * sizes[..., None]
    _, backward = interpreted(case, [(weights, x, masks, cotangents)])
    dweights, dx, _ = reference_gradients(weights, np.nan_to_num(x), cotangents, **masks)
    assert relative_error(list(backward.x[0]), list(dx)) < 1e-3
    assert relative_error(backward.weights.r[0, 0], dweights.layers[0].r) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_saved_h_has_the_scale_of_a_large_initial_one_for_as_long_as_that_lasts(cell):
    """A GRU's lasts until a reset. Only sequences with a reset have one, or it would hide the steps after that."""
    case = dataclasses.replace(BLOCK, cell=cell, direction="forward")
    ((weights, x, masks, (dcarry, dy)),) = case.problem()
    weights = dataclasses.replace(weights, layers=(dataclasses.replace(weights.layers[0], r=weights.layers[0].r / 50),))
    masks["resets"][...] = np.arange(case.steps) == 2
    masks["initial_carry"] = jax.tree.map(lambda state: state * 50, masks["initial_carry"])
    for first_steps in (0, 1):
        sizes = np.float32([first_steps, first_steps, 1, 1])[:, None]
        check(
            case,
            [(weights, x, masks, (jax.tree.map(np.zeros_like, dcarry), dy * sizes))],
            redone=masks["seq_lengths"] > 0,
        )


def test_a_group_of_units_with_tiny_cotangents_keeps_its_weights_gradients():
    case = dataclasses.replace(BLOCK, steps=1, masked=False, direction="forward")
    ((weights, x, masks, (dcarry, dy)),) = case.problem()
    tiny = np.arange(case.hidden) < 8
    cotangents = jax.tree.map(np.zeros_like, dcarry), dy * np.where(tiny, 1e-20, 1).astype(np.float32)
    _, backward = interpreted(case, [(weights, x, masks, cotangents)])
    (expected,), rows = reference_gradients(weights, x, cotangents, **masks)[0].layers, np.tile(tiny, 4)
    actual = backward.weights.w[0, 0, 0, rows], backward.weights.b[0][0, 0, 0, rows]
    assert relative_error(actual, (expected.w[0, rows], expected.b[0, rows])) < 1e-3


def test_an_infinite_feature_spoils_only_its_own_column_of_the_gradient():
    ((weights, x, masks, cotangents),) = BLOCK.problem()
    x[0, 1, 3] = -np.inf
    _, backward = interpreted(BLOCK, [(weights, x, masks, cotangents)], redone=BLOCK.among([0]))
    (expected,) = reference_gradients(weights, np.nan_to_num(x, neginf=-1e30), cotangents, **masks)[0].layers
    assert relative_error(*(np.delete(each, 3, axis=2) for each in (backward.weights.w[0, 0], expected.w))) < 1e-3
