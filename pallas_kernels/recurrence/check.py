"""Decides which sequences the scaled float16 operands did not serve as well as TF32 would have."""

import functools
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx, scaling
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.layer import Layer, Options
from pallas_kernels.ptx import VECTOR, WARP, Lanes, Ref, splat
from pallas_kernels.scaling import FLOAT16_MAX, TOP

_LEAST_H = 2.0**-14  # once scaled. Below that, float16 starts to drop bits
_MOST_SPREAD = 2.0**24  # of the largest x times the largest W, over h. Past it, what a row's scale drops could show
_MOST_X = 2.0**60  # past it, a sum may overflow on the way back from its scales
_MOST_WEIGHT = 2.0**10  # past it, a weight may make up for an h or a cotangent that is far below its neighbours
_MOST_ADDEND = 2.0**13  # past it, what is added to a saved gate may outweigh one that float16 has cut off
_MOST_PRODUCT = 2.0**4  # of a weight and what it multiplies. Below it, no gate is cut off
_MOST_BIAS = 2.0**4  # past it, a bias may make up for a gate so large that float16's rounding of it shows
_AT_ONCE = 8  # loads of each kind that a thread has on their way


class Evidence(NamedTuple):
    """The inverse scales of the rows of x and of W, and of the weights that multiply its h.

    The `biases` are given, as columns, if gates are projected or saved as float16. Sequences that are `stale` ran
    on an input that has been redone since.
    """

    x: Ref
    w: Ref
    r: Sequence[Ref]
    biases: Sequence[Ref] = ()
    stale: Ref = None


class Sizes(NamedTuple):
    """The largest of a sequence's x and of each direction's `note_size`s, and the largest of its weights."""

    x: Lanes
    h: Sequence[Lanes]
    w: Lanes
    r: Lanes
    bias: Lanes


def note_size(options: Options, noted: Lanes, size: Lanes) -> Lanes:
    """Keeps the size of the first h that is not zero, or of one that overflows. One that has decayed does not count."""
    return ptx.first_or_large(noted, size, None if options.cell.is_bounded else FLOAT16_MAX / options.h_scale)


def note_start(options: Options, noted: Lanes, size: Lanes, counts: Lanes | bool) -> Lanes:
    """Adds the initial h, or the first after a reset. A tiny one `counts` only for the gradient of R."""
    smaller = (size > 0) & (size < noted) & ~_overflows(options, noted)
    return jnp.where(_overflows(options, size) | (smaller & counts), size, noted)


def must_redo(layer: Layer, sizes: Sizes, saves: bool) -> Lanes:
    """An h of nothing but zeros is ordinary behind a ReLU or a spike. Behind a tanh, it may be a lost one."""
    options, least = layer.options, _LEAST_H / layer.options.h_scale
    h = functools.reduce(jnp.minimum, (jnp.where(h == 0, least if options.cell.saturates else 1.0, h) for h in sizes.h))
    spread = sizes.x * sizes.w > _MOST_SPREAD * jnp.minimum(h, 1.0)
    large = (sizes.x > _MOST_X) | (jnp.maximum(sizes.w, sizes.r) > _MOST_WEIGHT)
    redo = (h < least) | _overflows(options, ptx.largest(sizes.h)) | spread | large
    made_up_for = sizes.bias > _MOST_BIAS
    if saves and options.stores_float16 and not all(gate.input for gate in options.cell.gates):
        made_up_for |= _is_outweighed(layer, sizes)
    return redo | made_up_for & (jnp.maximum(sizes.x * sizes.w, sizes.r) > _MOST_PRODUCT)


def _is_outweighed(layer: Layer, sizes: Sizes) -> Lanes:
    """Whether a gate that was cut off may be outweighed by one that is R h, which a GRU adds to it."""
    most = sizes.r * jnp.maximum(ptx.largest(sizes.h), 1.0) * layer.hidden
    return (0.5 * most > _MOST_ADDEND) & (sizes.x * sizes.w > _MOST_PRODUCT)


def measure(layer: Layer, evidence: Evidence, h_sizes: Ref, member: Lanes, sequence: Lanes, shared: Ref) -> Sizes:
    """A warp reads about its own sequence, and its share of the weights'. `shared` has four words for each warp."""
    threads, thread = layer.geometry.threads, ptx.thread_index()
    (warp, lane), exists = divide(thread, WARP), sequence < layer.batch

    def of_x(time: Lanes) -> Lanes:
        return ptx.load(evidence.x, layer.row(member, sequence, time), 0, when=exists & (time < layer.steps))[0]

    def of_h(directions: range) -> tuple[Callable[[Lanes], Lanes], int, Lanes, int]:
        def load(index: Lanes) -> Lanes:
            direction, unit = divide(index, layer.hidden)
            row = (member * layer.directions + directions.start + direction) * layer.batch + sequence
            return ptx.load(h_sizes, row, unit, when=exists & (direction < len(directions)), read_only=False)[0]

        return load, len(directions) * layer.hidden, lane, WARP

    def of_weights(column: Ref) -> tuple[Callable[[Lanes], Lanes], int, Lanes, int]:
        rows = column.shape[0] // layer.ensemble
        return lambda row: ptx.load(column, member * rows + row, 0, when=row < rows)[0], rows, thread, threads

    ways = [range(1), range(1, 2)] if len(set(layer.options.reverse)) == 2 else [range(layer.directions)]  # or heads
    kinds = [*map(of_h, ways), *map(of_weights, (evidence.w, *evidence.r, *evidence.biases))]
    rounds = max(pl.cdiv(count, stride * _AT_ONCE) for _, count, _, stride in kinds)

    def read(number: Lanes, largest: Sequence[Lanes]) -> list[Lanes]:
        """Past its own rounds, a kind reads again or reads nothing."""
        loaded = [[of_x(lane + (number * _AT_ONCE + n) * WARP) for n in range(_AT_ONCE)]] + [
            [load(first + (number + rounds * n) * stride) for n in range(pl.cdiv(count, stride * rounds))]
            for load, count, first, stride in kinds
        ]
        return [ptx.largest([so_far, *values]) for so_far, values in zip(largest, loaded, strict=True)]

    zero, stop = splat(0, jnp.float32), jnp.maximum(divide_up(layer.steps, _AT_ONCE * WARP), rounds)
    largest = iter(lax.fori_loop(jnp.int32(0), stop, read, [zero] * (1 + len(kinds))))
    counts = 1, *[1] * len(ways), 1, len(evidence.r), len(evidence.biases)
    x, *h, w, r, bias = (scaling.largest_among(ptx.largest([zero, *islice(largest, n)]), WARP) for n in counts)
    ptx.store_shared(shared, VECTOR * warp, [w, r, bias, zero], when=lane == 0)
    ptx.sync_block()
    shares = ptx.load_shared(shared, 0 * lane, range(0, VECTOR * threads // WARP, VECTOR), VECTOR)
    w, r, bias = (ptx.largest(shares[n::VECTOR]) for n in range(3))
    return Sizes(x * 2.0**TOP, h, w * 2.0**TOP, r * 2.0**TOP, bias)


def _overflows(options: Options, size: Lanes) -> Lanes:
    return size > FLOAT16_MAX / options.h_scale
