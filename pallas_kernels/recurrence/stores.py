"""What the forward recurrence stores at a step: its output, and what a gradient needs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.cells import GATES, Update
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.masking import Track, unless_reset
from pallas_kernels.scaling import to_terms
from pallas_kernels.timeline import Step

type TrackCarry = Sequence[Sequence[Lanes]]
"""For each array of the carry, the track's units."""


class Outputs(NamedTuple):
    y: Ref
    carry: Sequence[Ref]
    saved_gates: Ref
    saved_states: Ref
    saved_h: Sequence[Ref]


def record(
    track: Track,
    carry: TrackCarry,
    units: Sequence[tuple[Lanes, Update]],
    out: Outputs,
    y_scale: float | None,
    step: Step,
) -> TrackCarry:
    """Stores a step of a track, and returns its new carry."""
    if_live, (before, updates) = functools.partial(track.timeline.if_live, step), zip(*units, strict=True)
    state, h = [update.state for update in updates], [update.h for update in updates]
    store_output(track, out.y, step, [if_live(each * y_scale if y_scale else each, 0.0) for each in h])
    if out.saved_gates is not None:
        row, (_, live), hidden = track.timeline.output_row(step), track.locate(step), track.layer.stored_hidden
        gates = [value for update in updates for value in update.saved]
        ptx.store_floats(out.saved_gates, row, track.column(hidden, GATES), gates, live & track.stores)
        ptx.store_floats(out.saved_states, row, track.column(hidden), before, live & track.stores)
    return [list(map(if_live, new, old)) for new, old in zip((state, h), carry, strict=False)]


def save_h(track: Track, terms: Sequence[Ref], step: Step, h: Sequence[Lanes], scale: Lanes) -> None:
    """Stores the h that a step starts from, if the layer has that step, as an operand of the weights' gradient."""
    if not terms:
        return
    place = track.timeline.output_row(step), track.column(track.layer.stored_hidden)
    when = track.owned & (step < track.layer.steps)
    for matrix, (word,) in zip(terms, to_terms([h[0], h[-1]], [scale], len(terms)), strict=True):
        ptx.store(matrix, *place, [word], when) if track.width == 2 else ptx.store_low_half(matrix, *place, word, when)


def if_read(track: Track, resets: Ref | None, h: Sequence[Lanes]) -> list[Lanes]:
    """The initial h, or zeros where no step reads it."""
    (row, flagged), first = track.timeline.locate_reset(jnp.int32(0)), jnp.int32(0)
    reset = None if resets is None else ptx.load(resets, row, 0, when=flagged)[0]
    return [unless_reset(reset, track.timeline.if_live(first, each, 0.0)) for each in h]


def last_output(track: Track, y: Ref, otherwise: Sequence[Lanes]) -> list[Lanes]:
    """What the thread stored at the last step of a sequence that has one."""
    row, live = track.locate(track.timeline.last_step)
    stored = (
        ptx.load(y, row, unit.column(track.layer.hidden), when=live & unit.owned, read_only=False)
        for unit in track.units()
    )
    return [jnp.where(live, last, h) for (last,), h in zip(stored, otherwise, strict=True)]


def store_output(track: Track, y: Ref, step: Step, h: Sequence[Lanes]) -> None:
    for n, part in enumerate(track.accesses()):
        row, column = track.timeline.output_row(step), part.column(track.layer.hidden)
        ptx.store_floats(y, row, column, h[n : n + part.width], part.owned)
