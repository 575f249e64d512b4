"""Keeps the gradients of a gate that is shut in every unit.

A group's gates share one scale, so float16 drops the cotangents of such a gate beside those of an open one. Their
sizes show where that counts. The redo then stores each gate with a scale of its own, and those are added up here.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import ptx, scaling
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.kernel import AnyRows, Kernel, bind, cluster_index
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.history import Cotangents, CutSums, StepOperands, groups_of, largest_group
from pallas_kernels.matmul.order import Number, share
from pallas_kernels.matmul.step_scales import NOTHING, maxima, or_nothing
from pallas_kernels.ptx import WARP, WARPGROUP, Lanes, splat

_MOST_SPREAD = 20  # the exponents from a gate's largest term to that of all gates, within which it keeps its bits
_RESIDENT = 8  # blocks on a multiprocessor


def lost_sequences(
    layer: Layer,
    gate_sizes: Float[Array, "time sizes"],
    read: Float[Array, "ensemble _ _ operands"],
    redone: Int[Array, "ensemble batch"],
    parts: int,
) -> Int[Array, "ensemble batch"]:
    """Flags the sequences that lost a gate, and those that are `redone` anyway, whose sizes are garbage.

    `read` has the inverse scales of x and each h.
    """
    cell, shape = layer.options.cell, (layer.steps, layer.ensemble, layer.directions, layer.batch, -1)
    sizes = largest_group(gate_sizes.reshape(-1, layer.stored_hidden // GROUP, layer.batch * cell.slots)).reshape(shape)
    sizes = or_nothing(scaling.exponent(jnp.where(redone[:, None, :, None] != 0, 0.0, sizes)))
    others = or_nothing(scaling.exponent(jnp.moveaxis(read, layer.time_axis, 0))).swapaxes(2, 3)[..., None]

    # The cotangent of h, and so that of the first state, comes from one step's recurrent gates alone.
    recurrent = functools.reduce(jnp.maximum, (sizes[..., gate, None] for gate in cell.recurrent_gates))
    cut_off = jnp.where(recurrent > NOTHING, sizes - recurrent, 0)
    terms = sizes, sizes + others[:, :, :1], sizes + others[:, :, 1:], cut_off
    by_set = layer.ensemble, layer.directions, parts, -1, cell.slots
    *largest, cut_off = (each.reshape(by_set) for each in maxima(terms, 0))

    lost = _is_lost(largest[0]) | (cut_off > _MOST_SPREAD)
    for own, of_set in zip(largest, maxima(largest, 3), strict=True):
        lost |= _is_lost(of_set)[:, :, :, None] & (own > NOTHING // 2)
    return jnp.where(lost.reshape(shape[1:]), 1, redone[:, None, :, None]).max(axis=(1, 3))


def _is_lost(largest: Int[Array, "*sums slots"]) -> Bool[Array, "*sums slots"]:
    """XLA would give a reduction over the slots a launch of its own."""
    of_all = functools.reduce(jnp.maximum, jnp.unstack(largest[..., None], axis=-2))
    return (largest > NOTHING // 2) & (largest < of_all - _MOST_SPREAD)


def add_redone(
    layer: Layer,
    dz: Cotangents,
    operands: StepOperands,
    read: Float[Array, "ensemble _ _ operands"],
    redone: Int[Array, "ensemble batch"],
    sums: CutSums,
    parts: int,
    cuts: int,
    shares: int,
) -> CutSums:
    """Adds the terms of those sequences, in float32. The biases come in so many `shares`."""
    blocks = _RESIDENT * layer.options.device.multiprocessors
    x, h, read = jax.tree.map(lambda each: each.reshape(-1, each.shape[3]), (operands.x, operands.h, read))
    kernel = Kernel("lstm_dw_redo", bind(_kernel, blocks, parts, shares), blocks)
    return layer.without_team.launch(
        kernel, (AnyRows((dz.terms, dz.gate_sizes, x, h, read)), redone), AnyRows(sums), cuts
    )


def _kernel(blocks: int, parts: int, shares: int, layer: Layer, inputs: Any, out: CutSums, cuts: Number) -> None:
    """A thread takes the gates of two units, for one column of `[x h 1]`. Each cut has some of the times."""
    ((dz, gate_sizes, x, h, read), redone), cell, thread = inputs, layer.options.cell, ptx.thread_index()
    sequences, width, pairs = layer.ensemble * layer.batch, out.w.shape[1], pl.cdiv(layer.hidden, 2)

    def look(number: Number, flags: Lanes) -> Lanes:
        sequence = number * WARP + (thread & (WARP - 1))
        return flags | ptx.load(redone, 0, sequence, when=sequence < sequences)[0]

    flags = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(sequences, WARP)), look, splat(0, jnp.int32))
    matrix_blocks, times = pl.cdiv(pairs * (width + layer.hidden + 1), WARPGROUP), divide_up(layer.steps, cuts)
    count = share(cuts * (layer.ensemble * parts * layer.directions * matrix_blocks), cluster_index(), blocks)

    def add_block(number: Number, _: None) -> None:
        matrix, block = divide(number * blocks + cluster_index(), matrix_blocks)
        pair, column = divide(block * WARPGROUP + thread, width + layer.hidden + 1)
        rest, direction = divide(matrix, layer.directions)
        cut, weight_set = divide(rest, layer.ensemble * parts)
        (member, part), exists, in_h = divide(weight_set, parts), pair < pairs, column - width
        is_x, is_bias, unit = in_h < 0, in_h == layer.hidden, direction * layer.stored_hidden + 2 * pair
        is_h, group = ~is_x & ~is_bias, member * groups_of(layer) + divide(unit, GROUP)[0]

        def add_step(sequence: Number, time: Number, totals: list[Lanes]) -> list[Lanes]:
            row, h_column = layer.row(member, sequence, time), direction * layer.stored_hidden + in_h
            halves = [ptx.load(term, row, column, when=is_x)[0] for term in x]
            halves = [half | ptx.load(term, row, h_column, when=is_h)[0] for half, term in zip(halves, h, strict=True)]
            (inv_scale,) = ptx.load(read, row, jnp.where(is_x, 0 * column, 1 + direction))
            value = jnp.where(is_bias, 1.0, functools.reduce(jnp.add, ptx.unpack(halves)[::2]) * inv_scale)
            sizes = ptx.load(gate_sizes, time, (group * layer.batch + sequence) * cell.slots, [0], cell.slots, exists)
            inv_scales = [scaling.scales(size)[1] for size in ptx.unpack(sizes, jnp.bfloat16)]
            for term in dz:
                own = ptx.unpack(ptx.load(term, row, unit * cell.slots, [0], 2 * cell.slots, exists))
                totals = [total + own[n] * inv_scales[n // 2] * value for n, total in enumerate(totals)]
            return totals

        def add_sequence(number: Number, totals: list[Lanes]) -> list[Lanes]:
            sequence = part * (layer.batch // parts) + number
            stop = jnp.where(redone[member, sequence] != 0, jnp.minimum((cut + 1) * times, layer.steps), 0)
            return lax.fori_loop(cut * times, stop, functools.partial(add_step, sequence), totals)

        zeros = [splat(0, jnp.float32)] * (2 * cell.slots)
        for n, total in enumerate(lax.fori_loop(jnp.int32(0), jnp.int32(layer.batch // parts), add_sequence, zeros)):
            slot, own = n // 2, 2 * pair + n % 2
            places = [(out.biases, matrix * (shares * cell.slots) + slot, own, is_bias)]
            for target, numbers, at, when in (
                (out.w, cell.input_blocks, column, is_x),
                (out.r, cell.recurrent_blocks, in_h, is_h),
            ):
                if (first := numbers[slot]) is not None:
                    places.append(
                        (target, (matrix * (cell.slots - numbers.count(None)) + first) * layer.hidden + own, at, when)
                    )
            for target, row, at, when in places:
                when &= own < layer.hidden
                ptx.store(target, row, at, [ptx.load(target, row, at, when=when, read_only=False)[0] + total], when)

    pl.when(ptx.in_any_lane(flags != 0))(lambda: lax.fori_loop(jnp.int32(0), count, add_block, None))
