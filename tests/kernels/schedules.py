"""The geometries that the plan picks, so that the tests follow it when it changes."""

import collections
import dataclasses
import functools
import itertools

from steps import IN_ROUNDS, STEPS

import pallas_kernels
from jax_lstm import Activation
from jax_lstm._core.cells import cell_of
from pallas_kernels.geometry import BulkGeometry, CutGeometry, RegisterGeometry, SpecializedGeometry, StepwiseGeometry
from pallas_kernels.plan import _holding
from reference import random_weights

DEVICE = pallas_kernels.Device()
TASKS = "forward", "saving", "backward"
# Keywords of `random_weights`, with the activations of one direction. Random gates do not reach the kinks of
# "onnx", where the least rounding would change a gradient.
CELLS = {
    "lstm": {},
    "gru": {"cell": "gru"},
    "onnx": {
        "peepholes": True,
        "clip": 8.0,
        "activations": [(Activation("hardsigmoid", alpha=0.08), Activation("tanh"), Activation("tanh"))],
    },
    # It does not saturate, so its gates are float32 at either precision.
    "softsign": {"activations": [(Activation("sigmoid"), Activation("softsign"), Activation("tanh"))]},
}


@functools.cache
def options(highest=False, device=DEVICE, cell="lstm"):
    described = (STEPS | IN_ROUNDS).get(cell) or cell_of(random_weights(**CELLS[cell]).config)
    return pallas_kernels.Options((False,), False, highest, device, described)


@functools.cache
def planned(device=DEVICE, cell="lstm", streaming=False):
    """For each task, every geometry that some shape gets: one whose weights the chip holds, or one of the others."""
    batches = [2**power * factor // 2 for power in range(1, 15) for factor in (2, 3)]
    geometries = {task: set() for task in TASKS}
    for each in (options(highest, device, cell) for highest in (False, True)):
        sizes = fitting = held(each)
        if streaming:  # to past the largest bulk team, which has 32 units on each multiprocessor
            sizes = range(fitting[len(fitting) // 2], 32 * (device.multiprocessors + 2), 32)
        for hidden, batch, task in itertools.product(sizes, batches, TASKS):
            geometry = pallas_kernels.plan(hidden, batch, 1, each, task)
            if streaming == (hidden > fitting[-1] or getattr(geometry, "streamed", 0) > 0):
                geometries[task].add(geometry)
    return geometries


def holds(hidden, options):
    """Whether the chip has room for all the recurrent weights."""
    return all(_holding(hidden, options, task) for task in TASKS)


@functools.cache
def held(options):
    sizes = itertools.count(32, 32)
    return list(itertools.takewhile(lambda size: holds(size, options), sizes))


def schedules(pick, device=DEVICE, cell="lstm", tasks=TASKS, streaming=False):
    """One of each family of planned geometries that differ only in size: `min` or `max` picks it."""
    families = collections.defaultdict(list)
    for geometry in set.union(*(planned(device, cell, streaming)[task] for task in tasks)):
        geometry = for_both_passes(geometry)
        families[family(geometry)].append(geometry)
    return [pick(families[each], key=size) for each in sorted(families)]


def for_both_passes(geometry):
    """With `wgmma`, a bulk team's backward pass always has cuts, which the forward pass ignores."""
    return CutGeometry(**dataclasses.asdict(geometry)) if kind(geometry) == "bulk" and geometry.wgmma else geometry


def with_fewest_blocks(geometry):
    """The smallest team that is still one. A wide team's threads share out whole rows of 128 units."""
    if isinstance(geometry, StepwiseGeometry):
        return dataclasses.replace(geometry, blocks=3)
    if isinstance(geometry, SpecializedGeometry):
        return dataclasses.replace(geometry, blocks=4)
    if getattr(geometry, "streamed", 0):
        streamed = geometry.ring_units or 2 * geometry.granule
        return dataclasses.replace(geometry, blocks=(streamed + geometry.granule) // geometry.units, streamed=streamed)
    granule = getattr(geometry, "granule", max(32 * geometry.slices, 128 * (kind(geometry) == "wide")))
    for blocks in range(2, geometry.blocks):
        if geometry.units * blocks % granule == 0 and blocks % geometry.slices == 0:
            return dataclasses.replace(geometry, blocks=blocks)
    return geometry


def family(geometry):
    return str([kind(geometry), *_choices(geometry).values()])


def _choices(geometry):
    """The fields that change a kernel's code, and not only its size."""
    fields = dataclasses.asdict(geometry) | {"streamed": bool(getattr(geometry, "streamed", 0))}
    return {name: value for name, value in fields.items() if name not in ("blocks", "warps", "tiles")}


def covering(geometries):
    """A few of the geometries, among which each kind has every value of every field that it has among all."""
    left, chosen = {each: {(kind(each), *choice) for choice in _choices(each).items()} for each in geometries}, []
    while any(left.values()):
        chosen.append(max(left, key=lambda each: (len(left[each]), -each.hidden)))
        left = {each: choices - left[chosen[-1]] for each, choices in left.items()}
    return chosen


def tightest(device, cell, task):
    """Of each kind of team and of product, the planned geometry that leaves a block the least room."""
    kinds = collections.defaultdict(list)
    for each in planned(device, cell)[task] | planned(device, cell, streaming=True)[task]:
        kinds[kind(each), *map(_choices(each).get, ("terms", "wgmma", "streamed"))].append(each)
    return sorted((max(each, key=_fullness) for each in kinds.values()), key=name)


def _fullness(geometry):
    """Registers first, then shared memory. Past 256 threads, each has fewer registers."""
    registers = held = 0
    if isinstance(geometry, RegisterGeometry):
        registers = geometry.weight_registers * max(256, geometry.threads)
    elif isinstance(geometry, BulkGeometry):
        registers, held = geometry.own_groups, geometry.unit_bytes() * (geometry.hidden - geometry.streamed)
    elif isinstance(geometry, SpecializedGeometry):
        registers = geometry.sequences
    return registers, held, size(geometry), name(geometry)


def size(geometry):
    return geometry.hidden, geometry.sequences


def kind(geometry):
    return getattr(geometry, "kind", type(geometry).__name__.removesuffix("Geometry").lower())


def name(geometry):
    return "-".join(map(str, ({"kind": kind(geometry)} | dataclasses.asdict(geometry)).values()))
