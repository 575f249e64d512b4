"""Cases whose recurrence projects its own input."""

import dataclasses
import itertools

from layers import Case
from schedules import DEVICE, family, options, planned, size

from pallas_kernels.layer import Layer
from pallas_kernels.recurrence.registers import fusion

STEPS = 35  # every ring comes round


def narrow(geometry, width, device=DEVICE, **keywords):
    """With padded units, and a last team that is not full. One multiprocessor makes a small batch a large one."""
    sizes = {"hidden": geometry.hidden - 3, "batch": 2 * geometry.sequences + 1, "steps": STEPS} | keywords
    return Case(geometry, width=width, device=dataclasses.replace(device, multiprocessors=1), **sizes)


def is_fused(case):
    directions = (False, True) if case.direction == "bidirectional" else (False,)
    each = dataclasses.replace(options(case.highest, case.device, case.cell), reverse=directions)
    return fusion.pays(Layer(case.ensemble, case.batch, case.steps, case.hidden, each, case.geometry), case.width)


def widest(device, cell):
    """For each planned geometry that projects some input, a case with the widest. The smallest come first."""
    geometries = planned(device, cell)["forward"] | planned(device, cell)["saving"]
    for geometry in sorted(geometries, key=lambda each: (size(each), family(each))):
        cases = (narrow(geometry, width, device, cell=cell) for width in range(geometry.hidden - 2, 0, -32))
        yield from itertools.islice(filter(is_fused, cases), 1)
