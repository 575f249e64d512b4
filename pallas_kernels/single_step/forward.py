"""A single step's masks, launches and product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.cells import GATES
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Carry, Options, Weights
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.order import Number, Order
from pallas_kernels.matmul.tiles import TILE_N, Midway, Sums, Tiles, Window, span
from pallas_kernels.ptx import Ref
from pallas_kernels.recurrence.forward import Forward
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
    cell: CellInputs


def pays(hidden: int, batch: int) -> bool:
    """Whether the kernel is faster than XLA for a batch. Fitted to steps in a `lax.scan` on an H100.

    Each step converts the weights anew, which only many sequences repay. With few units, both wait for the launches.
    """
    return batch >= max(_FEWEST_SEQUENCES, hidden // 2) and batch * hidden >= _FEWEST_UNITS


@functools.partial(jax.jit, static_argnames=("options", "out_dtype", "tile_rows"))
def forward(
    weights: Weights,
    x: Float[Array, "ensemble _ _ input"],
    carry: Carry | None,
    lengths: Int[Array, "ensemble batch"] | None,
    resets: Bool[Array, "ensemble _ _"] | None,
    *,
    options: Options,
    out_dtype: DTypeLike,
    tile_rows: int | None = None,
) -> Forward:
    """What the recurrence's `forward` gives for one step, with nothing saved."""
    (ensemble, directions, _, hidden), width, terms = weights.r.shape, x.shape[3], options.terms
    assert x.shape[1 if options.time_major else 2] == 1
    sets, batch = ensemble * directions, x.shape[1] * x.shape[2]
    usual = TILE_N // terms
    tile_rows = tile_rows or rows_for(options.device, terms, (sets, batch, GATES * hidden), width + hidden, usual)
    sizes = Sizes(sets, batch, width, hidden, tile_rows, options)
    before = carry or (jnp.zeros((ensemble, directions, batch, hidden), jnp.float32),) * options.cell.states
    if resets is not None:  # In reverse, a boundary comes after its step.
        resets = resets.reshape(ensemble, 1, batch) & ~np.reshape(options.reverse, (1, directions, 1))
        resets = resets.reshape(-1, 1).astype(jnp.int32)

    after = _launch(sizes, weights, x.reshape(-1, width), [each.reshape(-1, hidden) for each in before], resets)
    after = [each.reshape(before[0].shape) for each in after]
    h = after[-1]
    if lengths is not None:
        live = lengths[:, None, :, None] > 0
        after, h = [jnp.where(live, *each) for each in zip(after, before, strict=True)], jnp.where(live, h, 0.0)
    return Forward(h.swapaxes(1, 2).reshape(*x.shape[:3], -1).astype(out_dtype), tuple(after), None, None)


def _launch(
    sizes: Sizes,
    weights: Weights,
    x: Float[Array, "sequences input"],
    carry: Sequence[Float[Array, "carries hidden"]],
    resets: Int[Array, "carries 1"] | None,
) -> Sequence[Float[Array, "carries hidden"]]:
    options = sizes.options
    left, right = prepare(sizes, weights, x, carry[-1], resets)
    tiles = tiles_for(options.device, sizes.tile_rows, sizes.halves[1].stop, options.terms)
    order = tiles.order(sizes.row_tiles, sizes.sets * sizes.column_tiles)
    extra = None if weights.extra is None else weights.extra.reshape(sizes.sets, -1)
    cell = CellInputs(right.affine, carry[0], resets, extra)
    inputs = _Inputs(left.terms, right.terms, left.x_inv_scale.ravel(), right.ratio.ravel(), left.h_scale.ravel(), cell)
    out_type = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in carry]
    kernel = functools.partial(_kernel, sizes, tiles, order)
    launch = tiles.launch(kernel, "lstm_single_step", order.blocks, (out_type,), approx_math=not options.highest)
    return launch(inputs)[0]


def _kernel(sizes: Sizes, tiles: Tiles, order: Order, inputs: _Inputs, out: Sequence[Ref], scratch: Any) -> None:
    """The order has each set's columns beside the last one's."""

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

        def to_scale_of_h(sums: Sums) -> Sums:
            ratio = tiles.stretch(tiles.load_vector(inputs.ratio.at[columns], 1), 1)
            sums = sums * by_row(inputs.x_inv_scale) * ratio * by_row(inputs.h_scale)
            # The zeros of a gate that has no input make NaN of an infinite one.
            return jnp.where(ratio == 0, 0.0, sums) if None in sizes.options.cell.input_rows else sums

        sums = multiply(Midway(sizes.halves[0].stop, to_scale_of_h))
        sums *= tiles.stretch(scaling.invert(tiles.load_vector(inputs.h_scale.at[rows], 0)), 0)
        row, column = order.locate(n)
        sequences = [row * tiles.rows + each for each in tiles.thread_rows()]
        run_cell(sizes, inputs.cell, out, sequences, column, ptx.from_tile(sums))

    tiles.run(scratch, order.count(), windows, finish)
