"""Float16 operands with float32's range.

Float16 has TF32's ten mantissa bits in half the space, but only five bits of exponent. So every
row is scaled by a power of two, which is exact, and the float32 sum is multiplied by the inverse scale.
An element keeps all its bits down to 2**-28 of its row's largest. `recurrence/check.py` notices where that is
not enough.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx
from pallas_kernels.ptx import Lanes

TOP = 14  # a row's largest element is scaled into [2**TOP, 2**(TOP + 1))
INFINITE = 2.0 ** (128 - TOP)  # the inverse scale of a row that holds an infinity
FLOAT16_MAX = 65504.0
# h has one scale for all steps, since its largest element would take a further exchange to find.
BOUNDED_SCALE = 2.0**12  # where sigmoids and tanhs keep it small: it leaves room for an initial h up to 16
UNBOUNDED_SCALE = 2.0**4
HEADROOM = 2.0**20  # moves from a cotangent's inverse scale to R's, or a sum could overflow between the two
_MANTISSA, _BIAS = 23, 127

type Terms = Sequence[Sequence[Lanes]]
"""For each float16 term of an operand, a word for every eight elements."""


class Scaled(NamedTuple):
    """A row of an operand, shared by some threads, and the inverse of its scale."""

    terms: Terms
    inv_scale: Lanes


def scales(largest: Float[Array, "*rows"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The power of two that brings `largest` to the top of float16's range, and its inverse, or zero for zero."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << _MANTISSA)
    inverse = jnp.maximum(exponent - (TOP << _MANTISSA), 1 << _MANTISSA)
    scale = invert(lax.bitcast_convert_type(inverse, jnp.float32))
    return scale, lax.bitcast_convert_type(jnp.minimum(inverse, exponent), jnp.float32)


def invert(power: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    """One over a power of two."""
    return lax.bitcast_convert_type((2 * _BIAS << _MANTISSA) - lax.bitcast_convert_type(power, jnp.int32), jnp.float32)


def exponent(power: Float[Array, "*rows"]) -> Int[Array, "*rows"]:
    """That of a power of two. Zero has one less than the smallest."""
    return (lax.bitcast_convert_type(power, jnp.int32) >> _MANTISSA) - _BIAS


def power_of_two(exponent: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """It is zero below float32's range."""
    return lax.bitcast_convert_type(jnp.maximum(exponent + _BIAS, 0) << _MANTISSA, jnp.float32)


def split(
    weights: Float[Array, "*shape"], axis: int | tuple[int, ...], terms: int
) -> tuple[list[Float[Array, "*shape"]], Array]:
    """Outside a kernel, the terms of weights that are contracted along `axis`, and inverse scales without that axis."""
    scale, inv_scale = scales(jnp.abs(weights).max(axis=axis))
    scaled = weights * jnp.expand_dims(scale, axis)
    high = lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=10)  # XLA may skip a cast there and back
    return [term.astype(jnp.float16) for term in ([scaled] if terms == 1 else [high, scaled - high])], inv_scale


def largest_among(value: Lanes, threads: int) -> Lanes:
    """The maximum over a power of two of a warp's adjacent threads."""
    if threads == 4:  # three shuffles side by side end sooner than two in a row
        return ptx.largest([value, *(ptx.shuffle_xor(value, distance) for distance in (1, 2, 3))])
    for bit in range(threads.bit_length() - 1):
        value = ptx.largest([value, ptx.shuffle_xor(value, 1 << bit)])
    return value


def to_terms(values: Sequence[Lanes], scale: Sequence[Lanes], terms: int) -> list[list[Lanes]]:
    """Pairs of `values`, times each `scale` in turn, as float16 words, and for two terms what rounding left."""
    high = ptx.pack(values, scales=scale)
    return [high] if terms == 1 else [high, ptx.pack_remainder(values, scale, high)]


def scale_row(values: Sequence[Lanes], terms: int, threads: int = 4) -> Scaled:
    """Scales and packs a row, of which some adjacent `threads` give two values at a time."""
    scale, inv_scale = scales(largest_among(ptx.largest(values), threads))
    return Scaled(to_terms(values, [scale], terms), inv_scale)


def pair_sizes(values: Sequence[Lanes]) -> list[Lanes]:
    """The largest of each pair of values, as words of bfloat16."""
    return ptx.pack([ptx.largest(pair) for pair in itertools.batched(values, 2)], jnp.bfloat16)


def group_sizes(words: list[Lanes]) -> list[Lanes]:
    """The largest `pair_sizes` among four adjacent threads."""
    for distance in (1, 2):
        words = [ptx.larger_packed(word, ptx.shuffle_xor(word, distance)) for word in words]
    return words
