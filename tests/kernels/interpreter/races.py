"""Finds two warps of a block that touch a word of shared memory, one writing, with no barrier in between."""

import collections

import numpy as np

_WORDS = 1 << 16  # more than any allocation has
_SEVERAL = 63  # in place of a warp's number


class Races:
    """For each word, its last read and its last write, as the count of barriers before it and then the warp."""

    def __init__(self, offset_bits):
        self._bits, self._last = offset_bits, collections.defaultdict(lambda: np.zeros((2, _WORDS), np.int32))

    def access(self, barriers, warps, addresses, size, writes):
        """Checks and records an access to one allocation. Replicas may write the same word at once."""
        last = self._last[addresses[0] >> self._bits]
        words = (addresses & (1 << self._bits) - 1)[:, None] // 4 + np.arange(max(1, size // 4))
        own, others, marks = last[int(writes)], last[int(not writes)], (barriers + 1 << 6) + warps[:, None]
        before = others[words]
        assert not np.count_nonzero((before >> 6 > barriers) & (before != marks)), "a race in shared memory"
        before = own[words]
        own[words] = marks
        if not writes:
            shared = (own[words] != marks) | ((before >> 6 > barriers) & (before != marks))
            own[words[shared]] = (barriers + 1 << 6) + _SEVERAL
