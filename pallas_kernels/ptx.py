"""The GPU instructions that the kernels use by name, one value for each thread.

Shared memory is a flat array of 32-bit words. Device memory is a matrix, addressed by row and
column in 64 bits, so that an array may pass 2**31 elements. `when` is a predicate for each thread.
"""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.assembly import Lanes, Ref, assemble

F32, I32 = jnp.float32, jnp.int32
type Index = Lanes | int
type Chain = Sequence[tuple[Sequence[Lanes], Sequence[Lanes]]]
"""A warp's float16 products, each of a 16x16 and a 16x8 fragment."""


class Near(NamedTuple):
    """A column at a fixed distance from another. Accesses near the same column share an address register."""

    column: Index
    distance: int

    def plus(self, distance: int) -> "Near":
        return Near(self.column, self.distance + distance)


type Column = Index | Near


def _vector(names: Sequence[str], bits: int = 32) -> tuple[str, str]:
    """The type suffix and the operand of an access of one, two or four words."""
    return (f"v{len(names)}.b{bits}", "{" + ", ".join(names) + "}") if len(names) > 1 else (f"b{bits}", names[0])


def _guard(when: str | None) -> str:
    return f"@{when} " if when else ""


def _shared_address(ref: str, index: Any, name: str = "s") -> tuple[str, ...]:
    if isinstance(index, Near):
        return *_shared_address(ref, index.column, name), f"add.s32 {name}, {name}, {4 * int(index.distance)}"
    return f".reg .b32 {name}", f"mad.lo.s32 {name}, {index}, 4, {ref}"


def _global_address(matrix: Ref, ref: str, row: str, column: Any) -> tuple[str, ...]:
    size, columns = matrix.dtype.itemsize, matrix.shape[1]
    if isinstance(column, Near):
        return *_global_address(matrix, ref, row, column.column), f"add.s64 a, a, {size * int(column.distance)}"
    if matrix.size < 2**31:  # half the instructions
        return ".reg .b64 a", ".reg .b32 e", f"mad.lo.s32 e, {row}, {columns}, {column}", f"mad.wide.u32 a, e, {size}, {ref}"
    return ".reg .b64 a", f"mad.wide.u32 a, {column}, {size}, {ref}", f"mad.wide.u32 a, {row}, {size * columns}, a"


# Threads and arithmetic


def thread_index() -> Lanes:
    """The thread's index in its block."""
    return assemble(lambda out: [f"mov.u32 {out[0]}, %tid.x"], results=[I32], pure=True)[0]


def schedule_barrier() -> None:
    """Keeps the assembler from moving work across this point.

    It is a loop that never repeats, since the grid has one axis, which the assembler cannot know.
    """
    test = ".reg .b32 depth", ".reg .pred never", "mov.u32 depth, %nctaid.z", "setp.gt.s32 never, depth, 1"
    assemble(lambda _: [*test, "STAY: bar.warp.sync -1", "@never bra.uni STAY"])


def retire(when: Lanes) -> None:
    """Ends whole warps early."""
    assemble(lambda _, when: [f"@{when} exit"], when)


def shuffle_xor(value: Lanes, distance: int) -> Lanes:
    """The value of the warp's thread whose index differs in the bits of `distance`."""
    return assemble(
        lambda out, x: [f"shfl.sync.bfly.b32 {out[0]}, {x}, {distance}, 31, -1"], value, results=[value.dtype]
    )[0]


def largest(values: Sequence[Lanes]) -> Lanes:
    """The largest magnitude. A NaN does not count."""

    def write(out: list[str], names: list[str]) -> Iterator[str]:
        yield f".reg .f32 m<{len(names)}>"
        yield from (f"abs.f32 m{n}, {name}" for n, name in enumerate(names))
        yield from (f"max.f32 m{n // 2}, m{n // 2}, m{n}" for n in range(len(names) - 1, 0, -1))
        yield f"mov.b32 {out[0]}, m0"

    return assemble(write, list(values), results=[F32], pure=True)[0]


def pack(values: Sequence[Lanes], dtype: DTypeLike = jnp.float16, scales: Sequence[Lanes] = ()) -> list[Lanes]:
    """Rounds pairs of floats, times their `scales`, to words of two 16-bit floats, the first in the low half."""
    kind = "f16x2" if dtype == jnp.float16 else "bf16x2"

    def write(out: list[str], names: list[str], factors: list[str]) -> Iterator[str]:
        if factors:
            yield f".reg .f32 x<{len(names)}>"
            yield from (f"mul.f32 x{n}, {name}, {factors[n % len(factors)]}" for n, name in enumerate(names))
            names = [f"x{n}" for n in range(len(names))]
        yield from (f"cvt.rn.{kind}.f32 {word}, {high}, {low}" for word, (low, high) in zip(out, batched(names, 2)))

    return assemble(write, list(values), list(scales), results=[I32] * (len(values) // 2), pure=True)


def pack_remainder(values: Sequence[Lanes], scales: Sequence[Lanes], words: Sequence[Lanes]) -> list[Lanes]:
    """What `words = pack(values, scales=scales)` left out, packed in turn. An infinity leaves nothing."""

    def write(out: list[str], names: list[str], factors: list[str], rounded: list[str]) -> Iterator[str]:
        yield from (f".reg .f32 x<{len(names)}>", ".reg .pred finite")
        for n, (name, part) in enumerate(zip(names, rounded)):
            yield from (f"neg.f32 x{n}, {part}", f"fma.rn.f32 x{n}, {name}, {factors[n % len(factors)]}, x{n}")
            yield from (f"testp.finite.f32 finite, x{n}", f"selp.b32 x{n}, x{n}, 0, finite")
        yield from (f"cvt.rn.f16x2.f32 {word}, x{2 * n + 1}, x{2 * n}" for n, word in enumerate(out))

    return assemble(write, list(values), list(scales), unpack(words), results=[I32] * len(words), pure=True)


def unpack(words: Sequence[Lanes], dtype: DTypeLike = jnp.float16) -> list[Lanes]:
    """The two 16-bit floats of each word, as float32."""
    kind = "f16" if dtype == jnp.float16 else "bf16"

    def write(out: list[str], names: list[str]) -> Iterator[str]:
        yield ".reg .b16 low, high"
        for word, (first, second) in zip(names, batched(out, 2)):
            yield f"mov.b32 {{low, high}}, {word}"
            yield f"cvt.f32.{kind} {first}, low"
            yield f"cvt.f32.{kind} {second}, high"

    return assemble(write, list(words), results=[F32] * (2 * len(words)), pure=True)


def mma(chains: Sequence[Chain], starts: Sequence[Sequence[Lanes]] = ()) -> list[Sequence[Lanes]]:
    """For each chain, the float32 sum of its products, added to its start if there is one."""

    def write(out: list[str], chains: list[list[tuple[list[str], list[str]]]], starts: list[list[str]]) -> Iterator[str]:
        for total, chain, start in zip(batched(out, 4), chains, starts or [["0f00000000"] * 4] * len(chains)):
            for n, (left, right) in enumerate(chain):
                operands = (_vector(names)[1] for names in (total, left, right, total if n else start))
                yield "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " + ", ".join(operands)

    return list(batched(assemble(write, list(chains), list(starts), results=[F32] * (4 * len(chains)), pure=True), 4))


# Device memory


def load(
    matrix: Ref,
    row: Index,
    column: Column,
    offsets: Sequence[int] = (0,),
    width: int = 1,
    when: Lanes | None = None,
    read_only: bool = True,
) -> list[Lanes]:
    """`width` elements at each of the `offsets`, zero where not `when`.

    16-bit elements come as words: packed in pairs, or in the low half if `width` is one.
    """
    size = matrix.dtype.itemsize
    words = max(1, width * size // 4)

    def write(out: list[str], ref: str, row: str, column: str, when: str | None) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield from (f"mov.b32 {name}, 0" for name in out if when)
        for offset, names in zip(offsets, batched(out, words)):
            kind, target = _vector(names) if width * size > 2 else ("u16", names[0])
            yield f"{_guard(when)}ld.{'global.nc' if read_only else 'relaxed.gpu.global'}.{kind} {target}, [a+{offset * size}]"

    dtype = matrix.dtype if size == 4 else I32
    return assemble(write, matrix, row, column, when, results=[dtype] * (words * len(offsets)))


def store(
    matrix: Ref, row: Index, column: Column, words: Sequence[Lanes], when: Lanes | None, offsets: Sequence[int] = (0,)
) -> None:
    """Stores an equal share of the `words` at each of the `offsets`."""

    def write(_: list[str], ref: str, row: str, column: str, names: list[str], when: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        for offset, share in zip(offsets, batched(names, len(names) // len(offsets))):
            kind, source = _vector(share)
            yield f"{_guard(when)}st.global.{kind} [a+{offset * matrix.dtype.itemsize}], {source}"

    assemble(write, matrix, row, column, list(words), when)


def store_floats(matrix: Ref, row: Index, column: Column, values: Sequence[Lanes], when: Lanes) -> None:
    """Stores adjacent float32 values in the matrix's own type."""
    if matrix.dtype == F32 or len(values) > 1:
        return store(matrix, row, column, values if matrix.dtype == F32 else pack(values, matrix.dtype), when)

    def write(_: list[str], ref: str, row: str, column: str, word: str, when: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield f"@{when} st.global.b16 [a], {word}"

    assemble(write, matrix, row, column, *pack([*values, *values], matrix.dtype), when)


def start_copy(
    matrix: Ref, row: Index, column: Column, shared: Ref, index: Lanes, words: int, exists: Lanes, when: Lanes | None
) -> None:
    """Starts a thread's copy to shared memory, of zeros unless the source `exists`."""

    def write(_: list[str], ref: str, row: str, column: str, shared: str, index: str, exists: str, when: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield from _shared_address(shared, index)
        yield from (".reg .pred skip", f"not.pred skip, {exists}")
        yield f"{_guard(when)}cp.async.{'cg' if words == 4 else 'ca'}.shared.global [s], [a], {4 * words}, skip"

    assemble(write, matrix, row, column, shared, index, exists, when)


def commit_copies() -> None:
    """Closes the thread's current group of copies."""
    assemble(lambda _: ["cp.async.commit_group"])


def await_copies(pending: int) -> None:
    """Waits for all but the warp's last `pending` groups of copies."""
    assemble(lambda _: [f"cp.async.wait_group {pending}", "bar.warp.sync -1"])


def post(matrix: Ref, row: Index, column: Column, words: Sequence[Lanes], tag: Lanes, when: Lanes | None = None) -> None:
    """Shows one or two pairs of words to the whole device, each atomically. `tag` replaces a pair's lowest bit."""

    def write(_: list[str], ref: str, row: str, column: str, names: list[str], tag: str, when: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield from (".reg .b32 tagged", ".reg .b64 both<2>")
        for n, (first, second) in enumerate(batched(names, 2)):
            yield from (f"and.b32 tagged, {second}, -2", f"or.b32 tagged, tagged, {tag}")
            yield f"mov.b64 both{n}, {{{first}, tagged}}"
        kind, source = _vector([f"both{n}" for n in range(len(names) // 2)], 64)
        yield f"{_guard(when)}st.relaxed.gpu.global.{kind} [a], {source}"

    assemble(write, matrix, row, column, list(words), tag, when)


def poll(
    matrix: Ref, row: Index, column: Column, offsets: Sequence[int], pairs: int, tag: Lanes, tries: Lanes, dtype: DTypeLike
) -> tuple[list[Lanes], Lanes]:
    """Reads one or two posted `pairs` at each offset until all bear `tag`, at most `tries` times.

    Returns the words, without their tags, and a word that is not zero where the tries ran out.
    """

    def write(out: list[str], ref: str, row: str, column: str, tag: str, tries: str) -> Iterator[str]:
        *words, missing = out
        count = len(words) // 2
        yield from _global_address(matrix, ref, row, column)
        yield from (f".reg .b64 both<{count}>", ".reg .b32 left, wrong", ".reg .pred again", f"mov.b32 left, {tries}")
        yield f"READ: mov.b32 {missing}, 0"
        for offset, numbers in zip(offsets, batched(range(count), pairs)):
            kind, target = _vector([f"both{n}" for n in numbers], 64)
            yield f"ld.relaxed.gpu.global.{kind} {target}, [a+{4 * offset}]"
        for n, (first, second) in enumerate(batched(words, 2)):
            yield f"mov.b64 {{{first}, {second}}}, both{n}"
            yield from (f"xor.b32 {second}, {second}, {tag}", f"or.b32 {missing}, {missing}, {second}")
        yield from (f"and.b32 {missing}, {missing}, 1", "add.s32 left, left, -1", f"min.s32 wrong, {missing}, left")
        yield from ("setp.gt.s32 again, wrong, 0", "@again bra READ")

    *words, missing = assemble(write, matrix, row, column, tag, tries, results=[dtype] * (2 * pairs * len(offsets)) + [I32])
    return words, missing


def signal(matrix: Ref, row: Index, column: Column, when: Lanes) -> None:
    """Adds one to a counter. Whoever sees that also sees what the warp stored before."""

    def write(_: list[str], ref: str, row: str, column: str, when: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield from ("bar.warp.sync -1", f"@{when} red.release.gpu.global.add.s32 [a], 1")

    assemble(write, matrix, row, column, when)


def await_count(matrix: Ref, row: Index, column: Column, count: Index, tries: Lanes) -> Lanes:
    """Reads a counter until it reaches `count`, at most `tries` times. Returns what is still missing."""

    def write(out: list[str], ref: str, row: str, column: str, count: str, tries: str) -> Iterator[str]:
        yield from _global_address(matrix, ref, row, column)
        yield from (".reg .b32 left, wrong", ".reg .pred again", f"mov.b32 left, {tries}")
        yield from (f"READ: ld.acquire.gpu.global.b32 {out[0]}, [a]", f"sub.s32 {out[0]}, {count}, {out[0]}")
        yield from ("add.s32 left, left, -1", f"min.s32 wrong, {out[0]}, left")
        yield from ("setp.gt.s32 again, wrong, 0", "@again bra READ", "bar.warp.sync -1")

    return jnp.maximum(assemble(write, matrix, row, column, count, tries, results=[I32])[0], 0)


# Shared memory


def load_shared(shared: Ref, index: Lanes, offsets: Sequence[int] = (0,), words: int = 1, dtype: DTypeLike = F32) -> list[Lanes]:
    """`words` adjacent words at each of the `offsets`."""

    def write(out: list[str], ref: str, index: str) -> Iterator[str]:
        yield from _shared_address(ref, index)
        for offset, names in zip(offsets, batched(out, words)):
            yield "ld.shared.{} {}, [s+{}]".format(*_vector(names), 4 * offset)

    return assemble(write, shared, index, results=[dtype] * (words * len(offsets)))


def store_shared(
    shared: Ref, index: Column, words: Sequence[Lanes], offsets: Sequence[int] = (0,), when: Lanes | None = None
) -> None:
    """Stores an equal share of the `words` at each of the `offsets`."""

    def write(_: list[str], ref: str, index: str, names: list[str], when: str | None) -> Iterator[str]:
        yield from _shared_address(ref, index)
        for offset, share in zip(offsets, batched(names, len(names) // len(offsets))):
            kind, source = _vector(share)
            yield f"{_guard(when)}st.shared.{kind} [s+{4 * offset}], {source}"

    assemble(write, shared, index, list(words), when)


def load_fragments(shared: Ref, index: Lanes, offsets: Sequence[int]) -> list[Lanes]:
    """Right operands for `mma`: four words for each 32 rows of eight float16. A thread names one row."""

    def write(out: list[str], ref: str, index: str) -> Iterator[str]:
        yield from _shared_address(ref, index)
        for offset, names in zip(offsets, batched(out, 4)):
            yield f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {_vector(names)[1]}, [s+{4 * offset}]"

    return assemble(write, shared, index, results=[I32] * (4 * len(offsets)))


def sync_block() -> None:
    """Waits for every thread of the block, and for their accesses to shared memory."""
    assemble(lambda _: ["bar.sync 0"])


# Clusters


def open_barriers(barriers: Ref, count: int, when: Lanes) -> None:
    """Sets up `count` barriers of two words, each for one arrival, and waits for the whole cluster."""

    def write(_: list[str], ref: str, when: str) -> Iterator[str]:
        yield from (f"@{when} mbarrier.init.shared::cta.b64 [{ref}+{8 * n}], 1" for n in range(count))
        yield from ("fence.mbarrier_init.release.cluster", "barrier.cluster.arrive.aligned", "barrier.cluster.wait.aligned")

    assemble(write, barriers, when)


def expect_words(barriers: Ref, index: Index, words: int, when: Lanes) -> None:
    """Arrives at a barrier, whose phase then ends once that many words have come."""

    def write(_: list[str], ref: str, index: str, when: str) -> Iterator[str]:
        yield from _shared_address(ref, index)
        yield f"@{when} mbarrier.arrive.expect_tx.shared::cta.b64 _, [s], {4 * words}"

    assemble(write, barriers, index, when)


def await_phase(barriers: Ref, index: Index, parity: Index) -> None:
    """Waits for the end of a barrier's phase."""

    def write(_: list[str], ref: str, index: str, parity: str) -> Iterator[str]:
        yield from _shared_address(ref, index)
        yield from (".reg .pred done", f"WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [s], {parity}")
        yield "@!done bra WAIT"

    assemble(write, barriers, index, parity)


def send(shared: Ref, index: Column, words: Sequence[Lanes], barriers: Ref, barrier: Index, blocks: Sequence[Index]) -> None:
    """Stores words in the shared memory of the cluster's `blocks`, and counts them at a barrier there."""

    def write(_: list[str], ref: str, index: str, names: list[str], barriers: str, barrier: str, blocks: list[str]) -> Iterator[str]:
        kind, source = _vector(names)
        yield from _shared_address(ref, index) + _shared_address(barriers, barrier, "b")
        yield ".reg .b32 target, counter"
        for block in blocks:
            yield from (f"mapa.shared::cluster.u32 target, s, {block}", f"mapa.shared::cluster.u32 counter, b, {block}")
            yield f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [target], {source}, [counter]"

    assemble(write, shared, index, list(words), barriers, barrier, list(blocks))
