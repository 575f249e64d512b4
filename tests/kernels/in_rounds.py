"""Cases for the kernels of several rounds."""

from general import General
from schedules import DEVICE, options
from steps import IN_ROUNDS

from pallas_kernels.rounds.plan import _sweep, candidates, spilled
from pallas_kernels.rounds.scatter import Scatter

LAYOUTS = {}, {"heads": 3}, {"time_major": True, "ensemble": 2}, {"direction": "reverse", "masked": False}


def padded(cell, geometry, steps=5, **keywords):
    """Neither the units nor the sequences fill the teams."""
    return General(geometry, geometry.contraction - 3, geometry.sequences + 1, steps, cell=cell, **keywords)


def roomy(hidden, limits, task):
    sweep = _sweep(hidden, limits, task)
    return [each for each in candidates(hidden, limits, task) if not spilled(sweep, each, limits.device)]


def families(device=DEVICE, sizes=(32, 64, 128, 256, 512)):
    """The smallest case of each kind, precision and way to slice and to multiply, with the cells in turn."""
    found = {}
    for hidden in sizes:
        for cell in IN_ROUNDS:
            for limits in (options(highest, device, cell) for highest in (False, True)):
                for each in roomy(hidden, limits, "backward"):
                    ways = each.tiles < each.slices, each.hidden > each.contraction
                    ways += (any(Scatter.pays(each, one) for one in _sweep(hidden, limits, "backward").rounds),)
                    if each.contraction == hidden and each in roomy(hidden, limits, "saving"):
                        found.setdefault((each.kind, each.terms, min(each.slices, 4), *ways), {}).setdefault(cell, each)
    for number, by_cell in enumerate(found.values()):
        cell, geometry = list(by_cell.items())[number % len(by_cell)]
        yield padded(cell, geometry, device=device, **LAYOUTS[number // 2 % len(LAYOUTS)])
