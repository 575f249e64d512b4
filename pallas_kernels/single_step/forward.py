"""A single step's masks, launches and product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.cell import MOST_GATES
from pallas_kernels.forward_pass import Forward
from pallas_kernels.geometry import RedoGeometry
from pallas_kernels.handover import ALONE
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import bind
from pallas_kernels.layer import Arguments, Layer, Options, in_32_bits
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.order import Number
from pallas_kernels.matmul.tiles import TILE_N, Midway, Sums, Tiles, Window, span
from pallas_kernels.ptx import Ref
from pallas_kernels.recurrence.check import Evidence
from pallas_kernels.recurrence.constants import Constants
from pallas_kernels.recurrence.forward import Outputs
from pallas_kernels.recurrence.redo.forward import redo_forward
from pallas_kernels.single_step.epilogue import CellInputs, run_cell
from pallas_kernels.single_step.operands import Sizes, prepare

_FEWEST_SEQUENCES = 256
_FEWEST_UNITS = 1 << 17


class _Inputs(NamedTuple):
    """The operands, with their vectors flat for the tiles' loads, and what the cell reads."""

    left: Sequence[Ref]
    right: Sequence[Ref]
    x_inv_scale: Ref
    ratio: Ref
    h_scale: Ref
    r_inv_scale: Ref
    cell: CellInputs


def pays(hidden: int, batch: int) -> bool:
    """Whether the kernel is faster than XLA for a batch. Fitted to steps in a `lax.scan` on an H100.

    Each step converts the weights anew, which only many sequences repay. With few units, both wait for the launches.
    """
    return batch >= max(_FEWEST_SEQUENCES, hidden // 2) and batch * hidden >= _FEWEST_UNITS


@functools.partial(jax.jit, static_argnames=("options", "out_dtype", "tile_rows"))
@in_32_bits
def forward(arguments: Arguments, *, options: Options, out_dtype: DTypeLike, tile_rows: int | None = None) -> Forward:
    """What a layer's `forward` gives for one step, with nothing saved. The cell is an LSTM or a GRU."""
    layer, (x, _, carry, _, lengths, resets) = Layer.of(arguments, options, lambda *_: RedoGeometry(1)), arguments
    sets, batch, hidden, width, terms = (
        layer.ensemble * layer.directions,
        layer.batch,
        layer.hidden,
        x.shape[3],
        options.terms,
    )
    assert layer.steps == 1
    usual = TILE_N // terms
    tile_rows = tile_rows or rows_for(options.device, terms, (sets, batch, MOST_GATES * hidden), width + hidden, usual)
    before = carry or (jnp.zeros(layer.carry_shape, jnp.float32),) * options.cell.states
    if resets is not None:  # In reverse, a boundary comes after its step.
        resets = resets.reshape(layer.ensemble, 1, batch) & ~np.reshape(options.reverse, (1, -1, 1))
        resets = resets.reshape(-1, 1).astype(jnp.int32)

    sizes = Sizes(sets, batch, width, hidden, tile_rows, options)
    after, evidence = _launch(sizes, arguments, [each.reshape(-1, hidden) for each in before], resets)
    out, redone = redo_forward(layer, arguments, ALONE, evidence, Outputs([], after, None, None), None)
    after = [each.reshape(layer.carry_shape) for each in out.carry]
    h = after[-1]
    if lengths is not None:
        live = lengths[:, None, :, None] > 0
        after, h = [jnp.where(live, *each) for each in zip(after, before, strict=True)], jnp.where(live, h, 0.0)
    y = h.swapaxes(1, 2).reshape(*x.shape[:3], -1).astype(out_dtype)
    return Forward((y,), tuple(after), None, None, redone.sequences)


def _launch(
    sizes: Sizes,
    arguments: Arguments,
    carry: Sequence[Float[Array, "carries hidden"]],
    resets: Int[Array, "carries 1"] | None,
) -> tuple[Sequence[Float[Array, "carries hidden"]], Evidence]:
    options = sizes.options
    left, right, x_inv_scale = prepare(
        sizes, arguments.weights, arguments.x.reshape(-1, sizes.width), carry[-1], resets
    )
    tiles = tiles_for(options.device, sizes.tile_rows, sizes.halves[1].stop, options.terms)
    vectors = left.x_inv_scale.ravel(), right.ratio.ravel(), left.h_scale.ravel(), right.r_inv_scale.ravel()
    inputs = _Inputs(left.terms, right.terms, *vectors, CellInputs(carry, resets, *Constants.of(arguments)[:2]))
    out_type = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in carry]
    blocks = min(tiles.workers, sizes.row_tiles * sizes.sets * sizes.column_tiles)
    out = tiles.kernel("lstm_single_step", bind(_kernel, sizes), blocks)(inputs, out_type)
    return out, Evidence(x_inv_scale, right.w_inv_scale, [right.r_inv_scale])


def _kernel(sizes: Sizes, tiles: Tiles, scratch: Any, inputs: _Inputs, out: Sequence[Ref]) -> None:
    """The order has each set's columns beside the last one's."""
    order = tiles.order(sizes.row_tiles, sizes.sets * sizes.column_tiles)

    def operands(n: Number) -> tuple[Any, Any]:
        """A tile's rows of the left operand, and of the right."""
        row, column = order.locate(n)
        return span(divide(column, sizes.column_tiles)[0] * sizes.row_tiles + row, tiles.rows), span(column, TILE_N)

    def windows(n: Number) -> tuple[Window, Window]:
        rows, columns = operands(n)
        return Window(inputs.left, rows.start), Window(inputs.right, columns.start)

    def finish(n: Number, multiply: Callable[[Midway], Sums]) -> None:
        rows, columns = operands(n)

        def by_row(vector: Ref) -> Sums:
            return tiles.stretch(tiles.load_vector(vector.at[rows], 0), 0)

        def by_column(vector: Ref) -> Sums:
            return tiles.stretch(tiles.load_vector(vector.at[columns], 1), 1)

        def to_scale_of_h(sums: Sums) -> Sums:
            return sums * by_row(inputs.x_inv_scale) * by_column(inputs.ratio) * by_row(inputs.h_scale)

        sums = multiply(Midway(sizes.halves[0].stop, to_scale_of_h))
        sums *= tiles.stretch(scaling.invert(tiles.load_vector(inputs.h_scale.at[rows], 0)), 0)
        sums *= by_column(inputs.r_inv_scale)
        row, column = order.locate(n)
        sequences = [row * tiles.rows + each for each in tiles.thread_rows()]
        run_cell(sizes, inputs.cell, out, sequences, column, ptx.from_tile(sums))

    tiles.run(scratch, order.count(), windows, finish)
