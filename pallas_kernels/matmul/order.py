"""Which block makes which tile of a matrix, and when."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels.indexing import divide
from pallas_kernels.kernel import cluster_index

type Number = Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Order:
    """Blocks alternate at `rows` by `columns` tiles, row by row, so that those that share operands run together.

    They finish one `band` of columns before they start the next.
    """

    rows: Number | int
    columns: int
    blocks: int
    band: int

    def count(self) -> Number:
        """This block's tiles."""
        return share(self.rows * self.columns, cluster_index(), self.blocks)

    def locate(self, n: Number | int) -> tuple[Number, Number]:
        """The row and column of this block's n-th tile."""
        block = cluster_index()
        if self.band < self.columns:
            band, within = divide(n * self.blocks + block, self.rows * self.band)
            width = jnp.minimum(self.band, self.columns - band * self.band)
            return lax.div(within, width), band * self.band + lax.rem(within, width)
        if self.blocks % self.columns:
            return divide(n * self.blocks + block, self.columns)
        row, column = divide(block, self.columns)  # it keeps its column
        return n * (self.blocks // self.columns) + row, column


def share(total: Number | int, worker: Number, workers: int) -> Number:
    """How many of `total` tiles a worker gets, when they alternate."""
    return divide(total - worker + workers - 1, workers)[0]
