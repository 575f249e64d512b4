"""Products for which a block multiplies only its own units of the vectors, and sends partial sums of every gate.

A cluster takes few bytes a cycle into a block. So this pays where many vectors give few gates, as in a backward pass.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import WARP, Lanes, Ref
from pallas_kernels.recurrence.registers.product import total
from pallas_kernels.rounds.exchange import Exchange, InCluster
from pallas_kernels.rounds.gather import Gather
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.products import Products
from pallas_kernels.rounds.sweep import Round
from pallas_kernels.timeline import Step

_FEWEST_WORDS = 2048  # of the vectors. Fewer arrive sooner than the block's own can pass through its shared memory


class Scatter(Products):
    """A warp makes the partial sums of an equal share of the team's groups, two at a time."""

    @staticmethod
    def pays(geometry: RoundsGeometry, round_: Round) -> bool:
        is_possible = geometry.clustered and geometry.groups % (2 * geometry.warps) == 0
        is_less = len(round_.gates) < len(round_.vectors)
        return is_possible and is_less and Gather.received_words(geometry, round_) >= _FEWEST_WORDS

    @staticmethod
    def received_words(geometry: RoundsGeometry, round_: Round) -> int:
        return len(round_.gates) * geometry.sequences * geometry.contraction

    @staticmethod
    def shared_words(geometry: RoundsGeometry, round_: Round) -> int:
        return 2 * len(round_.vectors) * geometry.sequences * geometry.units

    @staticmethod
    def mmas(geometry: RoundsGeometry, round_: Round) -> int:
        return len(round_.products) * geometry.slice_units // (2 * GROUP) * -(-geometry.tiles // 2)

    def __init__(self, team: Exchange, number: int, round_: Round, weights: Ref, shared: Ref) -> None:
        super().__init__(team, number, round_, weights, shared)
        geometry, coords = self.geometry, self.place.coords
        self._own_groups, share = geometry.units // GROUP, geometry.groups // geometry.warps
        self._targets = [coords.warp * share + n for n in range(share)]
        column, offsets = coords.block * geometry.units + 2 * coords.pair, range(0, geometry.units, GROUP)
        self._weights = {
            each: [self.load_weights(each.block, n * GROUP + coords.row, column, offsets, 2) for n in self._targets]
            for each in round_.products
        }

    def send(self, step: Step, vectors: Sequence[Lanes]) -> None:
        place, tiles = self.place, self.geometry.tiles
        own = self._locate(step, place.tile, place.coords.pair) + place.group_in_block * WARP + place.coords.row
        starts = range(0, len(vectors) * self._vector_words, self._vector_words)
        ptx.store_shared(self.shared, own, list(map(self.element, vectors)), starts)
        ptx.sync_block()
        for first in range(0, tiles, 2):
            sequence, which = divide(place.coords.row, 2)
            index = self._locate(step, first + which * (tiles > 1), sequence) + 2 * place.coords.pair
            groups = range(0, self._own_groups * WARP, WARP)
            loaded = (ptx.load_shared(self.shared, index + start, groups, 2) for start in starts)
            columns = dict(zip(self.round.vectors, loaded, strict=True))
            for gate, argument in enumerate(self.round.gates):
                products = [each for each in self.round.products if each.argument == argument]
                for upper in range(0, len(self._targets), 2):
                    rows = ((*self._weights[each][upper : upper + 2], columns[each.vector]) for each in products)
                    parts = itertools.starmap(self.multiply, rows)
                    for n, terms in enumerate(zip(*parts, strict=True)):
                        if first + n % 2 < tiles:
                            self._send(step, gate, first + n % 2, self._targets[upper + n // 2], total(terms))

    def receive(self, step: Step, start: Any) -> list[Lanes]:
        place, gates = self.place, len(self.round.gates)
        index = start + (place.tile * self._own_groups + place.group_in_block) * WARP + place.coords.lane
        sources = range(0, self.received_words(self.geometry, self.round), self._vector_words)
        parts = ptx.load_shared(self.team.shared.buffers, index, sources)
        return [total(parts[gate::gates]) for gate in range(gates)]

    @property
    def _vector_words(self) -> int:
        """Those of a block's own units."""
        return self.geometry.sequences * self.geometry.units

    def _locate(self, step: Step, tile: Lanes, sequence: Lanes) -> Lanes:
        """A sequence's first element in `shared`. The swizzle keeps two half tiles in different banks."""
        buffer = (step & 1) * (self.shared.shape[0] // 2)
        return buffer + tile * (self._own_groups * WARP) + (sequence ^ 2 * (tile & 1)) * GROUP

    def _send(self, step: Step, gate: int, tile: int, target: Lanes, value: Lanes) -> None:
        """What a block receives lies by source, gate, half tile and group."""
        assert isinstance(self.team, InCluster)
        coords, (block, group) = self.place.coords, divide(target, self._own_groups)
        index = coords.block * (len(self.round.gates) * self._vector_words) + group * WARP + coords.lane
        offset = gate * self._vector_words + tile * self._own_groups * WARP
        self.team.send(self.number, step, ptx.Offset(index, offset), [value], [block])
