"""Terms as a JAX function of floats, which compares equal to any other that does the same."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jaxtyping import Array, Float

from jax_lstm._compiler.graph import is_float
from jax_lstm._compiler.terms import Apply, Cast, Constant, Pick, Term, term, walk
from pallas_kernels import Operands

type Units = Float[Array, "*units"]


@dataclasses.dataclass(frozen=True)
class Function:
    """Each instruction is a term's head, the numbers of its arguments and its dtype. The inputs are numbered first."""

    instructions: tuple[tuple[Any, tuple[int, ...], np.dtype], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Sequence[Hashable], results: Sequence[Term]) -> "Function":
        """`inputs` are the heads of the terms that it is given."""
        numbers, instructions = {term(head): n for n, head in enumerate(inputs)}, []
        for each in walk(results):
            if each not in numbers:
                numbers[each] = len(numbers)
                instructions.append((each.head, tuple(numbers[argument] for argument in each.arguments), each.dtype))
        return cls(tuple(instructions), tuple(numbers[each] for each in results))

    def __call__(self, *inputs: Units, callers: tuple["WithRule", ...] = ()) -> list[Units]:
        """The inputs have one shape and one dtype, in which all floats are computed."""
        values: list[Any] = list(inputs)
        for head, numbers, dtype in self.instructions:
            arguments, dtype = [values[n] for n in numbers], inputs[0].dtype if is_float(dtype) else dtype
            match head:
                case Constant(value):
                    values.append(lax.full_like(inputs[0], value, dtype))
                case Apply(lax.erf_p | lax.erfc_p as primitive):
                    values.append(_error_function(primitive, *arguments))
                case Apply(primitive, params):
                    values.append(primitive.bind(*arguments, **dict(params)))
                case Cast(target):
                    narrow = is_float(target) and target.itemsize < 4
                    values.append((arguments[0].astype(target) if narrow else arguments[0]).astype(dtype))
                case Pick(number):
                    values.append(arguments[0][number])
                case Caller(depth):
                    values.append(callers[depth](*arguments, callers=callers[:depth]))
                case _:
                    values.append(head(*arguments, callers=callers))
        return [values[n] for n in self.results]


@dataclasses.dataclass(frozen=True)
class WithRule:
    """A `custom_jvp` or a `custom_vjp`.

    Attributes:
        rule: From the arguments and their tangents, the results' tangents. Or, in `reverse` mode, from the arguments
            and the results' cotangents, those of the arguments.
        call: Tells the calls of a function apart, if its rule is not linear.
    """

    function: Function
    rule: Function
    reverse: bool
    call: int | None

    def __call__(self, *arguments: Units, callers: tuple["WithRule", ...]) -> list[Units]:
        function, rule = (functools.partial(each, callers=(*callers, self)) for each in (self.function, self.rule))
        call: Any = (jax.custom_vjp if self.reverse else jax.custom_jvp)(lambda *values: function(*values))
        if self.reverse:
            call.defvjp(lambda *values: (call(*values), values), lambda values, dys: tuple(rule(*values, *dys)))
        else:
            call.defjvp(lambda values, tangents: (call(*values), rule(*values, *tangents)))
        return call(*arguments)


@dataclasses.dataclass(frozen=True)
class Caller:
    """Within a rule, the function that it is the rule of, or one further out. The outermost has depth 0."""

    depth: int


@dataclasses.dataclass(frozen=True)
class CellStep:
    """A function as the step of a `Cell`."""

    function: Function

    def __call__(self, gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list:
        return self.function(*gates, *states, *(each for kind in operands for each in kind))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _error_function(primitive: Primitive, x: Units) -> Units:
    """`erf` or `erfc`, as in the exact GELU. JAX's own derivative works on a float's bits, which the kernels cannot."""
    return primitive.bind(x)


@_error_function.defjvp
def _error_function_jvp(primitive: Primitive, primals: tuple[Units], tangents: tuple[Units]) -> tuple[Units, Units]:
    (x,), factor = primals, (2 if primitive is lax.erf_p else -2) / math.sqrt(math.pi)
    return _error_function(primitive, x), tangents[0] * (factor * lax.exp(-x * x))
