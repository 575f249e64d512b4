"""The recurrences that project their own input: their numbers on a CPU, their machine code and their choice."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assembler import assemble, needs_assembler
from layers import Case, check
from narrow import is_fused, narrow, widest

from benchmarking.other_gpus import KNOWN
from pallas_kernels.geometry import BulkGeometry, RegisterGeometry

SMALL = narrow(RegisterGeometry("block", 1, 1), 12, batch=17, direction="reverse")
LARGE = narrow(RegisterGeometry("block", 1, 4), 60, batch=9, direction="reverse")
CLUSTER = narrow(RegisterGeometry("cluster", 2, 2, microbatches=2), 33, batch=16, direction="forward", cell="gru")


def projects_apart(case):
    return "lstm_projection" in str(jax.make_jaxpr(case.infer)(*case.problem()))


@pytest.mark.parametrize(
    "case",
    [
        LARGE,
        CLUSTER,
        narrow(RegisterGeometry("block", 1, 3), 20, batch=8, direction="forward", cell="onnx", masked=False),
        narrow(RegisterGeometry("block", 1, 1), 7, batch=9, ensemble=2, time_major=True, dtype=jnp.float16),
    ],
    ids=str,
)
def test_each_kind_of_team(case):
    assert not projects_apart(case)
    check(case, backward=False)


def test_the_gradients_from_what_it_saves():
    case = dataclasses.replace(SMALL, batch=9, ensemble=2)
    assert is_fused(case)
    check(case)


def test_each_row_has_its_own_scale_and_an_infinity_saturates_the_gates():
    ((weights, x, masks, cotangents),) = SMALL.problem()
    (layer,) = weights.layers
    weights = dataclasses.replace(weights, layers=(dataclasses.replace(layer, w=layer.w * 1e-12),))
    x *= np.float32(1e12)
    x[2, 0] *= np.float32(1e20)
    x[0, 1, 3] = -np.inf
    assert is_fused(SMALL) and masks["seq_lengths"][2] > 0
    check(SMALL, [(weights, x, masks, cotangents)], backward=False, redone=SMALL.among([0, 2]))


@pytest.mark.parametrize(
    ("geometry", "width", "batch", "fused"),
    [
        (RegisterGeometry("block", 1, 4), 64, 1024, True),
        (RegisterGeometry("block", 1, 4), 65, 1024, False),
        (RegisterGeometry("block", 1, 4), 64, 256, False),
        (RegisterGeometry("cluster", 2, 2), 60, 256, True),
        (RegisterGeometry("cluster", 2, 2), 60, 32, False),
        (RegisterGeometry("cluster", 4, 2, microbatches=2), 32, 128, True),
        (RegisterGeometry("block", 1, 1), 32, 4096, True),
        (RegisterGeometry("block", 1, 1), 33, 4096, False),
    ],
)
def test_it_is_chosen_for_a_narrow_input_and_a_large_batch(geometry, width, batch, fused):
    assert is_fused(Case(geometry, geometry.hidden, batch, steps=250, width=width)) == fused


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 3},
        {"batch": 1, "ensemble": 64},
        {"geometry": RegisterGeometry("block", 1, 1, terms=2)},
        {"geometry": BulkGeometry(2, 1, 2)},
    ],
    ids=["few steps", "empty batch tiles", "two terms", "bulk"],
)
def test_other_layers_keep_the_projection_apart(change):
    assert is_fused(SMALL) and not is_fused(dataclasses.replace(SMALL, **change))


def test_a_small_batch_launches_the_projection():
    assert projects_apart(dataclasses.replace(SMALL, device=KNOWN["H100"]))


@pytest.mark.slow
@needs_assembler
def test_the_largest_team_spills_nothing_with_its_widest_input():
    *_, case = widest(KNOWN["H100"], "lstm")
    (kernel,) = assemble(case.device, functools.partial(case.infer, save=True), *case.problem(), named="forward$")
    assert not kernel.spilled_bytes


@pytest.mark.sweep
@needs_assembler
@pytest.mark.parametrize("cell", ["lstm", "gru", "onnx"])
@pytest.mark.parametrize("label", ["H100", "L4"])
def test_the_widest_inputs_spill_nothing(label, cell):
    """With every mask. Smaller teams than these have registers to spare."""
    cases = [case for case in widest(KNOWN[label], cell) if case.geometry.hidden > 64]
    cases += [dataclasses.replace(case, hands_over=True) for case in cases[-1:]]
    spilled = {}
    for case, save in itertools.product(cases, (False, True)):
        (kernel,) = assemble(case.device, functools.partial(case.infer, save=save), *case.problem(), named="forward$")
        spilled[str(case), case.hands_over, save] = kernel.spilled_bytes
    assert cases and not any(spilled.values()), spilled
