"""A warp's products with the weights in device memory, in float32 and without the tensor cores."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, WARP, Lanes, splat
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import Lengths, Track, team_steps
from pallas_kernels.recurrence.reads import ForwardInputs, fetch
from pallas_kernels.recurrence.schedule import Arrival, BackwardInputs
from pallas_kernels.recurrence.stepwise.team import StepwiseTeam
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step


class _SoloTeam:
    """A warp has two rows of the workspace, which steps alternate, for what its turns share."""

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> list[list[Track]]:
        return StepwiseTeam.tracks(coords, lengths)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None) -> None:
        self._coords, self._r, self._messages = coords, memory.weights, memory.workspace
        self._hidden, self._gates = coords.layer.hidden, coords.layer.options.cell.recurrent_gates
        self._first_row = coords.weight_set * (len(self._gates) * self._hidden)
        self.microbatches = self.tracks(coords, lengths)
        self._units = [unit for track in self.microbatches[0] for unit in track.units()]

    def carry_through(self, loop: Loop) -> Loop:
        return loop

    def _row(self, step: Step) -> Lanes:
        return 2 * (self._coords.team * self._coords.layer.geometry.sequences + self._coords.warp) + (step & 1)


def _needs(layer: Layer, r: Array, first_step: int, words: int) -> Needs:
    return Needs((r.reshape(-1, layer.hidden), first_step), (2 * layer.geometry.sequences, words), None)


class SoloForward(_SoloTeam):
    """A `ForwardSchedule`. The whole warp multiplies each lane's rows in turn, so that its reads are contiguous."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        return _needs(layer, r, -1, layer.hidden)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: ForwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._inputs = inputs

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        zeros = [[splat(0, jnp.float32)] * len(self._gates)] * len(self._units)
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(WARP), lambda lane, sums: self._multiply(step, lane, sums), zeros)
        gains = [self._coords.layer.options.cell.gains[gate] for gate in self._gates]
        fetched = fetch(list(map(self._inputs.reads, self.microbatches[0])), step)
        yield [Arrival.of_track(words, own, [gains] * 2) for words, own in zip(fetched, batched(sums, 2), strict=True)]

    def _multiply(self, step: Step, lane: Step, sums: Sequence[Sequence[Lanes]]) -> list[list[Lanes]]:
        """The `sums`, with those of one lane filled in."""
        coords, hidden = self._coords, self._hidden
        units = [each.unit.base + each.unit.offset + 2 * (lane - coords.lane) for each in self._units]
        starts = range(0, len(self._gates) * hidden, hidden)
        rows = [self._first_row + start + jnp.minimum(unit, hidden - 1) for unit in units for start in starts]

        def add(number: Step, totals: Sequence[Lanes]) -> list[Lanes]:
            column = (number * WARP + coords.lane) * width
            h = ptx.load(self._messages, self._row(step), column, [0], width, column < hidden, read_only=False)
            weights = [ptx.load(self._r, row, column, [0], width, column < hidden) for row in rows]
            return [sum(map(jnp.multiply, each, h), total) for each, total in zip(weights, totals, strict=True)]

        width = min(VECTOR, hidden & -hidden)
        count = jnp.int32(-(-hidden // (WARP * width)))
        totals = lax.fori_loop(jnp.int32(0), count, add, [splat(0, jnp.float32)] * len(rows))
        for bit in range(WARP.bit_length() - 1):
            totals = [total + ptx.shuffle_xor(total, 1 << bit) for total in totals]
        return [
            [jnp.where(coords.lane == lane, *each) for each in zip(new, old, strict=True)]
            for new, old in zip(batched(totals, len(self._gates)), sums, strict=True)
        ]

    def share(self, microbatch: int, step: Step, h: Sequence[Lanes], scale: Sequence[Lanes]) -> None:
        for each, value, factor in zip(self._units, h, scale, strict=True):
            ptx.store(self._messages, self._row(step), each.unit, [value * factor], each.real)

    def close(self, steps: Step) -> None:
        """Nothing is on its way."""


class SoloBackward(_SoloTeam):
    """A `BackwardSchedule`. A message has a cotangent for each row of R."""

    _AT_ONCE = 16  # the rows whose loads are on their way together

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        return _needs(layer, r, 0, r.shape[2])

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._reads, self._steps = list(map(inputs.reads, self.microbatches[0])), team_steps(coords, lengths)
        self._decode = inputs.decode

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        sums = self._collect(step)
        yield self._decode(self.microbatches[0], fetch(self._reads, self._steps - 1 - step)), lambda: sums

    def _collect(self, step: Step) -> list[Sequence[Lanes]]:
        rows, hidden = self._messages.shape[1], self._hidden
        at_once = min(self._AT_ONCE, rows & -rows)

        def add(number: Step, totals: Sequence[Lanes]) -> list[Lanes]:
            first = number * at_once
            dz = ptx.load(self._messages, self._row(step), first, range(at_once), read_only=False)
            offsets = range(0, at_once * hidden, hidden)
            weights = [ptx.load(self._r, self._first_row + first, u.unit, offsets, when=u.real) for u in self._units]
            return [total + sum(map(jnp.multiply, each, dz)) for each, total in zip(weights, totals, strict=True)]

        count = jnp.where(step > 0, rows // at_once, 0)
        return list(batched(lax.fori_loop(jnp.int32(0), count, add, [splat(0, jnp.float32)] * len(self._units)), 2))

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        starts = range(0, self._messages.shape[1], self._hidden)
        for n, each in enumerate(self._units):
            values = [dz[n // 2][2 * gate + n % 2] for gate in self._gates]
            ptx.store(self._messages, self._row(step + 1), each.unit, values, each.real, starts)
        return [scaling.scale_row(track, self._coords.layer.geometry.terms) for track in dz]

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        return [self._collect(steps)]
