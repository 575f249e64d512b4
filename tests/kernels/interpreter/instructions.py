"""Executes inline PTX for the 128 threads of a warpgroup at once. A register is an array with a value for each."""

import collections
import functools
import operator
import re

import ml_dtypes
import numpy as np

from interpreter.hardware import ALLOCATION_BITS, SHARED_OFFSET_BITS, THREADS, Barrier, Wait, garbage, until

THREAD = np.arange(THREADS, dtype=np.int32)
RANK_SHIFT = SHARED_OFFSET_BITS + ALLOCATION_BITS
U16, U32, S32, S64, F32, PRED = map(np.dtype, ("u2", "u4", "i4", "i8", "f4", bool))
TYPES = {"f16": np.dtype("f2"), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": F32, "s32": S32, "pred": PRED}
TYPES |= {"b16": U16, "u16": U16, "b32": U32, "u32": U32, "b64": S64, "s64": S64, "u64": S64}
ARITHMETIC = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": np.divide,
    "ex2": np.exp2,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "lg2": np.log2,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sub": np.subtract,
    "tanh": lambda x: _to_15_bits(np.tanh(x)),  # a model of the hardware's, whose error is about 1e-5
    "xor": np.bitwise_xor,
}


def _to_15_bits(value):
    mantissa, exponent = np.frexp(value)
    return np.ldexp(np.round(mantissa * 2**15) / 2**15, exponent)


def run(warpgroup, assembly, operands):
    """A generator of the warpgroup's waits, which returns the results."""
    statements, labels = _parse(assembly.statements)
    threads = _Threads(warpgroup, dict(enumerate(operands, len(assembly.results))))
    position, again = 0, False
    while position < len(statements):
        guard, name, threads.modifiers, arguments = statements[position]
        position += 1
        if not threads.select(guard):
            continue
        if name == "bra":  # All branches here repeat a read, which does no harm to the threads that are done.
            yield Wait(f"the loop {arguments[0]}", again)
            position, again = labels[arguments[0]], True
        elif name in ARITHMETIC:
            threads.compute(ARITHMETIC[name], *arguments)
        elif waits := getattr(threads, f"do_{name}")(*arguments):
            yield from waits
    return [threads.get(f"${number}", np.dtype(dtype)) for number, dtype in enumerate(assembly.results)]


@functools.lru_cache(4096)
def _parse(texts):
    statements, labels = [], {}
    for text in texts:
        label, guard, opcode, rest = re.fullmatch(r"(?:(\w+): )?(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        operands = [each[1:-1].split(", ") if each[0] == "{" else each for each in re.findall(r"\{.*?\}|[^, ]+", rest)]
        name, *modifiers = opcode.split(".")
        labels[label] = len(statements)
        if opcode != ".reg":
            statements.append((guard, name, modifiers, operands))
    return statements, labels


@functools.cache
def _constant(text, dtype):
    return _as(np.full(THREADS, int(text[2:], 16) if text.startswith("0f") else int(text, 0)), dtype)


def _as(value, dtype):
    """The same bits in another type, cut or filled with zeros."""
    if value.itemsize != dtype.itemsize:
        value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
    return value.view(dtype)


def _listed(names):
    return names if isinstance(names, list) else [names]


class _Threads:
    """The registers of one piece of assembly, and its instructions."""

    def __init__(self, warpgroup, operands):
        self.warpgroup, self.cluster, self.modifiers = warpgroup, warpgroup.cluster, []
        self.registers = {f"${number}": self._register(operand) for number, operand in operands.items()}
        self.references = list(filter(None, map(self.cluster.shared_memory.address, operands.values())))
        self.unused_loads = set()  # registers loaded from shared memory, for which nothing has waited
        self.active = self.live = None if warpgroup.running.all() else warpgroup.running  # None stands for all

    def _register(self, operand):
        address = self.cluster.device_memory.address(operand) or self.cluster.shared_memory.address(operand)
        if address or not operand.ndim:
            return np.full(THREADS, address or operand)
        return np.ascontiguousarray(operand)

    def select(self, guard):
        """Finds the threads that run a statement, and says whether there are any."""
        self.active = self.live
        if guard is None:
            return True
        active = self.get(guard.lstrip("!"), PRED) ^ (guard[0] == "!")
        self.active = active if self.live is None else active & self.live
        return np.count_nonzero(self.active)

    def get(self, text, dtype):
        self.unused_loads.discard(text)
        if (value := self.registers.get(text)) is not None:
            return value if value.dtype is dtype else _as(value, dtype)
        if text[0] == "%":
            first, (depth, *_) = THREADS * self.warpgroup.number, self.warpgroup.grid[2:] or [1]
            return _as({"%tid.x": THREAD + first, "%nctaid.z": 0 * THREAD + depth}[text], dtype)
        return _constant(text, dtype)

    def set(self, name, value):
        if self.active is not None:
            before = self.get(name, value.dtype) if name in self.registers else garbage(value)
            value = np.where(self.active, value, before)
        self.registers[name] = value

    def gather(self, names, dtype):
        """`[threads, names]`."""
        return np.array([self.get(name, dtype) for name in _listed(names)]).T.copy()

    def scatter(self, names, values):
        for name, value in zip(_listed(names), values.T.copy(), strict=True):
            self.set(name, value)

    @property
    def type(self):
        return TYPES[self.modifiers[-1]]

    # Arithmetic

    def compute(self, function, target, *sources):
        if self.modifiers[-1].endswith("x2"):
            half = TYPES[self.modifiers[-1].removesuffix("x2")]
            return self.set(target, function(*[self.get(each, U32).view(half) for each in sources]).view(U32))
        self.set(target, function(*[self.get(source, self.type) for source in sources]))

    def do_mad(self, target, a, b, c):
        total = S64 if "wide" in self.modifiers else self.type
        self.set(target, self.get(a, self.type).astype(total) * self.get(b, self.type) + self.get(c, total))

    def do_setp(self, target, a, b, other=None):
        assert other is None or self.modifiers[1] == "or"
        already = other is not None and self.get(other, PRED)
        self.compute(lambda a, b: getattr(operator, self.modifiers[0])(a, b) | already, target, a, b)

    def do_testp(self, target, source):
        self.compute(
            {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}[self.modifiers[0]], target, source
        )

    def do_selp(self, target, a, b, condition):
        self.compute(functools.partial(np.where, self.get(condition, PRED)), target, a, b)

    def do_mov(self, target, source):
        half = np.dtype(f"u{max(1, self.type.itemsize // 2)}")
        if isinstance(target, list):
            self.scatter(target, self.get(source, self.type).view(half).reshape(THREADS, 2))
        elif isinstance(source, list):
            self.set(target, self.gather(source, half).view(self.type).ravel())
        else:
            self.set(target, self.get(source, self.type))

    def do_cvt(self, target, *sources):
        if self.modifiers == ["rna", "tf32", "f32"]:
            bits = self.get(*sources, U32)
            return self.set(target, np.where(np.isnan(bits.view(F32)), bits, bits + 0x1000 & 0xFFFFE000))
        to = TYPES[self.modifiers[-2].removesuffix("x2")]
        values = self.gather(list(sources[::-1]), self.type)
        if "satfinite" in self.modifiers:
            values = values.clip(-float(ml_dtypes.finfo(to).max), float(ml_dtypes.finfo(to).max))
        self.set(target, values.astype(to).view(f"u{to.itemsize * len(sources)}").ravel())

    def do_shfl(self, target, source, lane, *_):
        lane = self.get(lane, S32)
        self.set(target, self.get(source, U32)[{"bfly": THREAD ^ lane, "idx": THREAD & -32 | lane}[self.modifiers[1]]])

    def do_vote(self, target, condition, _):
        self.set(target, np.packbits(self.get(condition, PRED), bitorder="little").view(U32).repeat(32))

    def do_mma(self, targets, left, right, start):
        if self.modifiers[2:] == ["m16n8k8", "row", "col", "f32", "tf32", "tf32", "f32"]:
            # Axes: the halves of k and of m, the warp, the row or column that four threads share, and k in its half.
            a, b = (np.array([self.get(name, U32) & 0xFFFFE000 for name in each]).view(F32) for each in (left, right))
            sums = np.einsum("kmwrp,kwcp->wrcm", a.reshape(2, 2, 4, 8, 4), b.reshape(2, 4, 8, 4), dtype=np.float64)
            sums = sums.reshape(THREADS, 2, 2).swapaxes(1, 2).reshape(THREADS, 4)
            return self.scatter(targets, (sums + self.gather(start, F32)).astype(F32))
        assert self.modifiers[2:] == [f"m16n8k{8 * len(right)}", "row", "col", "f32", "f16", "f16", "f32"]
        self.multiply(targets, left, self.halves(right).reshape(-1, 4, 8, 8).transpose(1, 0, 3, 2), start)

    def do_wgmma(self, *arguments):
        """It reads shared memory and gives its sums as late as it may."""
        products = self.warpgroup.products
        if "commit_group" in self.modifiers:
            products.commit()
        elif "wait_group" in self.modifiers:
            products.wait(int(arguments[0]))
        elif "mma_async" in self.modifiers:
            targets, left, right, adds, *options = arguments
            assert self.modifiers[3:] == [f"m64n{2 * len(targets)}k16", "f32", "f16", "f16"] and self.active is None
            assert options == ["1", "1", "0", *["0"] * isinstance(left, str)]
            assert all(each.arrivals["fence.proxy"] for each in self.warpgroup.block.warpgroups), (
                "a missing proxy fence"
            )
            left, right = (
                each if isinstance(each, list) else set(self.get(each, S64).tolist()).pop() for each in (left, right)
            )
            products.start(functools.partial(self.finish_wgmma, targets, left, right, adds == "1"))

    def finish_wgmma(self, targets, left, right, adds):
        lefts, rights = self.references[0], self.references[min(1, len(self.references) - 1)]
        a = self.rows(left).reshape(64, 16) if isinstance(left, list) else self.matrices(lefts, left, 64)
        sums = (a @ self.matrices(rights, right, 2 * len(targets)).T).reshape(4, 2, 8, -1, 4, 2)
        sums = sums.transpose(0, 2, 4, 3, 1, 5).reshape(THREADS, -1)
        self.scatter(targets, (sums + (self.gather(targets, F32) if adds else 0)).astype(F32))

    def matrices(self, allocation, descriptor, rows):
        """`[rows, 16]`. A descriptor has only an address's low bits."""
        start, along_k, across = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
        matrix, row, k = np.indices((rows // 8, 8, 2)).reshape(3, -1)
        data = self.cluster.shared_memory.read(allocation + start + matrix * across + 16 * row + k * along_k, 16)
        return data.view(np.float16).astype(np.float64).reshape(rows, 16)

    def rows(self, left):
        """Each warp's 16. The axes are the halves of k and of m, the warp, a row of four threads, and k in its half."""
        return self.halves(left).reshape(-1, 2, 4, 8, 8).transpose(2, 1, 3, 0, 4).reshape(4, 16, -1)

    def halves(self, names):
        return np.array([self.get(name, U32) for name in names]).view(np.float16).astype(np.float64)

    def multiply(self, targets, left, right, start):
        """Each warp's 16 rows times its eight columns."""
        sums = (
            (self.rows(left) @ right.reshape(4, -1, 8)).reshape(4, 2, 32, 2).transpose(0, 2, 1, 3).reshape(THREADS, 4)
        )
        self.scatter(targets, (sums + self.gather(start, F32)).astype(F32))

    # Memory

    @property
    def memory(self):
        return self.cluster.device_memory if "global" in self.modifiers else self.cluster.shared_memory

    def addresses(self, text, threads=None):
        """Those of the active threads."""
        base, _, offset = text[1:-1].partition("+")
        return self.of_active(self.registers[base].astype(S64) + int(offset or 0), threads)

    def of_active(self, values, threads=None):
        threads = self.active if threads is None else threads
        return values if threads is None else values[threads]

    def read(self, memory, address, size, threads=None):
        """`size` bytes for each thread, which are zeros where it is not active."""
        threads = self.active if threads is None else threads
        data = np.zeros(THREADS, f"V{size}")
        data[... if threads is None else threads] = memory.read(addresses := self.addresses(address, threads), size)
        if memory is self.cluster.shared_memory:
            self.warpgroup.touch(self.of_active(THREAD), addresses, size, writes=False)
        return data

    def order(self, address):
        """Tells the block of an access to a flag that releases or acquires."""
        for name in {"release", "acquire"}.intersection(self.modifiers):
            warps = self.warpgroup.warps(self.of_active(THREAD))
            for warp, flag in set(zip(warps.tolist(), self.addresses(address).tolist(), strict=True)):
                getattr(self.warpgroup.block.races, name)([warp], flag)

    def do_ld(self, targets, address):
        self.order(address)
        if "nc" in self.modifiers:
            contents = self.memory.locate(self.addresses(address), 1)
            assert not any(content.flags.writeable for content, *_ in contents), "a read-only load of an output"
        data = self.read(self.memory, address, self.type.itemsize * len(_listed(targets)))
        self.scatter(targets, data.view(self.type).reshape(THREADS, -1))
        self.unused_loads.update(_listed(targets) * ("shared" in self.modifiers))

    def do_prefetch(self, address):
        self.read(self.memory, address, 1)

    def do_ldmatrix(self, targets, address):
        matrices = self.read(self.memory, address, 16).view(U16).reshape(4, 4, 8, 8)[:, : len(_listed(targets))]
        matrices = matrices.swapaxes(2, 3) if "trans" in self.modifiers else matrices
        self.scatter(targets, matrices.copy().view(U32).reshape(4, -1, 32).swapaxes(1, 2).reshape(THREADS, -1))

    def do_st(self, address, sources, barrier=None):
        values = self.gather(sources, self.type)
        data = self.of_active(values.view(f"V{values[0].nbytes}").ravel())
        self.memory.write(addresses := self.addresses(address), data)
        if "shared" in self.modifiers:
            self.warpgroup.touch(self.of_active(THREAD), addresses, data.itemsize, writes=True)
        if barrier:
            for each, threads in collections.Counter(self.addresses(barrier).tolist()).items():
                peer = self.cluster.blocks[each >> RANK_SHIFT]
                assert not all(warpgroup.ended for warpgroup in peer.warpgroups), "a store into a block that has ended"
                self.cluster.barriers[each].count(expected_bytes=-threads * data.itemsize)

    def do_cp(self, *arguments):
        loads = self.warpgroup.loads
        if "commit_group" in self.modifiers:
            loads.commit()
        elif "wait_group" in self.modifiers:
            loads.wait(int(arguments[0]))
        elif "bulk" in self.modifiers:
            self.copy_bulk(*arguments)
        else:
            target, source, size, *skip = arguments
            reading = self.warpgroup.running if self.active is None else self.active
            reading = reading & ~self.get(*skip, PRED) if skip else reading
            data = self.of_active(self.read(self.cluster.device_memory, source, int(size), reading))
            write = functools.partial(self.write_shared, self.of_active(THREAD), self.addresses(target))
            write(garbage(data.view(U32)).view(data.dtype))
            loads.start(functools.partial(write, data))

    def copy_bulk(self, target, source, size, barrier):
        """It spoils its target at once, and lands when its barrier is awaited."""
        assert self.warpgroup.arrivals["fence.proxy"] > 1, "a missing proxy fence"
        (target,), (source,), (barrier,) = map(self.addresses, (target, source, barrier))
        offsets, barrier = np.arange(0, int(size), 16), self.cluster.barriers[barrier]
        data = self.cluster.device_memory.read(source + offsets, 16)
        write = functools.partial(self.cluster.shared_memory.write, target + offsets)
        write(garbage(data.view(U32)).view(data.dtype))
        barrier.landings.append(functools.partial(write, data))
        barrier.count(expected_bytes=-int(size))

    def write_shared(self, threads, addresses, data):
        self.cluster.shared_memory.write(addresses, data)
        self.warpgroup.touch(threads, addresses, data.itemsize, writes=True)

    def do_red(self, address, value):
        self.order(address)
        function = {"add": np.add, "max": np.maximum, "or": np.bitwise_or}[self.modifiers[-2]]
        values = self.of_active(self.get(value, self.type))
        for content, which, pieces in self.memory.locate(self.addresses(address), self.type.itemsize):
            function.at(content.view(self.type), pieces, values[which])

    def do_mapa(self, target, address, block):
        self.set(target, self.get(address, U32) & (1 << RANK_SHIFT) - 1 | self.get(block, U32) << RANK_SHIFT)

    # Synchronization

    def do_exit(self):
        self.warpgroup.running &= False if self.active is None else ~self.active
        self.live = self.warpgroup.running
        return until(lambda: not self.warpgroup.ended, "exit")

    def do_fence(self):
        self.warpgroup.arrivals[f"fence.{self.modifiers[0]}"] += 1

    def do_bar(self, name, threads=None):
        if threads:
            yield from self.warpgroup.meet(
                int(self.of_active(self.get(name, S32))[0]), int(threads), waits="sync" in self.modifiers
            )
        elif "warp" not in self.modifiers:
            self.warpgroup.arrive("bar.sync")
            yield from self.warpgroup.await_others(self.warpgroup.block.warpgroups, "bar.sync")

    def do_barrier(self):
        if "arrive" in self.modifiers:
            self.warpgroup.arrive("barrier.cluster")
        else:
            yield from self.warpgroup.await_others(self.cluster.warpgroups, "barrier.cluster")

    def do_mbarrier(self, *arguments):
        addresses = self.addresses(next(argument for argument in arguments if argument[0] == "["))
        barriers, values = self.cluster.barriers, self.of_active(self.get(arguments[-1].partition("[")[0] or "0", S32))
        address, value = int(addresses[0]), int(values[0])
        assert self.cluster.shared_memory.locate(addresses, 8) and np.ptp(addresses) == np.ptp(values) == 0
        if "init" in self.modifiers:
            barriers[address] = Barrier(arrivals=value)
        elif "arrive" in self.modifiers:
            assert not self.unused_loads, "an arrival does not wait for earlier loads, which TMA may then overtake"
            barriers[address].count(len(values), value * len(values))
        else:
            yield from until(lambda: barriers[address].phase % 2 != value, "mbarrier.try_wait")
            while barriers[address].landings:
                barriers[address].landings.pop()()
            self.set(arguments[0], THREAD >= 0)
