"""Finds two warps of a block that touch a word of shared memory, one of them writing, in no certain order.

Each warp has a vector clock: for every warp, the last of its times that is known to have come before.
"""

import collections

import numpy as np

_WORDS, _WARPS = 1 << 16, 32  # more than any allocation has, and than any block


class Races:
    def __init__(self, offset_bits):
        self._bits, self._clocks = offset_bits, np.eye(_WARPS, dtype=np.int16)
        self._released = collections.defaultdict(lambda: np.zeros(_WARPS, np.int16))
        # For each word of an allocation: the time of each warp's last read, and the warp and time of its last write.
        self._reads = collections.defaultdict(lambda: np.zeros((_WORDS, _WARPS), np.int16))
        self._writes = collections.defaultdict(lambda: np.zeros((2, _WORDS), np.int16))

    def release(self, warps, flag):
        """Orders what the warps have done before whatever follows an `acquire` of the flag."""
        np.maximum(self._released[flag], self._clocks[warps].max(axis=0), out=self._released[flag])
        self._clocks[warps, warps] += 1

    def acquire(self, warps, flag):
        self._clocks[warps] = np.maximum(self._clocks[warps], self._released[flag])

    def access(self, warps, addresses, size, writes):
        """Checks and records threads' accesses to one allocation. Replicas may write the same word at once."""
        allocation, warps = addresses[0] >> self._bits, warps[:, None]
        words = (addresses & (1 << self._bits) - 1)[:, None] // 4 + np.arange(max(1, size // 4))
        reads, (writers, times), now = self._reads[allocation], self._writes[allocation], self._clocks[warps, warps]
        if writes:
            assert not np.count_nonzero(reads[words] > self._clocks[warps]), "a write races with another warp's read"
            writers[words], times[words] = warps, now
        else:
            late = times[words] > self._clocks[warps, writers[words]]
            assert not np.count_nonzero(late), "a read races with another warp's write"
            reads[words, warps] = now
