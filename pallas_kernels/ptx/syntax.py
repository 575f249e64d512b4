"""How operands and addresses are written in PTX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.ptx.assembly import Lanes, Ref

F32, I32 = jnp.float32, jnp.int32
VECTOR = 4  # the words of a thread's widest access
type Index = Lanes | int


class Offset(NamedTuple):
    """A base plus a constant. Accesses with the same base share an address register."""

    base: Index
    offset: int

    def plus(self, offset: int) -> "Offset":
        return Offset(self.base, self.offset + offset)


type Column = Index | Offset


def vector(names: Sequence[str], bits: int = 32) -> tuple[str, str]:
    """The type suffix and the operand of an access of one, two or four words."""
    assert len(names) * bits <= 32 * VECTOR
    return (f"v{len(names)}.b{bits}", "{" + ", ".join(names) + "}") if len(names) > 1 else (f"b{bits}", names[0])


def guard(when: str | None) -> str:
    return f"@{when} " if when else ""


def shared_address(ref: str, index: Any, name: str = "s") -> tuple[str, ...]:
    if isinstance(index, Offset):
        return *shared_address(ref, index.base, name), f"add.s32 {name}, {name}, {4 * int(index.offset)}"
    return f".reg .b32 {name}", f"mad.lo.s32 {name}, {index}, 4, {ref}"


def global_address(matrix: Ref, ref: str, row: str, column: Any) -> tuple[str, ...]:
    size, columns = matrix.dtype.itemsize, matrix.shape[-1]
    if isinstance(column, Offset):
        return *global_address(matrix, ref, row, column.base), f"add.s64 a, a, {size * int(column.offset)}"
    if matrix.size < 2**31:  # half the instructions
        return (
            ".reg .b64 a",
            ".reg .b32 e",
            f"mad.lo.s32 e, {row}, {columns}, {column}",
            f"mad.wide.s32 a, e, {size}, {ref}",
        )
    return ".reg .b64 a", f"mad.wide.s32 a, {column}, {size}, {ref}", f"mad.wide.s32 a, {row}, {size * columns}, a"
