"""The state of a GPU: memories, barriers, and the warpgroups, blocks and clusters that own them."""

import collections
import copy
import math
from typing import NamedTuple

import numpy as np

from interpreter.races import Races

THREADS, WARP = 128, 32
# An address is an allocation's number and an offset in it. In shared memory the number holds the block's rank.
DEVICE_OFFSET_BITS, SHARED_OFFSET_BITS, ALLOCATION_BITS = 40, 20, 6


def garbage(like):
    """What nobody has written: NaN in every float type."""
    return spoil(np.empty(like.shape, like.dtype))


def spoil(array):
    array.view(f"i{array.itemsize}")[...] = -1
    return array


class Wait(NamedTuple):
    """What a warpgroup yields. `again` says that it has done nothing since it last did."""

    what: str
    again: bool


def until(condition, what):
    again = False
    while not condition():
        yield Wait(what, again)
        again = True


class Memory:
    """An address space."""

    def __init__(self, offset_bits):
        self._bits, self._contents, self._addresses = offset_bits, {}, {}
        self.endless = set()  # the arrays that a kernel takes to have more rows than they do

    def add(self, number, array):
        self._contents[number], self._addresses[id(array)] = array.reshape(-1).view(np.uint8), number << self._bits

    def address(self, array):
        return self._addresses.get(id(array))

    def locate(self, addresses, size):
        """For each allocation that is touched: its pieces of `size` bytes, which addresses, and their pieces."""
        numbers, offsets = addresses >> self._bits, addresses & (1 << self._bits) - 1
        assert not np.count_nonzero(offsets & size - 1), f"a misaligned access of {size} bytes"
        several = np.count_nonzero(numbers != numbers[:1])
        places = []
        for number in set(numbers.tolist()) if several else numbers[:1].tolist():
            assert number in self._contents, "an address outside every allocation"
            content, which = self._contents[number], numbers == number if several else ...
            places.append((content[: len(content) // size * size].view(f"V{size}"), which, offsets[which] // size))
        return places

    def read(self, addresses, size):
        data = np.empty(len(addresses), f"V{size}")
        for content, which, pieces in self.locate(addresses, size):
            data[which] = content[pieces]
        return data

    def write(self, addresses, data):
        for content, which, pieces in self.locate(addresses, data.itemsize):
            content[pieces] = data[which]


class Barrier:
    """An `mbarrier`: a phase ends when all have arrived and all expected bytes have come."""

    def __init__(self, arrivals):
        self.phase, self._arrivals, self._missing, self._bytes = 0, arrivals, arrivals, 0
        self.landings = []

    def count(self, arrivals=0, expected_bytes=0):
        self._missing -= arrivals
        self._bytes += expected_bytes
        assert self._missing >= 0, "more arrivals than a barrier's phase has"
        if self._missing == self._bytes == 0:
            self.phase, self._missing = self.phase + 1, self._arrivals


class Groups:
    """A warpgroup's asynchronous operations of one kind, which take effect as late as they may."""

    def __init__(self):
        self._open, self._committed = [], collections.deque()

    def __bool__(self):
        return bool(self._open) or any(self._committed)

    def start(self, effect):
        self._open.append(effect)

    def commit(self):
        self._committed.append(self._open)
        self._open = []

    def wait(self, pending):
        while len(self._committed) > pending:
            for effect in self._committed.popleft():
                effect()


class Cluster:
    def __init__(self, device_memory, shape):
        self.device_memory, self.shared_memory, self.barriers = device_memory, Memory(SHARED_OFFSET_BITS), {}
        self.blocks = [Block(self, rank) for rank in range(math.prod(shape))]

    @property
    def warpgroups(self):
        return [each for block in self.blocks for each in block.warpgroups]

    def free(self):
        """Breaks the reference cycles. Python collects them late, and never those through an array of barriers."""
        for block in self.blocks:
            block.warpgroups.clear()
        self.blocks.clear()
        self.barriers.clear()


class Block:
    def __init__(self, cluster, rank):
        self.cluster, self.rank, self.warpgroups, self._allocations = cluster, rank, [], {}
        self.races, self.named_barriers = Races(SHARED_OFFSET_BITS), {}

    def allocate(self, variable):
        """The shared memory of a variable, which is the same for all the block's warpgroups."""
        if variable not in self._allocations:
            self._allocations[variable] = array = garbage(variable.aval)
            self.cluster.shared_memory.add((self.rank << ALLOCATION_BITS) + len(self._allocations), array)
        return self._allocations[variable]


class Warpgroup:
    def __init__(self, block, number, axes, grid):
        self.block, self.cluster, self.number, self.axes, self.grid = block, block.cluster, number, axes, grid
        self.running, self.arrivals = np.ones(THREADS, bool), collections.Counter()
        self.loads, self.stores, self.products = Groups(), Groups(), Groups()
        self.unfenced = False  # whether it has stores to shared memory that TMA may not see
        block.warpgroups.append(self)

    @property
    def ended(self):
        return not np.count_nonzero(self.running)

    def split(self):
        """Each running warp, as a warpgroup of its own."""
        for warp in np.unique(np.flatnonzero(self.running) // WARP):
            part = copy.copy(self)
            part.running, part.arrivals = np.arange(THREADS) // WARP == warp, self.arrivals.copy()
            yield part

    def warps(self, threads):
        """The block's number for each thread's warp."""
        return (THREADS * self.number + threads) // WARP

    def arrive(self, barrier):
        self.arrivals[barrier] += 1
        self.block.races.release(self.warps(np.arange(0, THREADS, WARP)), (barrier, self.arrivals[barrier]))

    def await_others(self, others, barrier):
        """Waits until each of the `others` has arrived at the barrier as often as this one, or has ended."""
        count = self.arrivals[barrier]
        yield from until(lambda: all(other.arrivals[barrier] >= count or other.ended for other in others), barrier)
        self.block.races.acquire(self.warps(np.arange(0, THREADS, WARP)), (barrier, count))

    def meet(self, name, threads, waits):
        """Comes to a named barrier."""
        barrier = self.block.named_barriers.setdefault(name, Barrier(threads))
        phase = barrier.phase
        assert self.arrivals[name] <= phase, "a warpgroup comes to a named barrier twice at once"
        self.arrivals[name] += 1
        self.block.races.release(warps := self.warps(np.flatnonzero(self.running)[::WARP]), (name, phase))
        barrier.count(np.count_nonzero(self.running))
        if waits:
            yield from until(lambda: barrier.phase > phase, f"the named barrier {name}")
            self.block.races.acquire(warps, (name, phase))

    def touch(self, threads, addresses, size, writes):
        """Reports some threads' access to their block's shared memory."""
        self.block.races.access(self.warps(threads), addresses, size, writes)

    def end(self):
        assert not self.loads and not self.stores, "a warpgroup ended with copies on their way"
        self.running[:] = False
