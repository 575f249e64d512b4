"""Where each step of a sequence lies in memory, and which h it starts from.

Every sequence counts its own steps. Step 0 of the reverse direction is the last real element, so all
sequences of a team start together, and those that end early idle in their padding. A step starts from the
h of the step before, step 0 from the initial h, and a step behind a reset from zeros.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from pallas_kernels.layer import Layer

type Step = Int[Array, "..."]


class Timeline:
    """One direction of a sequence: of each thread's in a kernel, and of whole arrays of them outside."""

    def __init__(self, layer: Layer, member: Any, direction: Any, sequence: Any, length: Any, exists: Any) -> None:
        self.carry_row = (member * layer.directions + direction) * layer.batch + sequence
        self._live_steps = jnp.multiply(exists, length).astype(jnp.uint32)
        self._stride, spacing = (layer.batch, 1) if layer.options.time_major else (1, layer.steps)
        self._first = member * layer.rows + sequence * spacing
        first, last = (int(layer.options.reverse[each]) for each in (0, -1))
        self._reverse = jnp.int32(first) if first == last else direction ^ first
        self._start = self._first + self._reverse * ((length - 1) * self._stride)
        self._delta = (1 - 2 * self._reverse) * self._stride

    def live(self, step: Step) -> Bool[Array, "..."]:
        """Whether the sequence has this step, which may be negative."""
        return step.astype(jnp.uint32) < self._live_steps

    def row(self, step: Step) -> Int[Array, "..."]:
        """The matrix row of a live step."""
        return self._start + step * self._delta

    def output_row(self, step: Step) -> Int[Array, "..."]:
        """The row of a live step, and after the last the rows of the padding."""
        return self._first + self.time(step) * self._stride

    def time(self, step: Step) -> Step:
        """That of `output_row`."""
        left = self.last_step - step
        return jnp.where((self._reverse != 0) & (left >= 0), left, step)

    @property
    def last_step(self) -> Step:
        return self._live_steps.astype(jnp.int32) - 1

    def step_at(self, time: Step) -> Step:
        """The step that takes an element. It is not live in the padding."""
        return jnp.where(self._reverse != 0, self.last_step - time, time)

    def locate_reset(self, step: Step) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
        """The flag of a boundary just before the step, if it has one. In reverse, it stands on the step before."""
        return self.row(step - self._reverse), self.live(step) & (step >= self._reverse)


def every_step(layer: Layer, lengths: Int[Array, "ensemble batch"] | None) -> tuple[Timeline, Step]:
    """For arrays of `sequence_shape` and an axis of directions: each element's timeline, and its step in that."""
    member, time, sequence, direction = (
        lax.broadcasted_iota(jnp.int32, (*layer.sequence_shape, layer.directions), axis)
        for axis in (0, layer.time_axis, 3 - layer.time_axis, 3)
    )
    length = jnp.int32(layer.steps) if lengths is None else jnp.expand_dims(lengths, (layer.time_axis, 3))
    timeline = Timeline(layer, member, direction, sequence, length, exists=1)
    return timeline, timeline.step_at(time)
