"""The forward schedule with the weights in registers: every block gathers all of h.

A warp holds the four gate rows of its eight units, as left operands. So a thread gets the sums of one
unit in two sequences, or twice in one.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxtyping import Array, Float

from pallas_kernels import cell, exchange, prefetch, product, projection, ptx, scaling
from pallas_kernels.assembly import Lanes, Ref
from pallas_kernels.geometry import GATES, RegisterGeometry
from pallas_kernels.masking import Step, Timeline, Track
from pallas_kernels.schedule import Arrival, Needs
from pallas_kernels.team import Layer, Seat


class Gather:
    """A `ForwardSchedule`."""

    @staticmethod
    def needs(layer: Layer, r: Float[Array, "members directions gates hidden"], fetched_words: int) -> Needs:
        geometry = layer.geometry
        assert isinstance(geometry, RegisterGeometry)
        return Needs(
            {"r": layer.pad_weights(r)} | exchange.mail(geometry, layer.teams, backward=False),
            prefetch.shared_words(geometry, fetched_words) | exchange.shared_words(geometry, backward=False),
        )

    def __init__(self, layer: Layer, refs: Mapping[str, Ref]) -> None:
        self.place = place = Seat(layer)
        self._refs, streams = refs, range(place.geometry.streams)

        def track(stream: int, n: int) -> Track:
            timeline = Timeline(place, refs, place.sequence(stream, 2 * place.pair + n))
            return Track(timeline, ptx.Near(place.first_unit + place.row, 0), stores=place.twin == 0)

        self.streams = [[track(stream, n) for n in range(place.geometry.cells)] for stream in streams]
        self._prefetcher = prefetch.Prefetcher(place, refs["ring"], list(map(self._fields, streams)), lambda turn: turn)
        self._weights = self._hold_weights()
        self._team = exchange.connect(place, refs)

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        geometry, team = self.place.geometry, self._team
        streams = self._prefetcher.read(step)
        if not team.refills_late:
            self._prefetcher.refill(step)
        for stream, fetched in enumerate(streams):
            inputs = projection.decode(fetched["gates"], fetched.get("scales"))
            start = team.gather(stream, step)
            partial_sums = [self._multiply(start, tile) for tile in range(geometry.tiles)]
            if stream == 0 and team.refills_late:
                self._prefetcher.refill(step)
            sums = team.combine(partial_sums)
            downs: list[Lanes | float] = [row.down if geometry.slices == 1 else 1.0 for row in self._weights]
            resets = fetched.get("resets", [None] * geometry.cells)
            yield [[Arrival(inputs[n], sums[n :: geometry.cells], downs, resets[n])] for n in range(geometry.cells)]

    def share(self, stream: int, step: Step, h: Sequence[Lanes], up: Sequence[Lanes]) -> None:
        planes = scaling.to_planes([h[0], h[-1]], [up[0], up[-1]], self.place.geometry.planes)
        self._team.share(stream, step, [word for (word,) in planes])
        self._team.hasten()

    def close(self, steps: Step) -> None:
        self._prefetcher.close()
        for stream in range(len(self.streams)):
            self._team.drain(stream, steps)

    def _fields(self, stream: int) -> dict[str, prefetch.Field]:
        """The gates of a thread's cells, and for each of its sequences their scale and its reset."""
        place, refs, copied = self.place, self._refs, prefetch.transposed_sequence(self.place)
        track = Track(Timeline(place, refs, place.sequence(stream, copied)), ptx.Near(place.first_unit, 0))
        column, locate_gates, locate_scales = projection.locate(track, refs["gates"])
        fields = {"gates": prefetch.transposed(place, refs["gates"], locate_gates, column.column)}
        for name, locate in (("scales", locate_scales), ("resets", track.timeline.locate_reset)):
            if name in refs:
                fields[name] = prefetch.per_sequence(place, refs[name], locate, copied)
        return fields

    def _hold_weights(self) -> list[product.Row]:
        """The warp's slice of the four gate rows of each thread's unit."""
        place = self.place
        hidden, depth = place.geometry.hidden, place.geometry.hidden // place.geometry.slices
        row, column = place.weight_row(place.first_unit + place.row), place.slice * depth + 2 * place.pair
        rows = []
        for gate in range(GATES):
            values = ptx.load(self._refs["r"], row + gate * hidden, column, range(0, depth, 8), width=2)
            planes, down = product.hold(values, place.geometry.planes)
            rows.append(product.Row(planes, down * cell.GAINS[gate]))
            product.limit_loads(place.geometry)
        return rows

    def _multiply(self, start: Any, tile: int) -> list[Lanes]:
        """The warp's slice of R h for one tile: each gate's sums for the thread's sequences."""
        place, geometry = self.place, self.place.geometry
        depth = geometry.hidden // geometry.slices
        start = start + (tile * geometry.hidden + place.slice * depth) * product.ROW_WORDS
        plane_words = exchange.plane_words(geometry)
        h = product.load_operand(self._refs["slots"], start, place.lane, depth, geometry.planes, plane_words)
        chain = 2 if geometry.planes == 2 else max(4, depth // 32)
        i, f, g, o = (row.planes for row in self._weights)
        sums = (product.multiply(i, f, h, chain) + product.multiply(g, o, h, chain))[:: 2 // geometry.cells]
        if geometry.slices == 1:
            return sums
        # Each slice has scales of its own.
        return [value * self._weights[n // geometry.cells].down for n, value in enumerate(sums)]
