"""Runs the kernels on a CPU, in Pallas's GPU interpreter, which this module teaches their inline PTX.

Warpgroups run as threads. Every access is checked for bounds and alignment, an asynchronous copy
lands only when it is awaited, and a wait that never ends is an error.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax.experimental import io_callback
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.geometry import BulkGeometry

LANE = np.arange(128)
TIMEOUT = 40
# An address holds an offset, the number of the operand that it came from, and in a cluster a block.
OFFSET_BITS, OPERAND_BITS = 32, 12
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "s32": np.int32}


@contextlib.contextmanager
def interpreted():
    """Kernels traced inside run on the CPU."""
    jax.clear_caches()
    shared = _Shared()
    with (
        # The interpreter runs one cluster at a time, so a team that meets in device memory has to be one.
        mock.patch.object(BulkGeometry, "clustered", property(lambda self: self.blocks > 1)),
        mock.patch.object(
            jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p", functools.partialmethod(_inline, shared)
        ),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield
    jax.clear_caches()


def _inline(self, shared, eqn, token, get_operands):
    assembly = eqn.params["mgpu_fn"]
    refs = [isinstance(variable.aval, jax.ref.AbstractRef) for variable in eqn.invars]

    @gpu_callbacks.fail_on_exception
    def run(token, mesh_location, thread, operands):
        warpgroup = _Warpgroup(shared, thread, self.num_threads_per_block, self.num_concurrent_threads)
        return token, warpgroup.run(assembly, [np.asarray(operand) for operand in operands], refs)

    results = [jax.ShapeDtypeStruct((128,), dtype) for dtype in assembly.results]
    shapes = jax.ShapeDtypeStruct((), jnp.int32), results
    return io_callback(run, shapes, token, self.mesh_location, self.thread, get_operands())


@dataclasses.dataclass
class _Barrier:
    arrivals: int = 1
    missing_bytes: int = 0
    phase: int = 0


class _Shared:
    """What outlives one piece of assembly."""

    def __init__(self):
        self.changed = threading.Condition()
        self.barriers = {}
        self.meetings = {}
        self.running = collections.defaultdict(lambda: np.ones(128, bool))
        self.copies = collections.defaultdict(lambda: [[]])

    def meet(self, name, parties):
        self.meetings.setdefault((name, parties), threading.Barrier(parties)).wait(TIMEOUT)

    def count(self, barrier, arrivals, missing_bytes):
        with self.changed:
            barrier = self.barriers[barrier]
            barrier.arrivals -= arrivals
            barrier.missing_bytes += missing_bytes
            assert barrier.arrivals >= 0
            if barrier.arrivals == barrier.missing_bytes == 0:
                barrier.arrivals, barrier.phase = 1, barrier.phase + 1
                self.changed.notify_all()


@functools.cache
def _parse(statement):
    label, guard, opcode, rest = re.fullmatch(r"(?:(\w+): )?(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
    operands = [text[1:-1].split(", ") if text[0] == "{" else text for text in re.findall(r"\{.*?\}|[^, ]+", rest)]
    return label, guard, opcode.split("."), operands


def _as(bits, dtype):
    return bits.astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def _bits(values):
    return values.view(f"u{values.itemsize}").astype(np.int64)


def _halves(words):
    return np.stack([_as(words, np.float16), _as(words >> 16, np.float16)], axis=-1).astype(np.float64)


class _Warpgroup:
    """Executes statements for 128 threads at once. A register is an array of their bits."""

    def __init__(self, shared, thread, block_threads, cluster_threads):
        self.shared, self.thread = shared, thread
        self.block_threads, self.cluster_threads = block_threads, cluster_threads
        self.registers = {"%tid.x": LANE + 128 * thread.warpgroup_id, "%nctaid.z": 0 * LANE + 1}
        self.keys = {}
        self.running = shared.running[thread.block_id, thread.warpgroup_id]

    def run(self, assembly, operands, refs):
        for number, (operand, is_ref) in enumerate(zip(operands, refs, strict=True), len(assembly.results)):
            if is_ref:
                self.keys[number] = gpu_callbacks.HostAllocationKey.from_array(operand)
            self.registers[f"${number}"] = 0 * LANE + (number << OFFSET_BITS if is_ref else _bits(operand))
        if "%tid.x" in assembly.statements[0]:  # every kernel starts by asking for it
            self.running[:] = True
        program = [_parse(statement) for statement in assembly.statements if not statement.startswith(".reg")]
        position = 0
        while position < len(program):
            _, guard, (name, *self.modifiers), arguments = program[position]
            position += 1
            self.active = self.running & (True if guard is None else (self[guard.lstrip("!")] != 0) ^ (guard[0] == "!"))
            if not self.active.any():
                continue
            if name == "bra":
                position = [line[0] for line in program].index(arguments[0])
            else:
                with np.errstate(all="ignore"):
                    getattr(self, f"do_{name}", functools.partial(self.compute, name))(*arguments)
        return [_as(self[f"${number}"], dtype) for number, dtype in enumerate(assembly.results)]

    def __getitem__(self, text):
        if text in self.registers:
            return self.registers[text]
        if text[0] == "[":
            return sum(self[term] for term in text[1:-1].split("+"))
        return 0 * LANE + (int(text[2:], 16) if text.startswith("0f") else int(text))

    def __setitem__(self, name, bits):
        self.registers[name] = np.where(self.active, bits, self.registers.get(name, 0))

    # Arithmetic

    def compute(self, name, target, *sources):
        kind = TYPES.get(self.modifiers[-1])
        if name == "add" and kind is not np.float32:  # addresses have more than 32 bits here
            self[target] = self[sources[0]] + self[sources[1]]
            return
        result = {
            "abs": np.abs,
            "neg": np.negative,
            "add": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "max": np.fmax,
            "min": np.fmin,
            "and": np.bitwise_and,
            "or": np.bitwise_or,
            "xor": np.bitwise_xor,
            "not": np.logical_not,
            "testp": np.isfinite,
            "selp": lambda a, b, condition: np.where(condition, a, b),
            "setp": np.greater,
            "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(kind),
        }[name](*(_as(self[source], kind) if kind else self[source] for source in sources))
        self[target] = _bits(result)

    def do_mad(self, target, index, size, address):
        self[target] = (
            _as(self[index], np.uint32 if "wide" in self.modifiers else np.int32) * self[size] + self[address]
        )

    def do_mov(self, target, source):
        half = int(self.modifiers[0][1:]) // 2
        if isinstance(target, list):
            self[target[0]], self[target[1]] = (self[source] >> shift & (1 << half) - 1 for shift in (0, half))
        else:
            self[target] = self[source[0]] | self[source[1]] << half if isinstance(source, list) else self[source]

    def do_cvt(self, target, *sources):
        to, source = self.modifiers[-2:]
        parts = [_bits(_as(self[each], TYPES[source]).astype(TYPES[to.removesuffix("x2")])) for each in sources]
        self[target] = functools.reduce(lambda high, low: high << 16 | low, parts)

    def do_shfl(self, target, source, distance, *_):
        self[target] = self[source][LANE ^ self[distance]]

    def do_mma(self, targets, left, right, start):
        # Axes: the halves of k and of m, warp, the row or column that four threads share, and k in its half.
        a = _halves(np.array([self[name] for name in left])).reshape(2, 2, 4, 8, 8)
        b = _halves(np.array([self[name] for name in right])).reshape(2, 4, 8, 8)
        sums = np.einsum("hmwrk,hwck->mwrc", a, b).reshape(2, 128, 2).transpose(0, 2, 1).reshape(4, 128)
        for target, value, before in zip(targets, sums, start, strict=True):
            self[target] = _bits((value + _as(self[before], np.float32)).astype(np.float32))

    # Memory

    def locate(self, address):
        """The allocation and the offset of one address."""
        key = self.keys[address >> OFFSET_BITS & (1 << OPERAND_BITS) - 1]
        if block := address >> OFFSET_BITS + OPERAND_BITS:
            key = dataclasses.replace(key, block_id=block - 1)
        return key, address & (1 << OFFSET_BITS) - 1

    def regions(self, address, size, active):
        """For each allocation that the active threads touch: its pieces of `size` bytes, the threads, their pieces."""
        addresses = self[address]
        for region in np.unique(addresses[active] >> OFFSET_BITS):
            key, _ = self.locate(int(region) << OFFSET_BITS)
            content = gpu_callbacks._get_shared_memory().mem[key].content.reshape(-1).view(np.uint8)
            threads = active & (addresses >> OFFSET_BITS == region)
            pieces, misaligned = np.divmod(addresses[threads] & (1 << OFFSET_BITS) - 1, size)
            assert not misaligned.any()
            yield content[: len(content) // size * size].reshape(-1, size), threads, pieces

    def read(self, address, size, active):
        data = np.zeros((128, size), np.uint8)
        for content, threads, pieces in self.regions(address, size, active):
            data[threads] = content[pieces]
        return data

    def write(self, regions, data):
        for content, threads, pieces in regions:
            content[pieces] = data[threads]

    def do_ld(self, targets, address):
        targets, size = np.atleast_1d(targets), int(self.modifiers[-1][1:]) // 8
        data = self.read(address, size * len(targets), self.active).view(f"u{size}")
        for target, values in zip(targets, data.T, strict=True):
            self[target] = values.astype(np.int64)

    def do_ldmatrix(self, targets, address):
        matrices = self.read(address, 16, self.active).view(np.uint16).reshape(4, 4, 8, 8).transpose(1, 0, 3, 2)
        for target, words in zip(targets, np.ascontiguousarray(matrices).view(np.uint32), strict=True):
            self[target] = _bits(words.ravel())

    def do_st(self, address, sources, barrier=None):
        values = np.stack([self[source] for source in np.atleast_1d(sources)], axis=1)
        data = values.astype(f"u{int(self.modifiers[-1][1:]) // 8}").view(np.uint8)
        self.write(self.regions(address, data.shape[1], self.active), data)
        if barrier:
            for each, threads in collections.Counter(self[barrier][self.active].tolist()).items():
                self.shared.count(self.locate(each), 0, -threads * data.shape[1])

    def do_cp(self, *arguments):
        groups = self.shared.copies[self.thread.block_id, self.thread.warpgroup_id]
        if "commit_group" in self.modifiers:
            groups.append([])
        elif "wait_group" in self.modifiers:
            while len(groups) - 1 > int(arguments[0]):
                for copy in groups.pop(0):
                    self.write(*copy)
        else:
            target, source, size, skip = arguments
            data = self.read(source, int(size), self.active & (self[skip] == 0))
            groups[-1].append((list(self.regions(target, int(size), self.active)), data))

    def do_red(self, address, value):
        with self.shared.changed:
            counts = self.read(address, 4, self.active).view(np.int32) + np.int32(value)
            self.write(self.regions(address, 4, self.active), counts.view(np.uint8))

    def do_mapa(self, target, address, block):
        self[target] = self[address] + (self[block] + 1 << OFFSET_BITS + OPERAND_BITS)

    # Synchronization

    def do_exit(self):
        self.running &= ~self.active

    def do_fence(self):
        pass

    def do_bar(self, _):
        if "warp" not in self.modifiers:
            self.shared.meet(self.thread.block_id, self.block_threads)

    def do_barrier(self):
        if "wait" in self.modifiers:
            self.shared.meet("cluster", self.cluster_threads)

    def do_mbarrier(self, *arguments):
        address = next(argument for argument in arguments if argument[0] == "[")
        barrier, value = self.locate(int(self[address][0])), int(self[arguments[-1]][0])
        if "init" in self.modifiers:
            self.shared.barriers[barrier] = _Barrier(arrivals=value)
        elif "arrive" in self.modifiers:
            self.shared.count(barrier, self.active.sum(), value)
        else:
            with self.shared.changed:
                assert self.shared.changed.wait_for(lambda: self.shared.barriers[barrier].phase % 2 != value, TIMEOUT)
            self[arguments[0]] = 1
