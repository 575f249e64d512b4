"""A sequence with a saturated gate is redone, and one that only has some large gates is not. Interpreted."""

import dataclasses

import jax
import numpy as np
import pytest
import saturated_tanh
from interpreter import interpreter
from layers import Case, interpreted
from schedules import DEVICE

from pallas_kernels import device
from pallas_kernels.geometry import RegisterGeometry
from reference import random_array, reference_gradients, reference_lstm, relative_error

BLOCK = RegisterGeometry("block", 1, 1)
PLAIN = Case(BLOCK, hidden=32, batch=8, steps=6, masked=False, direction="forward")


def editable(case):
    """Each member's only layer and its x, batch first, as views of a problem."""
    problem = jax.tree.map(np.array, case.problem())
    return problem, [(weights.layers[0], case._laid_out(x)) for weights, x, *_ in problem]


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_the_sequence_whose_input_shuts_a_gate_is_redone(backward):
    """The projected gates are float16. The other sequences have that input only in their padding."""
    no_cache = dataclasses.replace(DEVICE, l2_bytes=0)
    case = Case(BLOCK, hidden=21, batch=4, steps=5, width=70, time_major=True, ensemble=2, device=no_cache)
    problem, members = editable(case)
    for row, (layer, x), (_, _, masks, _) in zip((2, 3), members, problem, strict=True):
        masks["seq_lengths"][...] = 1, 0, 4, 3
        x[...] = random_array(*x.shape) / 4
        x[..., 0], layer.w[..., 0] = np.arange(case.steps) >= masks["seq_lengths"][:, None], 0
        x[row, :, 0], layer.w[:, 3 * case.hidden :, 0] = 1, -14
    results = interpreted(case, problem, backward=backward, redone=np.array([case.among([2]), case.among([3])]))
    assert max(case.errors(problem, results, redone=None).values()) < 1e-3
    weights, x, masks, _ = problem[1]
    _, expected = reference_lstm(weights, x, time_major=True, **masks)
    assert relative_error(results[0].ys[0][1, :, 3], expected[:, 3]) < 1e-4


@pytest.mark.parametrize("size", [9, -14, -35, -70])
def test_the_redo_keeps_a_saturated_sigmoid_finely(size):
    """The output gate's weights have its error in their gradient. With one step, no recurrent product adds to it."""
    case = Case(BLOCK, hidden=32, batch=8, steps=1, width=4, masked=False, direction="forward")
    problem, ((layer, x),) = editable(case)
    x[..., 0], layer.w[..., 0], layer.w[:, 3 * case.hidden :, 0] = 1, 0, size
    ((weights, x, _, (dcarry, dy)),) = problem
    dcarry[0][...] = 0
    _, back = interpreted(case, problem, redone=True)
    (expected,) = reference_gradients(weights, x, (dcarry, dy))[0].layers
    error = relative_error(*(w[:, 3 * case.hidden :] for w in (back.weights.w[0, 0], expected.w)))
    assert error < (7e-4 if size > -38 else 1e-3)


@pytest.mark.parametrize("size", [5, 20, 60, 1000])
def test_an_input_that_is_not_normalized_is_not_redone(size):
    problem, ((_, x),) = editable(PLAIN)
    x *= size
    interpreted(PLAIN, problem, redone=False)


def test_biases_for_long_memory_are_not_redone():
    problem, ((layer, _),) = editable(PLAIN)
    layer.b[:, :32], layer.b[:, 32:64] = -12, 12
    interpreted(PLAIN, problem, redone=False)


@pytest.mark.parametrize("name", saturated_tanh.CELLS)
@pytest.mark.slow
def test_a_tanh_keeps_its_slope_where_every_unit_is_saturated(name, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(device, "read", lambda gpus: DEVICE)
    assert saturated_tanh.error(name, interpreter) < 1e-3
