"""A redone sequence's saved gates: 16 bits with float32's range, where the other sequences have float16.

A large weight can bring out a gate that float16 would flush to zero, and a large bias can outweigh one that it would
cut off. So the code is a float whose mantissa is float16's around one, and shorter towards both ends.

A large bias can also make up for a large gate, which would then need all its bits. So beside such a bias the code is
of the gate with or without it, whichever is smaller, and its lowest bit says which.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.ptx import Lanes, splat
from pallas_kernels.recurrence.check import MOST_BIAS
from pallas_kernels.recurrence.tape import Tape

# From each of these exponents to the next, the bits of the mantissa. What is below the first becomes zero.
_BITS = {-65: 8, -8: 10, 7: 8, 9: 4, 127: 0}
_SIGN = 1 << 15


def _ranges() -> list[tuple[int, int, int, int]]:
    """For each, float32's bits at its start, its first code, its count of codes, and the bits that a code drops."""
    ranges, first = [], 0
    for (start, bits), (stop, _) in itertools.pairwise(_BITS.items()):
        ranges.append(((start + 127) << 23, first, (stop - start) << bits, 23 - bits))
        first += (stop - start) << bits
    assert first < _SIGN
    return ranges


def _clip(value: Lanes, most: int) -> Lanes:
    return jnp.minimum(jnp.maximum(value, 0), most)


def encode(value: Lanes) -> Lanes:
    bits = lax.bitcast_convert_type(value, jnp.int32)
    size = bits & 0x7FFFFFFF
    steps = [_clip((size - start + (1 << drop - 1)) >> drop, count) for start, _, count, drop in _ranges()]
    return sum(steps[1:], steps[0]) | (bits >> 16) & _SIGN


def decode(code: Lanes) -> Lanes:
    """From the low half of a word."""
    size = code & (_SIGN - 1)
    bits = sum((_clip(size - first, count) << drop for _, first, count, drop in _ranges()), _ranges()[0][0])
    bits = jnp.where(size == 0, splat(0, jnp.int32), bits)
    return lax.bitcast_convert_type(bits | (code & _SIGN) << 16, jnp.float32)


def _encode_gate(gate: Lanes, bias: Lanes) -> Lanes:
    is_large = jnp.abs(bias) >= MOST_BIAS
    biased = is_large & (jnp.abs(gate + bias) < jnp.abs(gate))
    code = encode(jnp.where(biased, gate + bias, gate))
    return jnp.where(is_large, code & -2 | biased.astype(jnp.int32), code)


def _decode_gate(code: Lanes, bias: Lanes) -> Lanes:
    biased = (jnp.abs(bias) >= MOST_BIAS) & (code & 1 != 0)
    return jnp.where(biased, decode(code & -2) - bias, decode(code))


def decode_words(words: Sequence[Lanes], biases: Sequence[Lanes], redone: Lanes) -> list[Lanes]:
    """The gates of a sequence, which are float16 unless the forward pass has `redone` it."""
    coded = map(_decode_gate, (half for word in words for half in (word, word >> 16)), biases)
    return [jnp.where(redone, *each) for each in zip(coded, ptx.unpack(words), strict=True)]


class RedoTape(Tape):
    def pack(self, gates: Sequence[Lanes], biases: Sequence[Lanes]) -> list[Lanes]:
        return [low | high << 16 for low, high in itertools.batched(map(_encode_gate, gates, biases), 2)]
