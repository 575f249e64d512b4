"""The backward pass of a redo, with the gradient of the input."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import BATCH_TILE, GROUP
from pallas_kernels.indexing import divide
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
from pallas_kernels.recurrence.redo.team import MESSAGE_ROWS, RedoTeam, product
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step


class _Inputs(NamedTuple):
    redone: Ref
    w: Ref


def redo_backward(
    layer: Layer,
    weights: Weights,
    inputs: Inputs,
    redone: Int[Array, "ensemble batch"],
    out: Outputs,
    dx: Float[Array, "rows input"],
    report: spin.Report | None,
) -> tuple[Outputs, Float[Array, "rows input"]]:
    """Mends the outputs of a pass, for the sequences that the forward pass redid."""
    layer, (w, r, _) = layer.for_redo, weights
    inputs = inputs._replace(lengths=inputs.lengths and inputs.lengths._replace(longest=None))
    work = Work(functools.partial(backward_loop, RedoBackward), layer, RedoBackward.needs(layer, r, 0), inputs)
    return launch_redo(
        work, _Backward, "lstm_backward_redo", report, _Inputs(redone, w.reshape(-1, w.shape[3])), (out, dx)
    )


class RedoBackward(RedoTeam):
    """A `BackwardSchedule`. A message has a cotangent for each row of R."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        return Needs((r.reshape(-1, layer.hidden), 0), (MESSAGE_ROWS, r.shape[2]), None)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._inputs = inputs

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        fetched = fetch([self._inputs.reads(self._track)], self._coords.layer.steps - 1 - step)
        sums = self._collect(step)
        yield self._inputs.decode([self._track], fetched), lambda: sums

    def _collect(self, step: Step) -> list[Sequence[Lanes]]:
        rows, hidden = self._messages.shape[1], self._coords.layer.hidden
        at_once, sent = min(PIECE, rows & -rows), self._track.timeline.exists & (step > 0)

        def column(start: Lanes) -> list[Lanes]:
            row, left = self._coords.weight_set * rows + start, jnp.where(self._column < hidden, rows - start, 0)
            parts = ((range(n * hidden, (n + at_once) * hidden, hidden), left > n) for n in range(0, PIECE, at_once))
            return [
                each for offsets, when in parts for each in ptx.load(self._weights, row, self._column, offsets, 1, when)
            ]

        dz = functools.partial(load_piece, self._messages, self._message_row(step), exists=sent, read_only=False)
        return product(rows, dz, [column])

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        layer = self._coords.layer
        for n, unit in enumerate(self._track.units()):
            values = [dz[0][2 * gate + n] for gate in layer.options.cell.recurrent_gates]
            starts = range(0, self._messages.shape[1], layer.hidden)
            ptx.store(self._messages, self._message_row(step + 1), unit.unit, values, unit.real, starts)
        return [scaling.scale_row(dz[0], layer.geometry.terms)]

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        return [self._collect(steps)]


class _Backward(Redo):
    def choose(self, stalled: Lanes, shared: Ref) -> Lanes:
        member, sequence = self.place.member, self.place.sequence
        return stalled | (ptx.load(self.inputs.redone, member, sequence, when=sequence < self.layer.batch)[0] != 0)

    def between_turns(self, chosen: Lanes, number: Step, messages: Ref) -> None:
        """The turns store all that they make."""

    def finish(self, chosen: Lanes) -> None:
        chunks = pl.cdiv(self.out.shape[1], self.layer.geometry.units)
        self.place.share_out(self.layer.steps * chunks, lambda n: self._input_gradient(chosen, *divide(n, chunks)))

    def _input_gradient(self, chosen: Lanes, time: Step, chunk: Any) -> None:
        """dz W for one step and one block's worth of features."""
        place, layer, cell, dz, w = (
            self.place,
            self.layer,
            self.layer.options.cell,
            self.recurrence_out.dz,
            self.inputs.w,
        )
        (in_tile, pair), k, width = divide(place.lane, 4), dz.terms[0].shape[1], w.shape[1]
        sequence, own = place.part * BATCH_TILE + in_tile, (chosen >> in_tile) & 1 != 0
        row, first = layer.row(place.member, sequence, time), chunk * layer.geometry.units + place.warp * GROUP

        def cotangents(start: Lanes) -> list[Lanes]:
            group = divide(place.member * k + start, cell.slots * GROUP)[0]
            (word,) = ptx.load(dz.inv_scales, group * layer.steps + time, sequence, [0], 1, own & (start < k), False)
            terms = zip(*(load_piece(term, row, start, own, read_only=False) for term in dz.terms), strict=True)
            return [sum(each[1:], each[0]) * lax.bitcast_convert_type(word << 16, jnp.float32) for each in terms]

        def weights(start: Lanes) -> list[Lanes]:
            direction, unit = divide(divide(start, cell.slots)[0], layer.stored_hidden)
            rows = w.shape[0] // (layer.ensemble * layer.directions)
            top = (place.member * layer.directions + direction) * rows + unit
            left = jnp.where((start < k) & (first + in_tile < width), layer.hidden - unit, 0)

            def load(element: int) -> Lanes:
                pairs, slot = divmod(element // 2, cell.slots)
                n, block = 2 * pairs + element % 2, cell.input_blocks[slot]
                if block is None:
                    return splat(0, jnp.float32)
                return ptx.load(w, top, first + in_tile, [(block * layer.hidden + n) * width], when=left > n)[0]

            return list(map(load, range(PIECE)))

        for n, total in enumerate(product(k, cotangents, [weights])[0]):
            column = first + 2 * pair + n
            ptx.store_floats(self.out, row, column, [total], own & (column < width))
