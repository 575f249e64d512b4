"""What one unit computes, as expressions of scalars. Equal terms are one object."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal

import numpy as np
from jax.extend.core import Primitive

from jax_lstm._compiler.graph import Node, Value, is_float
from jax_lstm._compiler.indices import HEADS, ROWS, UNITS, Index, is_constant

FLOAT = np.dtype(np.float32)
"""The dtype of every float term, whatever its array's was."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """`text` tells -0.0 from 0.0, and makes NaN equal to itself."""

    value: float | int | bool = dataclasses.field(compare=False)
    text: str


@dataclasses.dataclass(frozen=True)
class Apply:
    """An element-wise primitive."""

    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...] = ()


@dataclasses.dataclass(frozen=True)
class Cast:
    """To a narrow float, it rounds and comes back."""

    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Argument:
    """Of a function that has a derivative rule, or of that rule."""

    number: int


@dataclasses.dataclass(frozen=True)
class Pick:
    """One of a function's results."""

    number: int


@dataclasses.dataclass(frozen=True)
class State:
    """A part of a carry, with an element for each unit. Without a carry, it is the vector that R multiplies."""

    carry: int | None = None
    index: Index | None = None


@dataclasses.dataclass(frozen=True)
class Operand:
    """Elements of an array that is known before the loop. If it is read `ahead`, they are the next step's."""

    value: Value
    index: Index
    ahead: bool = False

    @functools.cached_property
    def kind(self) -> str:
        """The narrowest of the kernels' `Operands` that holds it."""
        if self.value.varies:
            return "step" if is_constant(self.index.positions, HEADS, UNITS) else "element"
        return "unit" if is_constant(self.index.positions, ROWS) else "row"


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A part of a product's operand: a line for each head and unit, and some of the columns that it sums over.

    A recurrent one may have fewer columns than there are units, and then stands for one with zeros in the others.
    """

    node: Node
    side: int
    lines: Index
    columns: Index


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """A unit's element of a recurrent product. `vector` is its key in the `Recurrence`'s `sent`."""

    matrix: Matrix
    vector: "Term"


@dataclasses.dataclass(frozen=True)
class Total:
    """A sum over a row's units, but for some last ones. The `summands` are keys in the `Recurrence`'s `sent`.

    Attributes:
        moment: In place of the sum, the summands' mean, or the sum of their squared distances from that.
    """

    summands: tuple["Term", ...]
    left_out: tuple[int, ...]
    moment: Literal["mean", "spread"] | None = None

    def with_moment(self, moment: Literal["mean", "spread"] | None) -> "Total":
        return dataclasses.replace(self, moment=moment)


@dataclasses.dataclass(frozen=True)
class Projection:
    """A unit's element of an input's product.

    Attributes:
        x: `[rows, heads, features]`, with one head if all share it.
        whole: The product as XLA would do it, unless it is part of the recurrent one.
    """

    matrix: Matrix
    x: Operand
    whole: Operand | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """`head` is one of the classes above, a function with a derivative rule, or a gate."""

    head: Any
    arguments: tuple["Term", ...]
    dtype: np.dtype


_TERMS = weakref.WeakValueDictionary[Hashable, Term]()


def term(head: Hashable, *arguments: Term, dtype: Any = FLOAT) -> Term:
    dtype = FLOAT if is_float(dtype) else np.dtype(dtype)
    return _TERMS.setdefault((head, arguments, dtype), Term(head, arguments, dtype))


def constant(value: Any, dtype: Any = FLOAT) -> Term:
    value = np.asarray(value).astype(dtype).item()
    return term(Constant(value, repr(value)), dtype=dtype)


def cast(value: Term, dtype: Any) -> Term:
    if isinstance(value.head, Constant):
        return constant(value.head.value, dtype)
    if is_float(dtype) and np.dtype(dtype).itemsize >= FLOAT.itemsize:
        dtype = FLOAT
    return value if value.dtype == dtype else term(Cast(np.dtype(dtype)), value, dtype=dtype)


def leaf(head: Hashable, dtype: Any) -> Term:
    """An input of a step or of a rule. All arrive as floats."""
    return term(head) if is_float(dtype) else cast(term(head), dtype)


def primitive_name(value: Term) -> str | None:
    return value.head.primitive.name if isinstance(value.head, Apply) else None


def walk(results: Iterable[Term]) -> list[Term]:
    """Every term that the results are made of, once, and after its arguments."""
    found: dict[Term, None] = {}

    def visit(value: Term) -> None:
        if value not in found:
            for argument in value.arguments:
                visit(argument)
            found[value] = None

    for result in results:
        visit(result)
    return list(found)


def heads[T](results: Iterable[Term], kind: type[T]) -> list[T]:
    return [each.head for each in walk(results) if isinstance(each.head, kind)]


def sent_by(head: Any) -> tuple[Term, ...]:
    """The terms that a head needs of the other units."""
    return (head.vector,) if isinstance(head, Recurrent) else head.summands if isinstance(head, Total) else ()


def substitute(results: Iterable[Term], replacement: Callable[[Term], Term | None]) -> list[Term]:
    """Replaces terms from the outside in. What it puts in is not looked at again."""

    @functools.cache
    def visit(value: Term) -> Term:
        return replacement(value) or term(value.head, *map(visit, value.arguments), dtype=value.dtype)

    return list(map(visit, results))
