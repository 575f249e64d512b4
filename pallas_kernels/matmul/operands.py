"""Makes the projection's operands: rows scaled into float16 terms, and padded with zeros."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels import ptx, scaling
from pallas_kernels.cell.description import Blocks, Cell
from pallas_kernels.geometry import FRAGMENT, whole_groups
from pallas_kernels.handover import Neighbours
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Arguments, Layer
from pallas_kernels.matmul.rows import Row, RowJob, for_each_row, for_each_step
from pallas_kernels.ptx import WARP, Lanes, Ref, splat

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


def prepare(layer: Layer, arguments: Arguments, neighbours: Neighbours, columns: int, k: int) -> Prepared:
    """With W padded to the product's `columns` and contraction length.

    The rows of W are reordered so that a unit's gates lie side by side, and take the cell's gains. Those of x
    are zeros past the lengths.
    """
    (w, r, *_), (handed, next_w), width = arguments.weights, neighbours, arguments.x.shape[3]
    measured = [each.reshape(-1, each.shape[3]) for each in (r, next_w) if each is not None]
    sizes, terms = (layer.options.cell, layer.directions, layer.hidden), layer.options.terms
    jobs = [RowJob(bind(_convert_w, *sizes, columns), layer.ensemble * columns, _lanes(k))]
    jobs += (RowJob(bind(_measure, n), len(each), _lanes(each.shape[1])) for n, each in enumerate(measured))
    types = operand_type(layer.ensemble * columns, k, terms), [operand_type(len(each), 1, 1)[1] for each in measured]
    weights = for_each_row(jobs, "lstm_weights", (w.reshape(-1, width), measured), types)
    if handed:
        return Prepared(Operand([handed.term.reshape(-1, width)], handed.inv_scale.reshape(-1, 1)), *weights)
    job = RowJob(_convert_x, layer.ensemble * layer.batch, _lanes(k))
    x_type = operand_type(layer.ensemble * layer.rows, stored_width(width), terms)
    x = for_each_step(layer, [job], "lstm_operands", (arguments.x.reshape(-1, width), arguments.lengths), x_type)
    return Prepared(x, *weights)


def _convert_w(cell: Cell, directions: int, hidden: int, columns: int, inputs: Any, outputs: Any, row: Row) -> None:
    (w, _), (out, _), (member, column) = inputs, outputs, divide(row.number, columns)
    direction, within = divide(column, cell.slots * whole_groups(hidden))
    unit, slot = divide(within, cell.slots)
    first = first_row(slot, cell.input_blocks, hidden)
    source = (member * directions + direction) * (len(cell.input_gates) * hidden) + first + unit
    exists = (direction < directions) & (unit < hidden) & (first >= 0)
    inv_scale = convert_row(w, source, exists, out.terms, row.number, row.lane, row.lanes)
    ptx.store(out.inv_scale, row.number, 0, [inv_scale * pick(slot, cell.gains, jnp.float32)], row.lane == 0)


def _measure(number: int, inputs: Any, outputs: Any, row: Row) -> None:
    matrix = inputs[1][number]
    inv_scale = convert_row(matrix, row.number, row.exists, [], row.number, row.lane, row.lanes, range(matrix.shape[1]))
    ptx.store(outputs[1][number], row.number, 0, [inv_scale], (row.lane == 0) & row.exists)


def _convert_x(layer: Layer, inputs: Any, out: Operand, row: Row) -> None:
    (x, lengths), live = inputs, row.exists
    if lengths is not None:
        (member, within), time_major = divide(row.number, layer.rows), layer.options.time_major
        time, sequence = divide(within, layer.batch) if time_major else divide(within, layer.steps)[::-1]
        live = time < ptx.load(lengths, member, sequence, when=row.exists)[0]
    inv_scale = convert_row(x, row.number, live, out.terms, row.number, row.lane, row.lanes, stores=row.exists)
    ptx.store(out.inv_scale, row.number, 0, [inv_scale], (row.lane == 0) & row.exists)


def _lanes(width: int) -> int:
    """The threads that share a row."""
    return min(WARP, pl.next_power_of_2(pl.cdiv(width, PIECE)))


def operand_type(rows: int, k: int, terms: int) -> Operand:
    term: Any = jax.ShapeDtypeStruct((rows, k), jnp.float16)
    return Operand([term] * terms, term.update(shape=(rows, 1), dtype=jnp.float32))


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
