"""A redone sequence's saved gates: 16 bits with float32's range, where the other sequences have float16.

A large weight can bring out a gate that float16 would flush to zero, and a large bias can outweigh one that it would
cut off. So the code is a float whose mantissa is float16's around one, and shorter towards both ends.

Beside a large bias, a gate's absolute error counts: the bias may make up for the gate, or shut its sigmoid, which is
then an exponential. So it has a second code, with fewer small values and one more bit from 8 to 64. That is of the
gate with or without the bias, whichever is smaller, and one bit says which.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.ptx import Lanes
from pallas_kernels.recurrence.check import MOST_BIAS
from pallas_kernels.recurrence.tape import Tape

_SIGN, _BIASED = 1 << 15, 1 << 14
_SHIFT = 2.0**-3  # added to a size beside a large bias, which makes the steps near zero even


class _Code:
    """`bits` has those of the mantissa, from each exponent to the next. A size below the first gets the code zero."""

    def __init__(self, bits: dict[int, int], codes: int) -> None:
        self._ranges, first = list[tuple[int, int, int, int]](), 0
        """For each, float32's bits at its start, its first code, its count of codes, and the bits that a code drops."""
        for (start, kept), (stop, _) in itertools.pairwise(bits.items()):
            self._ranges.append(((start + 127) << 23, first, (stop - start) << kept, 23 - kept))
            first += (stop - start) << kept
        assert first < codes

    def encode(self, size: Lanes) -> Lanes:
        bits = lax.bitcast_convert_type(size, jnp.int32)
        steps = [_clip((bits - (start - (1 << drop - 1))) >> drop, count) for start, _, count, drop in self._ranges]
        return sum(steps[1:], steps[0])

    def decode(self, code: Lanes) -> Lanes:
        steps = (_clip(code - first, count) << drop for _, first, count, drop in self._ranges)
        return lax.bitcast_convert_type(sum(steps, self._ranges[0][0]), jnp.float32)


_USUAL = _Code({-65: 8, -8: 10, 7: 8, 9: 4, 127: 0}, _SIGN)
_BESIDE_BIAS = _Code({-3: 10, 3: 11, 6: 9, 9: 4, 127: 0}, _BIASED)


def _clip(value: Lanes, most: int) -> Lanes:
    return jnp.minimum(jnp.maximum(value, 0), most)


def _encode_gate(gate: Lanes, bias: Lanes) -> Lanes:
    is_large = jnp.abs(bias) >= MOST_BIAS
    biased = is_large & (jnp.abs(gate + bias) < jnp.abs(gate))
    value = jnp.where(biased, gate + bias, gate)
    beside = _BESIDE_BIAS.encode(jnp.abs(value) + _SHIFT) | biased.astype(jnp.int32) * _BIASED
    sign = (lax.bitcast_convert_type(value, jnp.int32) >> 16) & _SIGN
    return jnp.where(is_large, beside, _USUAL.encode(jnp.abs(value))) | sign


def _decode_gate(code: Lanes, bias: Lanes) -> Lanes:
    """From the low half of a word."""
    is_large, usual = jnp.abs(bias) >= MOST_BIAS, code & (_SIGN - 1)
    beside = _BESIDE_BIAS.decode(code & (_BIASED - 1)) - _SHIFT
    size = jnp.where(is_large, beside, jnp.where(usual != 0, _USUAL.decode(usual), 0.0))
    value = jnp.where(code & _SIGN != 0, -size, size)
    return jnp.where(is_large & (code & _BIASED != 0), value - bias, value)


def decode_words(words: Sequence[Lanes], biases: Sequence[Lanes], redone: Lanes) -> list[Lanes]:
    """The gates of a sequence, which are float16 unless the forward pass has `redone` it."""
    coded = map(_decode_gate, (half for word in words for half in (word, word >> 16)), biases)
    return [jnp.where(redone, *each) for each in zip(coded, ptx.unpack(words), strict=True)]


class RedoTape(Tape):
    def pack(self, gates: Sequence[Lanes], biases: Sequence[Lanes]) -> list[Lanes]:
        return [low | high << 16 for low, high in itertools.batched(map(_encode_gate, gates, biases), 2)]
