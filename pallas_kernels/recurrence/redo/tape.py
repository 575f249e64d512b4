"""A redone sequence's saved gates: 16 bits with float32's range, where the other sequences have float16.

A large weight can bring out a gate that float16 would flush to zero, and a large bias can outweigh one that it would
cut off. So the code is a float whose mantissa is float16's around one, and shorter towards both ends.

Beside a large bias, which may make up for the gate, its absolute error counts. So there is a second code, with fewer
small values and one more bit from 8 to 64. That is of the gate with or without the bias, whichever is smaller, and one
bit says which.

A sigmoid needs no small values at all, and where it is shut it is an exponential. So its gate, with the bias, has a
third code, whose steps stay under 0.008 up to 120. A gate with a gain goes straight into its sigmoid, whose result is
exactly one below -24. So it needs few codes there, and has a fourth code, whose steps are half as large past 8.
"""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.cell import Cell
from pallas_kernels.ptx import Lanes
from pallas_kernels.recurrence.tape import Tape

_SIGN, _BIASED = 1 << 15, 1 << 14
_LARGE_BIAS = 4.0


class _Code:
    """`bits` has those of the mantissa, from each exponent to the next. A size below the first gets the code zero.

    An `even` code adds its first value to every size instead, so that its steps are equal from zero to there.
    """

    def __init__(self, bits: dict[int, int], codes: int, even: bool = False) -> None:
        self._shift = 2.0 ** min(bits) if even else None
        self._ranges, first = list[tuple[int, int, int, int]](), 0
        """For each, float32's bits at its start, its first code, its count of codes, and the bits that a code drops."""
        for (start, kept), (stop, _) in itertools.pairwise(bits.items()):
            self._ranges.append(((start + 127) << 23, first, (stop - start) << kept, 23 - kept))
            first += (stop - start) << kept
        assert first < codes

    def encode(self, size: Lanes) -> Lanes:
        bits = lax.bitcast_convert_type(size + self._shift if self._shift else size, jnp.int32)
        steps = [_clip((bits - (start - (1 << drop - 1))) >> drop, count) for start, _, count, drop in self._ranges]
        return sum(steps[1:], steps[0])

    def decode(self, code: Lanes) -> Lanes:
        steps = (_clip(code - first, count) << drop for _, first, count, drop in self._ranges)
        size = lax.bitcast_convert_type(sum(steps, self._ranges[0][0]), jnp.float32)
        return size - self._shift if self._shift else size


_USUAL = _Code({-65: 8, -8: 10, 7: 8, 9: 4, 127: 0}, _SIGN)
_BESIDE_BIAS = _Code({-3: 10, 3: 11, 6: 9, 9: 4, 127: 0}, _BIASED, even=True)
_SIGMOID = _Code({3: 13, 4: 12, 5: 13, 7: 10, 9: 4, 127: 0}, _SIGN, even=True)
_OPEN_CODES = 13 << 10  # they count down, and those of the shut side follow
_OPEN = _Code({3: 12, 4: 13, 5: 0, 127: 0}, _OPEN_CODES, even=True)
_SHUT = _Code({3: 13, 5: 14, 7: 11, 8: 0, 127: 0}, 2 * _SIGN - _OPEN_CODES, even=True)


def _clip(value: Lanes, most: int) -> Lanes:
    return jnp.minimum(jnp.maximum(value, 0), most)


def _sign(value: Lanes) -> Lanes:
    return (lax.bitcast_convert_type(value, jnp.int32) >> 16) & _SIGN


def _signed(size: Lanes, code: Lanes) -> Lanes:
    return jnp.where(code & _SIGN != 0, -size, size)


def _centred(gained: Lanes) -> Lanes:
    """Near one, a range of gates gives a sigmoid the same bits. The range's middle still does once it is coded."""
    return ptx.approximate("lg2", (1.0 + ptx.approximate("ex2", gained)) - 1.0)


def _encode_gate(cell: Cell, slot: int, gate: Lanes, bias: Lanes) -> Lanes:
    whole = gate + bias
    if cell.gains[slot] != 1:
        return _OPEN_CODES + jnp.where(whole < 0, -_OPEN.encode(jnp.abs(_centred(whole))), _SHUT.encode(jnp.abs(whole)))
    if slot in cell.sigmoid_gates:
        return _SIGMOID.encode(jnp.abs(whole)) | _sign(whole)
    is_large = jnp.abs(bias) >= _LARGE_BIAS
    biased = is_large & (jnp.abs(whole) < jnp.abs(gate))
    value = jnp.where(biased, whole, gate)
    beside = _BESIDE_BIAS.encode(jnp.abs(value)) | biased.astype(jnp.int32) * _BIASED
    return jnp.where(is_large, beside, _USUAL.encode(jnp.abs(value))) | _sign(value)


def _decode_gate(cell: Cell, slot: int, code: Lanes, bias: Lanes) -> Lanes:
    """From the low half of a word."""
    usual = code & (_SIGN - 1)
    if cell.gains[slot] != 1:
        steps = (code & (2 * _SIGN - 1)) - _OPEN_CODES
        return _SHUT.decode(steps) - _OPEN.decode(-steps) - bias
    if slot in cell.sigmoid_gates:
        return _signed(_SIGMOID.decode(usual), code) - bias
    is_large, beside = jnp.abs(bias) >= _LARGE_BIAS, _BESIDE_BIAS.decode(code & (_BIASED - 1))
    value = _signed(jnp.where(is_large, beside, jnp.where(usual != 0, _USUAL.decode(usual), 0.0)), code)
    return jnp.where(is_large & (code & _BIASED != 0), value - bias, value)


def decode_words(cell: Cell, words: Sequence[Lanes], biases: Sequence[Lanes], redone: Lanes) -> list[Lanes]:
    """The gates of a sequence, which are float16 unless the forward pass has `redone` it."""
    halves = (half for word in words for half in (word, word >> 16))
    coded = map(functools.partial(_decode_gate, cell), itertools.cycle(range(cell.slots)), halves, biases)
    return [jnp.where(redone, *each) for each in zip(coded, ptx.unpack(words), strict=True)]


class RedoTape(Tape):
    def pack(self, cell: Cell, gates: Sequence[Lanes], biases: Sequence[Lanes]) -> list[Lanes]:
        codes = map(functools.partial(_encode_gate, cell), itertools.cycle(range(cell.slots)), gates, biases)
        return [low | high << 16 for low, high in itertools.batched(codes, 2)]
