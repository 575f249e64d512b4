"""Instructions on shared memory, which is a flat array of 32-bit words, in a block and across a cluster."""

from collections.abc import Iterator, Sequence
from itertools import batched

from jax.typing import DTypeLike

from pallas_kernels.ptx.assembly import Lanes, Ref, assemble
from pallas_kernels.ptx.syntax import F32, I32, Column, Index, guard, shared_address, vector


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


def sync_block() -> None:
    """Waits for every thread of the block, and for their accesses to shared memory."""
    assemble(lambda _: ["bar.sync 0"])


def open_barriers(barriers: Ref, count: int, when: Lanes) -> None:
    """Sets up `count` barriers of two words, each for one arrival, and waits for the whole cluster."""

    def write(_: list[str], ref: str, when: str) -> Iterator[str]:
        yield from (f"@{when} mbarrier.init.shared::cta.b64 [{ref}+{8 * n}], 1" for n in range(count))
        yield from (
            "fence.mbarrier_init.release.cluster",
            "barrier.cluster.arrive.aligned",
            "barrier.cluster.wait.aligned",
        )

    assemble(write, barriers, when)


def expect_words(barriers: Ref, index: Index, words: int, when: Lanes) -> None:
    """Arrives at a barrier, whose phase then ends once that many words have come."""

    def write(_: list[str], ref: str, index: str, when: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        yield f"@{when} mbarrier.arrive.expect_tx.shared::cta.b64 _, [s], {4 * words}"

    assemble(write, barriers, index, when)


def await_phase(barriers: Ref, index: Index, parity: Index) -> None:
    """Waits for the end of a barrier's phase, and acquires what the cluster's blocks sent.

    An acquire that is not restricted to shared memory would also empty the L1 cache.
    """

    def write(_: list[str], ref: str, index: str, parity: str) -> Iterator[str]:
        yield from shared_address(ref, index)
        yield from (
            ".reg .pred done",
            f"WAIT: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [s], {parity}",
        )
        yield from ("@!done bra WAIT", "fence.acquire.sync_restrict::shared::cluster.cluster")

    assemble(write, barriers, index, parity)


def send(
    shared: Ref, index: Column, words: Sequence[Lanes], barriers: Ref, barrier: Index, blocks: Sequence[Index]
) -> None:
    """Stores words in the shared memory of the cluster's `blocks`, and counts them at a barrier there."""

    def write(
        _: list[str], ref: str, index: str, names: list[str], barriers: str, barrier: str, blocks: list[str]
    ) -> Iterator[str]:
        kind, source = vector(names)
        yield from shared_address(ref, index) + shared_address(barriers, barrier, "b")
        yield ".reg .b32 target, counter"
        for block in blocks:
            yield from (f"mapa.shared::cluster.u32 target, s, {block}", f"mapa.shared::cluster.u32 counter, b, {block}")
            yield f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} [target], {source}, [counter]"

    assemble(write, shared, index, list(words), barriers, barrier, list(blocks))
