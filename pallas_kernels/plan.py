"""Picks a geometry from the shape and the device, by estimating the cycles of a step."""

import functools
import itertools
from collections.abc import Iterator

from pallas_kernels.geometry import FRAGMENT, GROUP, Device, Geometry

MAX_HIDDEN = 1024
_MAX_CLUSTER = 16


def candidates(hidden: int, highest: bool, device: Device) -> Iterator[Geometry]:
    """Every geometry whose weights fit in registers and whose team fits on the device."""
    planes = 2 if highest else 1
    on_chip = []
    for slices, warpgroups in itertools.product((1, 2), (1, 2, 3, 4)):
        units = GROUP * 4 * warpgroups // slices
        step = max(units, FRAGMENT * slices)
        blocks = -(-hidden // step) * step // units
        if blocks > _MAX_CLUSTER or (warpgroups > 2 and blocks > 1) or (slices == 2 and (warpgroups != 2)):
            continue
        for tiles, streams in itertools.product(range(1, slices + 1), (1, 2) if blocks > 1 else (1,)):
            geometry = Geometry("block" if blocks == 1 else "cluster", blocks, warpgroups, slices, tiles, streams, planes)
            if geometry.weight_registers <= (128 if warpgroups <= 2 else 64):
                on_chip.append(geometry)
    yield from on_chip
    if on_chip:
        return
    for slices in 4, 8:
        step = FRAGMENT * slices
        for tiles, streams in itertools.product((1, 2, 4), (1, 2)):
            geometry = Geometry("wide", -(-hidden // step) * step * slices // (8 * GROUP), 2, slices, tiles, streams, planes)
            if geometry.weight_registers <= 128 and geometry.blocks <= device.multiprocessors and tiles * planes <= 4:
                yield geometry


def refusal(hidden: int, highest: bool, device: Device) -> str | None:
    """Why no geometry serves this size, if none does."""
    if any(candidates(hidden, highest, device)):
        return None
    return f"hidden size {hidden} is past what the registers of {device.multiprocessors} multiprocessors hold"


@functools.cache
def plan(hidden: int, batch: int, sets: int, highest: bool, device: Device, backward: bool = False) -> Geometry:
    """The fastest geometry for a batch that runs through `sets` sets of weights."""
    def cost(g):
        waves = -(-sets * g.teams(batch) // max(1, (device.multiprocessors * (11 if g.blocks > 2 and g.kind != "wide" else 12) // 12 // g.blocks)))
        return (1 + 9 * (g.kind == "wide" and (g.streams > 1 or backward and g.tiles > 2))) * waves * (300 * (g.blocks > 1) + 200 * (g.slices > 1) + 3.2 * g.weight_registers * g.warpgroups * g.tiles * g.streams)
    return min(candidates(hidden, highest, device), key=cost)
