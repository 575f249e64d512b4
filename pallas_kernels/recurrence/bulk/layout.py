"""Lays R out for a bulk team, in one launch with a block for the eight columns of each accumulator.

Each block of the team gets a row of a matrix. It has the pieces that the block holds, in the order of their use,
then each column's inverse scale, and then the pieces that it streams.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import FRAGMENT, GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import Kernel, bind, cluster_index, with_shared
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.operands import pick
from pallas_kernels.ptx import VECTOR, WARP, WARPGROUP, Lanes, Ref, splat
from pallas_kernels.recurrence.coordinates import Coordinates

PIECE = WARP * VECTOR  # a 16x16 left operand, or 32x8 weights, in words
_MOST_WARPGROUPS = 4
_WARPGROUP_FRAGMENTS = 16  # four for each warp, which waits for them one after another


class Place(NamedTuple):
    """The first row of a set of R, a block of its team and an accumulator, and a thread's column and pair of that."""

    first_row: Lanes
    block: Lanes
    accumulator: Lanes
    column: Lanes
    pair: Lanes


@dataclasses.dataclass(frozen=True)
class Columns(abc.ABC):
    """Those of a block's product, as parts of R. Units that only fill up the team get zeros."""

    layer: Layer

    @property
    @abc.abstractmethod
    def group_accumulators(self) -> int: ...

    @property
    @abc.abstractmethod
    def fragments(self) -> int:
        """Those of a block's contraction."""

    @abc.abstractmethod
    def read(self, r: Ref, place: Place, fragment: Lanes) -> list[Lanes]:
        """A thread's pair in each quarter of a fragment."""

    @abc.abstractmethod
    def factor(self, place: Place) -> Lanes | float:
        """What a column's inverse scale is multiplied by."""


class ForwardColumns(Columns):
    """Rows of R, by group and then by gate."""

    @property
    def group_accumulators(self) -> int:
        return len(self.layer.options.cell.recurrent_gates)

    @property
    def fragments(self) -> int:
        return self.layer.geometry.hidden // FRAGMENT

    def read(self, r: Ref, place: Place, fragment: Lanes) -> list[Lanes]:
        hidden, (group, gate) = self.layer.hidden, divide(place.accumulator, self.group_accumulators)
        unit = place.block * self.layer.geometry.units + group * GROUP + place.column
        row, k, width = place.first_row + gate * hidden + unit, fragment * FRAGMENT + 2 * place.pair, 2 - hidden % 2
        left = jnp.where(unit < hidden, hidden - k, 0)
        offsets = (quarter + n for quarter in range(0, FRAGMENT, GROUP) for n in range(0, 2, width))
        return [value for at in offsets for value in ptx.load(r, row, k, [at], width, left > at)]

    def factor(self, place: Place) -> Lanes:
        return pick(divide(place.accumulator, self.group_accumulators)[1], self.layer.options.sum_factors, jnp.float32)


@dataclasses.dataclass(frozen=True)
class BackwardColumns(Columns):
    """Columns of R, by group and then by the block of the pool that owns them. A sender has whole fragments."""

    cuts: int
    sender_groups: int

    @property
    def group_accumulators(self) -> int:
        return self.cuts

    @property
    def fragments(self) -> int:
        return self.layer.geometry.hidden // (GROUP * self.sender_groups) * self._sender_fragments // self.cuts

    @property
    def _sender_fragments(self) -> int:
        return pl.cdiv(self.sender_groups * GROUP * self.layer.options.cell.slots, FRAGMENT)

    def locate(self, place: Place) -> tuple[Lanes, Lanes, Lanes]:
        """The block's cut, and the block and group that own the accumulator."""
        (group, owner), cut = divide(place.accumulator, self.cuts), divide(place.block, self.cuts)[1]
        return cut, place.block - cut + owner, group

    def read(self, r: Ref, place: Place, fragment: Lanes) -> list[Lanes]:
        hidden, cell, own, (cut, owner, group) = (
            self.layer.hidden,
            self.layer.options.cell,
            self.sender_groups,
            self.locate(place),
        )
        unit = owner * self.layer.geometry.units + group * GROUP + place.column
        sender, number = divide(cut * self.fragments + fragment, self._sender_fragments)
        in_sender = number * (FRAGMENT // cell.slots)
        first = sender * (own * GROUP) + in_sender + 2 * place.pair
        left = jnp.where(unit < hidden, jnp.minimum(hidden - first, own * GROUP - in_sender), 0)

        def load(quarter: int, n: int) -> Lanes:
            group, slot = divmod(quarter, cell.slots)
            if (block := cell.recurrent_blocks[slot]) is None:
                return splat(0, jnp.float32)
            n += group * GROUP
            return ptx.load(r, place.first_row + first, unit, [(block * hidden + n) * hidden], when=left > n)[0]

        return [load(quarter, n) for quarter in range(FRAGMENT // GROUP) for n in range(2)]

    def factor(self, place: Place) -> float:
        return scaling.HEADROOM if self.cuts == 1 else 1.0  # cuts take R's scale off first


def words_of(columns: Columns) -> tuple[int, int]:
    """Those of a block's fragment, and of its inverse scales."""
    accumulators = columns.layer.geometry.units // GROUP * columns.group_accumulators
    return columns.layer.geometry.terms * accumulators * PIECE, accumulators * GROUP


def lay_out(
    r: Float[Array, "ensemble directions rows hidden"], columns: Columns, held: int, piece_offsets: Sequence[int]
) -> Int[Array, "blocks words"]:
    """With so many fragments `held`. R is read twice: for the columns' scales, and again from the cache."""
    (fragment_words, scales), layer = words_of(columns), dataclasses.replace(columns.layer, batch=0, steps=0)
    blocks = layer.ensemble * layer.directions * layer.geometry.blocks
    threads = WARPGROUP * min(_MOST_WARPGROUPS, pl.cdiv(columns.fragments, _WARPGROUP_FRAGMENTS))
    body = bind(_kernel, dataclasses.replace(columns, layer=layer), held, piece_offsets, threads // WARP)
    out = jax.ShapeDtypeStruct((blocks, columns.fragments * fragment_words + scales), jnp.int32)
    return Kernel("lstm_layout", body, blocks * scales // GROUP, threads)(r.reshape(-1, layer.hidden), out)


def copy_to_shared(coords: Coordinates, matrix: Ref, held: Ref) -> None:
    """As much of the block's row as `held` has room for. The block must synchronize before it reads that."""
    geometry, words = coords.layer.geometry, min(held.shape[0], matrix.shape[1])

    def copy(number: Any, _: None) -> None:
        word = (number * geometry.threads + coords.thread) * VECTOR
        inside = word < words
        ptx.start_copy(
            matrix, coords.weight_set * geometry.blocks + coords.block, word, held, word, VECTOR, inside, inside
        )

    lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(words, geometry.threads * VECTOR)), copy, None)
    ptx.commit_copies()
    ptx.await_copies(0)


def _kernel(columns: Columns, held: int, piece_offsets: Sequence[int], warps: int, r: Ref, out: Ref) -> None:
    (fragment_words, scales), layer, (warp, lane) = words_of(columns), columns.layer, divide(ptx.thread_index(), WARP)
    accumulators, last, count = scales // GROUP, columns.fragments - 1, jnp.int32(pl.cdiv(columns.fragments, warps))
    row, accumulator = divide(splat(1, jnp.int32) * cluster_index(), accumulators)
    weight_set, block = divide(row, layer.geometry.blocks)
    place = Place(
        weight_set * (r.shape[0] // (layer.ensemble * layer.directions)), block, accumulator, *divide(lane, 4)
    )

    def measure(number: Any, largest: Lanes) -> Lanes:
        return ptx.largest([largest, *columns.read(r, place, jnp.minimum(number * warps + warp, last))])

    def convert(scale: Lanes, number: Any, _: None) -> None:
        fragment = number * warps + warp
        index = fragment * fragment_words + (fragment >= held) * scales + accumulator * PIECE
        index += lane * (VECTOR // len(piece_offsets))
        for term, words in enumerate(scaling.to_terms(columns.read(r, place, fragment), [scale], layer.geometry.terms)):
            offsets = [term * accumulators * PIECE + each for each in piece_offsets]
            ptx.store(out, row, index, words, fragment <= last, offsets)

    def run(shared: Ref) -> None:
        own = scaling.largest_among(lax.fori_loop(jnp.int32(0), count, measure, splat(0, jnp.float32)), 4)
        ptx.store_shared(shared, warp * GROUP + place.column, [own], when=place.pair == 0)
        ptx.sync_block()
        shares = ptx.load_shared(shared, place.column, range(0, warps * GROUP, GROUP))
        scale, inv_scale = scaling.scales(ptx.largest(shares))
        index, leads = held * fragment_words + accumulator * GROUP + place.column, (warp | place.pair) == 0
        ptx.store(out, row, index, [inv_scale * columns.factor(place)], leads)
        lax.fori_loop(jnp.int32(0), count, functools.partial(convert, scale), None)

    with_shared(warps * GROUP, run)
