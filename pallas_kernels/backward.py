"""The backward recurrence: the cotangent of every pre-activation, from the last step to the first.

A block holds the same gate rows as in the forward pass, transposed. So it multiplies only its own
cotangents, and what it sends are float32 partial sums of dh.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import cell, exchange, masking, prefetch, product, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref, spread
from pallas_kernels.forward import Carry, Saved
from pallas_kernels.geometry import GATES, GROUP, TILE, Geometry, Options
from pallas_kernels.masking import Step, Track, unless_reset
from pallas_kernels.plan import plan
from pallas_kernels.product import ROW_WORDS
from pallas_kernels.team import Layer, Place, divide, launch

_GROUP_ROWS = GATES * GROUP


class Backward(NamedTuple):
    """The cotangents of the pre-activations (zero in the padding), of their sum over time, and of the first carry."""

    gates: Float[Array, "members _ _ directions gates"]
    bias: Float[Array, "members directions batch gates"]
    carry: Carry
    stalled: Bool[Array, "members batch"] | None


class _State(NamedTuple):
    dc: Lanes
    dh: Lanes  # stands in for the sums that are on their way, where they are not `linked`
    linked: Lanes  # whether the step just done used the h before it
    bias: Sequence[Lanes]

    def with_sums(self, sums: Lanes) -> Lanes:
        return jnp.where(self.linked != 0, sums, self.dh)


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
    if dy.shape[-1] % 2:  # a thread copies whole words, which an odd row of 16-bit elements would not align
        dy = dy.astype(jnp.float32)
    mail = exchange.mail(layer, backward=True)
    inputs = {
        "r": layer.pad_weights(r),
        "gates": saved.gates.reshape(-1, directions * hidden * GATES),
        "cells": saved.cells.reshape(-1, directions * hidden),
        "dy": dy.reshape(-1, directions * hidden),
        "dc": dcarry[0].reshape(-1, hidden),
        "dh": dcarry[1].reshape(-1, hidden),
    }
    inputs |= masking.operands(layer, lengths, resets) | mail
    outputs = {
        "dz": layer.per_step(GATES, jnp.float32),
        "db": layer.per_sequence(GATES),
        "dc0": layer.per_sequence(),
        "dh0": layer.per_sequence(),
    }
    shared = prefetch.shared_words(geometry, saved.gates.dtype.itemsize + 2 + (resets is not None))
    shared |= exchange.shared_words(geometry, backward=True) | _Operand.shared_words(geometry)

    out = launch(_kernel, layer, "lstm_backward", inputs, outputs, shared)
    return Backward(
        out["dz"].reshape(*layer.sequence_shape, directions, -1),
        out["db"].reshape(members, directions, batch, -1),
        (out["dc0"].reshape(layer.carry_shape), out["dh0"].reshape(layer.carry_shape)),
        exchange.stalled(layer, mail),
    )


def _kernel(place: Place, refs: Mapping[str, Ref]) -> None:
    geometry, highest = place.geometry, place.layer.options.highest
    streams, steps = masking.tracks(place, refs), masking.team_steps(place, refs)
    fields = [[_fields(track, refs) for track in tracks] for tracks in streams]
    prefetcher = prefetch.Prefetcher(place, refs["ring"], fields, lambda turn: steps - 1 - turn)
    operand = _Operand(place, refs)
    weights = _Weights(place, refs["r"])
    team = exchange.connect(place, refs)
    zero = spread(0, jnp.float32)

    def retreat(stream: int, turn: Step, states: Sequence[_State], fetched: Sequence[Any]) -> list[_State]:
        step, tracks = steps - 1 - turn, streams[stream]
        slopes = [cell.differentiate(each["gates"] if highest else ptx.unpack(each["gates"]), *each["c"], highest) for each in fetched]
        outputs = [_output_cotangent(place, refs["dy"], *each["dy"]) for each in fetched]
        sums = team.collect(stream, turn)
        pulled = [s.pull_back(state.dc, dy + state.with_sums(dh)) for s, state, dy, dh in zip(slopes, states, outputs, sums)]
        dz = [[track.if_live(step, value, 0.0) for value in gates] for track, (gates, _) in zip(tracks, pulled)]

        slot = (turn * geometry.streams + stream) & 1
        operand.write(slot, dz)
        for tile in range(geometry.tiles):
            for unit, pair in weights.multiply(operand.read(slot, tile, weights.first_group, weights.groups)):
                team.scatter(stream, turn + 1, weights.source, tile, unit, pair)

        results = []
        for track, state, each, gates, (_, dc) in zip(tracks, states, fetched, dz, pulled):
            _store_gates(track, refs["dz"], step, gates if highest else [ptx.round_to_tf32(value) for value in gates])
            linked = track.if_live(step, unless_reset(each["reset"], spread(1, jnp.float32)), 0.0)
            dc = track.if_live(step, unless_reset(each["reset"], dc), state.dc)
            bias = [total + value for total, value in zip(state.bias, gates)]
            results.append(_State(dc, track.if_live(step, zero, state.dh), linked, bias))
        return results

    def run_step(turn: Step, states: list[list[_State]]) -> list[list[_State]]:
        fetched = prefetcher.read(turn)
        return [retreat(stream, turn, states[stream], fetched[stream]) for stream in range(geometry.streams)]

    for stream in range(geometry.streams):  # the first turn waits like any other, for sums that it ignores
        for tile in range(geometry.tiles):
            for unit in weights.units:
                team.scatter(stream, jnp.int32(0), weights.source, tile, unit, [zero, zero])
    states = [
        [_State(track.load_carry(refs["dc"]), track.load_carry(refs["dh"]), zero, [zero] * GATES) for track in tracks]
        for tracks in streams
    ]
    states = lax.fori_loop(jnp.int32(0), steps, run_step, states)

    prefetcher.close()
    for stream, (tracks, pair) in enumerate(zip(streams, states)):
        for track, state, sums in zip(tracks, pair, team.collect(stream, steps)):
            track.store_carry(refs["dc0"], state.dc)
            track.store_carry(refs["dh0"], state.with_sums(sums))
            for gate, total in enumerate(state.bias):
                track.store_carry(refs["db"], total, gate * place.layer.hidden)

    def zero_gates(step: Step) -> None:
        for track in jax.tree.leaves(streams):
            _store_gates(track, refs["dz"], step, [zero] * GATES)

    masking.fill_padding(place, refs, zero_gates)


class _Operand:
    """The block's cotangents as a right operand: a row for each gate of each unit, by groups.

    They have no bound and can vanish, so each group has a scale for each sequence, anew at every step.
    """

    @staticmethod
    def shared_words(geometry: Geometry) -> dict[str, int]:
        groups = 2 * geometry.tiles * geometry.groups
        return {"operand": geometry.planes * groups * _GROUP_ROWS * ROW_WORDS, "downs": groups * TILE}

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        self._place, self._rows, self._downs = place, refs["operand"], refs["downs"]
        self._plane_words = self._rows.shape[0] // place.geometry.planes

    def _group(self, slot: Any, tile: Any, group: Lanes) -> Lanes:
        return (slot * self._place.geometry.tiles + tile) * self._place.geometry.groups + group

    def write(self, slot: Any, dz: Sequence[Sequence[Lanes]]) -> None:
        """Shows the gates of the thread's two cells to the block."""
        place = self._place
        up, down = zip(*(scaling.scales(scaling.largest_among(ptx.largest(gates), (4, 8, 16))) for gates in dz))
        planes = scaling.to_planes([value for pair in zip(*dz) for value in pair], up, place.geometry.planes)
        group, first = self._group(slot, place.tile, place.group), place.twin == 0
        offsets = [plane * self._plane_words + gate * GROUP * ROW_WORDS for plane in range(len(planes)) for gate in range(GATES)]
        index = (group * _GROUP_ROWS + place.row) * ROW_WORDS + place.pair
        ptx.store_shared(self._rows, index, [word for plane in planes for word in plane], offsets, first)
        ptx.store_shared(self._downs, group * TILE + 2 * place.pair, down, when=first & (place.row == 0))
        ptx.sync_block()

    def read(self, slot: Any, tile: int, first: Lanes, count: int) -> list[tuple[product.Planes, Sequence[Lanes]]]:
        """For `count` groups, their rows and the scales that restore the thread's two sequences."""
        place, group = self._place, self._group(slot, tile, first)
        start = group * (_GROUP_ROWS * ROW_WORDS)
        planes = product.load_operand(self._rows, start, place.thread, count * _GROUP_ROWS, place.geometry.planes, self._plane_words)
        downs = ptx.load_shared(self._downs, group * TILE + 2 * place.pair, range(0, count * TILE, TILE), 2)
        return [(_of_group(planes, n), downs[2 * n : 2 * n + 2]) for n in range(count)]


class _Weights:
    """A warp's share of the block's gate rows, transposed: some of the team's units, and some of the block's groups."""

    def __init__(self, place: Place, r: Ref) -> None:
        geometry, slices = place.geometry, place.geometry.backward_slices
        span = geometry.hidden * slices // geometry.warps
        part, position = divide(place.warp, geometry.warps // slices)
        self.groups = geometry.groups // slices
        self.first_group, self.source = part * self.groups, place.block * slices + part
        self.units = [position * span + place.row + offset for offset in range(0, span, GROUP)]

        row = place.weight_row(place.block * geometry.units + self.first_group * GROUP + 2 * place.pair)
        rows = [gate * geometry.hidden + group * GROUP + n for group in range(self.groups) for gate in range(GATES) for n in range(2)]
        offsets = [n * geometry.hidden for n in rows]
        self._rows = [product.hold(ptx.load(r, row, unit, offsets), geometry.planes) for unit in self.units]

    def multiply(self, groups: Sequence[tuple[product.Planes, Sequence[Lanes]]]) -> list[tuple[Lanes, list[Lanes]]]:
        """For each of the thread's units, the partial sums of dh for its two sequences."""
        pairs = []
        for top, bottom in zip(self._rows[::2], self._rows[1::2]):
            terms = []
            for n, (operand, downs) in enumerate(groups):
                sums = product.multiply(_of_group(top.planes, n), _of_group(bottom.planes, n), operand, chain=2)
                terms.append([value * down for value, down in zip(sums, 2 * list(downs))])
            sums = [product.total(values) for values in zip(*terms)]
            pairs += [[value * top.down for value in sums[:2]], [value * bottom.down for value in sums[2:]]]
        return list(zip(self.units, pairs))


def _of_group(planes: product.Planes, group: int) -> product.Planes:
    return [plane[GATES * group : GATES * (group + 1)] for plane in planes]


def _fields(track: Track, refs: Mapping[str, Ref]) -> dict[str, prefetch.Field | None]:
    column = track.place.column
    return {
        "gates": track.field(refs["gates"], column * GATES, refs["gates"].dtype.itemsize),
        "c": track.field(refs["cells"], column),
        "dy": track.field(refs["dy"], column if refs["dy"].dtype == jnp.float32 else column & -2),
        "reset": track.reset_field(),
    }


def _output_cotangent(place: Place, dy: Ref, word: Lanes) -> Lanes:
    if dy.dtype == jnp.float32:
        return word
    even, odd = ptx.unpack([word], dy.dtype)
    return jnp.where((place.column & 1) == 0, even, odd)


def _store_gates(track: Track, dz: Ref, step: Step, gates: Sequence[Lanes]) -> None:
    place, row = track.place, track.output_row(step)
    hidden = place.layer.hidden
    ptx.store(dz, row, place.direction * (GATES * hidden) + place.unit, gates, track.owned, range(0, GATES * hidden, hidden))
