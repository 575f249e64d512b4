"""Estimates the cycles of a step, to rank the geometries. Fitted to single launches on an H100."""

from typing import Literal, NamedTuple

from pallas_kernels.cell import MOST_GATES
from pallas_kernels.device import Device
from pallas_kernels.geometry import BulkGeometry, Geometry, RegisterGeometry, SpecializedGeometry, StepwiseGeometry
from pallas_kernels.layer import Options

type Task = Literal["forward", "saving", "backward"]
"""A recurrence. The second is the forward one when it stores what the backward one needs."""


class _Cycles(NamedTuple):
    cell: int  # a warpgroup's cell, loads and stores
    register: float  # its products, for each register of weights
    latency: dict[str, int]  # the exchange, by kind, less what a block's warps hide of it
    overlap: float  # what is left of all that when a block has four warpgroups
    interleaved: float  # and when two blocks with microbatches share a multiprocessor, and fall out of step
    sent: float  # each unit of a batch tile that crosses a large cluster
    posted: float  # each unit of a batch tile that crosses device memory
    operands: int  # the values for each unit that a bulk team passes round
    group: int  # a bulk warp's cell, loads and stores, for each group
    wait: float  # its waits for operands, for each unit
    wgmma_group: int  # the cell, loads and stores of a bulk block with `wgmma`, for each group
    tile_product: float  # what a batch tile adds to a warp-specialized team's product, for each unit and group
    tile_cell: int  # its cell, loads and stores, for each group


_FORWARD = _Cycles(
    cell=190,
    register=2.8,
    latency={"block": 0, "cluster": 200, "wide": 800, "unsliced": 150, "bulk": 2400, "specialized": 1630},
    overlap=1.0,
    interleaved=0.8,
    sent=0.35,
    posted=1.0,
    operands=1,
    group=450,
    wait=0.0,
    wgmma_group=1400,
    tile_product=0.035,
    tile_cell=75,
)
_BACKWARD = _Cycles(
    cell=430,
    register=3.3,
    latency={"block": 200, "cluster": 200, "wide": 620, "unsliced": 300, "bulk": 2400, "specialized": 2800},
    overlap=0.75,
    interleaved=1.0,
    sent=0.3,
    posted=1.6,
    operands=MOST_GATES,
    group=600,
    wait=5.5,
    wgmma_group=1400,
    tile_product=0.125,
    tile_cell=175,
)
_SAVING = _FORWARD._replace(cell=240, overlap=1.1, wgmma_group=2100, tile_cell=112)
_COSTS = {"forward": _FORWARD, "saving": _SAVING, "backward": _BACKWARD}
_THREE_GATES_OVERLAP = 1.04  # a cluster gains more from the missing gate than four warpgroups do
_COMBINE = 60  # the slices' barrier and their sum
_EIGHT_SLICES = 220  # their longer sum, and a wait for twice the blocks
_BULK_COMBINE = 400
_WGMMA_OPERAND = 2.8  # a unit of the contraction, read for all of a block's sequences
_WGMMA_PRODUCT = 0.55  # what each group adds to that
_FURTHER_MICROBATCH = 0.26  # the part of its product that the others' cells and waits do not hide
_CUT_EXCHANGE = 1700
_CUT_GROUP = 190  # the sums that a warp posts and polls for a group
_LAUNCHES = 13_000  # a stepwise team's two, on the device
_HOST_LAUNCHES = 48_000  # and on the host, which bounds a short step
_STEPWISE_UNIT = 4  # the cell, with its loads and stores, for a unit of a sequence
_TILE_ROWS = 64
_TILE_FMA = 1 / 770
_DEVICE_BYTE = 1 / 10.4  # a multiprocessor's share of device memory's bandwidth
_PRODUCT = 2.4  # a warp's product with weights from shared memory, when at least four warps share the block
_BYTE = 1 / 150  # what a bulk block's operands add to its products
_STREAMED_BYTE = 1 / 48  # what a multiprocessor gets from the L2 cache


def cycles(geometry: Geometry, batch: int, sets: int, task: Task, options: Options) -> float:
    """The cycles in which all teams do one step, in waves if they do not all fit at once."""
    teams, costs, device = sets * geometry.teams(batch), _COSTS[task], options.device
    if task == "forward" and len(options.cell.recurrent_gates) == 3:
        costs = costs._replace(overlap=_THREE_GATES_OVERLAP)
    if isinstance(geometry, BulkGeometry):
        return _waves(geometry, teams, device) * _bulk_cycles(geometry, costs)
    if isinstance(geometry, SpecializedGeometry):
        return _waves(geometry, teams, device) * _specialized_cycles(geometry, costs)
    if isinstance(geometry, StepwiseGeometry):
        return _stepwise_cycles(geometry, batch, sets, device)
    assert isinstance(geometry, RegisterGeometry)
    return _register_cycles(geometry, teams, costs, device)


def _waves(geometry: Geometry, teams: int, device: Device) -> int:
    """Where a block has a multiprocessor to itself."""
    return -(-teams // (device.multiprocessors // geometry.blocks))


def _specialized_cycles(geometry: SpecializedGeometry, costs: _Cycles) -> float:
    product = geometry.hidden * geometry.groups * (1 + costs.tile_product * geometry.tiles)
    cell = costs.tile_cell * geometry.groups * geometry.tiles * geometry.microbatches
    return costs.latency["specialized"] + product * (1 + _FURTHER_MICROBATCH * (geometry.microbatches - 1)) + cell


def _stepwise_cycles(geometry: Geometry, batch: int, sets: int, device: Device) -> float:
    weights, rows = MOST_GATES * geometry.hidden**2, max(batch, _TILE_ROWS)
    product = weights * max(2 * geometry.terms * _DEVICE_BYTE, (2 * geometry.terms - 1) * rows * _TILE_FMA)
    work = sets * (product + _STEPWISE_UNIT * batch * geometry.hidden) / device.multiprocessors
    return max(_HOST_LAUNCHES, _LAUNCHES + work)


def _bulk_cycles(geometry: BulkGeometry, costs: _Cycles) -> float:
    if geometry.cuts == 1:
        return _product_cycles(geometry, costs)
    exchange = _CUT_EXCHANGE + _CUT_GROUP * geometry.warps * geometry.groups
    return _product_cycles(geometry, _FORWARD._replace(group=costs.group)) + exchange


def _product_cycles(geometry: BulkGeometry, costs: _Cycles) -> float:
    """A bulk team's wait, product and cell."""
    if geometry.ring_units:
        loaded = 2 * geometry.sequences * geometry.hidden + geometry.streamed * geometry.unit_bytes()
        return costs.latency["bulk"] + _STREAMED_BYTE * loaded + costs.wgmma_group * geometry.groups
    if geometry.wgmma:
        product = geometry.hidden * (_WGMMA_OPERAND + _WGMMA_PRODUCT * geometry.groups)
        return costs.latency["bulk"] + product + costs.wgmma_group * geometry.groups
    k = geometry.hidden / geometry.slices
    products = max(geometry.warps * geometry.slices, 4) * geometry.terms * geometry.groups * k / 4
    operand_bytes = 2 * geometry.terms * geometry.sequences * geometry.hidden * costs.operands
    waits = costs.latency["bulk"] + costs.wait * k + _BULK_COMBINE * (geometry.slices > 1)
    waits += _STREAMED_BYTE * geometry.warps * geometry.streamed * geometry.unit_bytes()
    return waits + _PRODUCT * products + _BYTE * operand_bytes + costs.group * geometry.own_groups


def multiprocessors(geometry: RegisterGeometry, device: Device) -> int:
    """Those that its teams can use. A cluster lies within one GPC, so larger ones leave some idle."""
    return device.multiprocessors * 11 // 12 if geometry.clustered and geometry.blocks > 2 else device.multiprocessors


def _register_cycles(geometry: RegisterGeometry, teams: int, costs: _Cycles, device: Device) -> float:
    usable = multiprocessors(geometry, device)
    resident = 2 if geometry.warpgroups == 1 else 1
    capacity = max(1, usable * resident // geometry.blocks)

    products = costs.register * geometry.weight_registers * (1.5 if geometry.terms == 2 else 1)
    work = geometry.warpgroups * (costs.cell * (1 + geometry.thread_sequences) / 3 + products)
    if geometry.warpgroups == 4:
        work *= costs.overlap
    latency = costs.latency["unsliced" if geometry.kind == "wide" and geometry.slices == 1 else geometry.kind]
    if geometry.slices > 1:
        work += _COMBINE + _EIGHT_SLICES * (geometry.slices == 8)
    if geometry.kind == "wide" or geometry.blocks > 4:
        work += geometry.hidden * (costs.posted if geometry.kind == "wide" else costs.sent)

    def wave(teams: int) -> float:
        sharing = -(-teams * geometry.blocks // usable)
        crowded = costs.interleaved if sharing == geometry.microbatches == 2 else 1.0
        return crowded * sharing * geometry.microbatches * work + latency / geometry.microbatches**2

    full, rest = divmod(teams, capacity)
    return full * wave(capacity) + (wave(rest) if rest else 0)
