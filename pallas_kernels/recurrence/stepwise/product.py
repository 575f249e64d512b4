"""A step's product: what the team shared, times the recurrent weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import bind, cluster_index
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.chips import tiles_for
from pallas_kernels.matmul.order import Number, share
from pallas_kernels.matmul.tiles import TILE_N, Sums, Tiles, Window, span
from pallas_kernels.ptx import Ref

_TILE_ROWS = 64  # their total and one panel's sums fill a thread's registers


class Left(NamedTuple):
    """A row for each sequence of each set. If its values have no bound, each panel of a row has its own scale."""

    terms: Sequence[Float[Array, "rows k"]]
    inv_scales: Float[Array, "panels rows"] | None


@dataclasses.dataclass(frozen=True)
class StepProduct:
    """The contraction has a *panel* for each block of a team, with what that block shared.

    Where the tiles would leave multiprocessors idle, the panels are dealt out to several cuts. The result then has
    each cut's sums below the last one's.

    Attributes:
        terms: Each set's weights below the last one's.
    """

    terms: Sequence[Float[Array, "columns k"]]
    inv_scale: Float[Array, " columns"]
    layer: Layer

    @classmethod
    def of(cls, layer: Layer, weights: Float[Array, "sets columns k"], factors: Any = 1.0) -> "StepProduct":
        """Each column's sums come times its factor."""
        terms, inv_scale = scaling.split(weights, 2, layer.geometry.terms)
        return cls([term.reshape(-1, weights.shape[2]) for term in terms], (inv_scale * factors).ravel(), layer)

    def empty_left(self, scaled: bool) -> Left:
        """Rows are written before they count. XLA would merge terms of zeros, and warn that they are aliased."""
        rows = self._sets * set_rows(self.layer)
        terms = [lax.empty((rows, self._k), jnp.float16) for _ in self.terms]
        return Left(terms, lax.empty((self.layer.geometry.blocks, rows), jnp.float32) if scaled else None)

    @property
    def out_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._cuts * self._sets * set_rows(self.layer), self._columns), jnp.float32)

    def __call__(self, left: Left) -> Float[Array, "rows columns"]:
        body = bind(_kernel, self.layer.geometry.blocks, self._cuts, self._sets)
        kernel = self._tiles.kernel("lstm_step_product", body, self._cuts * self._count)
        return kernel((left, self.terms, self.inv_scale), self.out_type)

    @property
    def _sets(self) -> int:
        return self.layer.ensemble * self.layer.directions

    @property
    def _columns(self) -> int:
        return self.inv_scale.size // self._sets

    @property
    def _k(self) -> int:
        return self.terms[0].size // self.inv_scale.size

    @property
    def _tiles(self) -> Tiles:
        device, panel = self.layer.options.device, self._k // self.layer.geometry.blocks
        return tiles_for(device, _TILE_ROWS, panel, len(self.terms), running_total=True)

    @property
    def _count(self) -> int:
        """The tiles of a cut."""
        return set_rows(self.layer) // _TILE_ROWS * (self.inv_scale.size // TILE_N)

    @property
    def _cuts(self) -> int:
        return min(self.layer.geometry.blocks, max(1, self._tiles.workers // self._count))


def _kernel(panels: int, cuts: int, sets: int, tiles: Tiles, scratch: Any, operands: Any, out: Ref) -> None:
    """A block makes one cut of a tile. Neighbours share their weights."""
    (left, right, inv_scale), row_tiles = operands, out.shape[0] // (cuts * sets * _TILE_ROWS)
    rest, row = divide(cluster_index(), row_tiles)
    columns, cut = divide(rest, cuts)  # counted across the sets
    weight_set, column = divide(columns, out.shape[1] // TILE_N)
    row += weight_set * row_tiles

    def windows(n: Number) -> tuple[Window, Window]:
        k = (n * cuts + cut) * tiles.k
        return Window(left.terms, row * _TILE_ROWS, k), Window(right, columns * TILE_N, k)

    def add(n: Number, total: Sums) -> Sums:
        if left.inv_scales is None:
            return total + multiply(n)
        by_row = tiles.load_vector(left.inv_scales.at[n * cuts + cut, span(row, _TILE_ROWS)], 0)
        return total + multiply(n) * tiles.stretch(by_row, 0)

    count = share(panels, cut, cuts)
    with tiles.ring(scratch, count, windows) as multiply:
        zeros = plgpu.layout_cast(jnp.zeros((_TILE_ROWS, TILE_N), jnp.float32), tiles.layout)
        total = lax.fori_loop(jnp.int32(0), count, add, zeros)
        total *= tiles.stretch(tiles.load_vector(inv_scale.at[span(columns, TILE_N)], 1), 1)
        tiles.store(scratch, out.at[span(cut * (sets * row_tiles) + row, _TILE_ROWS), span(column, TILE_N)], total)


def set_rows(layer: Layer) -> int:
    """The rows of a set's sequences, in whole tiles."""
    return pl.cdiv(layer.batch, _TILE_ROWS) * _TILE_ROWS
