"""Lists the geometries whose registers hold a layer's weights, and picks the one with the fewest estimated cycles."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax

from pallas_kernels.cell.instructions import lacking
from pallas_kernels.cost import Task
from pallas_kernels.device import Device
from pallas_kernels.geometry import GROUP
from pallas_kernels.layer import Options
from pallas_kernels.ptx import WARP, WARPGROUP
from pallas_kernels.rounds import loop, steps
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.sweep import Sweep

_STEP_REGISTERS = 56  # for addresses and for what a round has at hand
_SPLIT_REGISTERS = 16  # for the parts of values at "highest"
_POLL_REGISTERS = 20
_MOST_SPILLED = 48  # a layer that needs so many more is still far faster than `lax.scan`
_SPARE_BYTES = 8 << 10  # of shared memory, for its arrays' alignment

# Cycles, fitted to single launches on an H200.
_LATENCY = {"block": 300, "cluster": 350, "wide": 1100}  # of a round's exchange
_WORD = {"block": 0.0, "cluster": 0.37, "wide": 0.17}  # that a block receives, past those that the latency hides
_HIDDEN_WORDS = 1500
_SEND = 8  # for each block of a cluster
_MMA = 9  # a warpgroup's
_BARRIER = 120
_ADD_SHARES = 500
_SPILL = 20  # a warpgroup's, for each register
_OPERATION = 2  # a warpgroup's, of the step's own
# And a step of `lax.scan`: its launches, then a multiprocessor's products, and the rest for each element of a gate.
_SCAN_LAUNCHES = 22_000
_SCAN_FMA = 1 / 600
_SCAN_ELEMENT = 1.5


def refusal(hidden: int, options: Options) -> str | None:
    """Why no geometry serves a layer, if none does."""
    sweeps = [_sweep(hidden, options, task) for task in ("saving", "backward")]
    if reason := lacking(*(each.step.program for each in sweeps)):
        return reason
    if all(candidates(hidden, options, task) for task in ("saving", "backward")):
        return None
    blocks = sum(len(each.products) for each in sweeps[0].rounds)
    return (
        "a step of several rounds keeps all its recurrent weights in registers, "
        f"and this GPU's do not hold {blocks} matrices of {hidden} by {hidden} beside the step's own values"
    )


@functools.cache
def plan(hidden: int, batch: int, sets: int, options: Options, task: Task = "forward") -> RoundsGeometry:
    sweep = _sweep(hidden, options, task)
    return min(candidates(hidden, options, task), key=lambda each: _cycles(sweep, each, batch, sets, options.device))


def pays(hidden: int, batch: int, sets: int, options: Options) -> bool:
    """Whether the kernels are faster than `lax.scan`. They are not if a large batch needs many waves of teams."""
    sweep, device = _sweep(hidden, options, "forward"), options.device
    products = sum(len(each.products) for each in sweep.rounds) * hidden * _SCAN_FMA * (3 * options.terms - 2)
    scan = sets * batch * hidden * (products + len(options.cell.gates) * _SCAN_ELEMENT) / device.multiprocessors
    return _cycles(sweep, plan(hidden, batch, sets, options), batch, sets, device) < _SCAN_LAUNCHES + scan


@functools.cache
def candidates(hidden: int, options: Options, task: Task) -> tuple[RoundsGeometry, ...]:
    sweep = _sweep(hidden, options, task)
    return tuple(each for each in _geometries(hidden, options) if _fits(sweep, each, options.device))


def _sweep(hidden: int, options: Options, task: Task) -> Sweep:
    cell = options.cell
    return (
        steps.backward_sweep(cell, hidden)
        if task == "backward"
        else steps.forward_sweep(cell, hidden, task == "saving")
    )


def _geometries(hidden: int, options: Options) -> Iterator[RoundsGeometry]:
    for warpgroups, slices, tiles in itertools.product(range(1, 5), (1, 2, 4, 8), (1, 2, 4, 8)):
        warps = warpgroups * WARPGROUP // WARP
        if warps % slices or tiles > slices:
            continue
        units, granule = GROUP * warps // slices, 4 * GROUP * slices
        on_chip, wide = (-(-hidden // each) * each for each in (math.lcm(granule, units), granule))
        sizes = warpgroups, slices, tiles, options.terms
        if on_chip == units:
            yield RoundsGeometry("block", on_chip, *sizes)
        elif on_chip // units % (slices // tiles) == 0:
            yield RoundsGeometry("cluster", on_chip, *sizes)
        if wide > units:
            yield RoundsGeometry("wide", wide, *sizes)


def _fits(sweep: Sweep, geometry: RoundsGeometry, device: Device) -> bool:
    return (
        geometry.blocks <= (device.max_cluster if geometry.clustered else device.multiprocessors)
        and spilled(sweep, geometry, device) <= _MOST_SPILLED
        and _shared_bytes(sweep, geometry) <= device.shared_bytes
    )


def spilled(sweep: Sweep, geometry: RoundsGeometry, device: Device) -> int:
    """An estimate of the registers that a thread lacks."""
    weights = sum(len(each.products) for each in sweep.rounds) * geometry.slice_units * GROUP // WARP
    sums = 4 * max(len(each.gates) for each in sweep.rounds) * geometry.tiles
    others = _STEP_REGISTERS + _SPLIT_REGISTERS * (geometry.terms - 1) + _POLL_REGISTERS * geometry.stalls
    return max(0, weights + sums + sweep.held + others - min(255, device.registers // geometry.threads))


def _shared_bytes(sweep: Sweep, geometry: RoundsGeometry) -> int:
    return 4 * sum(jax.tree.leaves(loop.needs(sweep, geometry, None).shared)) + _SPARE_BYTES


def _cycles(sweep: Sweep, geometry: RoundsGeometry, batch: int, sets: int, device: Device) -> float:
    """Those in which all teams do one step, in waves if they do not all fit at once."""
    products = [(loop.products_for(geometry, each), each) for each in sweep.rounds]
    mmas = sum(kind.mmas(geometry, each) for kind, each in products) * (3 * geometry.terms - 2)
    work: float = geometry.warpgroups * (_MMA * mmas + _OPERATION * len(sweep.step.program.operations))
    work += geometry.warpgroups * _SPILL * spilled(sweep, geometry, device)
    work += _SEND * geometry.clustered * geometry.blocks
    work += _WORD[geometry.kind] * sum(max(0, sum(each) - _HIDDEN_WORDS) for each in loop.messages(sweep, geometry))
    latency = sum(
        _LATENCY[geometry.kind] + _BARRIER * bool(kind.shared_words(geometry, each)) + _ADD_SHARES * bool(each.sums)
        for kind, each in products
    )

    # A cluster lies within one GPC, so larger ones leave some of its multiprocessors idle.
    multiprocessors = (
        device.multiprocessors * 7 // 8 if geometry.clustered and geometry.blocks > 2 else device.multiprocessors
    )
    two_fit = geometry.warpgroups == 1 and _shared_bytes(sweep, geometry) <= device.shared_bytes_each(2)
    capacity = max(1, multiprocessors // geometry.blocks) * (1 + two_fit)

    def wave(teams: int) -> float:
        return -(-teams * geometry.blocks // max(multiprocessors, geometry.blocks)) * work + latency

    full, rest = divmod(sets * geometry.teams(batch), capacity)
    return full * wave(capacity) + (wave(rest) if rest else 0)
