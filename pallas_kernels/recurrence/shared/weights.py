"""A bulk block's weights. It holds them in shared memory, and reads what does not fit there at every step.

Its row of the matrix has the pieces that it holds, in the order of their use, then each column's inverse scale, and
then the pieces that it streams.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import FRAGMENT, GROUP, BulkGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref
from pallas_kernels.recurrence.coordinates import Coordinates

PIECE = WARP * VECTOR  # a 16x16 left operand, or 32x8 weights, in words


def by_groups(layer: Layer, blocks: Float[Array, "sets blocks hidden hidden"]) -> Float[Array, "sets rows hidden"]:
    """The rows of `Layer.pad_weights` group by group, and within a group block by block."""
    hidden = layer.geometry.hidden
    return blocks.reshape(*blocks.shape[:2], -1, GROUP, hidden).swapaxes(1, 2).reshape(len(blocks), -1, hidden)


def lay_out(
    geometry: BulkGeometry, columns: Float[Array, "sets columns k"], gains: Sequence[float]
) -> tuple[Int[Array, "blocks words"], int]:
    """Each block's row, and how many of its words the block holds."""
    blocks, fragments = len(columns) * geometry.blocks, columns.shape[2] // FRAGMENT
    terms, inv_scale = scaling.split(columns, 2, geometry.terms)
    halves = jnp.stack(terms).reshape(geometry.terms, blocks, -1, GROUP, fragments, VECTOR, 4, 2)
    pieces = lax.bitcast_convert_type(halves, jnp.int32).transpose(1, 4, 0, 2, 3, 6, 5)
    gained = inv_scale.reshape(-1, len(gains), GROUP) * jnp.float32(gains)[None, :, None]
    held = fragments * (geometry.hidden - geometry.streamed) // geometry.hidden
    parts = [each.reshape(blocks, -1) for each in (pieces[:, :held], gained.view(jnp.int32), pieces[:, held:])]
    return jnp.concatenate(parts, axis=1), parts[0].shape[1] + parts[1].shape[1]


class BlockWeights:
    """Right operands: for each fragment of the contraction and each term, a piece for each accumulator.

    A fragment's number comes as a value and a constant.
    """

    def __init__(self, coords: Coordinates, matrix: Ref, held: Ref, accumulators: int) -> None:
        geometry = coords.layer.geometry
        self._coords, self._matrix, self._held, self._scales = coords, matrix, held, accumulators * GROUP
        self._pieces, self._row = accumulators * geometry.terms, coords.weight_set * geometry.blocks + coords.block

        def copy(number: Any, _: None) -> None:
            word = number * stride + coords.thread * VECTOR
            inside = word < held.shape[0]
            ptx.start_copy(matrix, self._row, word, held, word, VECTOR, inside, inside)

        stride = geometry.threads * VECTOR
        lax.fori_loop(jnp.int32(0), jnp.int32(-(-held.shape[0] // stride)), copy, None)
        ptx.commit_copies()
        ptx.await_copies(0)
        ptx.sync_block()

    def held(self, first: Any, fragment: int) -> list[Lanes]:
        return ptx.load_shared(self._held, *self._locate(first, fragment), VECTOR, jnp.int32)

    def streamed(self, first: Any, fragment: int) -> list[Lanes]:
        index, offsets = self._locate(first, fragment)
        return ptx.load(self._matrix, self._row, index + self._scales, offsets, VECTOR)

    def inv_scales(self, first: Any, accumulators: int) -> list[Sequence[Lanes]]:
        """For some accumulators, from the column `first` on, those of the thread's two columns."""
        start, index = self._held.shape[0] - self._scales, first + 2 * self._coords.pair
        return list(
            batched(ptx.load_shared(self._held, index, range(start, start + accumulators * GROUP, GROUP), 2), 2)
        )

    def _locate(self, first: Any, fragment: int) -> tuple[Lanes, list[int]]:
        index = first * (self._pieces * PIECE) + self._coords.lane * VECTOR
        return index, [(fragment * self._pieces + n) * PIECE for n in range(self._pieces)]
