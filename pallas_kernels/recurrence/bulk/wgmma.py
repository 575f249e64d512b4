"""Hopper's product for a bulk block. With `mma` every warp reads all the weights, which is what bounds its step."""

import abc
from collections.abc import Callable, Sequence
from itertools import batched, chain
from typing import Any

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import WARP, WARPGROUP, Ref
from pallas_kernels.recurrence.bulk.product import PIECE, BlockProduct, Fragment, Items, Shared, Sums
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.timeline import Step

_TURNS = 1  # the first of two named barriers, at each of which one warpgroup waits for the other


class WgmmaProduct(BlockProduct, abc.ABC):
    piece_offsets = tuple(range(0, PIECE, WARP))

    def __init__(self, coords: Coordinates, matrix: Ref, shared: Shared, accumulators: int) -> None:
        super().__init__(coords, matrix, shared, accumulators)
        ptx.show_to_wgmma()
        ptx.sync_block()

    def _order(self, count: int) -> Sequence[int]:
        """That in which a sum takes so many items."""
        return range(count)

    @abc.abstractmethod
    def _before(self, item: int, count: int) -> None:
        """What an item's product has to wait for."""

    def _weights(self, word: int) -> tuple[Ref, int]:
        """Where shared memory has a word of the block's weights."""
        return self._held, word

    def sum[Item, Result](self, items: Items[Item], ahead: int, then: Callable[[], Result]) -> tuple[Sums, Result]:
        """Unrolled, and with each load kept in its place.

        Across a branch the assembler waits for all the loads on their way whenever it needs one, and left to itself
        it starts each just one item early.
        """
        count, sums, loaded = self._geometry.hidden // items.units, self._zeros, []
        order, ahead = self._order(count), min(ahead, count)
        ptx.converge_warpgroup()
        for item in order[:ahead]:
            loaded.append(items.load(False, 0, item))
            ptx.sync_warp()
        for n, item in enumerate(order):
            self._before(item, count)
            sums = items.add(0, item, loaded[n], sums)
            if n + ahead < count:
                loaded.append(items.load(False, 0, order[n + ahead]))
            elif n == count - ahead + ahead // 2:
                result = then()
            ptx.sync_warp()
        return sums, result

    def multiply(self, first: Any, fragment: int, operands: Sequence[Fragment], sums: Sums) -> Sums:
        words = self._pieces * PIECE
        shared, start = self._weights(fragment * words)
        left = [half for each in operands for half in batched(each.left, 4)]
        offsets = [start + n * words + half for n in range(len(operands)) for half in (0, PIECE // 2)]
        return list(batched(ptx.wgmma(left, shared, first * words, offsets, list(chain(*sums))), 4))


class AlternatingProduct(WgmmaProduct):
    """The two warpgroups take turns, so that one multiplies while the other runs the cell and waits for its team."""

    def begin(self, sums: Step) -> None:
        self._warpgroup = divide(self._coords.thread, WARPGROUP)[0]
        ptx.arrive_named(_TURNS, 2 * WARPGROUP, self._warpgroup == 1)

    def _before(self, item: int, count: int) -> None:
        if item == 0:
            ptx.sync_named(_TURNS + self._warpgroup, 2 * WARPGROUP)
        if item == count - 1:
            ptx.arrive_named(_TURNS + 1 - self._warpgroup, 2 * WARPGROUP)

    def close(self) -> None:
        """Takes the turn that the second warpgroup gave last."""
        ptx.sync_named(_TURNS, 2 * WARPGROUP, self._warpgroup == 0)
