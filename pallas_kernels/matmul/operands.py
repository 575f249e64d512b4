"""Makes the projection's operands: rows scaled into float16 terms, and padded with zeros."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.cell.description import Blocks
from pallas_kernels.geometry import FRAGMENT, whole_groups
from pallas_kernels.handover import Neighbours
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Arguments, Options
from pallas_kernels.matmul import tiles
from pallas_kernels.ptx import WARP, WARPGROUP, Lanes, Ref, splat

PIECE = 8  # the elements that a thread takes at once: 16 bytes of float16
_HELD = 4  # the pieces that a thread keeps between finding a row's scale and applying it


class Operand(NamedTuple):
    """A matrix for each member, one below the other. A row's value is the sum of its terms, times `inv_scale`."""

    terms: Sequence[Float[Array, "rows k"]]
    inv_scale: Float[Array, "rows 1"]


class Prepared(NamedTuple):
    """The projection's operands, and the inverse scale that each row would have of R and of any next layer's W."""

    x: Operand
    w: Operand
    measured: Sequence[Float[Array, "rows 1"]]


def stored_width(width: int) -> int:
    """That of the terms of x: whole fragments, whose rows start at whole sectors."""
    return pl.cdiv(width, FRAGMENT) * FRAGMENT


def prepare(arguments: Arguments, neighbours: Neighbours, columns: int, k: int, options: Options) -> Prepared:
    """In one launch, with W padded to the product's `columns` and contraction length.

    The rows of W are reordered so that a unit's gates lie side by side, and take the cell's gains. Those of x
    are zeros past the lengths.
    """
    (w, r, _), cell = arguments.weights, options.cell
    (ensemble, directions, _, hidden), (_, outer, inner, width) = r.shape, arguments.x.shape
    rows, (handed, next_w), lanes = ensemble * outer * inner, neighbours, _lanes(k)
    measured = [each.reshape(-1, each.shape[3]) for each in (r, next_w) if each is not None]

    def convert_w(refs: Any, out: Any, target: Lanes, lane: Lanes) -> None:
        member, column = divide(target, columns)
        direction, within = divide(column, cell.slots * whole_groups(hidden))
        unit, slot = divide(within, cell.slots)
        first = first_row(slot, cell.input_blocks, hidden)
        source = (member * directions + direction) * w.shape[2] + first + unit
        exists = (direction < directions) & (unit < hidden) & (first >= 0)
        inv_scale = convert_row(refs["w"], source, exists, out.w.terms, target, lane, lanes)
        ptx.store(out.w.inv_scale, target, 0, [inv_scale * pick(slot, cell.gains, jnp.float32)], lane == 0)

    def measure(number: int, refs: Any, out: Any, row: Lanes, lane: Lanes) -> None:
        matrix = refs["measured"][number]
        exists, size = row < matrix.shape[0], matrix.shape[1]
        inv_scale = convert_row(matrix, row, exists, [], row, lane, _lanes(size), range(size))
        ptx.store(out.measured[number], row, 0, [inv_scale], (lane == 0) & exists)

    def convert_x(refs: Any, out: Any, row: Lanes, lane: Lanes) -> None:
        live = exists = row < rows
        if refs["lengths"] is not None:
            member, within = divide(row, outer * inner)
            time, sequence = divide(within, inner)[:: 1 if options.time_major else -1]
            live = time < ptx.load(refs["lengths"], member, sequence, when=exists)[0]
        inv_scale = convert_row(refs["x"], row, live, out.x.terms, row, lane, lanes, stores=exists)
        ptx.store(out.x.inv_scale, row, 0, [inv_scale], (lane == 0) & exists)

    jobs = [RowJob(convert_w, ensemble * columns, lanes)]
    jobs += (RowJob(functools.partial(measure, n), len(each), _lanes(each.shape[1])) for n, each in enumerate(measured))
    sources: dict[str, Any] = {"w": w.reshape(-1, width), "measured": measured}
    x_type: Any = None
    if handed is None:
        jobs.append(RowJob(convert_x, rows, lanes))
        sources |= {"x": arguments.x.reshape(-1, width), "lengths": arguments.lengths}
        x_type = operand_type(rows, stored_width(width), options.terms)
    scales = [operand_type(len(each), 1, 1).inv_scale for each in measured]
    out = for_each_row(
        jobs, "lstm_operands", sources, Prepared(x_type, operand_type(ensemble * columns, k, options.terms), scales)
    )
    return out._replace(x=Operand([handed.term.reshape(-1, width)], handed.inv_scale.reshape(-1, 1))) if handed else out


def _lanes(width: int) -> int:
    """The threads that share a row."""
    return min(WARP, pl.next_power_of_2(pl.cdiv(width, PIECE)))


def operand_type(rows: int, k: int, terms: int) -> Operand:
    term: Any = jax.ShapeDtypeStruct((rows, k), jnp.float16)
    return Operand([term] * terms, term.update(shape=(rows, 1), dtype=jnp.float32))


class RowJob(NamedTuple):
    """`run` takes a launch's inputs, its outputs, a row's number and which of the row's `lanes` the thread is.

    The number may pass the last row's, unless the rows fill their blocks.
    """

    run: Callable[[Any, Any, Lanes, Lanes], None]
    rows: int
    lanes: int


def for_each_row[Out](jobs: Sequence[RowJob], name: str, inputs: Any, out_type: Out) -> Out:
    """Runs several jobs in one launch."""
    starts = list(itertools.accumulate((pl.cdiv(job.rows * job.lanes, WARPGROUP) for job in jobs), initial=0))

    def kernel(inputs: Any, out: Any) -> None:
        def run(job: RowJob, start: int) -> None:
            line, lane = divide(ptx.thread_index(), job.lanes)
            job.run(inputs, out, (block - start) * (WARPGROUP // job.lanes) + line, lane)

        block = lax.axis_index("block")
        for job, (start, stop) in zip(jobs, itertools.pairwise(starts), strict=True):
            pl.when((block >= start) & (block < stop))(functools.partial(run, job, start))

    grid: dict[str, Any] = {"grid": (starts[-1],), "grid_names": ("block",)}
    return plgpu.kernel(kernel, out_type=(out_type,), kernel_name=name, compiler_params=tiles.PARAMS, **grid)(inputs)[0]


def first_row(slot: Lanes, blocks: Blocks, hidden: int) -> Lanes:
    """Where a slot's block starts in one direction's weights. It is negative for a slot that has none."""
    return pick(slot, [-1 if block is None else block * hidden for block in blocks], jnp.int32)


def pick(index: Lanes, choices: Sequence[float], dtype: Any) -> Lanes:
    """Each thread's choice among constants."""
    chosen = splat(choices[0], dtype)
    for n, choice in enumerate(choices[1:], 1):
        chosen = jnp.where(index == n, splat(choice, dtype), chosen)
    return chosen


def convert_row(
    source: Ref,
    row: Lanes,
    exists: Lanes,
    terms: Sequence[Ref],
    target: Lanes,
    lane: Lanes,
    lanes: int,
    columns: range | None = None,
    least: float = 0.0,
    stores: Lanes | bool = True,
    start: ptx.Index = 0,
    read_only: bool = True,
) -> Lanes:
    """Converts one row with `lanes` threads, and returns its inverse scale. A long row is read twice.

    It fills all of the `target` row or some `columns`, moved by `start`, and is scaled as if it had an element of at
    `least` that size. With no `terms` it is only measured.
    """
    columns = columns or range(terms[0].shape[1])
    k = len(columns)
    pieces = pl.cdiv(k, lanes * PIECE)

    def column(piece: Any) -> Lanes:
        return (piece * lanes + lane) * PIECE

    def read(piece: Any) -> list[Lanes]:
        return load_piece(source, row, column(piece), exists, read_only)

    def write(piece: Any, values: Sequence[Lanes]) -> None:
        for term, words in zip(terms, scaling.to_terms(values, [scale], len(terms)), strict=True):
            ptx.store(term, target, start + column(piece), words, (column(piece) < k) & stores, [columns.start])

    def loop(body: Callable[[Any, Any], Any], start: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), jnp.int32(pieces), body, start)

    held = [read(piece) for piece in range(pieces)] if pieces <= _HELD else []
    if held:
        largest = ptx.largest([value for values in held for value in values])
    else:
        largest = loop(lambda piece, largest: ptx.largest([largest, *read(piece)]), splat(0, jnp.float32))
    if least:
        largest = jnp.maximum(largest, least)
    scale, inv_scale = scaling.scales(scaling.largest_among(largest, lanes))
    if not terms:
        return inv_scale
    for piece, values in enumerate(held):
        write(piece, values)
    if not held:
        loop(lambda piece, _: write(piece, read(piece)), None)
    return inv_scale


def load_piece(source: Ref, row: Lanes, column: Lanes, exists: Lanes, read_only: bool = True) -> list[Lanes]:
    """Reads from a row in the widest steps that its alignment allows, and gives zeros past its end."""
    size, width = source.dtype.itemsize, source.shape[1]
    step = min(16 // size, width & -width)
    values = []
    for offset in range(0, PIECE, step):
        words = ptx.load(source, row, column, [offset], step, exists & (column < width - offset), read_only)
        values += words if size == 4 else ptx.unpack(words, source.dtype)[:step]
    return values
