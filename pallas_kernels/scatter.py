"""The backward schedule with the weights in registers: every block scatters partial sums of dh.

A block holds the same gate rows as in the forward pass, transposed, so it multiplies only its own
cotangents. A thread has two adjacent units of one sequence, which is the form of a right operand, and
of whole sectors of memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import exchange, masking, prefetch, product, ptx
from pallas_kernels.assembly import WARP, Lanes, Ref, spread
from pallas_kernels.geometry import GATES, GROUP, TILE, RegisterGeometry
from pallas_kernels.masking import Step, Timeline, Track
from pallas_kernels.schedule import Needs
from pallas_kernels.team import Layer, Seat, divide


class Scatter:
    """A `BackwardSchedule`."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "members directions gates hidden"], fetched_words: int) -> Needs:
        geometry = layer.geometry
        assert isinstance(geometry, RegisterGeometry)
        shared = prefetch.shared_words(geometry, fetched_words) | exchange.shared_words(geometry, backward=True)
        inputs = {"r": layer.pad_weights(r)} | exchange.mail(geometry, layer.teams, backward=True)
        return Needs(inputs, shared | _Operand.shared_words(geometry) | _Weights.shared_words(geometry))

    def __init__(self, layer: Layer, refs: Mapping[str, Ref], reads: Callable[[Track], Any]) -> None:
        self.place = place = Seat(layer)
        streams, steps = range(place.geometry.streams), masking.team_steps(place, refs)
        timelines = (Timeline(place, refs, place.sequence(stream, place.row)) for stream in streams)
        unit = ptx.Near(place.first_unit + 2 * place.pair, 0)
        self.streams = [[Track(each, unit, 2, place.twin == 0)] for each in timelines]
        fields = jax.tree.map(functools.partial(prefetch.own, place), jax.tree.map(reads, self.streams))
        self._prefetcher = prefetch.Prefetcher(place, refs["ring"], fields, lambda turn: steps - 1 - turn)
        self._operand = _Operand(place, refs)
        self._weights = weights = _Weights(place, refs)
        self._team = exchange.connect(place, refs)
        for stream, tile, unit in itertools.product(streams, range(place.geometry.tiles), weights.units):
            self._team.scatter(stream, jnp.int32(0), weights.source, tile, unit, [spread(0, jnp.float32)] * 4)

    def arrivals(self, turn: Step) -> Iterator[tuple[Sequence[Any], Callable[[], Sequence[Sequence[Lanes]]]]]:
        streams = self._prefetcher.read(turn)
        if not self._team.refills_late:
            self._prefetcher.refill(turn)
        for stream, fetched in enumerate(streams):
            yield fetched, functools.partial(self._collect, stream, turn)

    def share(self, stream: int, turn: Step, dz: Sequence[Sequence[Lanes]]) -> Sequence[product.Row]:
        geometry, weights, team = self.place.geometry, self._weights, self._team
        slot = (turn * geometry.streams + stream) & 1
        self._operand.write(slot, scaled := product.hold(dz[0], geometry.planes))
        for tile in range(geometry.tiles):
            groups = self._operand.read(slot, tile, weights.first_group, weights.groups)
            if stream == tile == 0 and team.refills_late:
                self._prefetcher.refill(turn)
            for unit, sums in weights.multiply(groups):
                team.scatter(stream, turn + 1, weights.source, tile, unit, sums)
        team.hasten()
        return [scaled]

    def close(self, turns: Step) -> Sequence[Sequence[Sequence[Lanes]]]:
        self._prefetcher.close()
        sums = []
        for stream in range(len(self.streams)):
            sums.append(self._collect(stream, turns))
            ptx.sync_block()
        return sums

    def _collect(self, stream: int, turn: Step) -> list[Sequence[Lanes]]:
        return [self._team.collect(stream, turn)]


class _Operand:
    """The block's cotangents as a right operand, by groups of units.

    They have no bound and can vanish, so each group has a scale for each sequence, anew at every step.
    """

    @staticmethod
    def shared_words(geometry: RegisterGeometry) -> dict[str, int]:
        groups = 2 * geometry.tiles * geometry.groups
        return {"operand": groups * geometry.planes * WARP * GATES, "downs": groups * TILE}

    def __init__(self, place: Seat, refs: Mapping[str, Ref]) -> None:
        self._place, self._words, self._downs = place, refs["operand"], refs["downs"]
        self._group_words = place.geometry.planes * WARP * GATES
        self._planes = range(0, self._group_words, WARP * GATES)

    def _locate(self, slot: Any, tile: Any, group: Lanes) -> tuple[Lanes, Lanes]:
        """The thread's first word of a group, and the group's first scale."""
        place = self._place
        group = (slot * place.geometry.tiles + tile) * place.geometry.groups + group
        return group * self._group_words + place.lane * GATES, group * TILE

    def write(self, slot: Any, scaled: product.Row) -> None:
        """Shows the thread's cotangents to the block. Twins store the same words."""
        place, (planes, down) = self._place, scaled
        index, first_scale = self._locate(slot, place.tile, place.group)
        ptx.store_shared(self._words, index, [word for plane in planes for word in plane], self._planes)
        ptx.store_shared(self._downs, first_scale + place.row, [down])
        ptx.sync_block()

    def read(self, slot: Any, tile: int, first: Lanes, count: int) -> list[tuple[product.Planes, Sequence[Lanes]]]:
        """For `count` groups, their planes and the scales of the two sequences that a product gives the thread."""
        index, first_scale = self._locate(slot, tile, first)
        offsets = [n * self._group_words + plane for n in range(count) for plane in self._planes]
        planes = batched(ptx.load_shared(self._words, index, offsets, GATES, jnp.int32), GATES)
        downs = ptx.load_shared(self._downs, first_scale + 2 * self._place.pair, range(0, count * TILE, TILE), 2)
        return list(zip(batched(planes, len(self._planes)), batched(downs, 2), strict=True))


class _Weights:
    """A warp's share of the block's gate rows, transposed: some of the team's units, and some of the block's groups."""

    @staticmethod
    def shared_words(geometry: RegisterGeometry) -> dict[str, int]:
        """Where the weights leave few registers, their scales wait in shared memory."""
        rows = geometry.hidden * geometry.backward_slices
        return {"weight_downs": rows} if geometry.weight_registers > 64 else {}

    def __init__(self, place: Seat, refs: Mapping[str, Ref]) -> None:
        geometry, slices = place.geometry, place.geometry.backward_slices
        span = geometry.hidden * slices // geometry.warps
        part, position = divide(place.warp, geometry.warps // slices)
        self.groups = geometry.groups // slices
        self.first_group, self.source = part * self.groups, place.block * slices + part
        first, offsets = position * span + 2 * place.row, range(0, span, 2 * GROUP)
        # If the warps' spans and the blocks' units nest, all threads find their units' blocks at the same distances.
        nested = math.gcd(span, geometry.units) in (span, geometry.units)
        self.units = [ptx.Near(first, offset) if nested else ptx.Near(first + offset, 0) for offset in offsets]

        row = place.weight_row(place.block * geometry.units + self.first_group * GROUP + 2 * place.pair)
        rows = itertools.product(range(self.groups), range(GATES), range(2))
        starts = [(gate * geometry.hidden + group * GROUP + n) * geometry.hidden for group, gate, n in rows]
        self._rows = []
        for unit in self.units:
            values = ptx.load(refs["r"], row, unit, starts, width=2)
            self._rows.append([product.hold(values[n::2], geometry.planes) for n in range(2)])
            product.limit_loads(geometry)
        self._downs, self._first_down = refs.get("weight_downs"), place.warp * span + 2 * place.row
        if self._downs is not None:  # read after the block's next barrier
            ptx.store_shared(self._downs, self._first_down, [row.down for pair in self._rows for row in pair], offsets)

    def multiply(
        self, groups: Sequence[tuple[product.Planes, Sequence[Lanes]]]
    ) -> Iterator[tuple[ptx.Near, list[Lanes]]]:
        """For each of the thread's pairs of units, their partial sums of dh for one sequence and for the other."""
        for number, (unit, (top, bottom)) in enumerate(zip(self.units, self._rows, strict=True)):
            terms = []
            for n, (operand, scales) in enumerate(groups):
                sums = product.multiply(_of_group(top.planes, n), _of_group(bottom.planes, n), operand, chain=2)
                terms.append([value * down for value, down in zip(sums, 2 * list(scales), strict=True)])
            sums, downs = [product.total(values) for values in zip(*terms, strict=True)], [top.down, bottom.down]
            if self._downs is not None:
                downs = ptx.load_shared(self._downs, self._first_down, [2 * GROUP * number], 2)
            yield unit, [total * down for total, down in zip(sums[::2] + sums[1::2], 2 * downs, strict=True)]


def _of_group(planes: product.Planes, group: int) -> product.Planes:
    return [plane[GATES * group : GATES * (group + 1)] for plane in planes]
