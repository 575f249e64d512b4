"""Picks a geometry from the shape and the device, by estimating the cycles that each would take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from pallas_kernels.cells import GATES
from pallas_kernels.device import Device
from pallas_kernels.geometry import BATCH_TILE, FRAGMENT, GROUP, BulkGeometry, Geometry, RegisterGeometry
from pallas_kernels.layer import Options

_MAX_WEIGHT_REGISTERS = 128  # of a thread's 255; the cells and the operands need the rest
_BULK_FROM = 257  # hidden units: below that, small clusters serve any batch as fast


type Task = Literal["forward", "saving", "backward"]
"""A recurrence. The second is the forward one when it stores what the backward one needs."""


class _Cycles(NamedTuple):
    """The costs of a step, fitted to single launches on Hopper."""

    cells: int  # a warpgroup's cells, loads and stores
    register: float  # its products, for each register of weights
    latency: dict[str, int]  # the exchange, by kind, less what a block's warps hide of it
    sent: float  # each unit of a tile that crosses a large cluster
    posted: float  # each unit of a tile that crosses device memory
    operands: int  # the values for each unit that a bulk team passes round
    group: int  # a bulk warp's cells, loads and stores, for each group
    depth: float  # its waits for operands, for each unit


_FORWARD = _Cycles(
    cells=150,
    register=2.8,
    latency={"block": 0, "cluster": 200, "wide": 800, "bulk": 2400},
    sent=0.35,
    posted=1.0,
    operands=1,
    group=450,
    depth=0.0,
)
_BACKWARD = _Cycles(
    cells=430,
    register=3.3,
    latency={"block": 200, "cluster": 200, "wide": 620, "bulk": 2400},
    sent=0.3,
    posted=1.6,
    operands=GATES,
    group=600,
    depth=5.5,
)
_COSTS = {"forward": _FORWARD, "saving": _FORWARD._replace(cells=200), "backward": _BACKWARD}
_COMBINE = 30  # the slices' barrier, and again each of their batch_tiles
_PRODUCT = 2.4  # a warp's product with weights from shared memory, when at least four warps share the block
_BYTE = 1 / 150  # what a bulk block's operands add to its products


def refusal(hidden: int, options: Options) -> str | None:
    """Why no geometry serves this layer, if none does."""
    if not math.isfinite(options.cell.h_bound):
        return "the kernels scale h by its bound, and these activations leave it unbounded"
    if _candidates(hidden, options):
        return None
    limit = next(size for size in range(min(hidden, 2048), 0, -1) if _candidates(size, options))
    return f"the kernels hold the weights of at most {limit} hidden units on this GPU, and these have {hidden}"


def may_stall(hidden: int, options: Options) -> bool:
    """Whether some batch of this size gets a geometry that can stall."""
    return any(geometry.stalls for geometry in _candidates(hidden, options))


@functools.cache
def plan(hidden: int, batch: int, sets: int, options: Options, task: Task = "forward") -> Geometry:
    """The fastest geometry for a batch that runs through each of `sets` sets of weights."""
    costs, geometries = _COSTS[task], _candidates(hidden, options)
    if task != "backward":
        geometries += [
            dataclasses.replace(each, thread_sequences=1)
            for each in geometries
            if isinstance(each, RegisterGeometry) and each.sequences == BATCH_TILE
        ]
    return min(geometries, key=lambda each: _cycles(each, batch, sets, costs, options.device))


def _candidates(hidden: int, options: Options) -> list[Geometry]:
    terms, device = options.terms, options.device

    def fitting[T: Geometry](geometries: Iterable[T], blocks: int) -> list[T]:
        return [
            each for each in geometries if each.blocks <= min(blocks, device.multiprocessors) and _fits(each, device)
        ]

    everywhere = device.multiprocessors
    geometries = fitting(_on_chip(hidden, terms), device.max_cluster) or fitting(_wide(hidden, terms), everywhere)
    has_bulk = geometries and hidden >= _BULK_FROM and not options.highest
    return [*geometries, *fitting(_bulk(hidden) if has_bulk else (), everywhere)]


def _blocks(hidden: int, units: int, depth: int) -> int:
    """The blocks of `units` units that cover `hidden` and a whole number of times `depth`."""
    granule = math.lcm(units, depth)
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
    for slices, batch_tiles in itertools.product((4, 8), (1, 2)):
        blocks = _blocks(hidden, GROUP * 8 // slices, FRAGMENT * slices)
        geometry = RegisterGeometry("wide", blocks, 2, slices, batch_tiles, 1, terms)
        if batch_tiles == 1 or geometry.weight_registers < _MAX_WEIGHT_REGISTERS:  # a second tile needs more registers
            yield geometry


def _bulk(hidden: int) -> Iterator[BulkGeometry]:
    for groups, warps in itertools.product(range(1, 5), range(1, 9)):
        yield BulkGeometry(_blocks(hidden, GROUP * groups, FRAGMENT), warps, groups)


def _fits(geometry: Geometry, device: Device) -> bool:
    """Whether a block has room for its weights. Past 256 threads, each has fewer registers."""
    if isinstance(geometry, RegisterGeometry):
        return geometry.weight_registers * max(256, geometry.threads) <= _MAX_WEIGHT_REGISTERS * 256
    return 2 * GATES * geometry.units * geometry.hidden <= device.shared_bytes_each(1)


def _cycles(geometry: Geometry, batch: int, sets: int, costs: _Cycles, device: Device) -> float:
    """The cycles in which all teams do one step, in waves if they do not all fit at once."""
    teams = sets * geometry.teams(batch)
    if isinstance(geometry, BulkGeometry):
        return -(-teams // (device.multiprocessors // geometry.blocks)) * _bulk_cycles(geometry, costs)
    assert isinstance(geometry, RegisterGeometry)
    return _register_cycles(geometry, teams, costs, device)


def _bulk_cycles(geometry: BulkGeometry, costs: _Cycles) -> float:
    products = max(geometry.warps, 4) * geometry.groups * geometry.hidden / 4
    operand_bytes = 2 * geometry.sequences * geometry.hidden * costs.operands
    waits = costs.latency["bulk"] + costs.depth * geometry.hidden
    return waits + _PRODUCT * products + _BYTE * operand_bytes + costs.group * geometry.groups


def _register_cycles(geometry: RegisterGeometry, teams: int, costs: _Cycles, device: Device) -> float:
    # A cluster lies within one group of about 16 multiprocessors, so larger ones leave some idle.
    large_cluster = geometry.kind == "cluster" and geometry.blocks > 2
    multiprocessors = device.multiprocessors * 11 // 12 if large_cluster else device.multiprocessors
    resident = 2 if geometry.warpgroups == 1 else 1
    capacity = max(1, multiprocessors * resident // geometry.blocks)

    products = costs.register * geometry.weight_registers * (1.5 if geometry.terms == 2 else 1)
    work = geometry.warpgroups * (costs.cells * (1 + geometry.thread_sequences) / 3 + products * geometry.batch_tiles)
    if geometry.slices > 1:
        work += _COMBINE * (1 + geometry.batch_tiles)
    if geometry.blocks > 4:
        work += geometry.hidden * geometry.batch_tiles * (costs.posted if geometry.kind == "wide" else costs.sent)

    def wave(teams: int) -> float:
        sharing = -(-teams * geometry.blocks // multiprocessors)
        return sharing * geometry.microbatches * work + costs.latency[geometry.kind] / geometry.microbatches**2

    full, rest = divmod(teams, capacity)
    return full * wave(capacity) + (wave(rest) if rest else 0)
