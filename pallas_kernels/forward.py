"""The forward recurrence: one launch runs a layer in all its directions, with the weights in registers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import cell, exchange, masking, prefetch, product, projection, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref, spread
from pallas_kernels.geometry import GATES, Geometry, Options
from pallas_kernels.masking import Step, Track, unless_reset
from pallas_kernels.plan import plan
from pallas_kernels.team import Layer, Place, launch

type Carry = tuple[Float[Array, "members directions batch hidden"], Float[Array, "members directions batch hidden"]]

_H_UP = 2.0**scaling.TOP  # |h| <= 1 after the first step, so one scale serves them all


class Saved(NamedTuple):
    """Each live step's pre-activations and the c that it started from. Padded steps and units are left unwritten."""

    gates: Float[Array, "members _ _ directions stored 4"]
    cells: Float[Array, "members _ _ directions stored"]


class Forward(NamedTuple):
    """A layer's results. They are worthless if any of `stalled` is true, which only a wide team can be."""

    y: Float[Array, "members _ _ output"]
    carry: Carry
    saved: Saved | None
    stalled: Bool[Array, "members batch"] | None


class _State(NamedTuple):
    c: Lanes
    h: Lanes
    h_down: Lanes  # undoes the scale of the h that is on its way


@functools.partial(jax.jit, static_argnames=("options", "out_dtype", "save", "geometry"), inline=True)
def forward(
    w: Float[Array, "members directions gates input"],
    r: Float[Array, "members directions gates hidden"],
    b: Float[Array, "members directions gates"],
    x: Float[Array, "members _ _ input"],
    carry: Carry | None,
    lengths: Int[Array, "members batch"] | None,
    resets: Bool[Array, "members _ _"] | None,
    *,
    options: Options,
    out_dtype: DTypeLike,
    save: bool,
    geometry: Geometry | None = None,
) -> Forward:
    """Runs one layer for each member of an ensemble. `save` keeps what `backward` needs."""
    members, directions, _, hidden = r.shape
    steps, batch = x.shape[1:3] if options.time_major else x.shape[2:0:-1]
    geometry = geometry or plan(hidden, batch, members * directions, options.highest, options.device)
    gates = projection.project(w, b, x.reshape(members, batch * steps, -1), options.highest, options.device)
    layer = Layer(members, batch, steps, hidden, options, geometry)
    return _recur(gates, r, carry, lengths, resets, layer, jnp.dtype(out_dtype), save)


@functools.partial(jax.jit, static_argnames=("layer", "out_dtype", "save"))  # a stack's layers share one trace
def _recur(
    gates: projection.Gates,
    r: Array,
    carry: Carry | None,
    lengths: Array | None,
    resets: Array | None,
    layer: Layer,
    out_dtype: DTypeLike,
    save: bool,
) -> Forward:
    mail = exchange.mail(layer, backward=False)
    inputs = {"gates": gates.values, "r": layer.pad_weights(r)} | masking.operands(layer, lengths, resets) | mail
    if gates.scales is not None:
        inputs["gate_scales"] = gates.scales
    if carry is not None:
        inputs["c0"], inputs["h0"] = (state.reshape(-1, layer.hidden) for state in carry)
        inputs["h0_largest"] = jnp.max(jnp.abs(inputs["h0"]), axis=1, keepdims=True, initial=1.0)
    outputs = {"y": layer.per_step(layer.hidden, out_dtype), "c": layer.per_sequence(), "h": layer.per_sequence()}
    if save:
        outputs["saved_gates"] = layer.per_step(GATES * layer.stored_hidden, jnp.float32 if layer.options.highest else jnp.float16)
        outputs["saved_cells"] = layer.per_step(layer.stored_hidden, jnp.float32)
    fetched = 2 * gates.values.dtype.itemsize + (gates.scales is not None) + (resets is not None)
    shared = prefetch.shared_words(layer.geometry, fetched) | exchange.shared_words(layer.geometry, backward=False)

    out = launch(_kernel, layer, "lstm_forward", inputs, outputs | mail, shared)
    units = (*layer.sequence_shape, layer.directions, layer.stored_hidden)
    return Forward(
        out["y"].reshape(*layer.sequence_shape, -1),
        (out["c"].reshape(layer.carry_shape), out["h"].reshape(layer.carry_shape)),
        Saved(out["saved_gates"].reshape(*units, GATES), out["saved_cells"].reshape(units)) if save else None,
        exchange.stalled(layer, out),
    )


def _kernel(place: Place, refs: Mapping[str, Ref]) -> None:
    geometry = place.geometry
    unit = place.first_unit + place.row
    streams = [[Track(place, refs, stream, 2 * place.pair + n, unit) for n in range(2)] for stream in range(geometry.streams)]
    fields = [_fields(place, refs, stream) for stream in range(geometry.streams)]
    prefetcher = prefetch.Prefetcher(place, refs["ring"], fields, lambda turn: turn)
    weights = _hold_weights(place, refs["r"])
    team = exchange.connect(place, refs)

    def share(stream: int, round_: Step, h: Sequence[Lanes], up: Sequence[Lanes]) -> None:
        team.share(stream, round_, [word for (word,) in scaling.to_planes(h, up, geometry.planes)])

    def advance(stream: int, step: Step, states: Sequence[_State], fetched: Mapping[str, Any]) -> list[_State]:
        inputs = projection.decode(fetched["gates"], fetched.get("scales"))
        start = team.gather(stream, step)
        partial_sums = [_multiply(place, weights, refs["slots"], start, tile) for tile in range(geometry.tiles)]
        if stream == 0 and team.refills_late:
            prefetcher.refill(step)
        sums = team.combine(partial_sums)
        cells, saved = [], []
        for n, (state, reset) in enumerate(zip(states, fetched.get("resets", (None, None)))):
            downs = [state.h_down * row.down if geometry.slices == 1 else state.h_down for row in weights]
            z = [x + unless_reset(reset, h) * down for x, h, down in zip(inputs[n], sums[n::2], downs)]
            c = unless_reset(reset, state.c)
            cells.append(cell.activate(z, c, place.layer.options.highest))
            saved.append((z, c))
        share(stream, step + 1, [each.tanh_c for each in cells], [each.o * _H_UP for each in cells])

        team.hasten()
        results = []
        for track, state, new, (z, c) in zip(streams[stream], states, cells, saved):
            _store_output(track, refs, step, track.if_live(step, new.h, 0.0))
            if "saved_gates" in refs:
                _save(track, refs, step, z, c)
            c, h = track.if_live(step, new.c, state.c), track.if_live(step, new.h, state.h)
            results.append(_State(c, h, spread(1 / _H_UP, jnp.float32)))
        return results

    def run_step(step: Step, states: list[list[_State]]) -> list[list[_State]]:
        fetched = prefetcher.read(step)
        if not team.refills_late:
            prefetcher.refill(step)
        return [advance(stream, step, states[stream], fetched[stream]) for stream in range(geometry.streams)]

    states = [[_initial_state(track, refs) for track in tracks] for tracks in streams]
    for stream, pair in enumerate(states):
        share(stream, jnp.int32(0), [state.h for state in pair], [1.0 / state.h_down for state in pair])
    steps = masking.team_steps(place, refs)
    states = lax.fori_loop(jnp.int32(0), steps, run_step, states)

    prefetcher.close()
    for stream, (tracks, pair) in enumerate(zip(streams, states)):
        team.drain(stream, steps)
        for track, state in zip(tracks, pair):
            track.store_carry(refs["c"], state.c)
            track.store_carry(refs["h"], state.h)

    def zero_output(step: Step) -> None:
        for track in jax.tree.leaves(streams):
            _store_output(track, refs, step, spread(0, jnp.float32))

    masking.fill_padding(place, refs, zero_output)


def _fields(place: Place, refs: Mapping[str, Ref], stream: int) -> dict[str, prefetch.Field]:
    """The gates of a thread's two cells, and for each of its sequences their scale and its reset."""
    layer, gates, sequence = place.layer, refs["gates"], prefetch.transposed_sequence(place)
    track = Track(place, refs, stream, sequence, place.first_unit)
    column = GATES * place.column(place.first_unit, layer.stored_hidden)
    padding = place.member * (gates.shape[0] // layer.members - layer.batch * layer.steps)

    def from_row(first: Any) -> prefetch.Locate:
        return lambda step: (first + track.row(step), track.live(step))

    fields = {"gates": prefetch.transposed(place, gates, from_row(padding), column)}
    if "gate_scales" in refs:
        locate = from_row(padding + projection.first_scale(column, gates.shape[0]))
        fields["scales"] = prefetch.per_sequence(place, refs["gate_scales"], locate, sequence, 2 * place.pair, 2)
    if "resets" in refs:
        fields["resets"] = prefetch.per_sequence(place, refs["resets"], track.locate_reset, sequence, 2 * place.pair, 2)
    return fields


def _hold_weights(place: Place, r: Ref) -> list[product.Row]:
    """The warp's slice of the four gate rows of each thread's unit."""
    hidden, depth = place.geometry.hidden, place.geometry.hidden // place.geometry.slices
    row, column = place.weight_row(place.first_unit + place.row), place.slice * depth + 2 * place.pair
    values = (ptx.load(r, row + gate * hidden, column, range(0, depth, 8), width=2) for gate in range(GATES))
    rows = (product.hold(each, place.geometry.planes) for each in values)
    return [product.Row(planes, down * gain) for (planes, down), gain in zip(rows, cell.GAINS)]


def _multiply(place: Place, weights: Sequence[product.Row], slots: Ref, start: Any, tile: int) -> list[Lanes]:
    """The warp's slice of R h for one tile: each gate's sums for the thread's two sequences."""
    geometry = place.geometry
    depth = geometry.hidden // geometry.slices
    start = start + (tile * geometry.hidden + place.slice * depth) * product.ROW_WORDS
    h = product.load_operand(slots, start, place.thread, depth, geometry.planes, exchange.plane_words(geometry))
    chain = 2 if geometry.planes == 2 else max(4, depth // 32)
    i, f, g, o = (row.planes for row in weights)
    sums = product.multiply(i, f, h, chain) + product.multiply(g, o, h, chain)
    if geometry.slices == 1:
        return sums
    return [value * weights[n // 2].down for n, value in enumerate(sums)]  # each slice has scales of its own


def _initial_state(track: Track, refs: Mapping[str, Ref]) -> _State:
    if "h0" not in refs:
        return _State(spread(0, jnp.float32), spread(0, jnp.float32), spread(1 / _H_UP, jnp.float32))
    (largest,) = ptx.load(refs["h0_largest"], track.carry_row, 0, when=track.exists)
    return _State(track.load_carry(refs["c0"]), track.load_carry(refs["h0"]), scaling.scales(largest)[1])


def _store_output(track: Track, refs: Mapping[str, Ref], step: Step, h: Lanes) -> None:
    column = track.place.column(track.unit, track.place.layer.hidden)
    ptx.store_element(refs["y"], track.output_row(step), column, h, track.owned)


def _save(track: Track, refs: Mapping[str, Ref], step: Step, z: Sequence[Lanes], c: Lanes) -> None:
    row, when = track.row(step), track.owned & track.live(step)
    column = track.place.column(track.unit, track.place.layer.stored_hidden)
    gates = refs["saved_gates"]
    ptx.store(gates, row, column * GATES, z if gates.dtype == jnp.float32 else ptx.pack(z), when)
    ptx.store(refs["saved_cells"], row, column, [c], when)
