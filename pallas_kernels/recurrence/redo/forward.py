"""The forward pass of a redo. It projects the input itself, and gives each step's h a scale of its own."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx
from pallas_kernels.handover import Handover, Neighbours
from pallas_kernels.indexing import divide_up
from pallas_kernels.kernel import AnyRows, bind
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul.operands import convert_row, load_piece
from pallas_kernels.matmul.projection import Projected
from pallas_kernels.ptx import WARP, Lanes, Ref, splat
from pallas_kernels.recurrence import check, saturation, spin
from pallas_kernels.recurrence.constants import Constants
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.forward import Inputs, Outputs, forward_loop
from pallas_kernels.recurrence.launch import Memory, Needs, Work
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import StepValues, fetch
from pallas_kernels.recurrence.redo.launch import Redo, launch_redo
from pallas_kernels.recurrence.redo.tape import RedoTape
from pallas_kernels.recurrence.redo.team import MESSAGE_ROWS, RedoTeam, message_row, product
from pallas_kernels.recurrence.schedule import Arrival
from pallas_kernels.recurrence.tape import Tape
from pallas_kernels.timeline import Step, Timeline


class Redone(NamedTuple):
    """Which sequences were redone, and the inverse scales of their saved h. The rest of a `Handover`."""

    sequences: Int[Array, "ensemble batch"]
    h_inv_scale: Float[Array, "rows directions"] | None
    y_inv_scale: Float[Array, "rows 1"] | None
    y: Float[Array, "rows output"] | None = None


class _StepInputs(NamedTuple):
    """x as the caller gave it, or as the layer below handed it over."""

    x: Ref | Handover
    w: Ref
    values: StepValues


class _Inputs(NamedTuple):
    evidence: check.Evidence
    gates: saturation.Gates | None
    lengths: Ref | None
    resets: Ref | None


class _Outputs(NamedTuple):
    """`h` and `y` are the float16 operands that the turns leave to be converted."""

    redone: Any
    h_sizes: Ref | None
    h: Sequence[Ref]
    y: Ref | None


@functools.partial(jax.jit, static_argnames="layer")
def redo_forward(
    layer: Layer,
    arguments: Arguments,
    neighbours: Neighbours,
    evidence: check.Evidence,
    out: Outputs,
    report: spin.Report | None,
    halved: Projected | None = None,
) -> tuple[Outputs, Redone]:
    """Mends the outputs of a pass. Without `h_sizes`, that was a single step, and its h is its own evidence.

    `halved` is the pass's projection, if its gates were float16.
    """
    layer, values = layer.for_redo, StepValues.of(layer, arguments)
    x, w = jax.tree.map(
        lambda each: each.reshape(-1, each.shape[3]), (neighbours.handed or arguments.x, arguments.weights.w)
    )
    per_step, hands_over = _StepInputs(x, w, values), neighbours.next_w is not None
    lengths = None if arguments.lengths is None else Lengths(arguments.lengths, None)
    carry = arguments.carry and [state.reshape(-1, layer.hidden) for state in arguments.carry]
    inputs = Inputs(per_step, lengths, carry, Constants.of(arguments), None)
    body = bind(forward_loop, RedoForward, False)
    work = Work(body, layer, RedoForward.needs(layer, arguments.weights.r, 0), inputs)

    h_inv_scale: Any = layer.per_step(1, jnp.float32)
    sequences: Any = jax.ShapeDtypeStruct((layer.ensemble, layer.batch), jnp.int32)
    y_inv_scale = h_inv_scale.update(shape=(h_inv_scale.shape[0], 1)) if hands_over else None
    redone = Redone(sequences, out.tape and h_inv_scale, y_inv_scale)
    own = _Outputs(redone, out.h_sizes, out.tape.h if out.tape else [], out.ys[0] if hands_over else None)
    ys = [layer.per_step(layer.hidden, jnp.float32)] if hands_over else out.ys
    turns = Outputs(ys, out.carry, out.tape and RedoTape(*out.tape[:2], h=[]), None)
    evidence, gates = evidence._replace(x=AnyRows(evidence.x)), _gates(layer, inputs.constants, out.tape, halved)
    own_inputs = _Inputs(evidence, gates, arguments.lengths, AnyRows(values.resets and values.resets.matrix))
    turns, own = launch_redo(work, _Forward, "lstm_forward_redo", report, own_inputs, (turns, own))
    tape = turns.tape and Tape(*turns.tape[:2], own.h)
    return Outputs([own.y] if hands_over else turns.ys, turns.carry, tape, None), own.redone._replace(
        y=turns.ys[0] if hands_over else None
    )


def _gates(layer: Layer, constants: Constants, tape: Tape | None, halved: Projected | None) -> saturation.Gates | None:
    """Those that may be saturated, if any. A tape's are among the kernel's results, so their values are left out."""
    options = layer.options
    if tape and not options.highest and (options.stores_float16 or options.cell.tanh_gates):
        return saturation.Gates(None, None, constants.biases)
    return saturation.Gates(AnyRows(halved.gates), AnyRows(halved.inv_scales), constants.biases) if halved else None


class RedoForward(RedoTeam):
    """A `ForwardSchedule`."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        return Needs((r.reshape(-1, layer.hidden), -1), (MESSAGE_ROWS, layer.hidden), None)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: _StepInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._inputs = inputs

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        (x, w, values), (row, live) = self._inputs, self._track.timeline.locate(step)
        words, cell = fetch(values.reads(self._track), step), self._coords.layer.options.cell
        projected = self._multiply(self._input(x, row, live), w, len(cell.input_gates))
        h = functools.partial(load_piece, self._messages, self._message_row(step), exists=live, read_only=False)
        sums = self._multiply(h, self._weights, len(cell.recurrent_gates))
        by_gate = [
            [each * gain for each in projected[block or 0]]
            for block, gain in zip(cell.input_blocks, cell.gains, strict=True)
        ]
        by_unit = zip(zip(*by_gate, strict=True), zip(*sums, strict=True), strict=True)
        yield [
            [
                Arrival(*each, [cell.gains[gate] for gate in cell.recurrent_gates], words.pick(0, n))
                for n, each in enumerate(by_unit)
            ]
        ]

    def _input(self, x: Ref | Handover, row: Lanes, live: Lanes) -> Callable[[Lanes], Sequence[Lanes]]:
        if not isinstance(x, Handover):
            return functools.partial(load_piece, x, row, exists=live)
        sequence = self._coords.member * self._coords.layer.batch + self._track.timeline.sequence
        (redone,), (inv_scale,) = ptx.load(x.redone, sequence, 0, when=live), ptx.load(x.inv_scale, row, 0, when=live)

        def load(start: Lanes) -> list[Lanes]:
            halves, exact = load_piece(x.term, row, start, live), load_piece(x.float32, row, start, redone != 0)
            return [
                jnp.where(redone != 0, *each) for each in zip(exact, (half * inv_scale for half in halves), strict=True)
            ]

        return load

    def _multiply(self, left: Callable[[Lanes], Sequence[Lanes]], matrix: Ref, blocks: int) -> list[Any]:
        """The sums with each of the `blocks` of a matrix of weights."""
        layer = self._coords.layer
        rows, exists = blocks * layer.hidden, self._column < layer.hidden
        starts = (self._coords.weight_set * rows + start + self._column for start in range(0, rows, layer.hidden))
        return product(
            matrix.shape[1], left, [functools.partial(load_piece, matrix, row, exists=exists) for row in starts]
        )

    def share(self, microbatch: int, step: Step, h: Sequence[Lanes]) -> None:
        for unit, value in zip(self._track.units(), h, strict=True):
            ptx.store(self._messages, self._message_row(step), unit.unit, [value], unit.real)

    def close(self, steps: Step) -> None:
        """Nothing is on its way."""


class _Forward(Redo):
    def choose(self, stalled: Lanes, shared: Ref) -> Lanes:
        place, layer, out = self.place, self.layer, self.out
        h_sizes = self.recurrence_out.carry[-1] if out.h_sizes is None else out.h_sizes
        sizes = check.measure(layer, self.inputs.evidence, h_sizes, place.member, place.sequence, shared)
        redo = check.must_redo(layer, sizes, saves=bool(out.h)) | stalled
        if gates := self.inputs.gates:
            if tape := self.recurrence_out.tape:
                gates = gates._replace(values=tape.gates)
            length = self._length(place.sequence < layer.batch)
            redo |= saturation.must_redo(layer, gates, place.member, place.sequence, length)
        if self.inputs.evidence.stale is not None:
            redo |= place.load_flag(self.inputs.evidence.stale)
        writes = (place.sequence < layer.batch) & (place.rank == 0)
        place.store_flag(out.redone.sequences, redo)

        def fill(number: Step, _: None) -> None:
            time = number * WARP + place.lane
            row, when = layer.row(place.member, place.sequence, time), writes & ~redo & (time < layer.steps)
            ptx.store(out.redone.y_inv_scale, row, 0, [inv_scale], when)

        if out.y is not None:
            inv_scale = jnp.where(ptx.largest(sizes.h) == 0, 0.0, splat(1 / layer.options.h_scale, jnp.float32))
            lax.fori_loop(jnp.int32(0), divide_up(layer.steps, WARP), fill, None)
        return redo

    def between_turns(self, chosen: Lanes, number: Step, messages: Ref) -> None:
        """Saves the h that step `number` starts from, or zeros if that follows a reset."""
        place, layer, resets = self.place, self.layer, self.inputs.resets
        own = (chosen >> place.warp) & 1 != 0

        def save(direction: Any) -> None:
            timeline = Timeline(layer, place.member, direction, place.sequence, self._length(own), own)
            row, live = timeline.row(number), timeline.live(number)
            read = live
            if resets is not None:
                at, flagged = timeline.locate_reset(number)
                read &= ptx.load(resets, at, 0, when=flagged)[0] == 0
            source, columns = message_row(place.team(direction), number, place.warp), range(layer.stored_hidden)
            where = {"stores": live, "start": direction * layer.stored_hidden, "read_only": False}
            inv_scale = convert_row(messages, source, read, self.out.h, row, place.lane, WARP, columns, **where)
            ptx.store(self.out.redone.h_inv_scale, row, direction, [inv_scale], live & (place.lane == 0))

        if self.out.h:
            place.share_out(layer.directions, save)

    def _length(self, when: Lanes) -> Lanes:
        """That of the warp's sequence, or zero."""
        if self.inputs.lengths is None:
            return jnp.where(when, jnp.int32(self.layer.steps), 0)
        return ptx.load(self.inputs.lengths, self.place.member, self.place.sequence, when=when)[0]

    def finish(self, chosen: Lanes) -> None:
        """Converts an output that is handed over."""
        place, own = self.place, (chosen >> self.place.warp) & 1 != 0

        def convert(time: Step) -> None:
            row, (y,) = self.layer.row(place.member, place.sequence, time), self.recurrence_out.ys
            inv_scale = convert_row(y, row, own, [self.out.y], row, place.lane, WARP, stores=own, read_only=False)
            ptx.store(self.out.redone.y_inv_scale, row, 0, [inv_scale], own & (place.lane == 0))

        if self.out.y is not None:
            place.share_out(self.layer.steps, convert)
