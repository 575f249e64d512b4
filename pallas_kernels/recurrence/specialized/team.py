"""What both passes share: the roles, the tracks, and the hand-off of the sums."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.geometry import BATCH_TILE, GROUP, SpecializedGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, WARPGROUP, Lanes, splat
from pallas_kernels.recurrence.bulk.layout import Columns, copy_to_shared, lay_out
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import Lengths, ThreadTimeline, Track, team_steps
from pallas_kernels.recurrence.specialized.multiplier import (
    Shared,
    message_column,
    multiply,
    produce,
    workspace_row,
)
from pallas_kernels.recurrence.specialized.sizes import (
    COUNTERS,
    FEWEST_REGISTERS,
    LINE,
    MULTIPLIER,
    PIECE,
    PRODUCER,
    Sizes,
)
from pallas_kernels.timeline import Step

# Named barriers: the last sums are taken, and a warpgroup's sums are ready. The multiplier meets one warpgroup at each.
_TAKEN, _READY, _MEETING = 1, 2, 2 * WARPGROUP
_FIRST_REGISTERS = 128  # those of every thread at the launch


class SpecializedTeam(abc.ABC):
    """A warp runs the cell for all of the block's units in one batch tile. Those that have no tile run a copy."""

    _backward: ClassVar[bool]

    @staticmethod
    @abc.abstractmethod
    def _rows(sizes: Sizes, layer: Layer) -> Columns:
        """Those of a block's weights."""

    @abc.abstractmethod
    def _deliver(self, turn: Step, word: Lanes, sums: Sequence[Lanes]) -> None:
        """For the multiplier. `word` is the thread's place in a piece of sums."""

    @classmethod
    def _sizes_of(cls, layer: Layer) -> Sizes:
        assert isinstance(layer.geometry, SpecializedGeometry)
        return Sizes(layer.geometry, layer.options, cls._backward)

    @classmethod
    def needs(cls, layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs[Shared]:
        """Going backward, a row of the workspace ends with each block's inbox of sums."""
        sizes, blocks = cls._sizes_of(layer), layer.geometry.blocks
        weights = lay_out(r, cls._rows(sizes, layer), sizes.shared_fragments, tuple(range(0, PIECE, LINE)))
        words = COUNTERS + blocks * (2 * sizes.message_words + cls._backward * sizes.sums_words)
        ring = sizes.stages * sizes.stage_messages * sizes.message_words
        sums = None if cls._backward else sizes.sums_words
        shared = Shared(sizes.weight_words, ring, 4 * sizes.stages, sums, layer.geometry.threads)
        return Needs(weights, (sizes.geometry.microbatches, words), shared)

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> list[list[Track]]:
        geometry = coords.layer.geometry
        assert isinstance(geometry, SpecializedGeometry)
        unit = coords.block * geometry.units + 2 * coords.pair
        stores = geometry.tiles == 4 or coords.warp & 3 < geometry.tiles
        tiles = (_microbatch(coords, n) * geometry.tiles + _tile(coords) for n in range(geometry.own_microbatches))
        timelines = (ThreadTimeline(coords, lengths, tile * BATCH_TILE + coords.row) for tile in tiles)
        return [
            [Track(each, ptx.Offset(unit, n), 2, stores) for n in range(0, geometry.units, GROUP)] for each in timelines
        ]

    def __init__(self, coords: Coordinates, memory: Memory[Shared], lengths: Lengths | None) -> None:
        self._coords, self._memory, self._sizes = coords, memory, self._sizes_of(coords.layer)
        self.microbatches, self._steps = self.tracks(coords, lengths), team_steps(coords, lengths)
        self._tile = _tile(coords)
        # Where the thread finds the sums of its first unit in a piece, free of bank conflicts. The second's are in
        # the other half.
        self._word = self._tile * PIECE + ((16 * coords.pair + 2 * coords.row) ^ (coords.pair & 2) * 4)
        ptx.set_up_barriers(memory.shared.barriers, [1, 4] * self._sizes.stages, coords.thread == 0)
        copy_to_shared(coords, memory.weights, memory.shared.weights)
        ptx.show_to_wgmma()
        ptx.sync_block()

    def carry_through(self, loop: Loop) -> Loop:
        """Only the warpgroups that run the cell come out of it."""
        sizes, geometry = self._sizes, self._sizes.geometry
        roles = [(PRODUCER, FEWEST_REGISTERS, self._produce), (MULTIPLIER, sizes.multiplier_registers, self._multiply)]
        for number, registers, run in [(1, FEWEST_REGISTERS, lambda _: None)] * (geometry.cell_warpgroups == 1) + roles:
            pl.when(lax.axis_index("warpgroup") == number)(functools.partial(self._take_role, registers, run))
        _set_registers(sizes.cell_registers)
        ptx.arrive_named(_TAKEN, _MEETING, self._coords.thread < WARPGROUP)
        return loop

    def _take_role(self, registers: int, run: Callable[[Coordinates], None]) -> None:
        _set_registers(registers)
        run(self._coords.again())
        ptx.exit_warps(splat(True, jnp.bool))

    @property
    def _turns(self) -> Step:
        """Going backward, the last is for the first state."""
        return (self._steps + int(self._backward)) * self._sizes.geometry.microbatches

    def _multiply(self, coords: Coordinates) -> None:
        geometry, await_taken = self._sizes.geometry, functools.partial(ptx.sync_named, _TAKEN, _MEETING)

        def deliver(turn: Step, sums: Sequence[Lanes]) -> None:
            self._deliver(turn, (coords.lane * VECTOR) ^ (coords.row & 2) * 4, sums)
            ptx.arrive_named(_READY + (turn & (geometry.cell_warpgroups - 1)), _MEETING)

        multiply(coords, self._sizes, self._memory.weights, self._memory.shared, self._turns, await_taken, deliver)
        await_taken()

    def _produce(self, coords: Coordinates) -> None:
        run = functools.partial(produce, coords, self._sizes, self._memory.workspace, self._memory.shared, self._turns)
        pl.when(ptx.in_any_lane(coords.warp & 3 == 0))(run)

    def _row(self, microbatch: int) -> Any:
        """That of one of the thread's own, in the workspace."""
        return workspace_row(self._coords, self._sizes, _microbatch(self._coords, microbatch))

    def _send(self, microbatch: int, step: Step, matrices: Sequence[Lanes], inv_scale: Lanes | None = None) -> None:
        """The thread's word of each of the message's matrices."""
        coords, sizes, workspace, row = self._coords, self._sizes, self._memory.workspace, self._row(microbatch)
        column, stride = message_column(sizes, step, coords.block), sizes.geometry.tiles * LINE
        ptx.store(
            workspace,
            row,
            column + self._tile * LINE + coords.lane,
            matrices,
            None,
            range(0, len(matrices) * stride, stride),
        )
        if inv_scale is not None:
            place = ptx.Offset(column + self._tile * BATCH_TILE + coords.row, len(matrices) * stride)
            ptx.store(workspace, row, place, [inv_scale], coords.pair == 0)
        self._signal(microbatch)

    def _signal(self, microbatch: int) -> None:
        coords = self._coords
        ptx.signal(self._memory.workspace, self._row(microbatch), (coords.warp & 3) * LINE, coords.lane == 0)

    def _await_sums(self) -> None:
        ptx.sync_named(_READY + _microbatch(self._coords, 0), _MEETING)

    def _release_sums(self) -> None:
        ptx.arrive_named(_TAKEN, _MEETING)


def _microbatch(coords: Coordinates, own: int) -> Lanes:
    return 2 * own + ((coords.warp >> 2) & 1)


def _tile(coords: Coordinates) -> Lanes:
    assert isinstance(coords.layer.geometry, SpecializedGeometry)
    return jnp.minimum(coords.warp & 3, coords.layer.geometry.tiles - 1)


def _set_registers(count: int) -> None:
    if count != _FIRST_REGISTERS:
        plgpu.set_max_registers(count, action="increase" if count > _FIRST_REGISTERS else "decrease")
