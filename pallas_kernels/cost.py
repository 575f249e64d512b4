"""Estimates the cycles of a step, to rank the geometries. Fitted to single launches on an H100."""

from typing import Literal, NamedTuple

from pallas_kernels.cells import GATES
from pallas_kernels.device import Device
from pallas_kernels.geometry import BulkGeometry, Geometry, RegisterGeometry

type Task = Literal["forward", "saving", "backward"]
"""A recurrence. The second is the forward one when it stores what the backward one needs."""


class _Cycles(NamedTuple):
    cell: int  # a warpgroup's cell, loads and stores
    register: float  # its products, for each register of weights
    latency: dict[str, int]  # the exchange, by kind, less what a block's warps hide of it
    overlap: float  # what is left of all that when a block has four warpgroups
    sent: float  # each unit of a batch tile that crosses a large cluster
    posted: float  # each unit of a batch tile that crosses device memory
    operands: int  # the values for each unit that a bulk team passes round
    group: int  # a bulk warp's cell, loads and stores, for each group
    wait: float  # its waits for operands, for each unit


_FORWARD = _Cycles(
    cell=150,
    register=2.8,
    latency={"block": 0, "cluster": 200, "wide": 800, "unsliced": 150, "bulk": 2400},
    overlap=1.0,
    sent=0.35,
    posted=1.0,
    operands=1,
    group=450,
    wait=0.0,
)
_BACKWARD = _Cycles(
    cell=430,
    register=3.3,
    latency={"block": 200, "cluster": 200, "wide": 620, "unsliced": 300, "bulk": 2400},
    overlap=0.75,
    sent=0.3,
    posted=1.6,
    operands=GATES,
    group=600,
    wait=5.5,
)
_COSTS = {"forward": _FORWARD, "saving": _FORWARD._replace(cell=200), "backward": _BACKWARD}
_COMBINE = 30  # the slices' barrier, and again each of their batch tiles
_EIGHT_SLICES = 220  # their longer sum, and a wait for twice the blocks
_BULK_COMBINE = 400
_LOAD_WEIGHTS = 14_000
_SCAN_LAUNCHES = 15_000
_SCAN_FMAS = 87  # that XLA's product gets from a multiprocessor in a cycle
_PRODUCT = 2.4  # a warp's product with weights from shared memory, when at least four warps share the block
_BYTE = 1 / 150  # what a bulk block's operands add to its products
_STREAMED_BYTE = 1 / 48  # not fitted: about what a multiprocessor gets from the L2 cache


def cycles(geometry: Geometry, batch: int, sets: int, task: Task, device: Device) -> float:
    """The cycles in which all teams do one step, in waves if they do not all fit at once."""
    teams, costs = sets * geometry.teams(batch), _COSTS[task]
    if isinstance(geometry, BulkGeometry):
        return -(-teams // (device.multiprocessors // geometry.blocks)) * _bulk_cycles(geometry, costs)
    assert isinstance(geometry, RegisterGeometry)
    return _register_cycles(geometry, teams, costs, device)


def layer_cycles(geometry: Geometry, batch: int, steps: int, sets: int, device: Device) -> float:
    """A forward pass of wide teams, which load their weights again in every wave. It errs on the slow side."""
    waves = -(-sets * geometry.teams(batch) // (device.multiprocessors // geometry.blocks))
    return 1.25 * steps * cycles(geometry, batch, sets, "forward", device) + waves * _LOAD_WEIGHTS


def scan_cycles(hidden: int, batch: int, sets: int, device: Device) -> float:
    """A forward step of `lax.scan` in float32: its launches, a pass over the weights, the product and the cell."""
    products, multiprocessors = sets * GATES * hidden * hidden, device.multiprocessors
    return _SCAN_LAUNCHES + (1.6 * products + batch * (products / _SCAN_FMAS + 17 * sets * hidden)) / multiprocessors


def _bulk_cycles(geometry: BulkGeometry, costs: _Cycles) -> float:
    k = geometry.hidden / geometry.slices
    products = max(geometry.warps * geometry.slices, 4) * geometry.terms * geometry.groups * k / 4
    operand_bytes = 2 * geometry.terms * geometry.sequences * geometry.hidden * costs.operands
    waits = costs.latency["bulk"] + costs.wait * k + _BULK_COMBINE * (geometry.slices > 1)
    waits += _STREAMED_BYTE * geometry.warps * geometry.streamed * geometry.unit_bytes
    return waits + _PRODUCT * products + _BYTE * operand_bytes + costs.group * geometry.own_groups


def _register_cycles(geometry: RegisterGeometry, teams: int, costs: _Cycles, device: Device) -> float:
    # A cluster lies within one GPC, so larger ones leave some of its multiprocessors idle.
    large_cluster = geometry.kind == "cluster" and geometry.blocks > 2
    multiprocessors = device.multiprocessors * 11 // 12 if large_cluster else device.multiprocessors
    resident = 2 if geometry.warpgroups == 1 else 1
    capacity = max(1, multiprocessors * resident // geometry.blocks)

    products = costs.register * geometry.weight_registers * (1.5 if geometry.terms == 2 else 1)
    work = geometry.warpgroups * (costs.cell * (1 + geometry.thread_sequences) / 3 + products * geometry.batch_tiles)
    if geometry.warpgroups == 4:
        work *= costs.overlap
    latency = costs.latency["unsliced" if geometry.kind == "wide" and geometry.slices == 1 else geometry.kind]
    if geometry.slices > 1:
        work += _COMBINE * (1 + geometry.batch_tiles) + _EIGHT_SLICES * (geometry.slices == 8)
    if geometry.kind == "wide" or geometry.blocks > 4:
        work += geometry.hidden * geometry.batch_tiles * (costs.posted if geometry.kind == "wide" else costs.sent)

    def wave(teams: int) -> float:
        sharing = -(-teams * geometry.blocks // multiprocessors)
        return sharing * geometry.microbatches * work + latency / geometry.microbatches**2

    full, rest = divmod(teams, capacity)
    return full * wave(capacity) + (wave(rest) if rest else 0)
