"""The backward pass of a redo, with the gradient of the input."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import BATCH_TILE, GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Layer, Weights
from pallas_kernels.matmul.operands import PIECE, load_piece
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.backward import Inputs, Outputs, backward_loop
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Memory, Needs, Work
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import fetch
from pallas_kernels.recurrence.redo.launch import Redo, launch_redo
from pallas_kernels.recurrence.redo.tape import decode_words
from pallas_kernels.recurrence.redo.team import MESSAGE_ROWS, RedoTeam, message_row, product
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.recurrence.tape import in_slots
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step, Timeline


class _Inputs(NamedTuple):
    wanted: Ref
    w: Ref
    lengths: Ref | None


class Mended(NamedTuple):
    """Which sequences were redone, and dx with their rows."""

    sequences: Int[Array, "ensemble batch"]
    dx: Float[Array, "rows input"]


def redo_backward(
    layer: Layer,
    weights: Weights,
    inputs: Inputs,
    coded: Int[Array, "ensemble batch"],
    wanted: Int[Array, "ensemble batch"],
    out: Outputs,
    dx: Any,
    report: spin.Report | None,
) -> tuple[Outputs, Mended]:
    """Mends the outputs of a pass, for the sequences that are `wanted`. The forward pass redid the `coded` ones.

    `dx` is an array to mend too, or the shape of a new one.
    """
    layer, w, r = layer.for_redo, weights.w, weights.r
    lengths = inputs.lengths and inputs.lengths._replace(longest=None)
    needs = Needs(((r.reshape(-1, layer.hidden), coded), 0), (MESSAGE_ROWS, r.shape[2] + w.shape[2]), None)
    work = Work(bind(backward_loop, RedoBackward), layer, needs, inputs._replace(lengths=lengths))
    own = _Inputs(wanted, w.reshape(-1, w.shape[3]), lengths and lengths.each)
    flags: Any = jax.ShapeDtypeStruct(wanted.shape, jnp.int32)
    return launch_redo(work, _Backward, "lstm_backward_redo", report, own, (out, Mended(flags, dx)))


class RedoBackward(RedoTeam):
    """A `BackwardSchedule`. A message has a cotangent for each row of R, and then for each row of W."""

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._inputs, (self._r, self._coded) = inputs, memory.weights

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        coords, timeline, cell = self._coords, self._track.timeline, self._coords.layer.options.cell
        fetched = fetch(self._inputs.reads(self._track), coords.layer.steps - 1 - step)
        if coords.layer.options.stores_float16:
            (coded,) = ptx.load(self._coded, coords.member, timeline.sequence, when=timeline.exists)
            biases = in_slots(self._inputs.biases(self._track), cell.slots)
            fetched = fetched._replace(gates=decode_words(cell, fetched.gates, biases, coded != 0))
        sums = self._collect(step)
        yield self._inputs.decode([self._track], [fetched]), lambda: sums

    def _collect(self, step: Step) -> list[Sequence[Lanes]]:
        dz = _Message(self._messages, self._message_row(step), 0, self._track.timeline.exists & (step > 0))
        return [_times_weights(self._coords.layer, dz, self._r, self._coords.weight_set, self._column)]

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        """Gates that are apart get the scales of their own sizes, and their group's says that it counts for nothing."""
        layer, cell = self._coords.layer, self._coords.layer.options.cell
        for n, unit in enumerate(self._track.units()):
            values = [dz[0][2 * gate + n] for gate in (*cell.recurrent_gates, *cell.input_gates)]
            starts = range(0, self._messages.shape[1], layer.hidden)
            ptx.store(self._messages, self._message_row(step + 1), unit.unit, values, unit.real, starts)
        if not cell.gates_apart:
            return [scaling.scale_row(dz[0], layer.geometry.terms)]
        sizes = scaling.group_sizes(scaling.pair_sizes(dz[0]))
        scales = [scaling.scales(size)[0] for size in ptx.unpack(sizes, jnp.bfloat16)]
        terms = scaling.to_terms(dz[0], [each for scale in scales for each in (scale, scale)], layer.geometry.terms)
        return [Scaled(terms, splat(0, jnp.float32))]

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        return [self._collect(steps)]


class _Message(NamedTuple):
    """A sequence's cotangents, from a `first` column on."""

    matrix: Ref
    row: Lanes
    first: int
    exists: Lanes


def _times_weights(layer: Layer, dz: _Message, weights: Ref, weight_set: Any, column: Lanes) -> Sequence[Lanes]:
    """The sums for the thread's two columns. It reads the weights of another `column`."""
    rows, width = weights.shape[0] // (layer.ensemble * layer.directions), weights.shape[1]
    at_once = math.gcd(PIECE, rows)

    def load(matrix: Ref, row: Lanes, column: Lanes, stride: int, left: Lanes, read_only: bool) -> list[Lanes]:
        parts = ((range(n * stride, (n + at_once) * stride, stride), left > n) for n in range(0, PIECE, at_once))
        return [each for offsets, when in parts for each in ptx.load(matrix, row, column, offsets, 1, when, read_only)]

    def of_dz(start: Lanes) -> list[Lanes]:
        if layer.hidden % PIECE:
            return load(dz.matrix, dz.row, dz.first + start, 1, jnp.where(dz.exists, rows - start, 0), False)
        return load_piece(dz.matrix, dz.row, dz.first + start, dz.exists & (start < rows), read_only=False)

    def of_weights(start: Lanes) -> list[Lanes]:
        return load(weights, weight_set * rows + start, column, width, jnp.where(column < width, rows - start, 0), True)

    return product(rows, of_dz, [of_weights])[0]


class _Backward(Redo):
    """It makes dx from the messages, since W may bring out a cotangent that float16 would drop."""

    def choose(self, stalled: Lanes, shared: Ref) -> Lanes:
        self.place.store_flag(self.out.sequences, redo := stalled | self.place.load_flag(self.inputs.wanted))
        return redo

    def between_turns(self, chosen: Lanes, number: Step, messages: Ref) -> None:
        chunks = pl.cdiv(self.out.dx.shape[1], self.layer.geometry.units)
        self.place.share_out(chunks, functools.partial(self._add_step, chosen, number, messages))

    def _add_step(self, chosen: Lanes, number: Step, messages: Ref, chunk: Any) -> None:
        """dz W for one block's worth of features. An element of dx has the same thread at all steps."""
        place, layer, dx, (_, w, lengths) = self.place, self.layer, self.out.dx, self.inputs
        in_tile, pair = divide(place.lane, 4)
        sequence, own = place.part * BATCH_TILE + in_tile, (chosen >> in_tile) & 1 != 0
        first = chunk * layer.geometry.units + place.warp * GROUP
        columns = [first + 2 * pair + n for n in range(2)]
        length = layer.steps if lengths is None else ptx.load(lengths, place.member, sequence, when=own)[0]

        def clear(time: Step, _: None) -> None:
            row, zero = layer.row(place.member, sequence, time), splat(0, jnp.float32)
            for column in columns:
                ptx.store_floats(dx, row, column, [zero], own & (column < dx.shape[1]))

        def add(direction: Any, _: None) -> None:
            timeline, step = Timeline(layer, place.member, direction, sequence, length, own), layer.steps - 1 - number
            row, live = timeline.row(step), timeline.live(step)
            start = len(layer.options.cell.recurrent_gates) * layer.hidden
            dz = _Message(messages, message_row(place.team(direction), number + 1, in_tile), start, live)
            sums = _times_weights(layer, dz, w, place.member * layer.directions + direction, first + in_tile)
            for column, total in zip(columns, sums, strict=True):
                when = live & (column < dx.shape[1])
                words = ptx.load(dx, row, column, when=when, read_only=False)
                before = words if dx.dtype == jnp.float32 else ptx.unpack(words, dx.dtype)
                ptx.store_floats(dx, row, column, [before[0] + total], when)

        lax.fori_loop(jnp.int32(0), jnp.where(number == 0, jnp.int32(layer.steps), 0), clear, None)
        lax.fori_loop(jnp.int32(0), jnp.int32(layer.directions), add, None)
