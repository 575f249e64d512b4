"""The geometries that the plan picks, so that the tests follow it when it changes."""

import dataclasses
import functools
import itertools

import pallas_kernels

DEVICE = pallas_kernels.Device()
TASKS = "forward", "saving", "backward"


def options(highest=False, device=DEVICE):
    return pallas_kernels.Options((False,), False, highest, device)


@functools.cache
def planned():
    """Every geometry that some shape gets."""
    batches = [2**power * factor // 2 for power in range(1, 15) for factor in (2, 3)]
    shapes = itertools.product(range(16, 1025, 16), batches, (False, True), TASKS)
    return {pallas_kernels.plan(hidden, batch, 1, options(highest), task) for hidden, batch, highest, task in shapes}


def schedules(pick):
    """One of each family of planned geometries that differ only in size: `min` or `max` picks it."""

    def family(geometry):
        return str([value for name, value in dataclasses.asdict(geometry).items() if name not in ("blocks", "warps")])

    families = itertools.groupby(sorted(planned(), key=family), family)
    return [pick(members, key=lambda each: (each.blocks, each.sequences)) for _, members in families]


def name(geometry):
    return "-".join(map(str, ({"kind": "bulk"} | dataclasses.asdict(geometry)).values()))
