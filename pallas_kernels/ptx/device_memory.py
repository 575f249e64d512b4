"""Instructions on device memory: a matrix, addressed by row and column, that may pass 2**31 elements."""

import functools
from collections.abc import Iterator, Sequence
from itertools import batched

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.ptx.assembly import Lanes, Ref, assemble
from pallas_kernels.ptx.registers import pack, times
from pallas_kernels.ptx.syntax import F32, I32, VECTOR, Column, Index, global_address, guard, shared_address, vector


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

    16-bit elements come as words: packed in pairs, or in the low half if `width` is one. A matrix that
    the kernel also writes is not `read_only`.
    """
    size = matrix.dtype.itemsize
    words, space = max(1, width * size // 4), "global.nc" if read_only else "relaxed.gpu.global"

    def write(out: list[str], ref: str, row: str, column: str, when: str | None) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield from (f"mov.b32 {name}, 0" for name in out if when)
        for offset, names in zip(offsets, batched(out, words), strict=True):
            kind, target = vector(names) if width * size > 2 else ("u16", names[0])
            yield f"{guard(when)}ld.{space}.{kind} {target}, [a+{offset * size}]"

    dtype = matrix.dtype if size == 4 else I32
    return assemble(write, matrix, row, column, when, results=[dtype] * (words * len(offsets)))


def prefetch(matrix: Ref, row: Index, column: Column, when: Lanes) -> None:
    """Starts to bring an element into the L2 cache."""

    def write(_: list[str], ref: str, row: str, column: str, when: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield f"@{when} prefetch.global.L2 [a]"

    assemble(write, matrix, row, column, when)


def store(
    matrix: Ref, row: Index, column: Column, words: Sequence[Lanes], when: Lanes | None, offsets: Sequence[int] = (0,)
) -> None:
    """Stores an equal share of the `words` at each of the `offsets`."""

    def write(_: list[str], ref: str, row: str, column: str, names: list[str], when: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        for offset, share in zip(offsets, batched(names, len(names) // len(offsets)), strict=True):
            kind, source = vector(share)
            yield f"{guard(when)}st.global.{kind} [a+{offset * matrix.dtype.itemsize}], {source}"

    assemble(write, matrix, row, column, list(words), when)


def store_floats(matrix: Ref, row: Index, column: Column, values: Sequence[Lanes], when: Lanes) -> None:
    """Stores adjacent float32 values in the matrix's own type, as `pack` rounds them."""
    if matrix.dtype == F32:
        return store(matrix, row, column, values, when, range(0, len(values), VECTOR))
    if len(values) > 1:
        return store(matrix, row, column, pack(values, matrix.dtype), when)
    store_low_half(matrix, row, column, pack([*values, *values], matrix.dtype)[0], when)


def store_low_half(matrix: Ref, row: Index, column: Column, word: Lanes, when: Lanes) -> None:
    """Stores one 16-bit element."""

    def write(_: list[str], ref: str, row: str, column: str, word: str, when: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield f"@{when} st.global.b16 [a], {word}"

    assemble(write, matrix, row, column, word, when)


def store_sums(
    matrix: Ref, row: Index, column: Lanes, values: Sequence[Lanes], scales: Sequence[Lanes], when: Lanes
) -> None:
    """Stores a thread's two of every eight columns, times all `scales`, from its first to the matrix's last."""
    size, columns = matrix.dtype.itemsize, matrix.shape[1]
    values, width = functools.reduce(times, scales, values), 2 - columns % 2
    if size == 2:
        values = pack(values if width == 2 else [each for value in values for each in (value, value)], matrix.dtype)

    def write(_: list[str], ref: str, row: str, column: str, names: list[str]) -> Iterator[str]:
        yield from (*global_address(matrix, ref, row, column), ".reg .pred inside")
        for n, words in enumerate(batched(names, max(1, width * size // 4))):
            offset = n * width // 2 * 8 + n * width % 2
            kind, source = vector(words) if width * size > 2 else ("b16", words[0])
            yield f"setp.lt.s32 inside, {column}, {columns - offset}"
            yield f"@inside st.global.{kind} [a+{offset * size}], {source}"

    assemble(write, matrix, row, jnp.where(when, column, columns), list(values))


def start_copy(
    matrix: Ref, row: Index, column: Column, shared: Ref, index: Column, words: int, exists: Lanes, when: Lanes | None
) -> None:
    """Starts a thread's copy to shared memory, of zeros unless the source `exists`."""

    def write(
        _: list[str], ref: str, row: str, column: str, shared: str, index: str, exists: str, when: str
    ) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield from shared_address(shared, index)
        yield from (".reg .pred skip", f"not.pred skip, {exists}")
        yield f"{guard(when)}cp.async.{'cg' if words == 4 else 'ca'}.shared.global [s], [a], {4 * words}, skip"

    assemble(write, matrix, row, column, shared, index, exists, when)


def copy_bulk(
    matrix: Ref,
    row: Index,
    column: Column,
    shared: Ref,
    index: Index,
    words: int,
    barriers: Ref,
    barrier: int,
    when: Lanes,
) -> None:
    """Has TMA copy adjacent words to shared memory, and count them at a barrier."""

    def write(
        _: list[str], ref: str, row: str, column: str, shared: str, index: str, barriers: str, when: str
    ) -> Iterator[str]:
        yield from (*global_address(matrix, ref, row, column), *shared_address(shared, index))
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        yield f"@{when} {copy} [s], [a], {4 * words}, [{barriers}+{4 * barrier}]"

    assemble(write, matrix, row, column, shared, index, barriers, when)


def show_to_tma() -> None:
    """Lets TMA see in device memory what the thread sees."""
    assemble(lambda _: ["fence.proxy.async.global"])


def commit_copies() -> None:
    """Closes the thread's current group of copies."""
    assemble(lambda _: ["cp.async.commit_group"])


def await_copies(pending: int) -> None:
    """Waits for all but the warp's last `pending` groups of copies."""
    assemble(lambda _: [f"cp.async.wait_group {pending}", "bar.warp.sync -1"])


def post(
    matrix: Ref, row: Index, column: Column, words: Sequence[Lanes], tag: Lanes, when: Lanes | None = None
) -> None:
    """Shows one or two pairs of words to the whole device, each atomically. `tag` replaces a pair's lowest bit."""

    def write(_: list[str], ref: str, row: str, column: str, names: list[str], tag: str, when: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield from (".reg .b32 tagged", ".reg .b64 both<2>")
        for n, (first, second) in enumerate(batched(names, 2)):
            yield from (f"and.b32 tagged, {second}, -2", f"or.b32 tagged, tagged, {tag}")
            yield f"mov.b64 both{n}, {{{first}, tagged}}"
        kind, source = vector([f"both{n}" for n in range(len(names) // 2)], 64)
        yield f"{guard(when)}st.relaxed.gpu.global.{kind} [a], {source}"

    assemble(write, matrix, row, column, list(words), tag, when)


def poll(
    matrix: Ref,
    row: Index,
    column: Column,
    offsets: Sequence[int],
    pairs: int,
    tag: Lanes,
    tries: Lanes,
    dtype: DTypeLike,
) -> tuple[list[Lanes], Lanes]:
    """Reads one or two posted `pairs` at each offset until all bear `tag`, at most `tries` times.

    Returns the words, without their tags, and a word that is not zero where the tries ran out.
    """

    def write(out: list[str], ref: str, row: str, column: str, tag: str, tries: str) -> Iterator[str]:
        *words, missing = out
        count = len(words) // 2
        yield from global_address(matrix, ref, row, column)
        yield from (f".reg .b64 both<{count}>", ".reg .b32 left, wrong", ".reg .pred again", f"mov.b32 left, {tries}")
        yield f"READ: mov.b32 {missing}, 0"
        for offset, numbers in zip(offsets, batched(range(count), pairs), strict=True):
            kind, target = vector([f"both{n}" for n in numbers], 64)
            yield f"ld.relaxed.gpu.global.{kind} {target}, [a+{4 * offset}]"
        for n, (first, second) in enumerate(batched(words, 2)):
            yield f"mov.b64 {{{first}, {second}}}, both{n}"
            yield from (f"xor.b32 {second}, {second}, {tag}", f"or.b32 {missing}, {missing}, {second}")
        yield from (f"and.b32 {missing}, {missing}, 1", "add.s32 left, left, -1", f"min.s32 wrong, {missing}, left")
        yield from ("setp.gt.s32 again, wrong, 0", "@again bra READ")

    *words, missing = assemble(
        write, matrix, row, column, tag, tries, results=[dtype] * (2 * pairs * len(offsets)) + [I32]
    )
    return words, missing


def signal(matrix: Ref, row: Index, column: Column, when: Lanes, count: int = 1) -> None:
    """Adds to a counter. Whoever sees that also sees what the warp stored before."""

    def write(_: list[str], ref: str, row: str, column: str, when: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield from ("bar.warp.sync -1", f"@{when} red.release.gpu.global.add.s32 [a], {count}")

    assemble(write, matrix, row, column, when)


def await_count(matrix: Ref, row: Index, column: Column, count: Index, tries: Lanes) -> Lanes:
    """Reads a counter until it reaches `count`, at most `tries` times. Returns what is still missing."""

    def write(out: list[str], ref: str, row: str, column: str, count: str, tries: str) -> Iterator[str]:
        yield from global_address(matrix, ref, row, column)
        yield from (".reg .b32 left, wrong", ".reg .pred again", f"mov.b32 left, {tries}")
        yield from (f"READ: ld.acquire.gpu.global.b32 {out[0]}, [a]", f"sub.s32 {out[0]}, {count}, {out[0]}")
        yield from ("add.s32 left, left, -1", f"min.s32 wrong, {out[0]}, left")
        yield from ("setp.gt.s32 again, wrong, 0", "@again bra READ", "bar.warp.sync -1")

    return jnp.maximum(assemble(write, matrix, row, column, count, tries, results=[I32])[0], 0)
