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
from pallas_kernels.ptx import VECTOR, WARP, WARPGROUP, Lanes, splat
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
    FEWEST_REGISTERS,
    LINE,
    MULTIPLIER,
    PIECE,
    PRODUCER,
    Sizes,
)
from pallas_kernels.timeline import Step

# Named barriers: the last sums are taken, a warpgroup's sums are ready, and a microbatch's message is stored.
_TAKEN, _READY, _STORED = 1, 2, 4
_FIRST_REGISTERS = 128  # those of every thread at the launch


class SpecializedTeam(abc.ABC):
    """A warp runs the cell for all of the block's units in one batch tile. Those that have no tile run a copy."""

    _backward: ClassVar[bool]

    @staticmethod
    @abc.abstractmethod
    def _rows(sizes: Sizes, layer: Layer) -> Columns:
        """Those of a block's weights."""

    @abc.abstractmethod
    def _deliver(self, turn: Step, word: Lanes, sums: Sequence[Sequence[Lanes]]) -> None:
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
        words = LINE + blocks * (2 * sizes.message_words + cls._backward * sizes.sums_words)
        ring = sizes.stages * sizes.stage_messages * sizes.message_words
        sums = None if cls._backward else sizes.sums_words
        shared = Shared(sizes.weight_words, ring, 4 * sizes.stages, sums, layer.geometry.threads)
        return Needs(weights, (sizes.geometry.microbatches, words), shared)

    @staticmethod
    def tracks(coords: Coordinates, lengths: Lengths | None) -> list[list[Track]]:
        geometry = coords.layer.geometry
        assert isinstance(geometry, SpecializedGeometry)
        unit, (_, warp) = coords.block * geometry.units + 2 * coords.pair, _place(coords)
        stores = geometry.tiles % 4 == 0 or warp < geometry.tiles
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
        cluster = self._sizes.geometry.cluster
        ptx.set_up_barriers(memory.shared.barriers, [1, 4 * cluster] * self._sizes.stages, coords.thread == 0)
        copy_to_shared(coords, memory.weights, memory.shared.weights)
        ptx.show_to_wgmma()
        ptx.sync_block() if cluster == 1 else ptx.sync_cluster()

    def carry_through(self, loop: Loop) -> Loop:
        """Only the warpgroups that run the cell come out of it."""
        sizes, geometry = self._sizes, self._sizes.geometry
        roles = [(PRODUCER, FEWEST_REGISTERS, self._produce), (MULTIPLIER, sizes.multiplier_registers, self._multiply)]
        for number, registers, run in [(1, FEWEST_REGISTERS, lambda _: None)] * (geometry.cell_warpgroups == 1) + roles:
            pl.when(lax.axis_index("warpgroup") == number)(functools.partial(self._take_role, registers, run))
        _set_registers(sizes.cell_registers)
        ptx.arrive_named(_TAKEN, self._handing_threads, self._coords.thread < geometry.cell_threads)
        return loop

    def _take_role(self, registers: int, run: Callable[[Coordinates], None]) -> None:
        _set_registers(registers)
        run(self._coords.again())
        ptx.exit_warps(splat(True, jnp.bool))

    @property
    def _turns(self) -> Step:
        """Going backward, the last is for the first state."""
        return (self._steps + int(self._backward)) * self._sizes.geometry.microbatches

    @property
    def _handing_threads(self) -> int:
        return WARPGROUP + self._sizes.geometry.cell_threads

    def _multiply(self, coords: Coordinates) -> None:
        geometry = self._sizes.geometry

        def deliver(turn: Step, sums: Sequence[Sequence[Lanes]]) -> None:
            ptx.sync_named(_TAKEN, self._handing_threads)
            self._deliver(turn, (coords.lane * VECTOR) ^ (coords.row & 2) * 4, sums)
            reader = turn & (geometry.microbatches // geometry.own_microbatches - 1)
            ptx.arrive_named(_READY + reader, self._handing_threads)

        multiply(coords, self._sizes, self._memory.weights, self._memory.shared, self._turns, deliver)
        ptx.sync_named(_TAKEN, self._handing_threads)

    def _produce(self, coords: Coordinates) -> None:
        """The last warp does. Each microbatch has one of the others to signal for it, which takes a slow fence."""
        sizes, workspace, warp = self._sizes, self._memory.workspace, ptx.of_warp(coords.warp & 3)

        def signal(_: Step, __: None) -> None:
            ptx.sync_named(_STORED + warp, sizes.geometry.cell_threads + WARP)
            ptx.signal(workspace, workspace_row(coords, sizes, warp), 0, coords.lane == 0)

        lax.switch(
            (warp < sizes.geometry.microbatches) + 2 * (warp == 3),
            [
                lambda: None,
                lambda: lax.fori_loop(jnp.int32(0), self._steps + 1, signal, None),
                lambda: produce(coords, sizes, workspace, self._memory.shared, self._turns),
            ],
        )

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
        ptx.sync_named(_STORED + _microbatch(self._coords, microbatch), self._sizes.geometry.cell_threads + WARP)

    def _await_sums(self) -> None:
        ptx.sync_named(_READY + _place(self._coords)[0], self._handing_threads)

    def _release_sums(self) -> None:
        ptx.arrive_named(_TAKEN, self._handing_threads)


def _place(coords: Coordinates) -> tuple[Any, Lanes]:
    """The thread's first microbatch, and its warp among that one's."""
    assert isinstance(coords.layer.geometry, SpecializedGeometry)
    return (0, coords.warp & 7) if coords.layer.geometry.tiles > 4 else ((coords.warp >> 2) & 1, coords.warp & 3)


def _microbatch(coords: Coordinates, own: int) -> Any:
    return own + _place(coords)[0]


def _tile(coords: Coordinates) -> Lanes:
    assert isinstance(coords.layer.geometry, SpecializedGeometry)
    return jnp.minimum(_place(coords)[1], coords.layer.geometry.tiles - 1)


def _set_registers(count: int) -> None:
    if count != _FIRST_REGISTERS:
        plgpu.set_max_registers(count, action="increase" if count > _FIRST_REGISTERS else "decrease")
