"""Float16 operands with float32's range.

Float16 has TF32's ten mantissa bits in half the space, but only five bits of exponent. So every
row is scaled by a power of two, which is exact, and the float32 sum is scaled back. An element keeps
all its bits down to 2**-28 of its row's largest.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.assembly import Lanes

TOP = 14  # a row's largest element is scaled into [2**TOP, 2**(TOP + 1))
SMALLEST = 2.0**-126  # of the scales that undo that
_MANTISSA, _BIAS = 23, 127


def scales(largest: Float[Array, "*rows"]) -> tuple[Float[Array, "*rows"], Float[Array, "*rows"]]:
    """The power of two that brings `largest` to the top of float16's range, and its inverse."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << _MANTISSA)
    down = jnp.maximum(exponent - (TOP << _MANTISSA), 1 << _MANTISSA)
    return lax.bitcast_convert_type((2 * _BIAS << _MANTISSA) - down, jnp.float32), lax.bitcast_convert_type(
        down, jnp.float32
    )


def split(scaled: Float[Array, "*shape"], planes: int) -> list[Float[Array, "*shape"]]:
    """`to_planes` for a whole array, outside a kernel."""
    high = lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=10)  # XLA may skip a cast there and back
    return [plane.astype(jnp.float16) for plane in ([scaled] if planes == 1 else [high, scaled - high])]


def largest_among(value: Lanes, distances: Sequence[int]) -> Lanes:
    """The maximum over the warp's threads whose indices differ only in the bits `distances`."""
    for distance in distances:
        value = ptx.largest([value, ptx.shuffle_xor(value, distance)])
    return value


def to_planes(values: Sequence[Lanes], up: Sequence[Lanes], planes: int) -> list[list[Lanes]]:
    """Pairs of `values`, times the scales `up` in turn, as float16 words, and for two planes what rounding left."""
    high = ptx.pack(values, scales=up)
    return [high] if planes == 1 else [high, ptx.pack_remainder(values, up, high)]
