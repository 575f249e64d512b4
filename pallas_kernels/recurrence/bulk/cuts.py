"""The backward schedule of a bulk team whose blocks cut the contraction between them.

A block that multiplies every gate's cotangent for its own units reads four times what a forward step does. Here four
blocks pool their units. Each takes the cotangents of a quarter of the senders, and posts the sums to their owners.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import CUTS, BulkGeometry
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, Lanes, splat
from pallas_kernels.recurrence.bulk import team
from pallas_kernels.recurrence.bulk.backward import BulkBackward, Sent
from pallas_kernels.recurrence.bulk.layout import BackwardColumns
from pallas_kernels.recurrence.bulk.product import PIECE, Sums
from pallas_kernels.recurrence.bulk.team import LINE
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Memory, Needs
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.timeline import Step

_AHEAD = 10  # fragments on their way at once, beside their scales


class CutBackward(BulkBackward):
    """A `BackwardSchedule`. After the buffers, each sender has an inbox for its three peers' sums.

    One inbox is enough: a peer posts again only after the next wait, for which its owner must have read it.
    """

    _cuts = CUTS

    @classmethod
    def needs(cls, layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        geometry = layer.geometry
        assert isinstance(geometry, BulkGeometry)
        words = 2 * cls.buffer_words(layer) + geometry.senders * _inbox_words(geometry)
        return team.needs(layer, r, BackwardColumns(layer, CUTS, geometry.own_groups), words)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths, inputs)
        geometry, self._cut = self._geometry, divide(coords.block, CUTS)[1]
        self._senders = geometry.senders // CUTS
        self._first_item = self._cut * self._senders
        most, fragments = _AHEAD if lengths is None else _AHEAD - 2, 14  # as registers are left
        if coords.layer.options.cell_registers(backward=True):
            fragments = 8 if lengths is None or geometry.wgmma else 5
        self._ahead = min(most, fragments if geometry.wgmma else fragments // geometry.groups) // geometry.own_groups

    def _collect[Result](self, step: Step, then: Callable[[], Result]) -> tuple[list[Sequence[Lanes]], Result]:
        def add(first: Any, sender: int, sent: Sent, sums: Sums) -> Sums:
            factors = [own * scaling.invert(top) for own, top in zip(sent[1], largest(), strict=True)]
            fragments = [each._replace(left=ptx.scale_packed(each.left, factors)) for each in sent[0]]
            return self._multiply(first, sender, fragments, sums)

        self._await(step)
        largest = self._start_largest(step)
        if not self._geometry.wgmma:  # its sum has loops, inside which the maximum would be taken again and again
            largest()
        sums, result = self._sum(partial(self._load_sent, step), add, self._fragments, self._ahead, then)
        unscaled = [
            [value * inv_scales[n % 2] * largest()[n // 2] for n, value in enumerate(accumulator)]
            for accumulator, inv_scales in zip(self._combine(sums), self._inv_scales(), strict=True)
        ]
        return list(batched(self._exchange(step, unscaled), 2)), result

    def _start_largest(self, step: Step) -> Callable[[], list[Lanes]]:
        """The largest inverse scale of the cut in the thread's two sequences, to which all senders' are brought."""
        senders = (jnp.minimum(first + self._coords.pair, self._senders - 1) for first in range(0, self._senders, 4))
        shares = [self._load_scales(self._scales(step) + (self._first_item + each) * LINE) for each in senders]
        return cache(lambda: [scaling.largest_among(ptx.largest(each), 4) for each in zip(*shares, strict=True)])

    def _exchange(self, step: Step, sums: Sums) -> list[Lanes]:
        """From the cut's sums for each group and owner, the totals of the warp's own groups."""
        geometry, inbox, tag = self._geometry, _inbox_words(self._geometry), splat(1, jnp.int32) * ((step + 1) & 1)
        home = LINE + 2 * self.buffer_words(self._coords.layer) + self._sender * inbox + self._coords.lane * VECTOR
        part, cut = geometry.own_groups * PIECE, splat(1, jnp.int32) * self._cut
        own = [value for accumulator in sums[::CUTS] for value in accumulator]
        for owner in range(CUTS):
            column = home + (owner - cut) * (geometry.block_senders * inbox) + ((cut ^ owner) - 1) * part
            posts = self._if_sending(cut != owner)
            for group, accumulator in enumerate(sums[owner::CUTS]):
                ptx.post(self._workspace, self._row, ptx.Offset(column, group * PIECE), accumulator, tag, posts)
            values = (value for accumulator in sums[owner::CUTS] for value in accumulator)
            own = [jnp.where(cut == owner, *pair) for pair in zip(values, own, strict=True)]

        def poll(offsets: range, pairs: int) -> list[Lanes]:
            tries = self._budget.tries()
            words, missing = ptx.poll(self._workspace, self._row, home, offsets, pairs, tag, tries, jnp.float32)
            self._budget.give_up_if(missing)
            return words

        if geometry.own_groups > 1:  # waits for each peer's last sums, so that the whole inbox is mostly read once
            poll(range(part - PIECE, inbox, part), 1)
        words = poll(range(0, inbox, PIECE), 2)
        return [reduce(operator.add, each) for each in zip(own, *batched(words, len(own)), strict=True)]


def _inbox_words(geometry: BulkGeometry) -> int:
    return (CUTS - 1) * geometry.own_groups * PIECE
