"""Notices a gate that is too far from zero for float16, or for the hardware's tanh, in all units that count.

Far from zero, a sigmoid and the slopes are exponentials, so a gate's absolute error is their relative one. A trained
layer has many such values, and others near zero that outweigh them. So a warp reads a sample of its sequence's gates,
and weighs each one's error by its slope.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.cell import Cell
from pallas_kernels.indexing import divide
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.projection import first_rows
from pallas_kernels.ptx import WARP, Lanes, Ref, splat

_SAMPLES = 4 * WARP
_STRIDE = 104729  # a prime, so that the samples follow no pattern among the units

# Exponents: a sigmoid's slope falls as exp(-|gate|), and a tanh's as exp(-2 |gate|).
_COARSE = 8.0  # past it, float16's rounding can pass 3e-3 of the slope
_INEXACT = 6.0  # past it, an error of 1e-5 in a tanh is 3e-3 of its slope
_LEVEL = 18.0  # past it, float32's tanh has no slope either
_WIDE = 72.0  # past it with a small bias, gates are so spread out that some are near zero, if none in the sample
_LIFT = 90.0  # the power of two that keeps the square of a slope in float32's range up to there


class Gates(NamedTuple):
    """Gates without their biases: a tape's, or `Projected` ones if they have inverse scales."""

    values: Ref
    inv_scales: Ref | None
    biases: Sequence[Ref]


def must_redo(layer: Layer, gates: Gates, member: Lanes, sequence: Lanes, length: Lanes) -> Lanes:
    """For a warp's sequence, whose `length` is zero if it does not exist."""
    cell, is_float16 = layer.options.cell, gates.values.dtype == jnp.float16
    watched, lane = range(len(cell.gates)) if is_float16 else cell.tanh_gates, ptx.thread_index() & WARP - 1

    def add_sample(number: Lanes, totals: Sequence[Lanes]) -> list[Lanes]:
        values, biases = _sample(layer, gates, member, sequence, length, number * WARP + lane)
        excesses = (_excess(cell, gate, values[gate], biases[gate], is_float16) for gate in watched)
        return [total + each for total, each in zip(totals, excesses, strict=True)]

    def add_lanes(bit: Lanes, totals: Sequence[Lanes]) -> list[Lanes]:
        """In a loop, so that each shuffle is traced once. `shuffle_xor` needs a distance that is a constant."""
        other = lane ^ 1 << bit
        return [total + ptx.shuffle(total, other) for total in totals]

    totals = lax.fori_loop(jnp.int32(0), _SAMPLES // WARP, add_sample, [splat(0, jnp.float32)] * len(watched))
    totals = lax.fori_loop(jnp.int32(0), WARP.bit_length() - 1, add_lanes, totals)
    return functools.reduce(operator.or_, (total > 0 for total in totals))


def _sample(
    layer: Layer, gates: Gates, member: Lanes, sequence: Lanes, length: Lanes, number: Lanes
) -> tuple[Sequence[Lanes], Sequence[Lanes]]:
    """One unit's gates at one step, times their gains, and their biases. Both are zeros for an empty sequence."""
    slots, live = layer.options.cell.slots, length > 0
    direction, unit = divide(divide(number * _STRIDE, layer.directions * layer.hidden)[1], layer.hidden)
    time = (number.astype(jnp.float32) * (length.astype(jnp.float32) * (1 / _SAMPLES))).astype(jnp.int32)
    row, column = layer.row(member, sequence, time), (direction * layer.stored_hidden + unit) * slots
    first, first_scale = (0, 0) if gates.inv_scales is None else first_rows(layer, member, column)

    words = ptx.load(gates.values, first + row, column, width=slots, when=live, read_only=False)
    values = ptx.unpack(words) if gates.values.dtype == jnp.float16 else words
    if gates.inv_scales is not None:
        (inv_scale,) = ptx.load(gates.inv_scales, first_scale + row, 0, when=live)
        values = [value * inv_scale for value in values]
    weight_set = member * layer.directions + direction
    return values, [
        bias
        for matrix in gates.biases
        for bias in ptx.load(matrix, weight_set, unit, range(0, matrix.shape[1], layer.hidden), when=live)
    ]


def _excess(cell: Cell, gate: int, value: Lanes, bias: Lanes, is_float16: bool) -> Lanes:
    """The square of the error of a gate's slope, less the square of what it may be."""
    steepness = 2 if (is_tanh := gate in cell.tanh_gates) else 1
    stored, bias = value * (steepness / cell.gains[gate]), bias * steepness
    exponent = jnp.abs(stored + bias)
    squared_slope = ptx.approximate("ex2", _LIFT - 2 * math.log2(math.e) * exponent)
    excess = squared_slope * (stored * stored * _COARSE**-2 - 1) if is_float16 else -squared_slope
    if is_tanh:
        excess = jnp.where(exponent < _LEVEL, excess + 2**_LIFT * math.exp(-2 * _INEXACT), excess)
    return jnp.where((exponent > _WIDE) & (jnp.abs(bias) < _COARSE), -jnp.inf, excess)
