"""What both passes of a redo share: its tracks, its messages, and its product with the weights as they were given."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, FRAGMENT, GROUP
from pallas_kernels.matmul.operands import PIECE
from pallas_kernels.ptx import Lanes, splat
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline, Track
from pallas_kernels.timeline import Step

MESSAGE_ROWS = 2 * BATCH_TILE  # a team's: two for each sequence, which steps alternate
_RIGHT_PIECES = 6  # on their way at once


class RedoTeam:
    """A thread has two units of one sequence. In a product, it reads the weights of the unit that is its `column`."""

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None) -> None:
        self._coords, self._weights, self._messages = coords, memory.weights, memory.workspace
        self.microbatches = self.tracks(coords, lengths)
        ((self._track,),) = self.microbatches
        self._column = self._track.unit.base - 2 * coords.pair + coords.row

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> list[list[Track]]:
        unit = coords.block * coords.layer.geometry.units + coords.warp * GROUP + 2 * coords.pair
        return [[Track(ThreadTimeline(coords, lengths, coords.row), ptx.Offset(unit, 0), 2)]]

    def carry_through(self, loop: Loop) -> Loop:
        return loop

    def _message_row(self, step: Step) -> Lanes:
        return message_row(self._coords.team, step, self._coords.row)


def message_row(team: Any, step: Step, in_team: Lanes) -> Lanes:
    return team * MESSAGE_ROWS + (step & 1) * BATCH_TILE + in_team


def product(
    k: int, left: Callable[[Lanes], Sequence[Lanes]], rights: Sequence[Callable[[Lanes], Sequence[Lanes]]]
) -> list[Sequence[Lanes]]:
    """For each right operand, the sums of the thread's row with two columns.

    An operand gives a piece of the thread's row or column from where it is told, with zeros past the `k` elements.
    """
    pieces = min(pl.cdiv(_RIGHT_PIECES, len(rights) + 1), pl.cdiv(k, FRAGMENT))
    first = (ptx.thread_index() & 3) * PIECE

    def add(number: Step, totals: Sequence[Sequence[Lanes]]) -> list[Sequence[Lanes]]:
        starts = [first + (number * pieces + n) * FRAGMENT for n in range(pieces)]
        row, *columns = ([value for start in starts for value in load(start)] for load in (left, *rights))
        return [tuple(map(jnp.add, *each)) for each in zip(totals, ptx.float32_mma(row, columns), strict=True)]

    zeros: list[Sequence[Lanes]] = [(splat(0, jnp.float32),) * 2] * len(rights)
    return lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(k, pieces * FRAGMENT)), add, zeros)
