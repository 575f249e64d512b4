"""The forward schedule of a warp-specialized team. The sums pass through shared memory."""

from collections.abc import Iterator, Sequence
from itertools import batched

import jax.numpy as jnp

from pallas_kernels import ptx
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, splat
from pallas_kernels.recurrence.bulk.forward import with_one_scale
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Memory
from pallas_kernels.recurrence.masking import Lengths
from pallas_kernels.recurrence.reads import ForwardInputs, fetch, prefetch_groups
from pallas_kernels.recurrence.schedule import Arrival
from pallas_kernels.recurrence.specialized.columns import ForwardRows
from pallas_kernels.recurrence.specialized.multiplier import has_rows
from pallas_kernels.recurrence.specialized.sizes import PIECE, Sizes
from pallas_kernels.recurrence.specialized.team import SpecializedTeam
from pallas_kernels.timeline import Step


class SpecializedForward(SpecializedTeam):
    """A `ForwardSchedule`."""

    _backward = False

    @staticmethod
    def _rows(sizes: Sizes, layer: Layer) -> ForwardRows:
        return ForwardRows(layer)

    def __init__(self, coords: Coordinates, memory: Memory, lengths: Lengths | None, inputs: ForwardInputs) -> None:
        super().__init__(coords, memory, lengths)
        self._reads = [with_one_scale(coords.layer, list(map(inputs.reads, each))) for each in self.microbatches]

    def _deliver(self, turn: Step, word: Lanes, sums: Sequence[Lanes]) -> None:
        coords, words = self._coords, self._sizes.geometry.tiles * PIECE
        index, when = (coords.warp & 3) * words + word, has_rows(coords, self._sizes)
        ptx.store_shared(self._memory.shared.sums, index, sums, range(0, words, PIECE), when)

    def arrivals(self, step: Step) -> Iterator[Sequence[Sequence[Arrival]]]:
        sizes, gates = self._sizes, len(self._coords.layer.options.cell.recurrent_gates)
        starts = range(0, sizes.sums_words, sizes.geometry.tiles * PIECE)
        for reads in self._reads:
            fetched = fetch(reads, step)
            prefetch_groups(reads[:1], step + 1, self._coords.pair, len(reads))
            self._await_sums()
            by_unit = [
                batched(
                    ptx.load_shared(self._memory.shared.sums, self._word, [start + half for start in starts], 2), gates
                )
                for half in (0, PIECE // 2)
            ]
            self._release_sums()
            tracks = zip(fetched, *by_unit, strict=True)
            yield [Arrival.of_track(words, sums, [[1.0] * gates] * 2) for words, *sums in tracks]

    def share(self, microbatch: int, step: Step, h: Sequence[Lanes]) -> None:
        self._send(microbatch, step, ptx.pack(h, scales=[splat(self._coords.layer.options.h_scale, jnp.float32)]))

    def close(self, steps: Step) -> None:
        """The producer reads nothing after the last step."""
