"""The gradients of a layer's input and weights: two large products of the gates' cotangents."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import scaling, tiles
from pallas_kernels.assembly import Ref
from pallas_kernels.geometry import GATES, Options
from pallas_kernels.rescale import NOWHERE, Rows, Sources, Widths, rescale
from pallas_kernels.team import divide
from pallas_kernels.tiles import COLUMNS, DEPTH, Number, Tiles, span

_RESIDENT = 2  # blocks on a multiprocessor, which hide each other's waits
_LONGEST_CHAIN = 512  # stages that the tensor cores add up, rounding towards zero
_ONE_UP = 2.0**scaling.TOP  # of the column of ones, which gives the bias's gradient
_TILE_STAGES = 8  # what a tile's store costs, in stages


class Steps(NamedTuple):
    """What a layer's steps read, and the masks that say which. `x_down` is the scale that the projection found."""

    x: Float[Array, "members _ _ input"]
    x_down: Float[Array, "members _ _"]
    y: Float[Array, "members _ _ output"]
    h0: Float[Array, "members directions batch hidden"] | None
    lengths: Int[Array, "members batch"] | None
    resets: Bool[Array, "members _ _"] | None


class Gradients(NamedTuple):
    """Those of the weights are sums over each of the equal parts of the batch."""

    x: Float[Array, "members _ _ input"]
    w: Float[Array, "members parts directions gates input"]
    r: Float[Array, "members parts directions gates hidden"]
    b: Float[Array, "members parts directions gates"]


class _Downs(NamedTuple):
    """The scales of the cotangents' rows and their largest, and on top of that those of the input and of h."""

    rows: Float[Array, "sets rows"]
    top: Float[Array, "sets 1"]
    x: Float[Array, "sets 1"]
    h: Float[Array, "sets 1"]


@dataclasses.dataclass(frozen=True)
class _Sets:
    """Each part of each member's batch is a set of rows, padded to `rows`, and cut into `cuts` for its sum."""

    shape: tuple[int, ...]
    parts: int
    time_major: bool
    rows: int
    cuts: int

    def arrange(self, steps: Array, fill: Any = 0) -> Array:
        """From `[members, _, _, ...]` to `[sets, rows, ...]`."""
        split = steps.reshape(*self._split_shape(), *steps.shape[3:]).swapaxes(1, 2)
        sets = split.reshape(self.shape[0] * self.parts, -1, *steps.shape[3:])
        padding = [(0, self.rows - sets.shape[1] if axis == 1 else 0) for axis in range(sets.ndim)]
        return jnp.pad(sets, padding, constant_values=fill)

    def restore(self, sets: Float[Array, "sets rows columns"]) -> Float[Array, "members _ _ columns"]:
        members, outer, parts, inner = self._split_shape()
        split = sets[:, : outer * inner].reshape(members, parts, outer, inner, -1)
        return split.swapaxes(1, 2).reshape(*self.shape, -1)

    def _split_shape(self) -> tuple[int, int, int, int]:
        members, first, second = self.shape
        outer = first if self.time_major else 1
        return members, outer, self.parts, first * second // (outer * self.parts)


@functools.partial(jax.jit, static_argnames=("parts", "options"))
def gradients(
    w: Float[Array, "members directions gates input"],
    steps: Steps,
    dz: Sequence[Float[Array, "steps columns"]],
    dz_down: Float[Array, "steps groups"],
    parts: int,
    options: Options,
) -> Gradients:
    """From the planes and scales that the backward recurrence wrote."""
    (members, directions, gates, width), hidden = w.shape, w.shape[2] // GATES
    widths, planes = Widths.of(width, hidden), len(dz)
    tile_rows, workers = COLUMNS // planes, _RESIDENT * options.device.multiprocessors
    weight_tiles = members * parts * (directions * widths.gates // tile_rows) * ((widths.x + widths.h) // COLUMNS)
    rows = len(dz_down) // (members * parts)
    cuts = _cuts(pl.cdiv(rows, DEPTH), weight_tiles, workers)
    granule = math.lcm(cuts * DEPTH, tile_rows)
    sets = _Sets(steps.x_down.shape, parts, options.time_major, pl.cdiv(rows, granule) * granule, cuts)

    table, downs = _scale_rows(sets, steps, dz_down, options)
    x, y, h0 = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (steps.x, steps.y, steps.h0))
    dz, read = rescale(table, Sources(dz, dz_down, x, y, h0), widths)

    dx = _by_input(dz, downs.rows.ravel(), w, widths, tile_rows, workers).reshape(members * parts, sets.rows, -1)
    sums = _by_weights(dz, read, sets, widths, tile_rows, workers)
    sums = sums.reshape(members * parts, cuts, directions, -1, GATES, 2, widths.x + widths.h).sum(axis=1)
    sums = sums.swapaxes(2, 3).reshape(members * parts, directions, GATES, -1, widths.x + widths.h)[:, :, :, :hidden]

    def gradient(start: int, count: int, down: Any) -> Array:
        unscaled = sums[..., start : start + count].reshape(members * parts, -1) * down * downs.top
        return unscaled.reshape(members, parts, directions, gates, count)

    return Gradients(
        sets.restore(dx[..., :width]).astype(steps.x.dtype),
        gradient(0, width, downs.x),
        gradient(widths.x, hidden, downs.h),
        gradient(width, 1, 1 / _ONE_UP)[..., 0],
    )


def _cuts(stages: int, count: int, workers: int) -> int:
    """Into how many sums to cut each of `count` tiles, so that the workers end soonest."""
    fewest = pl.cdiv(stages, _LONGEST_CHAIN)
    options = range(fewest, fewest + min(stages, workers))
    return min(options, key=lambda cuts: pl.cdiv(cuts * count, workers) * (pl.cdiv(stages, cuts) + _TILE_STAGES))


def _scale_rows(
    sets: _Sets, steps: Steps, dz_down: Float[Array, "steps groups"], options: Options
) -> tuple[Rows, _Downs]:
    """The table for `rescale`, and what undoes its factors."""
    source, previous = (sets.arrange(each, NOWHERE) for each in _locate(steps, options))
    down = jnp.where(source == NOWHERE, 0.0, sets.arrange(dz_down.max(axis=1).reshape(sets.shape)))
    down = jnp.maximum(down, scaling.SMALLEST)
    top = down.max(axis=1, keepdims=True)
    relative = jnp.where(source == NOWHERE, 0.0, down / top)
    x_down = (relative * sets.arrange(steps.x_down)).max(axis=1, keepdims=True, initial=scaling.SMALLEST)
    largest_h = jnp.ones(len(steps.x), jnp.float32)
    if steps.h0 is not None:
        largest_h = jnp.nanmax(jnp.abs(steps.h0), axis=(1, 2, 3), initial=1.0)
    h_down = scaling.scales(largest_h.repeat(sets.parts)[:, None])[1]
    columns = source, previous, 1.0 / down, relative / x_down, relative * _ONE_UP, relative / h_down
    return Rows(*(each.reshape(source.size, -1) for each in columns)), _Downs(down, top, x_down, h_down)


def _locate(steps: Steps, options: Options) -> tuple[Int[Array, "members _ _"], Int[Array, "members _ _ directions"]]:
    """`Rows.source` and `Rows.previous`."""
    shape, directions = steps.x_down.shape, len(options.reverse)
    time_axis, batch_axis = (1, 2) if options.time_major else (2, 1)
    member, time, sequence = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, time_axis, batch_axis))
    row, stride = jnp.arange(steps.x_down.size, dtype=jnp.int32).reshape(shape), shape[2] if options.time_major else 1
    length = shape[time_axis] if steps.lengths is None else jnp.expand_dims(steps.lengths, time_axis)
    resets = jnp.zeros(shape, bool) if steps.resets is None else steps.resets

    previous = []
    for direction, reverse in enumerate(options.reverse):
        carry = NOWHERE - 1 - ((member * directions + direction) * shape[batch_axis] + sequence)
        first = time == (length - 1 if reverse else 0)
        # A reset lies just before its step, so the reverse direction crosses it on the way to the step before.
        cut = jnp.roll(resets, -1, time_axis) & ~first if reverse else resets
        before = jnp.where(first, NOWHERE if steps.h0 is None else carry, row + (stride if reverse else -stride))
        previous.append(jnp.where((time < length) & ~cut, before, NOWHERE))
    return jnp.where(time < length, row, NOWHERE), jnp.stack(previous, axis=-1)


def _by_input(
    dz: Sequence[Float[Array, "rows depth"]],
    down: Float[Array, " rows"],
    w: Float[Array, "members directions gates input"],
    widths: Widths,
    tile_rows: int,
    workers: int,
) -> Float[Array, "rows padded"]:
    """dz W. The rows of W are put in the order of dz's columns: pairs of units, gate by gate."""
    (members, directions, gates, width), (rows, depth) = w.shape, dz[0].shape
    column_tiles = pl.cdiv(width, COLUMNS)
    padding = (0, 0), (0, 0), (0, (widths.gates - gates) // GATES), (0, -width % COLUMNS)
    w = jnp.pad(w.reshape(members * directions, GATES, -1, width), padding)
    w = w.reshape(members * directions, GATES, -1, 2, w.shape[-1]).swapaxes(1, 2).reshape(members, depth, -1)
    w_up, w_down = scaling.scales(jnp.abs(w).max(axis=1))
    product = Tiles(tile_rows, depth // DEPTH, len(dz), tiles.SHARED_BYTES // _RESIDENT, (False, True))

    def locate(job: Number) -> tuple[Number, Any, Any]:
        row, column = divide(job, column_tiles)
        return divide(row, rows // (members * tile_rows))[0], span(row, tile_rows), span(column, COLUMNS)

    def windows(refs: Any, job: Number, step: Number) -> list[Ref]:
        (member, row, column), stage = locate(job), span(step, DEPTH)
        return [plane.at[row, stage] for plane in refs["dz"]] + [plane.at[member, stage, column] for plane in refs["w"]]

    def finish(refs: Any, out: Ref, job: Number, multiply: Any) -> None:
        member, row, column = locate(job)
        sums = multiply() * product.stretch(tiles.load_vector(refs["w_down"].at[member, column], 1), 1)
        out[row, column] = sums * product.stretch(tiles.load_vector(refs["down"].at[row], 0), 0)

    operands = {"dz": dz, "w": scaling.split(w * w_up[:, None], len(dz)), "down": down, "w_down": w_down}
    return _launch("lstm_dx", product, operands, (rows, column_tiles * COLUMNS), workers, windows, finish)


def _by_weights(
    dz: Sequence[Float[Array, "rows gates"]],
    read: Sequence[Float[Array, "rows read"]],
    sets: _Sets,
    widths: Widths,
    tile_rows: int,
    workers: int,
) -> Float[Array, "sums columns"]:
    """For each cut of each set, dz transposed times the input, the one and its own direction's h."""
    (rows, gates), steps = dz[0].shape, sets.rows // (sets.cuts * DEPTH)
    row_tiles, column_tiles = gates // tile_rows, (widths.x + widths.h) // COLUMNS
    product = Tiles(tile_rows, steps, len(dz), tiles.SHARED_BYTES // _RESIDENT, (True, True))

    def windows(refs: Any, job: Number, step: Number) -> list[Ref]:
        row, column = divide(job, column_tiles)
        cut, row = divide(row, row_tiles)
        direction, stage = divide(row, widths.gates // tile_rows)[0], span(cut * steps + step, DEPTH)
        column += jnp.where(column < widths.x // COLUMNS, 0, direction * (widths.h // COLUMNS))
        left, right = span(row, tile_rows), span(column, COLUMNS)
        return [plane.at[stage, left] for plane in refs["dz"]] + [plane.at[stage, right] for plane in refs["read"]]

    def finish(_: Any, out: Ref, job: Number, multiply: Any) -> None:
        row, column = divide(job, column_tiles)
        out[span(row, tile_rows), span(column, COLUMNS)] = multiply()

    shape = rows // (steps * DEPTH) * gates, column_tiles * COLUMNS
    return _launch("lstm_dw", product, {"dz": dz, "read": read}, shape, workers, windows, finish)


def _launch(
    name: str, product: Tiles, operands: Any, shape: tuple[int, int], workers: int, windows: Any, finish: Any
) -> Array:
    """Blocks take turns at the tiles of a matrix, row by row, so that those that share operands run together."""
    jobs = shape[0] * shape[1] // (product.rows * COLUMNS)
    workers = min(workers, jobs)

    def kernel(refs: Any, out: Ref, stages: tiles.Stages) -> None:
        worker = lax.axis_index("block")
        product.run(
            stages,
            tiles.share(jobs, worker, workers),
            lambda turn, step: windows(refs, turn * workers + worker, step),
            lambda turn, multiply: finish(refs, out, turn * workers + worker, multiply),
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
