"""Decides which sequences the scaled float16 operands did not serve as well as TF32 would have."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx, scaling
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer, Options
from pallas_kernels.ptx import WARP, Lanes, Ref, splat
from pallas_kernels.scaling import FLOAT16_MAX, TOP

_LEAST_H = 2.0**-14  # once scaled. Below that, float16 starts to drop bits
_MOST_SPREAD = 2.0**24  # of the largest x times the largest W, over h. Past it, what a row's scale drops could show
_MOST_OPERAND = 2.0**60  # past it, a sum may overflow on the way back from its scales
_MOST_R = 2.0**10  # past it, R may make up for an h or a cotangent that is far below its neighbours
_AT_ONCE = 8  # loads of each kind that a thread has on their way


class Evidence(NamedTuple):
    """The inverse scales of the rows of x and of W, and of the weights that multiply an h with a fixed scale."""

    x: Ref
    w: Ref
    r: Sequence[Ref]


class Sizes(NamedTuple):
    """The largest of a sequence's x and of its `note_size`s, and the largest of its weights."""

    x: Lanes
    h: Lanes
    w: Lanes
    r: Lanes


def note_size(options: Options, noted: Lanes, size: Lanes) -> Lanes:
    """Keeps the size of the first h that is not zero, or of one that overflows. One that has decayed does not count."""
    return ptx.first_or_large(noted, size, None if options.cell.is_bounded else FLOAT16_MAX / options.h_scale)


def note_initial_size(options: Options, noted: Lanes, size: Lanes, saves: bool) -> Lanes:
    """Adds the initial h to what was `noted`. A tiny one matters only to the gradient of R."""
    smaller = (size > 0) & (size < noted) & ~_overflows(options, noted)
    return jnp.where(_overflows(options, size) | (smaller & saves), size, noted)


def must_redo(options: Options, sizes: Sizes) -> Lanes:
    """An h of nothing but zeros is ordinary behind a ReLU or a spike. Behind a tanh, it may be a lost one."""
    least = _LEAST_H / options.h_scale
    h = jnp.where(sizes.h == 0, least if options.cell.saturates else 1.0, sizes.h)
    spread = sizes.x * sizes.w > _MOST_SPREAD * jnp.minimum(h, 1.0)
    large = (jnp.maximum(sizes.x, sizes.w) > _MOST_OPERAND) | (sizes.r > _MOST_R)
    return (h < least) | _overflows(options, h) | spread | large


def measure(layer: Layer, evidence: Evidence, h_sizes: Ref, member: Lanes, sequence: Lanes, shared: Ref) -> Sizes:
    """A warp reads about its own sequence, and its share of the weights'. `shared` has two words for each warp."""
    threads, thread = layer.geometry.threads, ptx.thread_index()
    (warp, lane), exists = divide(thread, WARP), sequence < layer.batch

    def of_x(time: Lanes) -> Lanes:
        return ptx.load(evidence.x, layer.row(member, sequence, time), 0, when=exists & (time < layer.steps))[0]

    def of_h(index: Lanes) -> Lanes:
        direction, unit = divide(index, layer.hidden)
        row, when = (member * layer.directions + direction) * layer.batch + sequence, direction < layer.directions
        return ptx.load(h_sizes, row, unit, when=exists & when, read_only=False)[0]

    def of_weights(inv_scales: Ref) -> tuple[Callable[[Lanes], Lanes], int, Lanes, int]:
        rows = inv_scales.shape[0] // layer.ensemble
        return lambda row: ptx.load(inv_scales, member * rows + row, 0, when=row < rows)[0], rows, thread, threads

    kinds = [(of_x, layer.steps, lane, WARP), (of_h, layer.directions * layer.hidden, lane, WARP)]
    kinds += map(of_weights, (evidence.w, *evidence.r))
    rounds = max(pl.cdiv(count, stride * _AT_ONCE) for _, count, _, stride in kinds)

    def read(number: Lanes, largest: Sequence[Lanes]) -> list[Lanes]:
        loaded = [
            [load(first + (number + rounds * n) * stride) for n in range(pl.cdiv(count, stride * rounds))]
            for load, count, first, stride in kinds
        ]
        return [ptx.largest([so_far, *values]) for so_far, values in zip(largest, loaded, strict=True)]

    largest = lax.fori_loop(jnp.int32(0), jnp.int32(rounds), read, [splat(0, jnp.float32)] * len(kinds))
    x, h, *weights = (scaling.largest_among(each, WARP) for each in (*largest[:3], ptx.largest(largest[3:])))
    ptx.store_shared(shared, 2 * warp, weights, when=lane == 0)
    ptx.sync_block()
    shares = ptx.load_shared(shared, 0 * lane, range(0, 2 * threads // WARP, 2), 2)
    return Sizes(x * 2.0**TOP, h, *(ptx.largest(shares[n::2]) * 2.0**TOP for n in range(2)))


def _overflows(options: Options, size: Lanes) -> Lanes:
    return size > FLOAT16_MAX / options.h_scale
