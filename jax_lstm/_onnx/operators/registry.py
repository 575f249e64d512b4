"""How an operator is declared.

It is a function `f(xp, *inputs, **attributes)`. `xp` is `numpy` for values that are known while tracing, and else
`jax.numpy`. The signature says what is supported: another attribute is refused, and so is a value outside its
`Literal`. An attribute that later opsets turned into an input is one parameter. `outputs` is the node's count of them,
and `key` is a random key of its own.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# The last opset whose changes these operators follow.
LATEST_OPSET = 29

# An input's annotation gives its role. Each is an array of any shape and type, NumPy's or JAX's, or None if left out.
type Tensor = Any
# It decides a shape, so it is always NumPy's.
type Static = Any
# Positions along an axis. JAX gets them as int32.
type Indices = Any
# A number such as a bound or an exponent, which training must leave alone.
type Setting = Any
# A running mean or variance, which training must leave alone too.
type Statistic = Any
type Namespace = Any


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator's function, from the opset `since` on.

    Attributes:
        on_host: Whether it can compute with NumPy.
        grows: Whether its static inputs can ask for a result of any size.
        outputs: How many outputs it computes. None is all.
        refusal: Given the node's arguments by name, with `...` for an input that is not constant, it says what is
            unsupported about them, if anything.
        extends: Another operator's function, whose attributes it takes too, as `**attributes`.
    """

    function: Callable[..., Any]
    since: int = 1
    on_host: bool = True
    grows: bool = False
    outputs: int | None = 1
    refusal: Callable[..., str | None] | None = None
    extends: Callable[..., Any] | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        _, *parameters = inspect.signature(self.function).parameters.values()
        if self.extends:
            parameters[-1:] = [
                p for p in inspect.signature(self.extends).parameters.values() if p.kind == p.KEYWORD_ONLY
            ]
        return inspect.Signature(parameters)

    def role(self, index: int) -> object:
        """The annotation of an input."""
        inputs = [p for p in self.signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
        return inputs[min(index, len(inputs) - 1)].annotation if inputs else Tensor


OPERATORS: dict[str, list[Operator]] = {}


def operator[F: Callable[..., Any]](*names: str, **properties: Any) -> Callable[[F], F]:
    """Declares a function as the operators `names`, with `Operator`'s properties."""

    def declare(function: F) -> F:
        for name in names:
            OPERATORS.setdefault(name, []).append(Operator(function, **properties))
        return function

    return declare


def find(name: str, opset: int) -> Operator | None:
    versions = [version for version in OPERATORS.get(name, ()) if version.since <= opset]
    return max(versions, key=lambda version: version.since, default=None)


def ints(static: Static) -> list[int]:
    return [] if static is None else [int(number) for number in np.ravel(static)]


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def computing_in(*dtypes: DTypeLike) -> contextlib.AbstractContextManager[object]:
    """JAX's 64-bit mode if one of the types needs it. It also widens every index and literal, so it is kept short."""
    return jax.enable_x64(jax.enable_x64.value or any(np.dtype(dtype).itemsize == 8 for dtype in dtypes))


@contextlib.contextmanager
def promoting() -> Iterator[None]:
    """Operands broadcast and mix as in NumPy, whatever the user's settings forbid."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def cast(xp: Namespace, x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` as an array of `xp`. It gets all 64 bits of such a type, which JAX by default would narrow to 32."""
    with computing_in(x.dtype, dtype):
        return xp.asarray(x).astype(dtype)


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32, for sums that would overflow or drift in their own type."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))
