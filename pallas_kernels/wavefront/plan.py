"""Whether some layers are faster as a wavefront than one after another, and on which geometry."""

import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import cost
from pallas_kernels.cost import Task
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.handover import Handover
from pallas_kernels.layer import Options
from pallas_kernels.plan import candidates
from pallas_kernels.plan import plan as plan_layer
from pallas_kernels.wavefront.launch import CHUNK, LEAD

_MOST_LAYERS = 4  # each has its own code, which takes time to compile
_SIGNALS = 1.1  # what they make of a step
_LEAST_GAIN = 1.1
_PADDED_TO = 32  # the units of the smallest block


@functools.lru_cache(1024)
def plan(
    hidden: int, batch: int, ensemble: int, layers: int, steps: int, options: Options, task: Task = "forward"
) -> RegisterGeometry | None:
    """Every stage needs multiprocessors of its own, and has all that it exchanges on chip."""
    if len(options.reverse) > 1 or not Handover.is_possible(hidden, options):
        return None
    stages, device = 2 * layers - 1, options.device

    def fits(geometry: RegisterGeometry) -> bool:
        blocks = stages * ensemble * geometry.teams(batch) * geometry.blocks
        plain = not geometry.stalls and geometry.microbatches == 1 and geometry.warpgroups < 4  # four would spill
        return plain and blocks <= cost.multiprocessors(geometry, device)

    def cycles(geometry: RegisterGeometry) -> float:
        step = cost.cycles(geometry, batch, ensemble, task, options)
        return step * _SIGNALS * (steps + (stages - 1) * (CHUNK + LEAD))

    geometries = (each for each in candidates(hidden, options, task) if isinstance(each, RegisterGeometry))
    best = min(filter(fits, geometries), key=cycles, default=None)
    alone = plan_layer(hidden, batch, ensemble, options, task)
    in_turn = layers * steps * cost.cycles(alone, batch, ensemble, task, options)
    return best if best and _LEAST_GAIN * cycles(best) < in_turn else None


class Wavefront(NamedTuple):
    """Its layers must be padded to `hidden` units."""

    layers: int
    hidden: int
    geometry: RegisterGeometry

    def __str__(self) -> str:
        return f"{self.geometry}, in a wavefront of {self.layers} layers"


def plan_stack(hidden: int, batch: int, layers: int, steps: int, options: Options) -> Wavefront | None:
    """A deep stack has several, of equal sizes if they can be."""
    if not Handover.is_possible(hidden, options):
        hidden = pl.cdiv(hidden, _PADDED_TO) * _PADDED_TO
    counts = (
        count for count in range(min(layers, _MOST_LAYERS), 1, -1) if count == pl.cdiv(layers, pl.cdiv(layers, count))
    )
    plans = ((count, plan(hidden, batch, 1, count, steps, options)) for count in counts)
    return next((Wavefront(count, hidden, geometry) for count, geometry in plans if geometry), None)
