"""The kernels' numbers, on a CPU."""

import jax.numpy as jnp
import pytest
from interpreter import interpreted
from layers import Case
from schedules import name

from pallas_kernels import projection
from pallas_kernels.geometry import BulkGeometry, RegisterGeometry

CASES = [
    Case(RegisterGeometry("block", 1, 1), hidden=21, batch=11, steps=4, direction="reverse", width=70),
    Case(RegisterGeometry("block", 1, 1, planes=2, cells=1), hidden=20, batch=3, steps=3, time_major=True),
    Case(RegisterGeometry("block", 1, 2), hidden=64, batch=2, steps=2, direction="forward", masked=False),
    Case(BulkGeometry(1, 2, 4), hidden=29, batch=19, steps=3, direction="forward"),
]


def check(case, tolerance):
    problem = case.problem()
    with interpreted():
        errors = case.errors(problem, case.run(*problem))
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_single_block(case):
    check(case, 1e-6 if case.highest else 1e-3)


@pytest.mark.parametrize("geometry", [RegisterGeometry("cluster", 2, 1), BulkGeometry(2, 1, 2)], ids=name)
def test_two_blocks_exchange_their_results(geometry):
    check(Case(geometry, geometry.hidden - 2, batch=3, steps=3, direction="reverse"), 1e-3)


@pytest.mark.parametrize(("cells", "dtype"), [(1, jnp.float32), (2, jnp.float16)])
def test_halved_gates_and_a_16_bit_input(monkeypatch, cells, dtype):
    monkeypatch.setattr(projection, "_HALVE_FROM", 0)
    case = Case(
        RegisterGeometry("block", 1, 1, cells=cells), hidden=30, batch=3, steps=3, direction="forward", dtype=dtype
    )
    check(case, 1e-3)
