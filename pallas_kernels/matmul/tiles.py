"""Tiles of a large product of float16 operands, fed through a ring of stages in shared memory."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pallas_kernels import ptx
from pallas_kernels.device import Device
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import Kernel, bind
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.ptx import WARP, WARPGROUP, Lanes, Ref

TILE_N = 128  # the columns of most tiles
TILE_K = 64  # what the contraction is padded to: one 128-byte row of float16
BLOCK_ROWS = 64  # those of one `wgmma`, of which a warp has 16
ROW_BLOCK = 256  # every tile's rows divide it

type Sums = Float[Array, "rows columns"]


class Window(NamedTuple):
    """An operand of a tile: its terms in device memory, where its rows or columns start, and where its sum does.

    With a `matrix`, each term is a stack of matrices, and the window may reach past that one's edges, into zeros.
    The last of `AnyRows` is no such edge. So tiles are lined up with that row, and the first starts before row zero.
    """

    terms: Sequence[Ref]
    start: Number
    k: Number | int = 0
    matrix: Number | None = None

    def visit(self, read: Callable[["Window"], None]) -> None:
        read(self)


class Either(NamedTuple):
    """An operand that comes from one array in some tiles, and from another in the rest."""

    is_first: Bool[Array, ""]
    first: Window
    second: Window

    def visit(self, read: Callable[[Window], None]) -> None:
        lax.cond(self.is_first, lambda: read(self.first), lambda: read(self.second))


class Box(NamedTuple):
    """Scales that come with each stage: part of one of a stack of bfloat16 matrices, with zeros past its edges.

    `corner` gives its first row and column for the stage that starts k products in. Loads of a thread's own would
    wait behind the ring's copies for longer than a stage takes.
    """

    matrices: Ref
    matrix: Number
    corner: Callable[[Number], tuple[Number | int, Number]]


class Midway(NamedTuple):
    """What is done to a tile's sums after their first `k` products, where the operands' scales change."""

    k: int
    change: Callable[[Sums], Sums]


type Block = Sequence[Sequence[Sequence[Lanes]]]
"""64 rows of a stage's left operand: for each term and each 16 of the contraction, the four words of an `mma`."""


class Stage(NamedTuple):
    """What a warpgroup has of the stage that starts `k` products in. `read` gives a word of one of its boxes."""

    k: Number
    blocks: Sequence[Block]
    read: Callable[[int, Lanes], Lanes]


class Rescale[State](Protocol):
    """Gives a tile's left operand one scale along the contraction, in registers, on its way to the tensor cores."""

    def begin(self) -> State: ...

    def stage(self, stage: Stage, state: State, use: Callable[[int, Block], None]) -> State:
        """Scales each of the stage's blocks in turn, and uses it."""

    def end(self, state: State) -> None: ...


class Multiply(Protocol):
    def __call__(self, tile: Number, midway: Midway | None = None, rescale: Rescale | None = None) -> Sums:
        """The sums of a block's n-th tile. It must be called once for each, in order."""


type Windows = Callable[[Number], tuple[Window, Window | Either, *tuple[Box, ...]]]
"""The left and the right operand of a block's n-th tile, and its boxes."""
type Finish = Callable[[Number, Callable[..., Sums]], None]
"""Given n and the tile's `Multiply`, which it must call once, stores the sums."""
type Vectors = Callable[[Number | int], Ref]
"""Values for the columns of a block's n-th tile, in device memory."""


@dataclasses.dataclass(frozen=True)
class Tiles(abc.ABC):
    """Tiles of `rows` by `columns`, each a sum of `k` products. A subclass has one family of chips' instructions.

    Attributes:
        k_first: For each operand, whether it is stored as `[k, rows or columns]` and not the other way round.
            A product with such an operand needs a `Rescale`.
        store_bound: Whether the results' stores, of `dtype`, may take longer than their products.
        running_total: Whether the caller keeps a tile of its own in registers while the next is multiplied.
        boxes: The shape of each `Box`.
    """

    device: Device
    rows: int
    k: int
    terms: int
    k_first: tuple[bool, bool] = False, False
    dtype: DTypeLike = jnp.float32
    store_bound: bool = False
    running_total: bool = False
    boxes: tuple[tuple[int, int], ...] = ()
    columns: int = TILE_N
    warpgroups: ClassVar[int] = 1
    stage_k: ClassVar[int] = TILE_K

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

    def blocks(self, columns: int) -> int:
        """Those for a matrix that is so many tiles wide. If they are `store_bound`, a block keeps its column."""
        return columns * max(1, self.workers // columns) if self.store_bound else self.workers

    def order(self, rows: Number | int, columns: int) -> Order:
        return Order(rows, columns, self.blocks(columns), columns)

    @property
    def own_rows(self) -> int:
        """Those of a warpgroup's sums."""
        return self.rows

    def own(self, rows: Ref) -> Ref:
        """This warpgroup's part of a reference to a tile's rows."""
        return rows

    def thread_rows(self) -> list[Lanes]:
        """Those of the tile that a thread has in its sums: two of each block."""
        warpgroup, thread = divide(ptx.thread_index(), WARPGROUP)
        warp, lane = divide(thread, WARP)
        first = warpgroup * self.own_rows + 16 * warp + (lane >> 2)
        return [first + (block + half) for block in range(0, self.own_rows, BLOCK_ROWS) for half in (0, 8)]

    def hold_vector(self, vectors: Vectors) -> Callable[[Number], Float[Array, " columns"]]:
        """`load_vector` for each tile: only once, if the block keeps its column and has the registers."""
        return lambda tile: self.load_vector(vectors(tile), 1)

    def load_vector(self, vector: Ref, axis: int) -> Float[Array, " size"]:
        """Values for a tile's rows or columns, from device memory."""
        return plgpu.load(vector if axis else self.own(vector), layout=self.layout.reduce(1 - axis), optimized=False)

    def stretch(self, vector: Float[Array, " size"], axis: int) -> Sums:
        """A tile that varies only along `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (self.own_rows, self.columns), (axis,)), self.layout)

    def by_rows(self, values: Sequence[Lanes]) -> Sums:
        """A tile with one value in each of the `thread_rows`."""
        width, blocks = self.adjacent_columns, itertools.batched(values, 2)
        registers = [[value] * width for block in blocks for _ in range(self.columns // (4 * width)) for value in block]
        return ptx.as_tile(registers, (self.own_rows, self.columns), self.layout)

    @property
    def adjacent_columns(self) -> int:
        """How many a thread has side by side."""
        return 2

    @property
    def workers(self) -> int:
        """The blocks that fill the device."""
        return self.resident * self.device.multiprocessors

    @property
    def loads(self) -> Any:
        """The stages of a tile. Inside a kernel, `k` may be read at run time."""
        return divide(self.k, self.stage_k)[0]

    def looking_ahead(self, stages: int) -> Callable[[Number, Number], tuple[Number, Number]]:
        """From a tile and one of its stages, those that come so many `stages` later.

        It does not divide by a `k` that is read at run time, which would hold up every stage.
        """
        loads = self.loads
        if isinstance(loads, int):  # dividing by a constant takes fewer instructions than what follows
            return lambda tile, part: divide(tile * loads + part + stages, loads)
        tiles, parts = divide(jnp.int32(stages), loads)

        def later(tile: Number, part: Number) -> tuple[Number, Number]:
            wraps = jnp.int32(part + parts >= loads)
            return tile + tiles + wraps, part + parts - wraps * loads

        return later

    @property
    def stage_words(self) -> int:
        return (self.terms * (self.rows + self.columns) * self.stage_k + sum(map(math.prod, self.boxes))) // 2

    def stages(self, other_bytes: int) -> int:
        """Those that fit in a block's shared memory."""
        room = self.device.shared_bytes_each(self.resident) - other_bytes
        count = room // (4 * self.stage_words)
        assert count >= 2, f"{self} has no room for a ring"
        return count

    def kernel(self, name: str, body: Callable[..., None], blocks: int) -> Kernel:
        """The `body` takes the tiles and their scratch memory first."""
        return Kernel(name, bind(_with_scratch, self, body), blocks, self.warpgroups * WARPGROUP, auto_barriers=True)

    def term_pairs(self) -> list[tuple[int, int]]:
        """Those of the left operand and of the right that are multiplied, the smallest first."""
        return [(0, 0)] if self.terms == 1 else [(1, 0), (0, 1), (0, 0)]


def _with_scratch(tiles: Tiles, body: Callable[..., None], *arguments: Any) -> None:
    pl.run_scoped(lambda scratch: body(tiles, scratch, *arguments), tiles.scratch(), collective_axes="warpgroup")


def front_padding(rows: Any) -> Any:
    """What makes whole `ROW_BLOCK`s of so many rows."""
    return -rows & (ROW_BLOCK - 1)


def over_stages[Carried](
    stages: int,
    add: Callable[[Number, Carried, Any], tuple[Carried, Any]],
    sums: Carried,
    midway: tuple[int, Callable[[Carried], Carried]] | None,
    rescale: Rescale | None,
) -> Carried:
    """Runs `add` on each stage's number, the sums and the state of `rescale`. `midway` has a stage and a change."""

    def run(start: int, stop: int, carried: tuple[Carried, Any]) -> tuple[Carried, Any]:
        return lax.fori_loop(jnp.int32(start), jnp.int32(stop), lambda n, carried: add(n, *carried), carried)

    state = rescale and rescale.begin()
    if midway:
        sums, state = run(0, midway[0], (sums, state))
        sums = midway[1](sums)
    sums, state = run(midway[0] if midway else 0, stages, (sums, state))
    if rescale:
        rescale.end(state)
    return sums


def span(number: Number | int, size: int) -> Any:
    """The `number`-th slice of `size` elements."""
    return pl.ds(number * size, size)
