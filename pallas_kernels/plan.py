"""Lists the geometries that fit a layer and a device, and picks the one with the fewest estimated cycles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal

from pallas_kernels import cost
from pallas_kernels.cell import MOST_GATES, MOST_STATES, derivative
from pallas_kernels.cell.instructions import lacking
from pallas_kernels.cost import Task
from pallas_kernels.geometry import (
    BATCH_TILE,
    FRAGMENT,
    GROUP,
    STREAM_STAGES,
    BulkGeometry,
    CutGeometry,
    Geometry,
    RegisterGeometry,
    SpecializedGeometry,
    StepwiseGeometry,
)
from pallas_kernels.layer import Options
from pallas_kernels.recurrence.specialized.sizes import Sizes

_LEAST_SHARED_BYTES = 99 << 10  # a block's, for which every schedule and every tile has a size
_BULK_FROM = 257  # hidden units: below that, a team on chip serves any batch as fast
_BULK_GROUPS = 4  # the most of a block, with one term: their sums take a quarter of a thread's registers
_BULK_OTHER_BYTES = 4 << 10  # of shared memory besides the weights
_BULK_SPARE_REGISTERS = 24
_CUTS_FROM = 641  # hidden units: below that, a second exchange costs `mma` teams more than their operands do
_STEP_REGISTERS = 64  # the fewest that a step of the standard cell needs besides its weights
_WIDE_GRANULE = 128  # hidden units, which a wide block's threads read at once


def refusal(hidden: int, options: Options) -> str | None:
    """Why no geometry serves a layer, if none does. Its size is never the reason."""
    cell = options.cell
    if len(cell.gates) > MOST_GATES or cell.states > MOST_STATES:
        return f"the kernels take {MOST_GATES} gates and {MOST_STATES - 1} states, and this cell has more"
    if reason := lacking(cell.program, derivative(cell).ahead, derivative(cell).behind):
        return reason
    if options.device.shared_bytes < _LEAST_SHARED_BYTES:
        return f"the kernels need {_LEAST_SHARED_BYTES >> 10} KB of shared memory for a block, and this GPU has less"
    return None


@functools.cache
def plan(hidden: int, batch: int, sets: int, options: Options, task: Task = "forward") -> Geometry:
    """The fastest geometry for a batch that runs through each of `sets` sets of weights."""
    geometries = candidates(hidden, options, task)
    return min(geometries, key=lambda each: cost.cycles(each, batch, sets, task, options))


@functools.cache
def candidates(hidden: int, options: Options, task: Task) -> tuple[Geometry, ...]:
    """The geometries that fit. Stepwise teams compete with those that stream, and with wide teams of two terms."""
    holding = _holding(hidden, options, task)
    stepwise = StepwiseGeometry(_blocks(hidden, StepwiseGeometry.units, 1), options.terms)
    if not holding:
        return *_streaming(hidden, options, task), stepwise
    if not isinstance(holding[0], RegisterGeometry):
        return *holding, *filter(_streams_to_make_room, _streaming(hidden, options, task))
    return (*holding, stepwise) if options.highest and holding[0].stalls else holding


@functools.cache
def _holding(hidden: int, options: Options, task: Task) -> tuple[Geometry, ...]:
    on_chip = [each for each in _on_chip(hidden, options.terms) if _fits(each, options, task)]
    in_registers = on_chip or [each for each in _wide(hidden, options.terms) if _fits(each, options, task)]
    has_bulk = not options.highest and (hidden >= _BULK_FROM or not on_chip)
    # With more warps than tensor cores, two slices shorten the forward pass's product by less than their sum costs.
    bulk = [each for each in _bulk(hidden, 1, BulkGeometry) if task == "backward" or each.slices != 2 or each.warps < 3]
    if task == "backward" and hidden >= _CUTS_FROM:
        bulk += (each for each in _bulk(hidden, 1, CutGeometry) if each.own_groups <= 2)  # as registers are left
    large: list[Geometry] = [*bulk]
    if options.device.has_wgmma:
        large += *_wgmma(hidden, options, _bulk_class(task)), *_specialized(hidden, options)
    large = [each for each in large if has_bulk and _fits(each, options, task)]
    halves = (dataclasses.replace(each, thread_sequences=1) for each in in_registers if _halves(each, options, task))
    return *in_registers, *large, *halves


def _halves(geometry: RegisterGeometry, options: Options, task: Task) -> bool:
    """Half a batch tile shortens the cell, which is a small part of a step that crosses device memory and slices."""
    spills = task == "backward" and geometry.short_of_registers and options.cell_registers(backward=True) > 0
    return geometry.sequences == BATCH_TILE and (geometry.kind != "wide" or geometry.slices == 1) and not spills


def _streaming(hidden: int, options: Options, task: Task) -> tuple[BulkGeometry, ...]:
    """Bulk teams that hold as much of the weights as they can."""

    def fill(geometry: BulkGeometry) -> BulkGeometry:
        room, granule = _weight_room(geometry, options, task), geometry.granule
        held = max(1, room // (_unit_bytes(geometry, options, task) * granule)) * granule
        return dataclasses.replace(geometry, streamed=max(0, geometry.hidden - held))

    filled = map(fill, _bulk(hidden, options.terms, _bulk_class(task)))
    # With cuts, a warp streams the weights for all of a sender's groups at once, and has registers for one.
    # More slices than groups would spill there.
    loadable = (each for each in filled if each.cuts == 1 or each.slices == each.groups)
    return *(each for each in loadable if _fits(each, options, task)), *_with_rings(hidden, options, task)


def _with_rings(hidden: int, options: Options, task: Task) -> Iterator[BulkGeometry]:
    """For each size of block, the fewest laps of the ring that leave room for the other weights."""
    if options.device.has_wgmma and not options.highest:
        for geometry, warps in itertools.product(_wgmma(hidden, options, _bulk_class(task)), (4, 8)):
            lap = STREAM_STAGES * geometry.granule
            sizes = (dataclasses.replace(geometry, warps=warps, streamed=n) for n in range(lap, geometry.hidden, lap))
            yield from itertools.islice((each for each in sizes if _fits(each, options, task)), 1)


def _streams_to_make_room(geometry: BulkGeometry) -> bool:
    """For few sequences, the slices' sums are worth the room of some weights."""
    few = geometry.groups == 2 and geometry.slices > 1 and geometry.warps <= 2
    return few and 0 < geometry.streamed <= geometry.hidden // 4


def _bulk_class(task: Task) -> type[BulkGeometry]:
    """Where operands or weights are so large that cuts always pay."""
    return CutGeometry if task == "backward" else BulkGeometry


def _blocks(hidden: int, units: int, multiple: int) -> int:
    """The blocks of `units` units that cover `hidden`, rounded up to a `multiple`."""
    granule = math.lcm(units, multiple)
    return -(-hidden // granule) * granule // units


def _on_chip(hidden: int, terms: int) -> Iterator[RegisterGeometry]:
    for warpgroups, slices, microbatches in (
        (1, 1, 1),
        (2, 1, 1),
        (3, 1, 1),
        (4, 1, 1),
        (1, 1, 2),
        (2, 1, 2),
        (2, 2, 1),
    ):
        blocks = _blocks(hidden, GROUP * 4 * warpgroups // slices, FRAGMENT * slices)
        kind: Literal["block", "cluster"] = "block" if blocks == 1 else "cluster"
        if microbatches * terms <= 2 and (warpgroups <= 2 if kind == "cluster" else microbatches == 1):
            yield RegisterGeometry(kind, blocks, warpgroups, slices, microbatches, terms)


def _wide(hidden: int, terms: int) -> Iterator[RegisterGeometry]:
    for slices, microbatches in ((2, 1), (4, 1), (8, 1), (1, 1), *[(1, 2)] * (terms == 1)):
        blocks = _blocks(hidden, GROUP * 8 // slices, max(FRAGMENT * slices, _WIDE_GRANULE))
        yield RegisterGeometry("wide", blocks, 2, slices, microbatches, terms)


def _bulk(hidden: int, terms: int, make: type[BulkGeometry]) -> Iterator[BulkGeometry]:
    for groups, warps in itertools.product(range(1, _BULK_GROUPS // terms + 1), range(1, 9)):
        # A slice for each of two groups would leave half of the tensor cores idle.
        for slices in {1, groups if warps * groups <= 8 else 1, 4 if (warps, groups, terms) == (1, 2, 1) else 1}:
            multiple = math.lcm(FRAGMENT * slices, GROUP * groups * make.cuts)
            yield make(_blocks(hidden, GROUP * groups, multiple), warps, groups, slices, terms)


def _wgmma(hidden: int, options: Options, make: type[BulkGeometry]) -> Iterator[BulkGeometry]:
    most = _BULK_GROUPS if options.stores_float16 else _BULK_GROUPS // 2  # float32 gates take twice the registers
    for groups in range(1, most + 1):
        yield make(_blocks(hidden, GROUP * groups, FRAGMENT * groups), 8, groups, wgmma=True)


def _specialized(hidden: int, options: Options) -> Iterator[SpecializedGeometry]:
    """A block's weights are the rows of one `wgmma`. The cell has registers for no more than four groups."""
    groups = min(4, 8 // options.cell.slots)
    for microbatches, tiles in itertools.product((1, 2, 4), range(1, 5)):
        yield SpecializedGeometry(_blocks(hidden, GROUP * groups, FRAGMENT * groups), groups, microbatches, tiles)


def _unit_bytes(geometry: BulkGeometry, options: Options, task: Task) -> int:
    return geometry.unit_bytes(options.cell.slots, backward=task == "backward")


def _weight_room(geometry: BulkGeometry, options: Options, task: Task) -> int:
    """The bytes of shared memory that are left for a block's weights."""
    partial_bytes = 4 * geometry.partial_words(geometry.cuts if task == "backward" else MOST_GATES)
    return (
        options.device.shared_bytes
        - partial_bytes
        - _BULK_OTHER_BYTES
        - 4 * GROUP * _BULK_GROUPS * options.cell.operands.unit
    )


def _fits(geometry: Geometry, options: Options, task: Task) -> bool:
    """Whether a team's blocks can all run at once, and each has room for its weights."""
    device, extra = options.device, options.cell_registers(task == "backward")
    if geometry.blocks > (device.max_cluster if geometry.clustered else device.multiprocessors):
        return False
    if isinstance(geometry, SpecializedGeometry):
        return all(Sizes(geometry, options, backward).fits for backward in (False, True))
    if isinstance(geometry, BulkGeometry):
        return (
            _unit_bytes(geometry, options, task) * (geometry.hidden - geometry.streamed + geometry.ring_units)
            <= _weight_room(geometry, options, task)
            and geometry.own_groups * extra <= _BULK_SPARE_REGISTERS
        )
    assert isinstance(geometry, RegisterGeometry)
    # The weights may take half of a thread's registers, of which it has 256 at most.
    registers = min(256, device.registers // geometry.threads)
    room = min(registers // 2, registers - _STEP_REGISTERS - extra)
    if 2 * 4 * geometry.threads * options.step_words > device.shared_bytes // 2:  # the least that a prefetch holds
        return False
    # A second microbatch takes what registers are left.
    return geometry.weight_registers <= room and not (geometry.microbatches > 1 and extra)
