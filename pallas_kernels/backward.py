"""The backward recurrence: the cotangent of every pre-activation, from the last step to the first."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import cell, masking, patience, product, ptx
from pallas_kernels.assembly import Lanes, Ref, spread
from pallas_kernels.bulk import BulkBackward
from pallas_kernels.forward import Carry, Saved
from pallas_kernels.geometry import GATES, GROUP, BulkGeometry, Geometry, Options
from pallas_kernels.gradients import Gradients, Steps, gradients
from pallas_kernels.masking import Step, Track, unless_reset
from pallas_kernels.plan import plan
from pallas_kernels.scatter import Scatter
from pallas_kernels.schedule import BackwardSchedule, Read, read_gates
from pallas_kernels.team import Layer, divide, launch

_PLANES = "dz", "dz_low"


class Backward(NamedTuple):
    """The gradients, with those of the first carry. They are worthless if any of `stalled` is true."""

    gradients: Gradients
    carry: Carry
    stalled: Bool[Array, "members batch"] | None


class _State(NamedTuple):
    """The cotangents that a track's two cells carry."""

    dc: Sequence[Lanes]
    dh: Sequence[Lanes]  # stands in for the sums that are on their way, where they are not `linked`
    linked: Lanes  # whether the step just done used the h before it

    def with_sums(self, sums: Sequence[Lanes]) -> list[Lanes]:
        return [jnp.where(self.linked != 0, total, dh) for total, dh in zip(sums, self.dh, strict=True)]


@functools.partial(jax.jit, static_argnames=("options", "parts", "geometry"), inline=True)
def backward(
    w: Float[Array, "members directions gates input"],
    r: Float[Array, "members directions gates hidden"],
    x: Float[Array, "members _ _ input"],
    carry: Carry | None,
    lengths: Int[Array, "members batch"] | None,
    resets: Bool[Array, "members _ _"] | None,
    y: Float[Array, "members _ _ output"],
    saved: Saved,
    dy: Float[Array, "members _ _ output"],
    dcarry: Carry,
    *,
    options: Options,
    parts: int = 1,
    geometry: Geometry | None = None,
) -> Backward:
    """Pulls the cotangents of a layer's output and last carry back. Each of a batch's `parts` gets its own sums."""
    members, directions, batch, hidden = dcarry[0].shape
    geometry = geometry or plan(hidden, batch, members * directions, options.highest, options.device, "backward")
    layer = Layer(members, batch, dy.shape[1 if options.time_major else 2], hidden, options, geometry)
    out = _recur(r, saved, dy, dcarry, lengths, resets, layer)
    steps = Steps(x, saved.x_down, y, carry and carry[1], lengths, resets)
    return Backward(
        gradients(w, steps, [out[name] for name in _PLANES[: geometry.planes]], out["dz_down"], parts, options),
        (out["dc0"].reshape(layer.carry_shape), out["dh0"].reshape(layer.carry_shape)),
        patience.stalled(layer, out),
    )


@functools.partial(jax.jit, static_argnames="layer")  # a stack's layers share one trace
def _recur(
    r: Array, saved: Saved, dy: Array, dcarry: Carry, lengths: Array | None, resets: Array | None, layer: Layer
) -> dict[str, Array]:
    """The cotangents of the live steps' gates are float16 planes, with a scale for each group of units.

    A thread's eight lie side by side: two units, gate by gate.
    """
    geometry, directions, hidden = layer.geometry, layer.directions, layer.hidden
    if hidden % 2:  # a thread copies whole words, which odd rows of 16-bit elements would not align
        dy = dy.astype(jnp.float32)
    schedule: type[BackwardSchedule] = BulkBackward if isinstance(geometry, BulkGeometry) else Scatter
    inputs, shared = schedule.needs(layer, r, 2 * saved.gates.dtype.itemsize + 4 + (resets is not None))
    inputs |= masking.operands(layer, lengths, resets) | {
        "gates": saved.gates.reshape(-1, directions * layer.stored_hidden * GATES),
        "cells": saved.cells.reshape(-1, directions * layer.stored_hidden),
        "dy": dy.reshape(-1, directions * hidden),
        "dc": dcarry[0].reshape(-1, hidden),
        "dh": dcarry[1].reshape(-1, hidden),
    }
    outputs = dict.fromkeys(_PLANES[: geometry.planes], layer.per_step(GATES * layer.stored_hidden, jnp.float16))
    outputs["dz_down"] = layer.per_step(layer.stored_hidden // GROUP, jnp.float32)
    outputs["dc0"] = outputs["dh0"] = layer.per_sequence()
    return launch(functools.partial(_kernel, schedule), layer, "lstm_backward", inputs, outputs, shared)


def _kernel(make_schedule: type[BackwardSchedule], layer: Layer, refs: Mapping[str, Ref]) -> None:
    schedule = make_schedule(layer, refs, functools.partial(_reads, refs))
    steps, zero = masking.team_steps(schedule.place, refs), spread(0, jnp.float32)

    def retreat(
        stream: int, turn: Step, states: Sequence[_State], fetched: Any, collect: Callable[[], Any]
    ) -> list[_State]:
        step, tracks = steps - 1 - turn, schedule.streams[stream]
        decoded = [_differentiate(track, refs, words) for track, words in zip(tracks, fetched, strict=True)]
        dz, dc = [], []
        for track, state, (slopes, dy), sums in zip(tracks, states, decoded, collect(), strict=True):
            dh = state.with_sums(sums)
            by_cell, previous = zip(*(slopes[n].pull_back(state.dc[n], dy[n] + dh[n]) for n in range(2)), strict=True)
            dz.append(
                [track.timeline.if_live(step, value, 0.0) for pair in zip(*by_cell, strict=True) for value in pair]
            )
            dc.append(previous)
        return [
            record(step, *each)
            for each in zip(tracks, states, fetched, schedule.share(stream, turn, dz), dc, strict=True)
        ]

    def record(step: Step, track: Track, state: _State, fetched: Any, dz: product.Row, dc: Sequence[Lanes]) -> _State:
        _store_gates(track, refs, step, dz)
        (reset,), if_live = fetched.get("resets", [None]), functools.partial(track.timeline.if_live, step)
        return _State(
            dc=[if_live(unless_reset(reset, new), old) for new, old in zip(dc, state.dc, strict=True)],
            dh=[if_live(zero, old) for old in state.dh],
            linked=if_live(unless_reset(reset, spread(1, jnp.float32)), 0.0),
        )

    def run_step(turn: Step, states: list[list[_State]]) -> list[list[_State]]:
        return [retreat(n, turn, states[n], *arrival) for n, arrival in enumerate(schedule.arrivals(turn))]

    def initial_state(track: Track) -> _State:
        return _State(track.load_carry(refs["dc"]), track.load_carry(refs["dh"]), linked=zero)

    states = lax.fori_loop(jnp.int32(0), steps, run_step, jax.tree.map(initial_state, schedule.streams))

    def store_carries(track: Track, state: _State, sums: Sequence[Lanes]) -> None:
        track.store_carry(refs["dc0"], state.dc)
        track.store_carry(refs["dh0"], state.with_sums(sums))

    jax.tree.map(store_carries, schedule.streams, states, schedule.close(steps))


def _reads(refs: Mapping[str, Ref], track: Track) -> dict[str, Any]:
    gates, dy, stored = refs["gates"], refs["dy"], track.layer.stored_hidden
    reads: dict[str, Any] = {
        "gates": read_gates(gates, track.locate, track.column(stored, GATES)),
        "c": Read(refs["cells"], track.locate, [track.column(stored)], 2),
        "dy": [
            Read(dy, part.locate, [part.column(track.layer.hidden)], part.width * dy.dtype.itemsize // 4)
            for part in track.accesses()
        ],
    }
    if "resets" in refs:
        reads["resets"] = Read(refs["resets"], track.timeline.locate_reset, [0], 1)
    return reads


def _differentiate(
    track: Track, refs: Mapping[str, Ref], fetched: Mapping[str, Any]
) -> tuple[list[cell.Slopes], Sequence[Lanes]]:
    """From the words of `_reads`, the slopes and the output's cotangent of each of the two cells."""
    z, c, dy = fetched["gates"], fetched["c"], [word for words in fetched["dy"] for word in words]
    z = z if refs["gates"].dtype == jnp.float32 else ptx.unpack(z)
    if track.layer.hidden % 2:  # the last pair's second unit was read with the first, but may never have been written
        exists = track.cells()[1].exists
        z[GATES:], c[1:] = ([jnp.where(exists, x, 0.0) for x in values] for values in (z[GATES:], c[1:]))
    slopes = [cell.differentiate(*each, track.layer.options.highest) for each in zip(batched(z, GATES), c, strict=True)]
    return slopes, dy if refs["dy"].dtype == jnp.float32 else ptx.unpack(dy, refs["dy"].dtype)


def _store_gates(track: Track, refs: Mapping[str, Ref], step: Step, dz: product.Row) -> None:
    (row, live), place, stored = track.locate(step), track.timeline.place, track.layer.stored_hidden
    for name, words in zip(_PLANES, dz.planes, strict=False):
        ptx.store(refs[name], row, track.column(stored, GATES), words, live & track.stores)
    column = track.column(stored)
    group = ptx.Near(divide(column.column, GROUP)[0], column.distance // GROUP)
    ptx.store(refs["dz_down"], row, group, [dz.down], live & track.stores & (place.pair == 0))
