"""With `jax_enable_x64`, float32 arrays get the same kernels as without."""

import jax
import pytest
from assembler import assemble, needs_assembler
from layers import Case
from problems import problem, solve
from schedules import DEVICE, name
from single_step import SingleStep

import jax_lstm
from pallas_kernels.geometry import CutGeometry, RegisterGeometry, StepwiseGeometry

pytestmark = [needs_assembler, pytest.mark.slow]


def assembled(function, *arguments, named=""):
    with jax.enable_x64():
        return {kernel.name.removeprefix("lstm_") for kernel in assemble(DEVICE, function, *arguments, named=named)}


def test_a_gradient_on_a_large_team():
    p = problem(hidden=600, batch=64, steps=3, direction="forward")
    assert "specialized" in jax_lstm.explain(*p[:5], implementation="mosaic")
    assert assembled(solve, p) >= {"layout", "projection", "forward", "backward", "backward_redo", "dx", "dw"}


@pytest.mark.parametrize(
    "geometry",
    [
        RegisterGeometry("cluster", 2, 1),
        RegisterGeometry("wide", 4, 1, slices=2),
        StepwiseGeometry(1),
        pytest.param(RegisterGeometry("block", 1, 1, terms=2), marks=pytest.mark.sweep),
        pytest.param(CutGeometry(4, 1, 2), marks=pytest.mark.slow),
        pytest.param(CutGeometry(4, 8, 2, wgmma=True), marks=pytest.mark.sweep),
        pytest.param(CutGeometry(16, 8, 1, streamed=96, wgmma=True), marks=pytest.mark.sweep),
    ],
    ids=name,
)
def test_the_other_teams(geometry):
    case = Case(geometry, geometry.hidden - 3, batch=3, steps=3)
    assert assembled(case.run, *case.problem(), named="ward$|step_product") >= {"forward", "backward"}


def test_a_single_step():
    case = SingleStep.of(hidden=21, batch=6)
    assert assembled(case.infer, *case.problem(), named="single") == {"single_operands", "single_step"}
