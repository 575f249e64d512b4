"""The backward schedule of a warp-specialized team. The multiplier posts its cut's sums to the blocks that own them.

One inbox is enough: a block posts again only when it has every block's next message, which follows the read.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from typing import Any

import jax.numpy as jnp

from pallas_kernels import ptx, scaling
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, splat
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import fetch, prefetch_groups
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.recurrence.specialized.columns import BackwardRows
from pallas_kernels.recurrence.specialized.multiplier import has_rows, message_column, workspace_row
from pallas_kernels.recurrence.specialized.sizes import PIECE, Sizes
from pallas_kernels.recurrence.specialized.team import SpecializedTeam
from pallas_kernels.recurrence.spin import SpinBudget
from pallas_kernels.scaling import HEADROOM, Scaled
from pallas_kernels.timeline import Step


class SpecializedBackward(SpecializedTeam):
    """A `BackwardSchedule`. An inbox goes by cut, by pair of groups and by batch tile."""

    _backward = True

    @staticmethod
    def _rows(sizes: Sizes, layer: Layer) -> BackwardRows:
        return BackwardRows(layer, sizes.cuts, sizes.geometry.groups)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: BackwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._reads, self._decode = [list(map(inputs.reads, each)) for each in self.microbatches], inputs.decode

    def carry_through(self, loop: Loop) -> Loop:
        loop = super().carry_through(loop)
        self._budget = SpinBudget(self._coords, self._memory.workspace, self._memory.shared.spin_budgets)
        for microbatch in range(len(self.microbatches)):  # the buffers start as zeros, which are what step 0 receives
            self._signal(microbatch)
        return loop

    def _inbox(self, block: Any) -> Any:
        return (
            message_column(self._sizes, jnp.int32(0), 2 * self._sizes.geometry.blocks) + block * self._sizes.sums_words
        )

    def _deliver(self, turn: Step, word: Lanes, sums: Sequence[Lanes]) -> None:
        coords, sizes, geometry = self._coords.again(), self._sizes, self._sizes.geometry
        (step, microbatch), (cut, pool) = divide(turn, geometry.microbatches), divide(coords.block, sizes.messages)
        row, pairs = workspace_row(coords, sizes, microbatch), geometry.groups // 2
        owner, pair = divide(coords.warp & 3, pairs)
        column = self._inbox(owner * sizes.messages + pool) + (cut * pairs + pair) * (geometry.tiles * PIECE) + word
        for tile, words in enumerate(batched(sums, 4)):
            place = self._memory.workspace, row, ptx.Offset(column, tile * PIECE)
            ptx.post(*place, words, _tag(step), has_rows(coords, sizes))

    def _collect(self, microbatch: int, step: Step) -> list[Sequence[Lanes]]:
        """It waits for its own block's sums first, so that it seldom has to read twice."""
        sizes, column = self._sizes, self._inbox(self._coords.block) + self._word
        self._await_sums()
        self._release_sums()
        offsets = [
            start + half
            for start in range(0, sizes.sums_words, sizes.geometry.tiles * PIECE)
            for half in (0, PIECE // 2)
        ]
        place = self._memory.workspace, self._row(microbatch), column
        words, missing = ptx.poll(*place, offsets, 1, _tag(step), self._budget.tries(), jnp.float32)
        self._budget.give_up_if(missing)
        totals = map(total, zip(*batched(words, 2 * sizes.geometry.groups), strict=True))
        return [pair for four in batched(totals, 4) for pair in (four[::2], four[1::2])]

    def arrivals(self, step: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        for microbatch, (tracks, reads) in enumerate(zip(self.microbatches, self._reads, strict=True)):
            fetched = fetch(reads, self._steps - 1 - step)
            prefetch_groups(reads[:1], self._steps - 2 - step, self._coords.pair, len(reads))
            sums = self._collect(microbatch, step)
            yield self._decode(tracks, fetched), partial(list, sums)

    def share(self, microbatch: int, step: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[Scaled]:
        (words,), inv_scale = scaling.scale_row(list(chain(*dz)), 1)
        self._send(microbatch, step + 1, words, inv_scale * (1 / HEADROOM))
        return [Scaled([own], inv_scale) for own in batched(words, self._sizes.cuts)]

    def close(self, steps: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        return [self._collect(microbatch, steps) for microbatch in range(len(self.microbatches))]


def _tag(step: Step) -> Lanes:
    return splat(1, jnp.int32) * ((step + 1) & 1)
