"""Picks a geometry from the shape and the device, by estimating the cycles that each would take."""

import functools
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pallas_kernels.geometry import FRAGMENT, GROUP, Device, Geometry

_MAX_CLUSTER = 16  # blocks
_MAX_WEIGHT_REGISTERS = 128  # of a thread's 255; the cells and the operands need the rest


class _Cycles(NamedTuple):
    """The costs of a step, fitted to single launches on Hopper."""

    cells: int  # a warpgroup's cells, loads and stores
    register: float  # its products, for each register of weights
    latency: dict[str, int]  # the exchange, by kind
    sent: float  # each unit of a tile that crosses a large cluster
    posted: float  # each unit of a tile that crosses device memory


_FORWARD = _Cycles(150, 2.8, {"block": 150, "cluster": 230, "wide": 1300}, 0.35, 0.6)
_BACKWARD = _Cycles(480, 3.3, {"block": 250, "cluster": 250, "wide": 650}, 1.2, 1.6)
_COMBINE = 200  # the slices' barrier, and again each of their tiles


def refusal(hidden: int, highest: bool, device: Device) -> str | None:
    """Why no geometry serves this size, if none does."""
    if any(candidates(hidden, highest, device)):
        return None
    limit = next(size for size in range(min(hidden, 2048), 0, -1) if any(candidates(size, highest, device)))
    return f"the kernels hold the weights of at most {limit} hidden units on this GPU, and these have {hidden}"


@functools.cache
def plan(hidden: int, batch: int, sets: int, highest: bool, device: Device, backward: bool = False) -> Geometry:
    """The fastest geometry for a batch that runs through each of `sets` sets of weights."""
    costs = _BACKWARD if backward else _FORWARD
    return min(candidates(hidden, highest, device), key=lambda each: _cycles(each, sets * each.teams(batch), costs, device))


def candidates(hidden: int, highest: bool, device: Device) -> Iterator[Geometry]:
    """The geometries that hold the weights. They are wide only if no others do, whatever the batch."""
    planes = 2 if highest else 1
    on_chip = [each for each in _on_chip(hidden, planes) if each.blocks <= _MAX_CLUSTER and _fits(each)]
    yield from on_chip or (each for each in _wide(hidden, planes) if each.blocks <= device.multiprocessors and _fits(each))


def _blocks(hidden: int, warpgroups: int, slices: int) -> int:
    units = GROUP * 4 * warpgroups // slices
    granule = max(units, FRAGMENT * slices)
    return -(-hidden // granule) * granule // units


def _on_chip(hidden: int, planes: int) -> Iterator[Geometry]:
    for warpgroups, slices, tiles, streams in (
        *((warpgroups, 1, 1, 1) for warpgroups in (1, 2, 3, 4)),
        *((warpgroups, 1, 1, 2) for warpgroups in (1, 2)),
        *((2, 2, tiles, 1) for tiles in (1, 2)),
    ):
        blocks = _blocks(hidden, warpgroups, slices)
        kind: Literal["block", "cluster"] = "block" if blocks == 1 else "cluster"
        if (warpgroups <= 2) if kind == "cluster" else (streams == 1):
            yield Geometry(kind, blocks, warpgroups, slices, tiles, streams, planes)


def _wide(hidden: int, planes: int) -> Iterator[Geometry]:
    for slices, tiles in itertools.product((4, 8), (1, 2, 4)):
        if tiles * planes <= 4:
            yield Geometry("wide", _blocks(hidden, 2, slices), 2, slices, tiles, 1, planes)


def _fits(geometry: Geometry) -> bool:
    """Past 256 threads, each has fewer registers."""
    return geometry.weight_registers * max(256, geometry.threads) <= _MAX_WEIGHT_REGISTERS * 256


def _cycles(geometry: Geometry, teams: int, costs: _Cycles, device: Device) -> float:
    """The cycles in which all teams do one step, in waves if they do not all fit at once."""
    # A cluster lies within one group of about 16 multiprocessors, so larger ones leave some idle.
    large_cluster = geometry.kind == "cluster" and geometry.blocks > 2
    multiprocessors = device.multiprocessors * 11 // 12 if large_cluster else device.multiprocessors
    resident = 2 if geometry.warpgroups == 1 else 1
    capacity = max(1, multiprocessors * resident // geometry.blocks)

    products = costs.register * geometry.weight_registers * (1.5 if geometry.planes == 2 else 1)
    work = geometry.warpgroups * (costs.cells + products * geometry.tiles)
    if geometry.slices > 1:
        work += _COMBINE * (1 + geometry.tiles)
    if geometry.blocks > 4:
        work += geometry.hidden * geometry.tiles * (costs.posted if geometry.kind == "wide" else costs.sent)

    def wave(teams: int) -> float:
        sharing = -(-teams * geometry.blocks // multiprocessors)
        return sharing * geometry.streams * work + costs.latency[geometry.kind] / geometry.streams**2

    full, rest = divmod(teams, capacity)
    return full * wave(capacity) + (wave(rest) if rest else 0)
