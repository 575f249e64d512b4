"""A warp-specialized team, interpreted."""

import dataclasses
import functools

import pytest
from layers import Case, check
from schedules import DEVICE

from pallas_kernels.geometry import SpecializedGeometry
from pallas_kernels.recurrence.specialized import sizes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
HALVING = dataclasses.replace(DEVICE, l2_bytes=0)


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    """A small layer then has some weights in shared memory, and laps of the ring."""
    monkeypatch.setattr(sizes.Sizes, "register_fragments", 1)
    monkeypatch.setattr(sizes.Sizes, "stages", property(lambda self: min(self.loads, 2)))
    monkeypatch.setattr(sizes, "_STAGE_WORDS", 128)


@pytest.mark.parametrize(
    "case",
    [
        Case(SpecializedGeometry(4, 2, 2, 1), 61, batch=11, steps=3, direction="reverse"),
        slow(Case(SpecializedGeometry(12, 2, 1, 3), 185, batch=19, steps=3, direction="forward", cell="gru")),
        slow(Case(SpecializedGeometry(4, 4, 2, 5), 126, batch=75, steps=3, device=HALVING, direction="forward")),
        slow(Case(SpecializedGeometry(4, 4, 2, 4), 100, batch=40, steps=2, cell="gru", masked=False, time_major=True)),
        slow(Case(SpecializedGeometry(4, 2, 3, 8), 64, batch=190, steps=2, direction="forward")),
    ],
    ids=str,
)
def test_the_roles_of_a_block(case):
    check(case, resident=case.geometry.blocks + 1)
