"""A warp-specialized team, interpreted."""

import dataclasses
import functools

import pytest
from general import General
from layers import Case, check
from schedules import DEVICE
from tracing import with_constants

from pallas_kernels.geometry import SpecializedGeometry
from pallas_kernels.recurrence.specialized import sizes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
HALVING = dataclasses.replace(DEVICE, l2_bytes=0)


@pytest.fixture(autouse=True)
def little_room():
    """A small layer then has some weights in shared memory, and laps of the ring."""
    with with_constants(sizes.Sizes, register_fragments=1, stages=property(lambda self: min(self.loads, 2))):
        yield


@pytest.mark.parametrize(
    "case",
    [
        Case(SpecializedGeometry(4, 2, 2, 1), 61, batch=11, steps=3, direction="reverse"),
        slow(Case(SpecializedGeometry(12, 2, 1, 3), 185, batch=19, steps=3, direction="forward", cell="gru")),
        slow(Case(SpecializedGeometry(8, 2, 2, 4), 126, batch=43, steps=3, device=HALVING, direction="forward")),
        slow(Case(SpecializedGeometry(4, 2, 4, 2), 64, batch=70, steps=2, cell="gru", masked=False, time_major=True)),
        slow(General(SpecializedGeometry(4, 4, 1, 2), 125, batch=11, steps=3, cell="elman", direction="reverse")),
        slow(General(SpecializedGeometry(4, 4, 2, 1), 125, batch=11, steps=3, cell="timed", direction="forward")),
    ],
    ids=str,
)
def test_the_roles_of_a_block(case):
    check(case, resident=case.geometry.blocks + 1)
