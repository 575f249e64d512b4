"""The forward schedule with the weights in shared memory."""

import functools
from collections.abc import Iterator, Sequence
from itertools import batched

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import BATCH_TILE, BulkGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.tiles import TILE_N
from pallas_kernels.ptx import VECTOR, Lanes, splat
from pallas_kernels.recurrence.bulk import team
from pallas_kernels.recurrence.bulk.layout import ForwardColumns
from pallas_kernels.recurrence.bulk.product import AHEAD, PIECE
from pallas_kernels.recurrence.bulk.team import BulkTeam
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import ForwardInputs, fetch
from pallas_kernels.recurrence.schedule import Arrival
from pallas_kernels.timeline import Step


class BulkForward(BulkTeam):
    """A `ForwardSchedule`."""

    @staticmethod
    def term_words(layer: Layer) -> int:
        return BATCH_TILE * layer.geometry.hidden

    @classmethod
    def needs(cls, layer: Layer, r: Float[Array, "ensemble directions rows hidden"], step_words: int) -> Needs:
        assert isinstance(layer.geometry, BulkGeometry)
        return team.needs(layer, r, ForwardColumns(layer), 2 * cls.buffer_words(layer))

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: ForwardInputs) -> None:
        self._gates = len(coords.layer.options.cell.recurrent_gates)
        super().__init__(coords, memory, lengths, self._gates)
        self._reads = with_one_scale(coords.layer, list(map(inputs.reads, self.microbatches[0])), sequences=2)
        self._ahead = min(AHEAD, (18 if lengths is None else 15) // self._geometry.groups)  # as registers are left
        self._fragments = 1
        if self._geometry.wgmma:
            self._fragments, self._ahead = self._geometry.groups, AHEAD // self._geometry.groups

    def carry_through(self, loop: Loop) -> Loop:
        self._product.begin(self._steps)
        return loop

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        self._prefetch(self._reads, step)
        self._await(step)
        sums, fetched = self._sum(
            functools.partial(self._load_fragments, step, count=self._fragments),
            self._multiply,
            fragments=self._fragments,
            ahead=self._ahead,
            then=lambda: fetch(self._reads, step),
        )
        sums, inv_scales = self._combine(sums), self._inv_scales()

        def arrive(number: int, words: ForwardInputs) -> list[Arrival]:
            group, sequence = divmod(number, 2)
            own = slice(group * self._gates, (group + 1) * self._gates)
            totals = [[gate[2 * sequence + unit] for gate in sums[own]] for unit in range(2)]
            return Arrival.of_track(words, totals, zip(*inv_scales[own], strict=True))

        yield [arrive(*track) for track in enumerate(fetched)]

    def share(self, microbatch: int, step: Step, h: Sequence[Lanes]) -> None:
        """A group is half of a left operand."""
        scale = [splat(self._coords.layer.options.h_scale, jnp.float32)]
        at_once = 2 - self._geometry.own_groups % 2
        for term, packed in enumerate(scaling.to_terms(h, scale, self._geometry.terms)):
            for n, words in enumerate(batched(packed, 2 * at_once)):
                group = self._sender * self._geometry.own_groups + n * at_once
                column = self._buffer(step) + (group >> 1) * PIECE + 2 * (group & 1) + self._coords.lane * VECTOR
                ptx.store(self._workspace, self._row, column, words, self._sends, [term * self._term_words])
        self._signal()

    def close(self, steps: Step) -> None:
        self._product.close()


def with_one_scale(layer: Layer, reads: Sequence[ForwardInputs], sequences: int = 1) -> Sequence[ForwardInputs]:
    """If a block's gates come from one tile of the projection, the tracks of each of the `sequences` share a scale."""
    units = layer.geometry.units
    if TILE_N % (layer.options.cell.slots * units) or (layer.directions > 1 and layer.stored_hidden % units):
        return reads
    return [each._replace(inv_scales=reads[n % sequences].inv_scales) for n, each in enumerate(reads)]
