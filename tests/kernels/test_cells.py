"""The GRU and ONNX's cells, interpreted."""

import dataclasses

import numpy as np
import pytest
from layers import Case, check
from schedules import DEVICE, name

from jax_lstm import Activation
from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry, StepwiseGeometry

BLOCK, EXACT = RegisterGeometry("block", 1, 1), RegisterGeometry("block", 1, 1, terms=2)
BULK, STEPWISE = BulkGeometry(2, 1, 2), StepwiseGeometry(1)
SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")


@pytest.mark.parametrize("cell", ["gru", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("geometry", [RegisterGeometry("cluster", 2, 1, terms=2), BULK, STEPWISE], ids=name)
def test_a_cell_on_every_schedule(cell, geometry):
    check(Case(geometry, geometry.hidden - 3, batch=6, steps=4, ensemble=2, parts=2, cell=cell))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "onnx"])
def test_a_cell_with_wgmma_and_cuts(cell):
    check(Case(CutGeometry(4, 8, 2, wgmma=True), 61, batch=6, steps=3, ensemble=2, cell=cell))


@pytest.mark.parametrize("geometry", [pytest.param(BLOCK, marks=pytest.mark.slow), BULK], ids=name)
def test_a_cell_that_does_not_saturate_keeps_float32_gates(geometry):
    check(Case(geometry, 29, batch=3, steps=3, direction="forward", cell="softsign"))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "onnx"])
def test_a_cell_with_streamed_weights(cell):
    check(Case(BulkGeometry(4, 1, 2, terms=2, streamed=32), 61, batch=6, steps=3, ensemble=2, cell=cell))


@pytest.mark.parametrize("cell", ["gru", "onnx"])
def test_a_cell_with_float16_gates_and_no_masks(cell):
    device = dataclasses.replace(DEVICE, l2_bytes=0)
    check(Case(BLOCK, 32, batch=3, steps=4, masked=False, time_major=True, device=device, cell=cell))


@pytest.mark.parametrize(
    "geometry", [EXACT, *(pytest.param(each, marks=pytest.mark.slow) for each in (BULK, STEPWISE))], ids=name
)
@pytest.mark.parametrize("size", [10, *(pytest.param(each, marks=pytest.mark.slow) for each in (1e-6, 1e5))])
def test_a_gru_keeps_an_initial_h_of_any_size(geometry, size):
    """R is so small that the gates do not saturate, where their errors would not show."""
    case = Case(geometry, 30, batch=9, steps=6, cell="gru")
    ((weights, x, masks, cotangents),) = case.problem()
    layer = dataclasses.replace(weights.layers[0], r=weights.layers[0].r / max(size, 1))
    masks["initial_carry"] *= size
    problem = [(dataclasses.replace(weights, layers=(layer,)), x, masks, cotangents)]
    check(case, problem, redone=(masks["seq_lengths"] > 0) & (size > 16))


def test_a_gru_that_first_changes_a_large_initial_h_at_a_later_step():
    """The first step's gates get no gradient, so its h says nothing about the scale of R's."""
    case = Case(EXACT, 30, batch=9, steps=3, direction="forward", cell="gru")
    ((weights, x, masks, cotangents),) = case.problem()
    (layer,), update_gate = weights.layers, slice(30, 60)
    layer = dataclasses.replace(layer, w=layer.w.at[0, update_gate, 0].set(40), r=layer.r / 1e3)
    x[:, :, 0] = np.arange(case.steps) == 0
    masks["initial_carry"] *= 1e3
    problem = [(dataclasses.replace(weights, layers=(layer,)), x, masks, cotangents)]
    check(case, problem, redone=(masks["seq_lengths"] > 0) & ~masks["resets"][:, 0])


def test_a_gru_whose_candidates_are_too_large_for_the_tapes_float16():
    """They saturate, so a slope of zero multiplies what was saved. R is so large that every sequence is redone.

    The first unit's two products must not cancel there, and the second's must not outweigh its bias.
    """
    case = Case(BLOCK, 30, batch=3, steps=3, direction="forward", cell="gru")
    ((weights, x, masks, _),) = problem = case.problem()
    (layer,), reset_gate, candidate = weights.layers, 0, 60
    layer = dataclasses.replace(
        layer,
        w=layer.w.at[0, candidate : candidate + 2, 0].set(np.float32([3e5, 1e5])),
        r=layer.r.at[0, candidate, 0].set(-1e5),
        b=layer.b.at[0, [reset_gate, candidate + 1]].set(np.float32([30, -1e6])),
        b_hn=layer.b_hn.at[0, 2:4].set(np.float32([1e6, -1e6])),
    )
    x[..., 0], masks["initial_carry"][..., 0] = 1, 1
    check(case, [(dataclasses.replace(weights, layers=(layer,)), *problem[0][1:])], redone=True)


def test_kinks_coupled_gates_and_other_functions_in_each_direction():
    hard = Activation("hardsigmoid", alpha=0.6)
    activations = [
        (hard, Activation("relu"), Activation("softsign")),
        (SIGMOID, TANH, Activation("scaledtanh", 3, 0.4)),
    ]
    config = {"peepholes": True, "clip": 0.9, "input_forget": True, "activations": activations}
    check(Case(EXACT, 30, batch=5, steps=4, config=config))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    "functions",
    [
        (Activation("relu"), Activation("softsign")),
        (Activation("softplus"), Activation("elu", 0.7)),
        (Activation("leakyrelu", 0.3), Activation("thresholdedrelu", 0.2)),
        (Activation("affine", 4, -0.2), Activation("scaledtanh", 5, 0.3)),
        (Activation("hardsigmoid", 0.7, 0.4), SIGMOID),
    ],
    ids=lambda functions: "-".join(each.name for each in functions),
)
def test_every_function_as_the_candidate(cell, functions):
    activations = [(SIGMOID, each, TANH)[: 2 if cell == "gru" else 3] for each in functions]
    check(Case(EXACT, 30, batch=5, steps=4, cell=cell, config={"clip": 1.5, "activations": activations}))
