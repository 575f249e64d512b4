"""Hopper's product for a bulk block. With `mma` every warp reads all the weights, which is what bounds its step."""

from collections.abc import Callable, Sequence
from itertools import batched, chain
from typing import Any

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import WARP, WARPGROUP, Ref
from pallas_kernels.recurrence.bulk.product import PIECE, BlockProduct, Fragment, Items, Sums
from pallas_kernels.recurrence.coordinates import Coordinates

_TURNS = 1  # the first of two named barriers, at each of which one warpgroup waits for the other


class WgmmaProduct(BlockProduct):
    """The two warpgroups take turns, so that one multiplies while the other runs the cell and waits for its team."""

    piece_offsets = tuple(range(0, PIECE, WARP))

    def __init__(self, coords: Coordinates, matrix: Ref, held: Ref, accumulators: int) -> None:
        super().__init__(coords, matrix, held, accumulators)
        ptx.show_to_wgmma()
        ptx.sync_block()
        self._warpgroup = divide(coords.thread, WARPGROUP)[0]
        ptx.arrive_named(_TURNS, 2 * WARPGROUP, self._warpgroup == 1)

    def sum[Item, Result](self, items: Items[Item], ahead: int, then: Callable[[], Result]) -> tuple[Sums, Result]:
        """Unrolled, and with each load kept in its place.

        Across a branch the assembler waits for all the loads on their way whenever it needs one, and left to itself
        it starts each just one item early.
        """
        count, sums, loaded = self._geometry.hidden // items.units, self._zeros, []
        ahead = min(ahead, count)
        ptx.converge_warpgroup()
        for n in range(ahead):
            loaded.append(items.load(False, 0, n))
            ptx.sync_warp()
        ptx.sync_named(_TURNS + self._warpgroup, 2 * WARPGROUP)
        for n in range(count):
            if n == count - 1:
                ptx.arrive_named(_TURNS + 1 - self._warpgroup, 2 * WARPGROUP)
            sums = items.add(0, n, loaded[n], sums)
            if n + ahead < count:
                loaded.append(items.load(False, 0, n + ahead))
            elif n == count - ahead + ahead // 2:
                result = then()
            ptx.sync_warp()
        return sums, result

    def close(self) -> None:
        """Takes the turn that the second warpgroup gave last."""
        ptx.sync_named(_TURNS, 2 * WARPGROUP, self._warpgroup == 0)

    def multiply(self, first: Any, fragment: int, operands: Sequence[Fragment], sums: Sums) -> Sums:
        words = self._pieces * PIECE
        left = [half for each in operands for half in batched(each.left, 4)]
        offsets = [(fragment + n) * words + half for n in range(len(operands)) for half in (0, PIECE // 2)]
        return list(batched(ptx.wgmma(left, self._held, first * words, offsets, list(chain(*sums))), 4))
