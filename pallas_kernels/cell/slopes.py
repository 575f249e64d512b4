"""The backward pass of a step, which JAX derives from the cell.

A step's cotangents arrive last, so all else is done before: the slope of each result by each argument. A result that
feeds another, as an LSTM's c feeds its h, counts as an argument of that one. Few products then remain.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from pallas_kernels.cell import instructions
from pallas_kernels.cell.description import Cell, Operands
from pallas_kernels.cell.program import Constant, Program, trace
from pallas_kernels.ptx import Lanes

_LSTM_VALUES = 8  # for a unit: six slopes, and the cotangents of c and of the output


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A step's derivative in two parts.

    Attributes:
        ahead: From the step's arguments, its residuals.
        behind: From the residuals and the results' cotangents, those of the arguments.
    """

    cell: Cell
    ahead: Program
    behind: Program

    @property
    def saved_states(self) -> list[int]:
        """Those that the forward pass has to keep for every step."""
        return [n for n in range(self.cell.states) if len(self.cell.gates) + n in self.ahead.read]

    @property
    def carried_states(self) -> list[int]:
        """Those whose cotangents pass from step to step in registers. That of h may come through R alone."""
        return list(range(self.cell.states - self._is_zero[1][-1]))

    @functools.cached_property
    def moving_operands(self) -> Operands[list[int]]:
        """Those whose cotangents can be other than zero."""
        return Operands(*([n for n, zero in enumerate(kind) if not zero] for kind in self._is_zero[2]))

    def extra_registers(self, backward: bool) -> int:
        """An estimate of what a thread's two units need beyond an LSTM's. Only cotangents of outputs are held."""
        cell, moving = self.cell, self.moving_operands
        kept = len(self.carried_states) + len(moving.unit) + len(moving.row) + cell.operands.row
        outputs = len(cell.outputs) if backward else 1
        read = cell.operands.step + cell.operands.element + outputs + (0 if cell.saturates else cell.slots)
        return 2 * max(0, len(self.ahead.results) + kept + read - _LSTM_VALUES)

    @functools.cached_property
    def _is_zero(self) -> tuple[list[bool], list[bool], Operands[list[bool]]]:
        return self.cell.group(list(map(_is_zero, self.behind.results)))

    def residuals(self, arguments: Sequence[Any], exact_tanh: bool) -> list[Lanes]:
        return instructions.run(self.ahead, arguments, exact_tanh, self.cell.gains[: len(self.cell.gates)])

    def pull_back(self, residuals: Sequence[Lanes], cotangents: Sequence[Any], exact_tanh: bool) -> list[Lanes]:
        return instructions.run(self.behind, [*residuals, *cotangents], exact_tanh)


@functools.lru_cache(256)
def derivative(cell: Cell) -> Derivative:
    return _by_vjp(cell) if cell.program.has_custom_vjp else _by_slopes(cell)


def _by_vjp(cell: Cell) -> Derivative:
    """A rule of the user's own may do anything with a cotangent, such as clip it. So it has to wait for that."""

    def behind(residuals: Sequence[int]) -> Program:
        def pull_back(*values: Any) -> Sequence[Any]:
            given = dict(zip(residuals, values, strict=False))
            arguments = (given.get(n, 0.0) for n in range(cell.arity))
            return jax.vjp(cell.flat_step, *map(jnp.float32, arguments))[1](list(values[len(residuals) :]))

        return Program.of(pull_back, len(residuals) + len(cell.program.results))

    read = sorted(set(range(cell.arity)) & behind(range(cell.arity)).read)
    return Derivative(cell, Program(cell.arity, {}, read), behind(read))


def _by_slopes(cell: Cell) -> Derivative:
    step = trace(cell.flat_step, cell.arity)
    jaxpr, results = step.jaxpr, [None if isinstance(each, Literal) else each for each in step.jaxpr.outvars]
    computed = [variable for equation in jaxpr.eqns for variable in equation.outvars if variable in results]
    nodes = [*jaxpr.invars, *computed]
    edges = [(target, source) for target in range(cell.arity, len(nodes)) for source in range(target)]

    def compute(target: int, *earlier: Any) -> Any:
        """One of the nodes from those before it."""
        needed, equations = {nodes[target]}, []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                needed |= {each for each in equation.invars if not isinstance(each, Literal)} - set(nodes[:target])
                equations.append(equation)
        part = jaxpr.replace(invars=nodes[:target], outvars=[nodes[target]], eqns=equations[::-1], debug_info=unnamed)
        return jax.core.eval_jaxpr(part, step.consts, *earlier)[0]

    def all_slopes(*arguments: Any) -> list[Any]:
        values, slopes = list(arguments), []
        for target in range(cell.arity, len(nodes)):
            value, by_earlier = jax.value_and_grad(functools.partial(compute, target), range(target))(*values)
            values.append(value)
            slopes += by_earlier
        return slopes

    unnamed = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    slopes = Program.of(all_slopes, cell.arity)
    varying = list(dict.fromkeys(each for each in slopes.results if not isinstance(each, Constant)))

    def behind(*values: Any) -> list[Any]:
        totals: dict[int, Any] = {}

        def add(node: int, term: Any) -> None:
            totals[node] = totals[node] + term if node in totals else term

        for variable, cotangent in zip(results, values[len(varying) :], strict=True):
            if variable in nodes:
                add(nodes.index(variable), cotangent)
        for (target, source), slope in reversed(list(zip(edges, slopes.results, strict=True))):
            if not _is_zero(slope):
                add(
                    source,
                    totals[target] * (slope.value if isinstance(slope, Constant) else values[varying.index(slope)]),
                )
        return [totals.get(node, 0.0) for node in range(cell.arity)]

    return Derivative(
        cell, dataclasses.replace(slopes, results=varying), Program.of(behind, len(varying) + len(results))
    )


def _is_zero(value: Any) -> bool:
    return isinstance(value, Constant) and value.value == 0
