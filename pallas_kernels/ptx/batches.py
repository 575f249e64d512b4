"""Hopper's product on operands that TMA brings into a ring, as one piece of assembly.

An accumulator must not move while a product that adds to it runs, and between two pieces it might.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pallas_kernels.ptx.assembly import Lanes, Ref, assemble
from pallas_kernels.ptx.syntax import F32, Index, vector

_MATRIX_BYTES = 8 * 8 * 2


class Product(NamedTuple):
    """64 rows times some batch tiles, over 16 of the contraction. Operands in shared memory are 8x8 matrices.

    Attributes:
        total: The number of the sum that it adds to.
        left: A warp's 16 rows as for `mma`, or the first word of two matrices. The next eight rows are four further on.
        right: The first word of a matrix for each batch tile, which are followed by the next eight of the contraction.
    """

    total: int
    left: Sequence[Lanes] | int
    right: int


class Batch(NamedTuple):
    """Products that run together.

    Attributes:
        scales: The word at which each column has a factor for their sum, if it has. They then add to one total.
        awaits: A barrier, and the parity of the phase that brings their operands.
        frees: A barrier at which each warp arrives once it has no more use for those.
    """

    products: Sequence[Product]
    scales: int | None = None
    awaits: tuple[int, Index] | None = None
    frees: int | None = None


INTERLEAVE = False


def wgmma_batches(
    batches: Sequence[Batch], tiles: int, spares: int, lefts: Ref, rights: Ref, barriers: Ref, lane: Lanes, cluster: int
) -> list[Sequence[Lanes]]:
    """Each total, laid out as for `mma`.

    A batch starts before the one before it has ended, unless it has scales and there is only one of the `spares`: sets
    of registers for the sums that are yet to be scaled.
    """
    count = 1 + max(product.total for batch in batches for product in batch.products)

    def write(out: list[str], batches: list[Any], lefts: str, rights: str, barriers: str, lane: str) -> Iterator[str]:
        totals, started = list(itertools.batched(out, 4 * tiles)), set[str]()
        yield from (".reg .b32 s, one, pair, left, right", ".reg .b64 a, b", ".reg .pred done, leads", ".reg .b32 peer")
        yield from (f".reg .f32 {name}<{4 * tiles}>" for name in ("spare0_", "spare1_", "scale"))
        yield from (f"and.b32 pair, {lane}, 3", f"mad.lo.s32 pair, pair, 8, {rights}", "mov.u32 one, %nctaid.z")
        yield f"setp.lt.s32 leads, {lane}, {cluster}"
        if cluster > 1:
            yield from (f"and.b32 peer, {lane}, 1", f"mapa.shared::cluster.u32 peer, {barriers}, peer")
        for name, ref in (("left", lefts), ("right", rights)):
            yield from (f"and.b32 s, {ref}, 0x3FFFF", f"shr.u32 {name}, s, 4")

        def spare(number: int) -> list[str]:
            return [f"spare{number % spares}_{n}" for n in range(4 * tiles)]

        def start(number: int, batch: Any) -> Iterator[str]:
            if batch.awaits:
                place, parity = f"[{barriers}+{4 * int(batch.awaits[0])}]", batch.awaits[1]
                yield f"WAIT{number}: mbarrier.try_wait.parity.shared::cta.b64 done, {place}, {parity}"
                yield f"@!done bra WAIT{number}"
                # Or the assembler would keep a stage's descriptors for the next lap, in registers that it lacks.
                yield "mul.lo.s32 right, right, one"
            yield "wgmma.fence.sync.aligned"
            for n, (total, left, right) in enumerate(batch.products):
                sums = totals[int(total)] if batch.scales is None else spare(number)
                adds = sums[0] in started if batch.scales is None else n > 0
                started.add(sums[0])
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
            if batch.scales is not None and (batch.awaits or batches[number - 1].scales != batch.scales):
                for tile in range(tiles):
                    place = f"[pair+{4 * (int(batch.scales) + 8 * tile)}]"
                    yield f"ld.shared.v2.b32 {{scale{2 * tile}, scale{2 * tile + 1}}}, {place}"
            yield f"wgmma.wait_group.sync.aligned {running}"
            if batch.frees is not None:
                yield from ["bar.warp.sync -1"] * (batch.scales is not None)
                if cluster > 1:
                    yield f"@leads mbarrier.arrive.shared::cluster.b64 _, [peer+{4 * int(batch.frees)}]"
                else:
                    yield f"@leads mbarrier.arrive.shared::cta.b64 _, [{barriers}+{4 * int(batch.frees)}]"
            if batch.scales is not None:
                for n, (name, part) in enumerate(zip(totals[int(batch.products[0].total)], spare(number), strict=True)):
                    factors = f"{name}, {part}, scale{n // 4 * 2 + n % 2}"
                    yield f"fma.rn.f32 {factors}, {name}" if name in started else f"mul.f32 {factors}"
                    started.add(name)

        running = int(spares != 1)
        for number, batch in enumerate(batches):
            if INTERLEAVE and spares == 2 and number:
                own, other = list(start(number, batch)), list(finish(number - 1, batches[number - 1], 1))
                ends = [n + 1 for n, each in enumerate(own) if "mma_async" in each]
                sums = [each for each in other if each[:3] in ("fma", "mul")]
                yield from (*own[: ends[0]], own[-1], *other[: -len(sums)])
                for (a, b), share in zip(
                    itertools.pairwise(ends), itertools.batched(sums, -(-len(sums) // (len(ends) - 1)))
                ):
                    yield from (*own[a:b], *share)
                yield from own[b:]
                continue
            yield from start(number, batch)
            if number >= running:
                yield from finish(number - running, batches[number - running], running)
        if running:
            yield from finish(len(batches) - 1, batches[-1], running=0)

    sums = assemble(write, list(batches), lefts, rights, barriers, lane, results=[F32] * (4 * tiles * count))
    return list(itertools.batched(sums, 4 * tiles))


def _descriptor(name: str, start: str, word: str, along_k: int, across: int) -> tuple[str, str]:
    """Addresses count 16 bytes. The strides are given in matrices."""
    low, high = 4 * int(word) >> 4 | (along_k * _MATRIX_BYTES >> 4) << 16, across * _MATRIX_BYTES >> 4
    return f"add.s32 s, {start}, {low}", f"mov.b64 {name}, {{s, {high}}}"
