"""Instructions on shared memory, which is a flat array of 32-bit words, in a block and across a cluster."""

from collections.abc import Iterator, Sequence
from itertools import batched

from jax.typing import DTypeLike

from pallas_kernels.ptx.assembly import Lanes, Ref, assemble
from pallas_kernels.ptx.syntax import F32, I32, Column, Index, guard, shared_address, vector

_MATRIX_BYTES = 8 * 8 * 2


def load_shared(
    shared: Ref, index: Lanes, offsets: Sequence[int] = (0,), words: int = 1, dtype: DTypeLike = F32
) -> list[Lanes]:
    """`words` adjacent words at each of the `offsets`."""

    def write(out: list[str], ref: str, index: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        for offset, names in zip(offsets, batched(out, words), strict=True):
            yield "ld.shared.{} {}, [s+{}]".format(*vector(names), 4 * offset)

    return assemble(write, shared, index, results=[dtype] * (words * len(offsets)))


def store_shared(
    shared: Ref, index: Column, words: Sequence[Lanes], offsets: Sequence[int] = (0,), when: Lanes | None = None
) -> None:
    """Stores an equal share of the `words` at each of the `offsets`."""

    def write(_: list[str], ref: str, index: str, names: list[str], when: str | None) -> Iterator[str]:
        yield from shared_address(ref, index)
        for offset, share in zip(offsets, batched(names, len(names) // len(offsets)), strict=True):
            kind, source = vector(share)
            yield f"{guard(when)}st.shared.{kind} [s+{4 * offset}], {source}"

    assemble(write, shared, index, list(words), when)


def load_fragments(shared: Ref, index: Lanes, offsets: Sequence[int], transposed: bool = True) -> list[Lanes]:
    """Operands for `mma`: four words for each 32 rows of eight float16. A thread names one row."""
    trans = ".trans" * transposed

    def write(out: list[str], ref: str, index: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        for offset, names in zip(offsets, batched(out, 4), strict=True):
            yield f"ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {vector(names)[1]}, [s+{4 * offset}]"

    return assemble(write, shared, index, results=[I32] * (4 * len(offsets)))


def wgmma(
    left: Sequence[Sequence[Lanes]], shared: Ref, index: Index, offsets: Sequence[int], start: Sequence[Lanes]
) -> list[Lanes]:
    """A warpgroup's float16 products, added to `start`. Each warp's operands and sums are laid out as for `mma`.

    Each 16x16 `left` operand meets the weights at its offset: for every eight columns two 8x8 matrices, as
    `load_fragments` reads them, and after four such matrices those of the next eight columns.
    """
    strides = (_MATRIX_BYTES >> 4) << 16 | (4 * _MATRIX_BYTES >> 4) << 32  # along the contraction, and the columns

    def write(out: list[str], ref: str, index: str, left: list[list[str]], start: list[str]) -> Iterator[str]:
        yield from shared_address(ref, index)
        yield from ("and.b32 s, s, 0x3FFFF", "shr.u32 s, s, 4", ".reg .b64 first, descriptor", "cvt.u64.u32 first, s")
        yield from (f"mov.b32 {total}, {name}" for total, name in zip(out, start, strict=True))
        yield "wgmma.fence.sync.aligned"
        for names, offset in zip(left, offsets, strict=True):
            yield f"add.s64 descriptor, first, {strides + (4 * offset >> 4)}"
            operands = f"{{{', '.join(out)}}}, {vector(names)[1]}, descriptor, 1, 1, 1, 0"
            yield f"wgmma.mma_async.sync.aligned.m64n{2 * len(out)}k16.f32.f16.f16 {operands}"
        yield from ("wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned 0")

    return assemble(write, shared, index, list(map(list, left)), list(start), results=[F32] * len(start))


def converge_warpgroup() -> None:
    """Tells the assembler that the warpgroup's threads are together, so that `sync_warp` needs no branch."""
    assemble(lambda _: ["wgmma.fence.sync.aligned"])


def show_to_wgmma() -> None:
    """Lets `wgmma` see the thread's stores to shared memory, from the next `sync_block` on."""
    assemble(lambda _: ["fence.proxy.async.shared::cta"])


def sync_block() -> None:
    """Waits for every thread of the block, and for their accesses to shared memory."""
    assemble(lambda _: ["bar.sync 0"])


def sync_cluster() -> None:
    """Waits for every thread of the cluster, and for their stores to device memory too."""
    assemble(lambda _: ["barrier.cluster.arrive.aligned", "barrier.cluster.wait.aligned"])


def sync_named(barrier: Index, threads: int, when: Lanes | None = None) -> None:
    """Waits until that many threads have come to a named barrier, here or in `arrive_named`."""
    assemble(lambda _, name, when: [f"{guard(when)}bar.sync {name}, {threads}"], barrier, when)


def arrive_named(barrier: Index, threads: int, when: Lanes | None = None) -> None:
    """Counts at a named barrier, and goes on."""
    assemble(lambda _, name, when: [f"{guard(when)}bar.arrive {name}, {threads}"], barrier, when)


def set_up_barriers(barriers: Ref, arrivals: Sequence[int], when: Lanes) -> None:
    """Barriers of two words, each for so many arrivals. They can be used after the next `sync_block` or
    `sync_cluster`.
    """

    def write(_: list[str], ref: str, when: str) -> Iterator[str]:
        yield from (
            f"@{when} mbarrier.init.shared::cta.b64 [{ref}+{8 * n}], {count}" for n, count in enumerate(arrivals)
        )
        yield "fence.mbarrier_init.release.cluster"

    assemble(write, barriers, when)


def expect_words(barriers: Ref, index: Index, words: int, when: Lanes) -> None:
    """Arrives at a barrier, whose phase then ends once that many words have come."""

    def write(_: list[str], ref: str, index: str, when: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        yield f"@{when} mbarrier.arrive.expect_tx.shared::cta.b64 _, [s], {4 * words}"

    assemble(write, barriers, index, when)


def await_phase(barriers: Ref, index: Index, parity: Index) -> None:
    """Waits for the end of a barrier's phase, and so for what the cluster's blocks sent into this one.

    The ISA asks for the cluster's scope here. All that this adds to the machine code is an invalidation of the L1
    cache, for 2 to 3% of a step. Nothing that the blocks pass lies there: it is in the waiting block's own shared
    memory, which has no cache. A fence for shared memory alone is worse, since it waits for every `cp.async` too.
    """

    def write(_: list[str], ref: str, index: str, parity: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        yield from (".reg .pred done", f"WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [s], {parity}")
        yield "@!done bra WAIT"

    assemble(write, barriers, index, parity)


def send(
    shared: Ref,
    index: Column,
    words: Sequence[Lanes],
    barriers: Ref,
    barrier: Index,
    blocks: Sequence[Index],
    when: Lanes | None = None,
) -> None:
    """Stores words in the shared memory of the cluster's `blocks`, and counts them at a barrier there."""

    def write(
        _: list[str], ref: str, index: str, names: list[str], barriers: str, barrier: str, blocks: list[str], when: str
    ) -> Iterator[str]:
        (kind, source), store = vector(names), "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        yield from shared_address(ref, index) + shared_address(barriers, barrier, "b")
        yield ".reg .b32 target, counter"
        for block in blocks:
            yield from (f"mapa.shared::cluster.u32 target, s, {block}", f"mapa.shared::cluster.u32 counter, b, {block}")
            yield f"{guard(when)}{store}.{kind} [target], {source}, [counter]"

    assemble(write, shared, index, list(words), barriers, barrier, list(blocks), when)
