"""Lists the geometries that fit a layer and a device, and picks the one with the fewest estimated cycles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal

from pallas_kernels import cost
from pallas_kernels.cells import GATES
from pallas_kernels.cost import Task
from pallas_kernels.geometry import (
    BATCH_TILE,
    FRAGMENT,
    GROUP,
    BulkGeometry,
    Geometry,
    RegisterGeometry,
    StepwiseGeometry,
)
from pallas_kernels.layer import Options

_LEAST_SHARED_BYTES = 99 << 10  # a block's, for which every schedule and every tile has a size
_BULK_FROM = 257  # hidden units: below that, a team on chip serves any batch as fast
_BULK_GROUPS = 4  # the most of a block, with one term: their sums take a quarter of a thread's registers
_BULK_OTHER_BYTES = 4 << 10  # of shared memory besides the weights
_BULK_SPARE_REGISTERS = 24
_STEP_REGISTERS = 64  # the fewest that a step of the standard cell needs besides its weights
_WIDE_GRANULE = 128  # hidden units, which a wide block's threads read at once


def refusal(hidden: int, options: Options, may_stream: bool = False) -> str | None:
    """Why no geometry serves this layer, if none does. One that `may_stream` its weights can have any size."""
    if not math.isfinite(options.cell.h_bound):
        return "the kernels scale h by its bound, and these activations leave it unbounded"
    if options.device.shared_bytes < _LEAST_SHARED_BYTES:
        return f"the kernels need {_LEAST_SHARED_BYTES >> 10} KB of shared memory for a block, and this GPU has less"

    def is_served(size: int) -> bool:
        return bool(_holding(size, options, "forward") and _holding(size, options, "backward"))

    if may_stream or is_served(hidden):
        return None
    largest = min(hidden, options.device.multiprocessors * GROUP * _BULK_GROUPS)
    limit = next(filter(is_served, range(largest // FRAGMENT * FRAGMENT, 0, -FRAGMENT)))
    return f"the kernels hold the weights of at most {limit} hidden units on this GPU, and these have {hidden}"


def scan_is_faster(hidden: int, batch: int, steps: int, sets: int, options: Options) -> bool:
    """Whether XLA's float32 products beat wide teams that take a large batch a few sequences at a time."""
    geometry, device = plan(hidden, batch, sets, options), options.device
    if not (options.highest and geometry.stalls):
        return False
    return (
        cost.scan_cycles(hidden, batch, sets, device) < cost.layer_cycles(geometry, batch, steps, sets, device) / steps
    )


def may_stall(hidden: int, options: Options) -> bool:
    """Whether some batch of this size gets a geometry that can stall."""
    return any(each.stalls for task in ("forward", "backward") for each in candidates(hidden, options, task))


@functools.cache
def plan(hidden: int, batch: int, sets: int, options: Options, task: Task = "forward") -> Geometry:
    """The fastest geometry for a batch that runs through each of `sets` sets of weights."""
    geometries = candidates(hidden, options, task)
    if not geometries:
        return StepwiseGeometry(-(-hidden // StepwiseGeometry.units), options.terms)
    return min(geometries, key=lambda each: cost.cycles(each, batch, sets, task, options.device))


@functools.cache
def candidates(hidden: int, options: Options, task: Task) -> tuple[Geometry, ...]:
    """The geometries that fit, of those that run all steps in one launch."""
    return _holding(hidden, options, task) or _streaming(hidden, options, task)


@functools.cache
def _holding(hidden: int, options: Options, task: Task) -> tuple[Geometry, ...]:
    on_chip = [each for each in _on_chip(hidden, options.terms) if _fits(each, options, task)]
    in_registers = on_chip or [each for each in _wide(hidden, options.terms) if _fits(each, options, task)]
    has_bulk = not options.highest and (hidden >= _BULK_FROM or not on_chip)
    # Two slices shorten the forward pass's product by less than their sum costs.
    bulk = [each for each in _bulk(hidden, 1) if each.slices != 2 or task == "backward"]
    bulk = [each for each in bulk if has_bulk and _fits(each, options, task)]
    # Half a batch tile shortens the cell, which is a small part of a step that crosses device memory and slices.
    halves = [
        each
        for each in in_registers
        if task != "backward" and each.sequences == BATCH_TILE and (each.kind != "wide" or each.slices == 1)
    ]
    return *in_registers, *bulk, *(dataclasses.replace(each, thread_sequences=1) for each in halves)


def _streaming(hidden: int, options: Options, task: Task) -> tuple[Geometry, ...]:
    """Bulk teams that hold as much of the weights as they can."""

    def fill(geometry: BulkGeometry) -> BulkGeometry:
        held = _weight_room(geometry, options, task) // (geometry.unit_bytes * geometry.granule) * geometry.granule
        return dataclasses.replace(geometry, streamed=max(0, geometry.hidden - max(held, geometry.granule)))

    return tuple(each for each in map(fill, _bulk(hidden, options.terms)) if _fits(each, options, task))


def _blocks(hidden: int, units: int, multiple: int) -> int:
    """The blocks of `units` units that cover `hidden`, rounded up to a `multiple`."""
    granule = math.lcm(units, multiple)
    return -(-hidden // granule) * granule // units


def _on_chip(hidden: int, terms: int) -> Iterator[RegisterGeometry]:
    for warpgroups, slices, batch_tiles, microbatches in (
        *((warpgroups, 1, 1, 1) for warpgroups in (1, 2, 3, 4)),
        *((warpgroups, 1, 1, 2) for warpgroups in (1, 2)),
        *((2, 2, batch_tiles, 1) for batch_tiles in (1, 2)),
    ):
        blocks = _blocks(hidden, GROUP * 4 * warpgroups // slices, FRAGMENT * slices)
        kind: Literal["block", "cluster"] = "block" if blocks == 1 else "cluster"
        if batch_tiles * microbatches * terms <= 2 and (warpgroups <= 2 if kind == "cluster" else microbatches == 1):
            yield RegisterGeometry(kind, blocks, warpgroups, slices, batch_tiles, microbatches, terms)


def _wide(hidden: int, terms: int) -> Iterator[RegisterGeometry]:
    for slices, batch_tiles, microbatches in (
        *((slices, batch_tiles, 1) for slices in (2, 4, 8) for batch_tiles in (1, 2)),
        (1, 1, 1),
        *[(1, 1, 2)] * (terms == 1),
    ):
        blocks = _blocks(hidden, GROUP * 8 // slices, max(FRAGMENT * slices, _WIDE_GRANULE))
        yield RegisterGeometry("wide", blocks, 2, slices, batch_tiles, microbatches, terms)


def _bulk(hidden: int, terms: int) -> Iterator[BulkGeometry]:
    for groups, warps in itertools.product(range(1, _BULK_GROUPS // terms + 1), range(1, 9)):
        for slices in {1, groups if warps * groups <= 8 else 1}:
            yield BulkGeometry(_blocks(hidden, GROUP * groups, FRAGMENT * slices), warps, groups, slices, terms)


def _weight_room(geometry: BulkGeometry, options: Options, task: Task) -> int:
    """The bytes of shared memory that are left for a block's weights."""
    partial_bytes = 4 * geometry.partial_words(1 if task == "backward" else GATES)
    return options.device.shared_bytes - partial_bytes - _BULK_OTHER_BYTES


def _fits(geometry: Geometry, options: Options, task: Task) -> bool:
    """Whether a team's blocks can all run at once, and each has room for its weights."""
    device = options.device
    if geometry.blocks > (device.max_cluster if geometry.clustered else device.multiprocessors):
        return False
    if isinstance(geometry, BulkGeometry):
        return (
            geometry.unit_bytes * (geometry.hidden - geometry.streamed) <= _weight_room(geometry, options, task)
            and geometry.own_groups * options.cell.registers <= _BULK_SPARE_REGISTERS
        )
    assert isinstance(geometry, RegisterGeometry)
    # The weights may take half of a thread's registers, of which it has 256 at most.
    registers = min(256, device.registers // geometry.threads)
    room = min(registers // 2, registers - _STEP_REGISTERS - options.cell.registers)
    if geometry.kind == "wide" and geometry.batch_tiles > 1:
        room = min(room, registers * 3 // 8)  # a second batch tile is polled into registers too
    # A second microbatch takes what registers are left.
    return geometry.weight_registers <= room and not (geometry.microbatches > 1 and options.cell.registers)
