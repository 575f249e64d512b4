"""Tiles of a large product of float16 operands, fed through a ring of stages in shared memory."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.device import Device
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.ptx import Ref

TILE_N = 128  # the columns of a tile
TILE_K = 64  # what the contraction is padded to: one 128-byte row of float16
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)

type Sums = Float[Array, "rows columns"]


class Window(NamedTuple):
    """An operand of a tile: its terms in device memory, where its rows or columns start, and where its sum does."""

    terms: Sequence[Ref]
    start: Number
    k: Number | int = 0


class Midway(NamedTuple):
    """What is done to a tile's sums after their first `k` products, where the operands' scales change."""

    k: int
    change: Callable[[Sums], Sums]


class Multiply(Protocol):
    def __call__(self, tile: Number, midway: Midway | None = None) -> Sums:
        """The sums of a block's n-th tile. It must be called once for each, in order."""


type Windows = Callable[[Number], tuple[Window, Window]]
"""The left and the right operand of a block's n-th tile."""
type Finish = Callable[[Number, Callable[..., Sums]], None]
"""Given n and the tile's `Multiply`, which it must call once, stores the sums."""
type Vectors = Callable[[Number | int], Ref]
"""Values for the columns of a block's n-th tile, in device memory."""


@dataclasses.dataclass(frozen=True)
class Tiles(abc.ABC):
    """Tiles of `rows` by `TILE_N`, each a sum of `k` products. A subclass has one family of chips' instructions.

    Attributes:
        k_first: For each operand, whether it is stored as `[k, rows or columns]` and not the other way round.
        store_bound: Whether the results' stores, of `dtype`, may take longer than their products.
        running_total: Whether the caller keeps a tile of its own in registers while the next is multiplied.
    """

    device: Device
    rows: int
    k: int
    terms: int
    k_first: tuple[bool, bool] = False, False
    dtype: DTypeLike = jnp.float32
    store_bound: bool = False
    running_total: bool = False
    warpgroups: ClassVar[int] = 1

    @property
    @abc.abstractmethod
    def resident(self) -> int:
        """The blocks on a multiprocessor, which hide each other's waits."""

    @property
    @abc.abstractmethod
    def layout(self) -> Any:
        """That of the sums."""

    @abc.abstractmethod
    def scratch(self) -> Any:
        """The shared memory that `ring` and `store` need."""

    @abc.abstractmethod
    def ring(self, scratch: Any, count: Number, windows: Windows) -> AbstractContextManager[Multiply]:
        """Starts on `count` tiles. The ring runs on across tiles, so the next one arrives while this one is stored."""

    def run(self, scratch: Any, count: Number, windows: Windows, finish: Finish) -> None:
        with self.ring(scratch, count, windows) as multiply:
            lax.fori_loop(jnp.int32(0), count, lambda tile, _: finish(tile, functools.partial(multiply, tile)), None)

    def store(self, scratch: Any, window: Ref, sums: Sums) -> None:
        window[...] = sums.astype(self.dtype)

    def order(self, rows: int, columns: int) -> Order:
        """That of a matrix of so many tiles. If they are `store_bound`, a block keeps its column."""
        if self.store_bound:
            return Order(rows, columns, columns * min(rows, max(1, self.workers // columns)), columns)
        return Order(rows, columns, min(self.workers, rows * columns), columns)

    @property
    def own_rows(self) -> int:
        """Those of a warpgroup's sums."""
        return self.rows

    def own(self, rows: Ref) -> Ref:
        """This warpgroup's part of a reference to a tile's rows."""
        return rows

    def hold_vector(self, vectors: Vectors) -> Callable[[Number], Float[Array, " columns"]]:
        """`load_vector` for each tile: only once, if the block keeps its column and has the registers."""
        return lambda tile: self.load_vector(vectors(tile), 1)

    def load_vector(self, vector: Ref, axis: int) -> Float[Array, " size"]:
        """Values for a tile's rows or columns, from device memory."""
        return plgpu.load(vector if axis else self.own(vector), layout=self.layout.reduce(1 - axis), optimized=False)

    def stretch(self, vector: Float[Array, " size"], axis: int) -> Sums:
        """A tile that varies only along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.own_rows, TILE_N), (axis,)), self.layout)

    @property
    def workers(self) -> int:
        """The blocks that fill the device."""
        return self.resident * self.device.multiprocessors

    def stages(self, stage_k: int, other_bytes: int) -> int:
        """Those of `stage_k` that fit in a block's shared memory."""
        room = self.device.shared_bytes_each(self.resident) - other_bytes
        count = room // (self.terms * (self.rows + TILE_N) * stage_k * 2)
        assert count >= 2, f"{self} has no room for a ring"
        return count

    def launch(
        self, kernel: Callable[..., None], name: str, blocks: int, out_type: Any, **params: Any
    ) -> Callable[..., Any]:
        """`kernel` takes its operands, its results and the scratch memory. `params` are the compiler's."""
        return plgpu.kernel(
            kernel,
            out_type=out_type,
            scratch_types=[self.scratch()],
            grid=(blocks,),
            grid_names=("block",),
            num_threads=self.warpgroups,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=dataclasses.replace(PARAMS, reduction_scratch_bytes=0, **params),
        )

    def matrix(
        self,
        name: str,
        shape: tuple[int, int],
        operands: Any,
        windows: Callable[[Any, Number, Number], tuple[Window, Window]],
        unscale: Callable[[Any, Number, Number, Sums], Sums],
    ) -> Float[Array, "rows columns"]:
        """A whole matrix. Both functions take references to the `operands`, and a tile's row and column."""
        order = self.order(shape[0] // self.rows, shape[1] // TILE_N)

        def kernel(refs: Any, out: Ref, scratch: Any) -> None:
            def finish(n: Number, multiply: Callable[[], Sums]) -> None:
                row, column = order.locate(n)
                sums = unscale(refs, row, column, multiply())
                self.store(scratch, out.at[span(row, self.rows), span(column, TILE_N)], sums)

            self.run(scratch, order.count(), lambda n: windows(refs, *order.locate(n)), finish)

        return self.launch(kernel, name, order.blocks, jax.ShapeDtypeStruct(shape, self.dtype))(operands)


def span(number: Number | int, size: int) -> Any:
    """The `number`-th slice of `size` elements."""
    return pl.ds(number * size, size)
