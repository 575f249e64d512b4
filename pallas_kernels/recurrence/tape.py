"""What the forward recurrence stores at a step for the backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.cell import Cell, derivative
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.masking import Track, unless_reset
from pallas_kernels.scaling import to_terms
from pallas_kernels.timeline import Step

type ByUnit = Sequence[Sequence[Lanes]]


def in_slots(gates: ByUnit, slots: int) -> list[Lanes]:
    """A spare slot repeats the last gate."""
    return [unit[min(slot, len(unit) - 1)] for unit in gates for slot in range(slots)]


class Tape(NamedTuple):
    """For each step its gates without their biases, the states that its slopes need, and the terms of its h."""

    gates: Ref
    states: Sequence[Ref]
    h: Sequence[Ref]

    @classmethod
    def shapes(cls, layer: Layer) -> "Tape":
        options, hidden = layer.options, layer.stored_hidden
        return cls(
            layer.per_step(options.cell.slots * hidden, jnp.float16 if options.stores_float16 else jnp.float32),
            [layer.per_step(hidden, jnp.float32)] * len(derivative(options.cell).saved_states),
            [layer.per_step(hidden, jnp.float16)] * options.terms,
        )

    def save_step(self, track: Track, step: Step, gates: ByUnit, biases: ByUnit, states: ByUnit) -> None:
        options, hidden = track.layer.options, track.layer.stored_hidden
        cell, row, when = options.cell, track.timeline.output_row(step), track.locate(step)[1] & track.stores

        values = in_slots(gates, cell.slots)
        place = self.gates, row, track.column(hidden, cell.slots)
        if not options.stores_float16:
            ptx.store_floats(*place, values, when)
        else:
            words = self.pack(cell, values if len(values) > 1 else 2 * values, in_slots(biases, cell.slots))
            ptx.store(*place, words, when) if len(values) > 1 else ptx.store_low_half(*place, words[0], when)
        for matrix, state in zip(self.states, derivative(cell).saved_states, strict=True):
            ptx.store_floats(matrix, row, track.column(hidden), [unit[state] for unit in states], when)

    def pack(self, cell: Cell, gates: Sequence[Lanes], biases: Sequence[Lanes]) -> list[Lanes]:
        """Past float16's range a gate is cut off. `check.py` sees to it that only its sign counts there."""
        return ptx.pack(gates, finite=True)

    def save_h(self, track: Track, step: Step, h: Sequence[Lanes]) -> None:
        """Stores the h that a step starts from, unless the last has run, as an operand of the weights' gradient."""
        place = track.timeline.output_row(step), track.column(track.layer.stored_hidden)
        when, scale = track.owned & (step != track.layer.steps), splat(track.layer.options.h_scale, jnp.float32)
        for matrix, (word,) in zip(self.h, to_terms([h[0], h[-1]], [scale], len(self.h)), strict=False):
            ptx.store(matrix, *place, [word], when) if track.width == 2 else ptx.store_low_half(
                matrix, *place, word, when
            )


def if_read(track: Track, resets: Ref | None, h: Sequence[Lanes]) -> list[Lanes]:
    """The initial h, or zeros where no step reads it."""
    (row, flagged), first = track.timeline.locate_reset(jnp.int32(0)), jnp.int32(0)
    reset = None if resets is None else ptx.load(resets, row, 0, when=flagged)[0]
    return [unless_reset(reset, track.timeline.if_live(first, each, 0.0)) for each in h]
