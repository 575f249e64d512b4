"""Instructions on threads and their registers."""

from collections.abc import Iterator, Sequence
from itertools import batched

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from pallas_kernels.ptx.assembly import Lanes, assemble, of_warp, splat
from pallas_kernels.ptx.syntax import F32, I32, Index

type Chain = Sequence[tuple[Sequence[Lanes], Sequence[Lanes]]]
"""A warp's float16 products, each of a 16x16 and a 16x8 fragment, or of a 16x8 and an 8x8 one."""


def thread_index() -> Lanes:
    """The thread's index in its block."""
    return assemble(lambda out: [f"mov.u32 {out[0]}, %tid.x"], results=[I32], pure=True)[0]


def opaque_one() -> Lanes:
    """The grid's depth, which the assembler cannot know: what follows from it is computed anew."""
    return assemble(lambda out: [f"mov.u32 {out[0]}, %nctaid.z"], results=[I32])[0]


def scheduling_barrier(number: Index = 0) -> None:
    """Keeps the assembler from moving work across this point.

    It is a loop that never repeats, since the grid has one axis, which the assembler cannot know. Past one
    barrier it does know, and drops another of the same `number`.
    """

    def write(_: list[str], wanted: str) -> Iterator[str]:
        yield from (
            ".reg .b32 depth",
            ".reg .pred never",
            "mov.u32 depth, %nctaid.z",
            f"setp.eq.s32 never, depth, {wanted}",
        )
        yield from ("STAY: bar.warp.sync -1", "@never bra.uni STAY")

    assemble(write, number + 2)


def sync_warp() -> None:
    """The assembler moves no access to memory across this, and does not wait for any."""
    assemble(lambda _: ["bar.warp.sync -1"])


def exit_warps(when: Lanes) -> None:
    """Ends whole warps early."""
    assemble(lambda _, when: [f"@{when} exit"], when)


def in_any_lane(condition: Lanes) -> Bool[Array, ""]:
    """For each warp."""
    votes = assemble(
        lambda out, own: [f"vote.sync.ballot.b32 {out[0]}, {own}, -1"], condition, results=[I32], pure=True
    )
    return of_warp(*votes) != 0


def shuffle_xor(value: Lanes, distance: int) -> Lanes:
    """The value of the warp's thread whose index differs in the bits of `distance`."""
    return assemble(
        lambda out, x: [f"shfl.sync.bfly.b32 {out[0]}, {x}, {distance}, 31, -1"], value, results=[value.dtype]
    )[0]


def shuffle(value: Lanes, lane: Lanes) -> Lanes:
    """The value of another of the warp's threads."""
    return assemble(
        lambda out, x, lane: [f"shfl.sync.idx.b32 {out[0]}, {x}, {lane}, 31, -1"], value, lane, results=[value.dtype]
    )[0]


def largest(values: Sequence[Lanes]) -> Lanes:
    """The largest magnitude. A NaN does not count."""

    def write(out: list[str], names: list[str]) -> Iterator[str]:
        yield f".reg .f32 m<{len(names)}>"
        yield from (f"abs.f32 m{n}, {name}" for n, name in enumerate(names))
        yield from (f"max.f32 m{n // 2}, m{n // 2}, m{n}" for n in range(len(names) - 1, 0, -1))
        yield f"mov.b32 {out[0]}, m0"

    return assemble(write, list(values), results=[F32], pure=True)[0]


def larger_packed(first: Lanes, second: Lanes) -> Lanes:
    """For each half of two words of bfloat16."""
    return assemble(lambda out, x, y: [f"max.bf16x2 {out[0]}, {x}, {y}"], first, second, results=[I32], pure=True)[0]


def first_or_large(kept: Lanes, new: Lanes, limit: float | None) -> Lanes:
    """`new` where `kept` is zero or `new` passes the limit. Written with `where`, it takes an instruction more."""

    def write(out: list[str], kept: str, new: str, limit: str | None) -> Iterator[str]:
        yield from (".reg .pred take", f"setp.eq.f32 take, {kept}, 0f00000000")
        if limit:
            yield f"setp.gt.or.f32 take, {new}, {limit}, take"
        yield f"selp.f32 {out[0]}, {new}, {kept}, take"

    return assemble(write, kept, new, limit and splat(limit, F32), results=[F32], pure=True)[0]


def approximate(instruction: str, x: Lanes) -> Lanes:
    """One of the special function unit's. All but `tanh` are within a few roundings, and take a denormal for zero."""
    flush = ".ftz" * (instruction != "tanh")
    return assemble(lambda out, x: [f"{instruction}.approx{flush}.f32 {out[0]}, {x}"], x, results=[F32], pure=True)[0]


def divide(x: Lanes, y: Lanes) -> Lanes:
    """Within two roundings, as XLA's division is, and with no branch."""
    return assemble(lambda out, x, y: [f"div.full.f32 {out[0]}, {x}, {y}"], x, y, results=[F32], pure=True)[0]


def times(values: Sequence[Lanes], factor: Lanes) -> Sequence[Lanes]:
    """Many products in one equation, which is quicker to trace and to lower."""

    def write(out: list[str], names: list[str], factor: str) -> Iterator[str]:
        yield from (f"mul.f32 {product}, {name}, {factor}" for product, name in zip(out, names, strict=True))

    return assemble(write, list(values), factor, results=[F32] * len(values), pure=True)


def pack(
    values: Sequence[Lanes], dtype: DTypeLike = jnp.float16, scales: Sequence[Lanes] = (), finite: bool = False
) -> list[Lanes]:
    """Rounds pairs of floats, times their `scales`, to words of two 16-bit floats, the first in the low half.

    If they are to stay `finite`, those past the type's range become its largest.
    """
    kind = "satfinite." * finite + ("f16x2" if dtype == jnp.float16 else "bf16x2")

    def write(out: list[str], names: list[str], factors: list[str]) -> Iterator[str]:
        if factors:
            yield f".reg .f32 x<{len(names)}>"
            yield from (f"mul.f32 x{n}, {name}, {factors[n % len(factors)]}" for n, name in enumerate(names))
            names = [f"x{n}" for n in range(len(names))]
        yield from (
            f"cvt.rn.{kind}.f32 {word}, {high}, {low}" for word, (low, high) in zip(out, batched(names, 2), strict=True)
        )

    return assemble(write, list(values), list(scales), results=[I32] * (len(values) // 2), pure=True)


def pack_remainder(values: Sequence[Lanes], scales: Sequence[Lanes], words: Sequence[Lanes]) -> list[Lanes]:
    """What `words = pack(values, scales=scales)` left out, packed in turn."""

    def write(out: list[str], names: list[str], factors: list[str], rounded: list[str]) -> Iterator[str]:
        yield f".reg .f32 x<{len(names)}>"
        for n, (name, part) in enumerate(zip(names, rounded, strict=True)):
            yield from (f"neg.f32 x{n}, {part}", f"fma.rn.f32 x{n}, {name}, {factors[n % len(factors)]}, x{n}")
        yield from (f"cvt.rn.f16x2.f32 {word}, x{2 * n + 1}, x{2 * n}" for n, word in enumerate(out))

    return assemble(write, list(values), list(scales), unpack(words), results=[I32] * len(words), pure=True)


def unpack(words: Sequence[Lanes], dtype: DTypeLike = jnp.float16) -> list[Lanes]:
    """The two 16-bit floats of each word, as float32."""
    kind = "f16" if dtype == jnp.float16 else "bf16"

    def write(out: list[str], names: list[str]) -> Iterator[str]:
        yield ".reg .b16 low, high"
        for word, (first, second) in zip(names, batched(out, 2), strict=True):
            yield f"mov.b32 {{low, high}}, {word}"
            yield f"cvt.f32.{kind} {first}, low"
            yield f"cvt.f32.{kind} {second}, high"

    return assemble(write, list(words), results=[F32] * (2 * len(words)), pure=True)


def scale_packed(words: Sequence[Lanes], scales: Sequence[Lanes]) -> list[Lanes]:
    """Words of two float16, times each of the float32 `scales` in turn, which are rounded to float16 first."""
    return multiply_packed(words, pack([each for scale in scales for each in (scale, scale)]))


def multiply_packed(words: Sequence[Lanes], factors: Sequence[Lanes]) -> list[Lanes]:
    """Words of two float16, times each of the `factors` in turn, which are such words too."""

    def write(out: list[str], names: list[str], others: list[str]) -> Iterator[str]:
        yield from (f"mul.f16x2 {out[n]}, {name}, {others[n % len(others)]}" for n, name in enumerate(names))

    return assemble(write, list(words), list(factors), results=[I32] * len(words), pure=True)


def mma(chains: Sequence[Chain], starts: Sequence[Sequence[Lanes]] = ()) -> list[Sequence[Lanes]]:
    """For each chain, the float32 sum of its products, added to its start if there is one."""

    def write(
        out: list[str], chains: list[list[tuple[list[str], list[str]]]], starts: list[list[str]]
    ) -> Iterator[str]:
        for total, chain, start in zip(
            batched(out, 4), chains, starts or [["0f00000000"] * 4] * len(chains), strict=True
        ):
            for n, (left, right) in enumerate(chain):
                operands = ("{" + ", ".join(names) + "}" for names in (total, left, right, total if n else start))
                yield f"mma.sync.aligned.m16n8k{8 * len(right)}.row.col.f32.f16.f16.f32 {', '.join(operands)}"

    return list(batched(assemble(write, list(chains), list(starts), results=[F32] * (4 * len(chains)), pure=True), 4))


def to_tf32(values: Sequence[Lanes]) -> list[Lanes]:
    """Rounds to nearest. The tensor cores would cut the further bits off."""

    def write(out: list[str], names: list[str]) -> Iterator[str]:
        yield from (f"cvt.rna.tf32.f32 {rounded}, {name}" for rounded, name in zip(out, names, strict=True))

    return assemble(write, list(values), results=[F32] * len(values), pure=True)


def tf32_mma(chain: Chain, split: bool) -> list[Lanes]:
    """The sum of a warp's products, each of a 16x8 and an 8x8 fragment of float32.

    If it is to `split` the values, what TF32 cuts off goes into two more products, which gives float32's precision.
    """

    def write(out: list[str], chain: list[tuple[list[str], list[str]]]) -> Iterator[str]:
        yield ".reg .b32 top, rest<6>"
        yield from (f"mov.b32 {name}, 0" for name in out)
        rests = [f"rest{n}" for n in range(6)]
        for left, right in chain:
            for rest, name in zip(rests * split, (*left, *right), strict=False):
                yield from (f"and.b32 top, {name}, 0xFFFFE000", f"sub.f32 {rest}, {name}, top")
            for factors in [(rests[:4], right), (left, rests[4:])] * split + [(left, right)]:
                operands = ("{" + ", ".join(names) + "}" for names in (out, *factors, out))
                yield f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {', '.join(operands)}"

    return assemble(write, list(chain), results=[F32] * 4, pure=True)


def float32_mma(left: Sequence[Lanes], rights: Sequence[Sequence[Lanes]]) -> list[Sequence[Lanes]]:
    """A warp's products of eight rows with some matrices of eight columns, in float32's range and precision.

    Four threads share a row's values, and a column's. For each matrix, a thread gets two columns of its row.
    Every value is split into its TF32 part and the rest. An infinite one on the left meets only the TF32 parts.
    """

    def write(out: list[str], left: list[str], rights: list[list[str]]) -> Iterator[str]:
        count, mma = len(left), "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        yield from (f".reg .b32 {name}<{count}>" for name in ("top", "finite", "rest"))
        yield from (".reg .b32 high<2>, low<2>, sum<4>", ".reg .pred is_finite")
        for n, value in enumerate(left):
            yield from (f"and.b32 top{n}, {value}, 0xFFFFE000", f"testp.finite.f32 is_finite, {value}")
            yield from (f"selp.b32 finite{n}, top{n}, 0, is_finite", f"sub.f32 rest{n}, {value}, top{n}")
            yield f"selp.b32 rest{n}, rest{n}, 0, is_finite"
        for (first, second), right in zip(batched(out, 2), rights, strict=True):
            yield from (f"mov.b32 sum{n}, 0" for n in range(4))
            for k in range(0, count, 2):
                for n in range(2):
                    yield from (
                        f"and.b32 high{n}, {right[k + n]}, 0xFFFFE000",
                        f"sub.f32 low{n}, {right[k + n]}, high{n}",
                    )
                for upper, part in (("finite", "low"), ("top", "high")):  # rows 8 to 15 are the rests
                    operands = f"{{{upper}{k}, rest{k}, {upper}{k + 1}, rest{k + 1}}}, {{{part}0, {part}1}}"
                    yield f"{mma} {{sum0, sum1, sum2, sum3}}, {operands}, {{sum0, sum1, sum2, sum3}}"
            yield from (f"add.f32 {first}, sum0, sum2", f"add.f32 {second}, sum1, sum3")

    sums = assemble(write, list(left), list(map(list, rights)), results=[F32] * (2 * len(rights)), pure=True)
    return list(batched(sums, 2))
