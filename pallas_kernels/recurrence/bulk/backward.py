"""The backward schedule with the weights in shared memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import BulkGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, Lanes, splat
from pallas_kernels.recurrence.bulk import team
from pallas_kernels.recurrence.bulk.layout import BackwardColumns
from pallas_kernels.recurrence.bulk.product import AHEAD, PIECE, Fragment, Sums
from pallas_kernels.recurrence.bulk.team import LINE, BulkTeam
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import fetch
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step

type Sent = tuple[Sequence[Fragment], Sequence[Lanes]]
"""A sender's cotangents, and their inverse scales in the thread's two sequences."""


class BulkBackward(BulkTeam):
    """A `BackwardSchedule`. Each warp sends its cotangents in whole fragments, and a scale for each sequence."""

    @staticmethod
    def term_words(layer: Layer) -> int:
        assert isinstance(layer.geometry, BulkGeometry)
        return layer.geometry.senders * layer.geometry.sender_fragments(layer.options.cell.slots) * 2 * PIECE

    @classmethod
    def buffer_words(cls, layer: Layer) -> int:
        assert isinstance(layer.geometry, BulkGeometry)
        return super().buffer_words(layer) + LINE * layer.geometry.senders

    @classmethod
    def needs(cls, layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        assert isinstance(layer.geometry, BulkGeometry) and not layer.geometry.wgmma
        return team.needs(layer, r, BackwardColumns(layer, 1, layer.geometry.own_groups), 2 * cls.buffer_words(layer))

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths, self._cuts)
        self._reads = list(map(inputs.reads, self.microbatches[0]))
        self._decode, self._fragments = inputs.decode, self._geometry.sender_fragments(coords.layer.options.cell.slots)
        # As the sums leave registers. A sliced warp has those of every group, for each sender anew.
        groups, sliced = self._geometry.groups, self._geometry.slices > 1
        self._ahead = 16 // groups if sliced else AHEAD // groups - 1
        if lengths is not None:
            self._ahead = min(self._ahead, 14 // groups if sliced else 9)
        if sliced:  # in a sum too short for a loop, the assembler would start all loads at once
            self._ahead = min(self._ahead, max(1, self._geometry.senders // self._geometry.slices // 3))

    def carry_through(self, loop: Loop) -> Loop:
        self._product.begin(self._steps + 1)
        self._signal()  # the buffers start as zeros, which are what step 0 receives
        return loop

    def _scales(self, step: Step) -> Lanes:
        """The column of the first sender's inverse scales for the thread's two sequences."""
        return self._buffer(step) + self._geometry.terms * self._term_words + 2 * self._coords.row

    def _load_scales(self, column: Lanes, sender: int = 0) -> list[Lanes]:
        return [lax.bitcast_convert_type(word, jnp.float32) for word in self._load(column, [sender * LINE], 2)]

    def _load_sent(self, step: Step, streamed: bool, first: Any, sender: int) -> Sent:
        """From the sender that is `sender` after the `first` of the block's cut."""
        fragments = self._load_fragments(step, streamed, first, sender, self._fragments)
        return fragments, self._load_scales(self._scales(step) + (self._first_item + first) * LINE, sender)

    def _collect[Result](self, step: Step, then: Callable[[], Result]) -> tuple[list[Sequence[Lanes]], Result]:
        """Each track's cotangents of h, and what `then` returns, which is called while they are on their way."""

        def add(first: Any, sender: int, sent: Sent, totals: Sums) -> Sums:
            sums = self._multiply(first, sender, sent[0], ())
            inv_scales = [each * (1 / scaling.HEADROOM) for each in sent[1] for _ in range(2)]
            return [
                tuple(total + value * inv_scale for total, value, inv_scale in zip(*each, inv_scales, strict=True))
                for each in zip(totals, sums, strict=True)
            ]

        self._await(step)
        totals, result = self._sum(partial(self._load_sent, step), add, self._fragments, self._ahead, then)
        unscaled = (
            [total * inv_scale for total, inv_scale in zip(accumulator, 2 * [*inv_scales], strict=True)]
            for accumulator, inv_scales in zip(self._combine(totals), self._inv_scales(), strict=True)
        )
        return list(batched(chain.from_iterable(unscaled), 2)), result

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        self._prefetch(self._reads, self._steps - 1 - step)
        sums, fetched = self._collect(step, then=lambda: fetch(self._reads, self._steps - 1 - step))
        yield self._decode(self.microbatches[0], fetched), lambda: sums

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        coords, workspace, groups = self._coords, self._workspace, self._geometry.own_groups
        slots = coords.layer.options.cell.slots
        spare = [splat(0, jnp.float32)] * (2 * (VECTOR * self._fragments - groups * slots))
        rows = ([*chain.from_iterable(dz[n::2]), *spare] for n in range(2))
        top, bottom = (scaling.scale_row(row, self._geometry.terms) for row in rows)
        column = self._buffer(step + 1) + self._sender * (2 * self._fragments * PIECE) + coords.lane * VECTOR
        for term, halves in enumerate(zip(top.terms, bottom.terms, strict=True)):
            words, start = list(chain.from_iterable(zip(*halves, strict=True))), term * self._term_words
            ptx.store(
                workspace,
                self._row,
                column,
                words,
                self._sends,
                range(start, start + 2 * self._fragments * PIECE, PIECE),
            )
        column = self._scales(step + 1) + self._sender * LINE
        ptx.store(workspace, self._row, column, [top.inv_scale, bottom.inv_scale], self._if_sending(coords.pair == 0))
        self._signal()
        starts = range(0, slots * groups, slots)
        return [Scaled([t[n : n + slots] for t in row.terms], row.inv_scale) for n in starts for row in (top, bottom)]

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        sums, _ = self._collect(steps, then=lambda: None)
        self._product.close()
        return [sums]
