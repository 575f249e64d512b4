"""The forward recurrence: one launch runs a layer in all its directions, with the weights held on chip."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import cell, masking, patience, projection, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref, spread
from pallas_kernels.bulk import BulkForward
from pallas_kernels.gather import Gather
from pallas_kernels.geometry import GATES, BulkGeometry, Geometry, Options
from pallas_kernels.masking import Step, Timeline, Track, unless_reset
from pallas_kernels.plan import Task, plan
from pallas_kernels.schedule import Arrival, ForwardSchedule
from pallas_kernels.team import Layer, launch

type Carry = tuple[Float[Array, "members directions batch hidden"], Float[Array, "members directions batch hidden"]]

_H_UP = 2.0**scaling.TOP  # |h| <= 1 after the first step, so one scale serves them all


class Saved(NamedTuple):
    """Each live step's pre-activations, the c that it started from, and its input's scale. The padding is garbage."""

    gates: Float[Array, "members _ _ directions stored 4"]
    cells: Float[Array, "members _ _ directions stored"]
    x_down: Float[Array, "members _ _"]


class Forward(NamedTuple):
    """A layer's results. They are worthless if any of `stalled` is true, which only some geometries report."""

    y: Float[Array, "members _ _ output"]
    carry: Carry
    saved: Saved | None
    stalled: Bool[Array, "members batch"] | None


class _State(NamedTuple):
    """The carry of a track's cells."""

    c: Sequence[Lanes]
    h: Sequence[Lanes]


class _Step(NamedTuple):
    """A cell's pre-activations, the c that it starts from, and what they give."""

    z: Sequence[Lanes]
    c: Lanes
    new: cell.Cell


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
    task: Task = "saving" if save else "forward"
    geometry = geometry or plan(hidden, batch, members * directions, options.highest, options.device, task)
    gates, x_down = projection.project(w, b, x.reshape(members, batch * steps, -1), options.highest, options.device)
    layer = Layer(members, batch, steps, hidden, options, geometry)
    return _recur(gates, x_down, r, carry, lengths, resets, layer, jnp.dtype(out_dtype), save)


@functools.partial(jax.jit, static_argnames=("layer", "out_dtype", "save"))  # a stack's layers share one trace
def _recur(
    gates: projection.Gates,
    x_down: Array,
    r: Array,
    carry: Carry | None,
    lengths: Array | None,
    resets: Array | None,
    layer: Layer,
    out_dtype: DTypeLike,
    save: bool,
) -> Forward:
    schedule: type[ForwardSchedule] = BulkForward if isinstance(layer.geometry, BulkGeometry) else Gather
    fetched = 2 * gates.values.dtype.itemsize + (gates.scales is not None) + (resets is not None)
    inputs, shared = schedule.needs(layer, r, fetched)
    inputs |= {"gates": gates.values} | masking.operands(layer, lengths, resets)
    if gates.scales is not None:
        inputs["scales"] = gates.scales
    if carry is not None:
        inputs["c0"], inputs["h0"] = (state.reshape(-1, layer.hidden) for state in carry)
        inputs["h0_largest"] = jnp.max(jnp.abs(inputs["h0"]), axis=1, keepdims=True, initial=1.0)
    outputs = {"y": layer.per_step(layer.hidden, out_dtype), "c": layer.per_sequence(), "h": layer.per_sequence()}
    if save:
        dtype = jnp.float32 if layer.options.highest else jnp.float16
        outputs["saved_gates"] = layer.per_step(GATES * layer.stored_hidden, dtype)
        outputs["saved_cells"] = layer.per_step(layer.stored_hidden, jnp.float32)

    out = launch(functools.partial(_kernel, schedule), layer, "lstm_forward", inputs, outputs, shared)
    units, saved = (*layer.sequence_shape, layer.directions, layer.stored_hidden), None
    if save:
        saved = Saved(
            out["saved_gates"].reshape(*units, GATES), out["saved_cells"].reshape(units), x_down.reshape(units[:3])
        )
    return Forward(
        out["y"].reshape(*layer.sequence_shape, -1),
        (out["c"].reshape(layer.carry_shape), out["h"].reshape(layer.carry_shape)),
        saved,
        patience.stalled(layer, out),
    )


def _kernel(make_schedule: type[ForwardSchedule], layer: Layer, refs: Mapping[str, Ref]) -> None:
    schedule = make_schedule(layer, refs)
    tracks: list[Track] = jax.tree.leaves(schedule.streams)
    first_downs = {timeline: _first_down(timeline, refs) for timeline in dict.fromkeys(t.timeline for t in tracks)}

    def compute(step: Step, track: Track, state: _State, arrivals: Sequence[Arrival]) -> list[_Step]:
        h_down = jnp.where(step == 0, first_downs[track.timeline], 1 / _H_UP) if "h0" in refs else 1 / _H_UP
        return [_step(arrival, c, h_down, layer) for arrival, c in zip(arrivals, state.c, strict=True)]

    def advance(
        stream: int, step: Step, states: Sequence[_State], arrivals: Sequence[Sequence[Arrival]]
    ) -> list[_State]:
        computed = [compute(step, *each) for each in zip(schedule.streams[stream], states, arrivals, strict=True)]
        cells = [each.new for track in computed for each in track]
        schedule.share(stream, step + 1, [each.tanh_c for each in cells], [each.o * _H_UP for each in cells])
        return [_record(*each, refs, step) for each in zip(schedule.streams[stream], states, computed, strict=True)]

    def run_step(step: Step, states: list[list[_State]]) -> list[list[_State]]:
        return [advance(n, step, states[n], arrivals) for n, arrivals in enumerate(schedule.arrivals(step))]

    states = [[_initial_state(track, refs) for track in stream] for stream in schedule.streams]
    for n, stream in enumerate(schedule.streams):
        ups = [1.0 / first_downs[track.timeline] for track in stream for _ in range(track.width)]
        schedule.share(n, jnp.int32(0), [h for state in states[n] for h in state.h], ups)
    steps = masking.team_steps(schedule.place, refs)
    states = lax.fori_loop(jnp.int32(0), steps, run_step, states)

    schedule.close(steps)
    for track, state in zip(tracks, (state for stream in states for state in stream), strict=True):
        track.store_carry(refs["c"], state.c)
        track.store_carry(refs["h"], state.h)

    def zero_output(step: Step) -> None:
        for track in tracks:
            _store_output(track, refs["y"], step, [spread(0, jnp.float32)] * track.width)

    masking.fill_padding(schedule.place, refs, zero_output)


def _first_down(timeline: Timeline, refs: Mapping[str, Ref]) -> Lanes:
    """Undoes the scale of a sequence's initial h, which may be of any size."""
    if "h0" not in refs:
        return spread(1 / _H_UP, jnp.float32)
    return scaling.scales(ptx.load(refs["h0_largest"], timeline.carry_row, 0, when=timeline.exists)[0])[1]


def _initial_state(track: Track, refs: Mapping[str, Ref]) -> _State:
    zeros = [spread(0, jnp.float32)] * track.width
    return _State(*(track.load_carry(refs[name]) if name in refs else zeros for name in ("c0", "h0")))


def _step(arrival: Arrival, c: Lanes, h_down: Lanes | float, layer: Layer) -> _Step:
    inputs, sums, downs, reset = arrival
    z = [x + unless_reset(reset, total) * (h_down * down) for x, total, down in zip(inputs, sums, downs, strict=True)]
    c = unless_reset(reset, c)
    return _Step(z, c, cell.activate(z, c, layer.options.highest))


def _record(track: Track, state: _State, cells: Sequence[_Step], refs: Mapping[str, Ref], step: Step) -> _State:
    """Stores a step of a track, and returns its new carry."""
    if_live = functools.partial(track.timeline.if_live, step)
    c, h = [each.new.c for each in cells], [each.new.h for each in cells]
    _store_output(track, refs["y"], step, [if_live(each, 0.0) for each in h])
    if "saved_gates" in refs:
        (row, live), hidden = track.locate(step), track.layer.stored_hidden
        z, before = [value for each in cells for value in each.z], [each.c for each in cells]
        ptx.store_floats(refs["saved_gates"], row, track.column(hidden, GATES), z, live & track.stores)
        ptx.store_floats(refs["saved_cells"], row, track.column(hidden), before, live & track.stores)
    return _State(list(map(if_live, c, state.c)), list(map(if_live, h, state.h)))


def _store_output(track: Track, y: Ref, step: Step, h: Sequence[Lanes]) -> None:
    for n, part in enumerate(track.accesses()):
        row, column = track.timeline.output_row(step), part.column(track.layer.hidden)
        ptx.store_floats(y, row, column, h[n : n + part.width], part.owned)
