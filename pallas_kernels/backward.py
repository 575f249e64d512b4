"""The backward recurrence: the cotangent of every pre-activation, from the last step to the first.

A block holds the same gate rows as in the forward pass, transposed. So it multiplies only its own
cotangents, and what it sends are float32 partial sums of dh. Here a thread has two adjacent units of
one sequence, which is the form of a right operand, and of whole sectors of memory.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import cell, exchange, masking, prefetch, product, ptx, scaling
from pallas_kernels.assembly import WARP, Lanes, Ref, spread
from pallas_kernels.forward import Carry, Saved
from pallas_kernels.geometry import GATES, GROUP, TILE, Geometry, Options
from pallas_kernels.masking import Step, Track, unless_reset
from pallas_kernels.plan import plan
from pallas_kernels.team import Layer, Place, divide, launch


class Backward(NamedTuple):
    """The cotangents of the pre-activations (zero in the padding), of their sum over time, and of the first carry."""

    gates: Float[Array, "members _ _ directions gates"]
    bias: Float[Array, "members directions batch gates"]
    carry: Carry
    stalled: Bool[Array, "members batch"] | None


class _State(NamedTuple):
    dc: Sequence[Lanes]
    dh: Sequence[Lanes]  # stands in for the sums that are on their way, where they are not `linked`
    linked: Lanes  # whether the step just done used the h before it
    bias: Sequence[Lanes]

    def with_sums(self, sums: Sequence[Lanes]) -> list[Lanes]:
        return [jnp.where(self.linked != 0, total, dh) for total, dh in zip(sums, self.dh)]


@functools.partial(jax.jit, static_argnames=("options", "geometry"))
def backward(
    r: Float[Array, "members directions gates hidden"],
    saved: Saved,
    dy: Float[Array, "members _ _ output"],
    dcarry: Carry,
    lengths: Int[Array, "members batch"] | None,
    resets: Bool[Array, "members _ _"] | None,
    *,
    options: Options,
    geometry: Geometry | None = None,
) -> Backward:
    """Pulls the cotangents of a layer's output and last carry back through its recurrence."""
    members, directions, batch, hidden = dcarry[0].shape
    geometry = geometry or plan(hidden, batch, members * directions, options.highest, options.device, backward=True)
    layer = Layer(members, batch, dy.shape[1 if options.time_major else 2], hidden, options, geometry)
    if hidden % 2:  # a thread copies whole words, which odd rows of 16-bit elements would not align
        dy = dy.astype(jnp.float32)
    mail = exchange.mail(layer, backward=True)
    inputs = {
        "r": layer.pad_weights(r),
        "gates": saved.gates.reshape(-1, directions * layer.stored_hidden * GATES),
        "cells": saved.cells.reshape(-1, directions * layer.stored_hidden),
        "dy": dy.reshape(-1, directions * hidden),
        "dc": dcarry[0].reshape(-1, hidden),
        "dh": dcarry[1].reshape(-1, hidden),
    }
    inputs |= masking.operands(layer, lengths, resets) | mail
    outputs = {
        "dz": layer.per_step(GATES * hidden, jnp.float32),
        "db": layer.per_sequence(GATES),
        "dc0": layer.per_sequence(),
        "dh0": layer.per_sequence(),
    }
    shared = prefetch.shared_words(geometry, 2 * saved.gates.dtype.itemsize + 4 + (resets is not None))
    shared |= exchange.shared_words(geometry, backward=True) | _Operand.shared_words(geometry)

    out = launch(_kernel, layer, "lstm_backward", inputs, outputs | mail, shared)
    return Backward(
        out["dz"].reshape(*layer.sequence_shape, directions, -1),
        out["db"].reshape(members, directions, batch, -1),
        (out["dc0"].reshape(layer.carry_shape), out["dh0"].reshape(layer.carry_shape)),
        exchange.stalled(layer, out),
    )


def _kernel(place: Place, refs: Mapping[str, Ref]) -> None:
    geometry, highest = place.geometry, place.layer.options.highest
    unit, steps = place.first_unit + 2 * place.pair, masking.team_steps(place, refs)
    streams = [[Track(place, refs, stream, place.row, unit + n) for n in range(2)] for stream in range(geometry.streams)]
    fields = [_fields(tracks, refs) for tracks in streams]
    prefetcher = prefetch.Prefetcher(place, refs["ring"], fields, lambda turn: steps - 1 - turn)
    operand = _Operand(place, refs)
    weights = _Weights(place, refs["r"])
    team = exchange.connect(place, refs)
    zero = spread(0, jnp.float32)

    def retreat(stream: int, turn: Step, state: _State, fetched: Mapping[str, Any]) -> _State:
        step, track = steps - 1 - turn, streams[stream][0]
        z, c, dy = _decode(streams[stream], refs, fetched)
        slopes = [cell.differentiate(*each, highest) for each in zip(z, c)]
        dh = state.with_sums(team.collect(stream, turn))
        dz, dc = zip(*(slopes[n].pull_back(state.dc[n], dy[n] + dh[n]) for n in range(2)))
        by_gate = [track.if_live(step, value, 0.0) for pair in zip(*dz) for value in pair]

        slot = (turn * geometry.streams + stream) & 1
        operand.write(slot, by_gate)
        for tile in range(geometry.tiles):
            groups = operand.read(slot, tile, weights.first_group, weights.groups)
            if stream == tile == 0 and team.refills_late:
                prefetcher.refill(turn)
            for target, sums in weights.multiply(groups):
                team.scatter(stream, turn + 1, weights.source, tile, target, sums)

        team.hasten()
        _store_gates(streams[stream], refs["dz"], step, by_gate if highest else [*map(ptx.round_to_tf32, by_gate)])
        (reset,) = fetched.get("resets", [None])
        return _State(
            dc=[track.if_live(step, unless_reset(reset, new), old) for new, old in zip(dc, state.dc)],
            dh=[track.if_live(step, zero, old) for old in state.dh],
            linked=track.if_live(step, unless_reset(reset, spread(1, jnp.float32)), 0.0),
            bias=[total + value for total, value in zip(state.bias, by_gate)],
        )

    def run_step(turn: Step, states: list[_State]) -> list[_State]:
        fetched = prefetcher.read(turn)
        if not team.refills_late:
            prefetcher.refill(turn)
        return [retreat(stream, turn, states[stream], fetched[stream]) for stream in range(geometry.streams)]

    states = []
    for stream, tracks in enumerate(streams):
        dc, dh = ([track.load_carry(refs[name]) for track in tracks] for name in ("dc", "dh"))
        states.append(_State(dc, dh, linked=zero, bias=[zero] * (2 * GATES)))
        for tile, target in itertools.product(range(geometry.tiles), weights.units):  # the first turn waits too
            team.scatter(stream, jnp.int32(0), weights.source, tile, target, [zero] * 4)
    states = lax.fori_loop(jnp.int32(0), steps, run_step, states)

    prefetcher.close()
    for stream, (tracks, state) in enumerate(zip(streams, states)):
        dh = state.with_sums(team.collect(stream, steps))
        ptx.sync_block()
        for n, track in enumerate(tracks):
            track.store_carry(refs["dc0"], state.dc[n])
            track.store_carry(refs["dh0"], dh[n])
            for gate, total in enumerate(state.bias[n::2]):
                track.store_carry(refs["db"], total, gate * place.layer.hidden)

    def zero_gates(step: Step) -> None:
        for tracks in streams:
            _store_gates(tracks, refs["dz"], step, [zero] * (2 * GATES))

    masking.fill_padding(place, refs, zero_gates)


class _Operand:
    """The block's cotangents as a right operand, by groups of units.

    They have no bound and can vanish, so each group has a scale for each sequence, anew at every step.
    """

    @staticmethod
    def shared_words(geometry: Geometry) -> dict[str, int]:
        groups = 2 * geometry.tiles * geometry.groups
        return {"operand": groups * geometry.planes * WARP * GATES, "downs": groups * TILE}

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        self._place, self._words, self._downs = place, refs["operand"], refs["downs"]
        self._group_words = place.geometry.planes * WARP * GATES
        self._planes = range(0, self._group_words, WARP * GATES)

    def _locate(self, slot: Any, tile: Any, group: Lanes) -> tuple[Lanes, Lanes]:
        """The thread's first word of a group, and the group's first scale."""
        place = self._place
        group = (slot * place.geometry.tiles + tile) * place.geometry.groups + group
        return group * self._group_words + (place.thread & (WARP - 1)) * GATES, group * TILE

    def write(self, slot: Any, by_gate: Sequence[Lanes]) -> None:
        """Shows the thread's cotangents to the block. Twins store the same words."""
        place = self._place
        planes, down = product.hold(by_gate, place.geometry.planes)
        index, first_scale = self._locate(slot, place.tile, place.group)
        ptx.store_shared(self._words, index, [word for plane in planes for word in plane], self._planes)
        ptx.store_shared(self._downs, first_scale + place.row, [down])
        ptx.sync_block()

    def read(self, slot: Any, tile: int, first: Lanes, count: int) -> list[tuple[product.Planes, Sequence[Lanes]]]:
        """For `count` groups, their planes and the scales of the two sequences that a product gives the thread."""
        index, first_scale = self._locate(slot, tile, first)
        offsets = [n * self._group_words + plane for n in range(count) for plane in self._planes]
        planes = batched(ptx.load_shared(self._words, index, offsets, GATES, jnp.int32), GATES)
        downs = ptx.load_shared(self._downs, first_scale + 2 * self._place.pair, range(0, count * TILE, TILE), 2)
        return list(zip(batched(planes, len(self._planes)), batched(downs, 2)))


class _Weights:
    """A warp's share of the block's gate rows, transposed: some of the team's units, and some of the block's groups."""

    def __init__(self, place: Place, r: Ref) -> None:
        geometry, slices = place.geometry, place.geometry.backward_slices
        span = geometry.hidden * slices // geometry.warps
        part, position = divide(place.warp, geometry.warps // slices)
        self.groups = geometry.groups // slices
        self.first_group, self.source = part * self.groups, place.block * slices + part
        self.units = [position * span + 2 * place.row + offset for offset in range(0, span, 2 * GROUP)]

        row = place.weight_row(place.block * geometry.units + self.first_group * GROUP + 2 * place.pair)
        rows = itertools.product(range(self.groups), range(GATES), range(2))
        offsets = [(gate * geometry.hidden + group * GROUP + n) * geometry.hidden for group, gate, n in rows]
        self._rows = []
        for unit in self.units:
            values = ptx.load(r, row, unit, offsets, width=2)
            self._rows.append([product.hold(values[n::2], geometry.planes) for n in range(2)])

    def multiply(self, groups: Sequence[tuple[product.Planes, Sequence[Lanes]]]) -> Iterator[tuple[Lanes, list[Lanes]]]:
        """For each of the thread's pairs of units, their partial sums of dh for one sequence and for the other."""
        for unit, (top, bottom) in zip(self.units, self._rows):
            terms = []
            for n, (operand, downs) in enumerate(groups):
                sums = product.multiply(_of_group(top.planes, n), _of_group(bottom.planes, n), operand, chain=2)
                terms.append([value * down for value, down in zip(sums, 2 * list(downs))])
            sums = [product.total(values) for values in zip(*terms)]
            yield unit, [sums[0] * top.down, sums[2] * bottom.down, sums[1] * top.down, sums[3] * bottom.down]


def _of_group(planes: product.Planes, group: int) -> product.Planes:
    return [plane[GATES * group : GATES * (group + 1)] for plane in planes]


def _fields(tracks: Sequence[Track], refs: Mapping[str, Ref]) -> dict[str, Any]:
    track, gates, dy = tracks[0], refs["gates"], refs["dy"]
    place, hidden = track.place, track.place.layer.hidden
    stored = place.column(track.unit, place.layer.stored_hidden)
    gate_columns = [GATES * (stored + n) for n in range(gates.dtype.itemsize // 2)]
    fields: dict[str, Any] = {
        "gates": prefetch.own(place, gates, track.locate, gate_columns, 4),
        "c": prefetch.own(place, refs["cells"], track.locate, [stored], 2),
        "dy": [
            prefetch.own(place, dy, each.locate, [place.column(each.unit, hidden)], units * dy.dtype.itemsize // 4)
            for each, units in _accesses(tracks)
        ],
    }
    if "resets" in refs:
        fields["resets"] = prefetch.per_sequence(place, refs["resets"], track.locate_reset, place.row, place.row, 1)
    return fields


def _decode(tracks: Sequence[Track], refs: Mapping[str, Ref], fetched: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The pre-activations, the previous c and the output's cotangent, for each of the two units."""
    z, c, dy = fetched["gates"], fetched["c"], [word for words in fetched["dy"] for word in words]
    z = z if refs["gates"].dtype == jnp.float32 else ptx.unpack(z)
    if tracks[0].place.layer.hidden % 2:  # the last pair's second unit was copied with the first, but never written
        z[GATES:], c[1:] = ([jnp.where(tracks[1].exists, x, 0.0) for x in values] for values in (z[GATES:], c[1:]))
    return (z[:GATES], z[GATES:]), c, dy if refs["dy"].dtype == jnp.float32 else ptx.unpack(dy, refs["dy"].dtype)


def _accesses(tracks: Sequence[Track]) -> list[tuple[Track, int]]:
    """Two units go in one access to a caller's array, unless an odd hidden size spoils their alignment."""
    return [(track, 1) for track in tracks] if tracks[0].place.layer.hidden % 2 else [(tracks[0], 2)]


def _store_gates(tracks: Sequence[Track], dz: Ref, step: Step, by_gate: Sequence[Lanes]) -> None:
    hidden = tracks[0].place.layer.hidden
    for n, (track, units) in enumerate(_accesses(tracks)):
        column, offsets = track.place.column(track.unit, GATES * hidden), range(0, GATES * hidden, hidden)
        ptx.store(dz, track.output_row(step), column, by_gate[n :: 2 // units], track.owned, offsets)
