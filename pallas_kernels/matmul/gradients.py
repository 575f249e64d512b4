"""The gradients of a layer's input and weights: two large products of the gates' cotangents."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import scaling
from pallas_kernels.cells.cell import GATES, Blocks, to_blocks, to_gates
from pallas_kernels.device import Device
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer, Weights
from pallas_kernels.matmul import tiles
from pallas_kernels.matmul.rescale import Sources, Widths, rescale
from pallas_kernels.matmul.row_table import ONE_SCALE, History, Sets, row_table
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Number, Tiles, span
from pallas_kernels.ptx import Ref

_RESIDENT = 2  # blocks on a multiprocessor, which hide each other's waits
_LONGEST_CHAIN = 512  # stages that the tensor cores add up, rounding towards zero
_TILE_STAGES = 8  # what a tile's store costs, in stages


@functools.partial(jax.jit, static_argnames=("parts", "layer"))
def gradients(
    w: Float[Array, "ensemble directions rows input"],
    history: History,
    dz: Sequence[Float[Array, "steps columns"]],
    dz_inv_scale: Float[Array, "steps groups"],
    parts: int,
    layer: Layer,
) -> tuple[Weights, Float[Array, "ensemble _ _ input"]]:
    """From the terms and scales that the backward recurrence wrote. The weights get a sum for each part."""
    (ensemble, directions, _, width), hidden = w.shape, layer.hidden
    cell, device = layer.options.cell, layer.options.device
    widths, tile_rows = Widths.of(width, hidden), TILE_N // len(dz)
    weight_tiles = ensemble * parts * (directions * widths.gates // tile_rows) * ((widths.x + widths.h) // TILE_N)
    rows = len(dz_inv_scale) // (ensemble * parts)
    cuts = _cuts(pl.cdiv(rows, TILE_K), weight_tiles, _RESIDENT * device.multiprocessors)
    granule = math.lcm(cuts * TILE_K, tile_rows)
    sets = Sets(layer, parts, pl.cdiv(rows, granule) * granule, cuts)

    table, inv_scales = row_table(sets, history, dz_inv_scale)
    x, y, h0 = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (history.x, history.y, history.h0))
    dz, read = rescale(table, Sources(dz, dz_inv_scale, x, y, h0), widths)

    w = to_gates(w.reshape(ensemble, directions, -1, hidden, width), cell.input_rows, axis=2)
    dx = _by_input(dz, inv_scales.rows.ravel(), w, widths, tile_rows, device).reshape(ensemble * parts, sets.rows, -1)
    sums = _by_weights(dz, read, sets, widths, tile_rows, device)
    sums = sums.reshape(ensemble * parts, cuts, directions, -1, GATES, 2, widths.x + widths.h).sum(axis=1)
    sums = sums.swapaxes(2, 3).reshape(ensemble * parts, directions, GATES, -1, widths.x + widths.h)[:, :, :, :hidden]

    def gradient(rows: Blocks, start: int, count: int, inv_scale: Any) -> Array:
        blocks = to_blocks(sums[..., start : start + count], rows, axis=2).reshape(ensemble * parts, -1)
        return (blocks * inv_scale * inv_scales.top).reshape(ensemble, parts, directions, -1, count)

    def bias(rows: Blocks) -> Array:
        return gradient(rows, width, 1, 1 / ONE_SCALE)[..., 0]

    apart = itertools.count()  # the biases of gates that have no input
    extra = tuple(next(apart) if block is None else None for block in cell.input_rows)
    dweights = Weights(
        gradient(cell.input_rows, 0, width, inv_scales.x),
        gradient(cell.recurrent_rows, widths.x, hidden, inv_scales.h),
        bias(cell.input_rows),
        bias(extra) if None in cell.input_rows else None,
    )
    return dweights, sets.restore(dx[..., :width]).astype(history.x.dtype)


def _cuts(stages: int, count: int, workers: int) -> int:
    """Into how many sums to cut each of `count` tiles, so that the workers end soonest."""
    fewest = pl.cdiv(stages, _LONGEST_CHAIN)
    options = range(fewest, fewest + min(stages, workers))
    return min(options, key=lambda cuts: pl.cdiv(cuts * count, workers) * (pl.cdiv(stages, cuts) + _TILE_STAGES))


def _by_input(
    dz: Sequence[Float[Array, "rows k"]],
    inv_scale: Float[Array, " rows"],
    w: Float[Array, "ensemble directions 4 hidden input"],
    widths: Widths,
    tile_rows: int,
    device: Device,
) -> Float[Array, "rows padded"]:
    """dz W. The rows of W are put in the order of dz's columns: pairs of units, gate by gate."""
    (ensemble, directions, _, hidden, width), (rows, k) = w.shape, dz[0].shape
    column_tiles = pl.cdiv(width, TILE_N)
    padding = (0, 0), (0, 0), (0, widths.gates // GATES - hidden), (0, -width % TILE_N)
    w = jnp.pad(w.reshape(ensemble * directions, GATES, -1, width), padding)
    w = w.reshape(ensemble * directions, GATES, -1, 2, w.shape[-1]).swapaxes(1, 2).reshape(ensemble, k, -1)
    w_scale, w_inv_scale = scaling.scales(jnp.abs(w).max(axis=1))
    product = Tiles(tile_rows, k // TILE_K, len(dz), device.shared_bytes_each(_RESIDENT), (False, True))

    def locate(job: Number) -> tuple[Number, Any, Any]:
        row, column = divide(job, column_tiles)
        return divide(row, rows // (ensemble * tile_rows))[0], span(row, tile_rows), span(column, TILE_N)

    def windows(refs: Any, job: Number, step: Number) -> list[Ref]:
        (member, row, column), stage = locate(job), span(step, TILE_K)
        return [term.at[row, stage] for term in refs["dz"]] + [term.at[member, stage, column] for term in refs["w"]]

    def finish(refs: Any, out: Ref, job: Number, multiply: Any) -> None:
        member, row, column = locate(job)
        sums = multiply() * product.stretch(tiles.load_vector(refs["w_inv_scale"].at[member, column], 1), 1)
        out[row, column] = sums * product.stretch(tiles.load_vector(refs["inv_scale"].at[row], 0), 0)

    operands = {
        "dz": dz,
        "w": scaling.split(w * w_scale[:, None], len(dz)),
        "inv_scale": inv_scale,
        "w_inv_scale": w_inv_scale,
    }
    return _launch("lstm_dx", product, operands, (rows, column_tiles * TILE_N), device, windows, finish)


def _by_weights(
    dz: Sequence[Float[Array, "rows gates"]],
    read: Sequence[Float[Array, "rows read"]],
    sets: Sets,
    widths: Widths,
    tile_rows: int,
    device: Device,
) -> Float[Array, "sums columns"]:
    """For each cut of each set, dz transposed times the input, the one and its own direction's h."""
    (rows, gates), steps = dz[0].shape, sets.rows // (sets.cuts * TILE_K)
    row_tiles, column_tiles = gates // tile_rows, (widths.x + widths.h) // TILE_N
    product = Tiles(tile_rows, steps, len(dz), device.shared_bytes_each(_RESIDENT), (True, True))

    def windows(refs: Any, job: Number, step: Number) -> list[Ref]:
        row, column = divide(job, column_tiles)
        cut, row = divide(row, row_tiles)
        direction, stage = divide(row, widths.gates // tile_rows)[0], span(cut * steps + step, TILE_K)
        column += jnp.where(column < widths.x // TILE_N, 0, direction * (widths.h // TILE_N))
        left, right = span(row, tile_rows), span(column, TILE_N)
        return [term.at[stage, left] for term in refs["dz"]] + [term.at[stage, right] for term in refs["read"]]

    def finish(_: Any, out: Ref, job: Number, multiply: Any) -> None:
        row, column = divide(job, column_tiles)
        out[span(row, tile_rows), span(column, TILE_N)] = multiply()

    shape = rows // (steps * TILE_K) * gates, column_tiles * TILE_N
    return _launch("lstm_dw", product, {"dz": dz, "read": read}, shape, device, windows, finish)


def _launch(
    name: str, product: Tiles, operands: Any, shape: tuple[int, int], device: Device, windows: Any, finish: Any
) -> Array:
    """Blocks take turns at the tiles of a matrix, row by row, so that those that share operands run together."""
    jobs = shape[0] * shape[1] // (product.rows * TILE_N)
    workers = min(_RESIDENT * device.multiprocessors, jobs)

    def kernel(refs: Any, out: Ref, stages: tiles.Stages) -> None:
        worker = lax.axis_index("block")
        product.run(
            stages,
            tiles.share(jobs, worker, workers),
            lambda n, step: windows(refs, n * workers + worker, step),
            lambda n, multiply: finish(refs, out, n * workers + worker, multiply),
        )

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[product.stages()],
        grid=(workers,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=tiles.PARAMS,
    )(operands)
