"""Hopper's product on operands that TMA brings into a ring, as one piece of assembly.

An accumulator must not move while a product that adds to it runs, and between two pieces it might.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pallas_kernels.ptx.assembly import Lanes, Ref, assemble
from pallas_kernels.ptx.syntax import F32, Index, vector

_MATRIX_BYTES = 8 * 8 * 2


class Product(NamedTuple):
    """64 rows times some batch tiles, over 16 of the contraction. Operands in shared memory are 8x8 matrices.

    Attributes:
        left: A warp's 16 rows as for `mma`, or the first word of two matrices. The next eight rows are four further on.
        right: The first word of a matrix for each batch tile, which are followed by the next eight of the contraction.
    """

    left: Sequence[Lanes] | int
    right: int


class Batch(NamedTuple):
    """Products that run together.

    Attributes:
        scales: The word at which each column has a factor for their sum, if it has.
        awaits: A barrier, and the parity of the phase that brings their operands.
        frees: A barrier at which each warp arrives once it has no more use for those.
    """

    products: Sequence[Product]
    scales: int | None = None
    awaits: tuple[int, Index] | None = None
    frees: int | None = None


def wgmma_batches(
    batches: Sequence[Batch], tiles: int, lefts: Ref, rights: Ref, barriers: Ref, lane: Lanes
) -> list[Lanes]:
    """The sum of them all, laid out as for `mma`.

    A batch starts before the one before it has ended. So batches with scales alternate between two spare sets of
    registers, for the sums that are yet to be scaled.
    """

    def write(out: list[str], batches: list[Any], lefts: str, rights: str, barriers: str, lane: str) -> Iterator[str]:
        yield from (".reg .b32 s, bits, one, pair, left, right", ".reg .b64 a, b", ".reg .pred done, leads")
        yield from (f".reg .f32 {name}<{4 * tiles}>" for name in ("spare0_", "spare1_", "scale"))
        yield from (f"and.b32 pair, {lane}, 3", f"mad.lo.s32 pair, pair, 8, {rights}", "mov.u32 one, %nctaid.z")
        yield f"setp.eq.s32 leads, {lane}, 0"
        for name, ref in (("left", lefts), ("right", rights)):
            yield from (f"and.b32 s, {ref}, 0x3FFFF", f"shr.u32 {name}, s, 4")

        def spare(number: int) -> list[str]:
            return [f"spare{number % 2}_{n}" for n in range(4 * tiles)]

        def start(number: int, batch: Any) -> Iterator[str]:
            if batch.awaits:
                place, parity = f"[{barriers}+{4 * int(batch.awaits[0])}]", batch.awaits[1]
                yield f"WAIT{number}: mbarrier.try_wait.parity.shared::cta.b64 done, {place}, {parity}"
                yield f"@!done bra WAIT{number}"
                # Or the assembler would keep a stage's descriptors for the next lap, in registers that it lacks.
                yield "mul.lo.s32 right, right, one"
            yield "wgmma.fence.sync.aligned"
            for n, (left, right) in enumerate(batch.products):
                sums, adds = (out, number + n > 0) if batch.scales is None else (spare(number), n > 0)
                yield from _descriptor("b", "right", right, tiles, 1)
                if isinstance(left, str):
                    yield from _descriptor("a", "left", left, 1, 4)
                operands = (
                    f"a, b, {adds:d}, 1, 1, 0, 0"
                    if isinstance(left, str)
                    else f"{vector(left)[1]}, b, {adds:d}, 1, 1, 0"
                )
                yield f"wgmma.mma_async.sync.aligned.m64n{8 * tiles}k16.f32.f16.f16 {{{', '.join(sums)}}}, {operands}"
            yield "wgmma.commit_group.sync.aligned"

        def finish(number: int, batch: Any, running: int) -> Iterator[str]:
            if batch.scales is not None:
                for tile in range(tiles):
                    place = f"[pair+{4 * (int(batch.scales) + 8 * tile)}]"
                    yield f"ld.shared.v2.b32 {{scale{2 * tile}, scale{2 * tile + 1}}}, {place}"
            yield f"wgmma.wait_group.sync.aligned {running}"
            if batch.scales is not None:
                for n, (name, part) in enumerate(zip(out, spare(number), strict=True)):
                    factors = f"{name}, {part}, scale{n // 4 * 2 + n % 2}"
                    yield f"fma.rn.f32 {factors}, {name}" if number else f"mul.f32 {factors}"
            if batch.frees is not None:
                yield from free(batch)

        def free(batch: Any) -> Iterator[str]:
            """An arrival does not wait for earlier loads, so TMA's next copy could overtake those of the scales.

            Its address therefore depends on sums that they went into. A proxy fence would also wait for every store.
            """
            yield "mov.b32 s, 0"
            if batch.scales is not None:
                for name in (*out[::4], *out[1::4]):
                    yield from (f"mov.b32 bits, {name}", "or.b32 s, s, bits")
                yield from ("add.s32 bits, one, -1", "and.b32 s, s, bits", "bar.warp.sync -1")
            yield f"add.s32 s, s, {barriers}"
            yield f"@leads mbarrier.arrive.shared::cta.b64 _, [s+{4 * int(batch.frees)}]"

        yield from start(0, batches[0])
        for number, batch in enumerate(batches[1:]):
            yield from (*start(number + 1, batch), *finish(number, batches[number], running=1))
        yield from finish(len(batches) - 1, batches[-1], running=0)

    return assemble(write, list(batches), lefts, rights, barriers, lane, results=[F32] * (4 * tiles))


def _descriptor(name: str, start: str, word: str, along_k: int, across: int) -> tuple[str, str]:
    """Addresses count 16 bytes. The strides are given in matrices."""
    low, high = 4 * int(word) >> 4 | (along_k * _MATRIX_BYTES >> 4) << 16, across * _MATRIX_BYTES >> 4
    return f"add.s32 s, {start}, {low}", f"mov.b64 {name}, {{s, {high}}}"
