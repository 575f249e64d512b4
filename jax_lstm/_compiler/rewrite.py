"""Runs a jaxpr with its recurrent scans on the kernels."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_lstm._compiler.graph import bind, in_place_of, split_arguments
from jax_lstm._compiler.loop import Fused, Loop
from jax_lstm._core.arguments import Implementation
from jax_lstm._core.dispatch import SCOPE
from jax_lstm._core.refusals import warn_once

_LAYERS = ("fused_layer", "projected_layer", "scan_layer")


class Rewriter:
    """Unless it is `nested`, it is for one scan, which is meant to be recurrent.

    Attributes:
        found: Whether it has met a recurrent layer or loop.
    """

    def __init__(self, implementation: Implementation, nested: bool) -> None:
        self._implementation, self._nested, self.found = implementation, nested, False

    def evaluate(self, jaxpr: Jaxpr, *arguments: Any) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))
        transposed = set()

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if equation.primitive.name == "transpose" and tuple(equation.params["permutation"][:2]) == (1, 0):
                transposed.update(equation.outvars)
            if decision(equation):
                self.found, results = True, bind(equation, operands)
            elif equation.primitive.name == "scan":
                results = self._scan(equation, operands, _largest_input(equation) in transposed)
            else:
                results = bind(self._within(equation), operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _scan(self, equation: JaxprEqn, operands: Sequence[Any], batch_major: bool) -> list[Any]:
        loop = Loop(equation, operands)
        if self._nested and not loop.is_recurrent:
            return bind(self._within(equation), operands)
        self.found, choice = True, loop.choose(self._implementation, batch_major)
        if isinstance(choice, Fused):
            with in_place_of(equation):
                return choice.run()
        if choice.warns:
            warn_once(choice.reason)
        with jax.named_scope(choice.scope):
            return bind(self._within(equation), operands)

    def _within(self, equation: JaxprEqn) -> JaxprEqn:
        """The equation, with the jaxprs among its parameters rewritten."""
        if not self._nested or not any(map(_has_recurrence, jaxprs_in_params(equation.params))):
            return equation

        def rewrite(parameter: Any) -> Any:
            if type(parameter) is tuple:
                return tuple(map(rewrite, parameter))
            if not isinstance(parameter, Jaxpr) or not _has_recurrence(parameter):
                return parameter
            # Under `jit`, new constants stay inside, where every primitive accepts them.
            function = jax.jit(functools.partial(self.evaluate, parameter))
            mesh = equation.params["mesh"] if equation.primitive.name == "shard_map" else None
            with parameter.eqns[0].ctx.manager:
                return jax.make_jaxpr(function, axis_env=mesh and list(mesh.shape.items()))(*parameter.in_avals)

        return equation.replace(params={name: rewrite(value) for name, value in equation.params.items()})


def decision(equation: JaxprEqn) -> str | None:
    """What this package chose for a layer or a loop, if the equation is one. The choice is its name scope."""
    name = equation.primitive.name
    if name == "scan" or (name == "jit" and equation.params["name"] in _LAYERS):
        scopes = (each.name for each in reversed(equation.source_info.name_stack.stack))
        return next((scope.removeprefix(SCOPE) for scope in scopes if scope.startswith(SCOPE)), None)
    return None


def recurrences(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of all recurrent layers and loops, at any depth."""
    for equation in jaxpr.eqns:
        is_scan = equation.primitive.name == "scan"
        if decision(equation) or (is_scan and Loop.of(equation).is_recurrent):
            yield equation
        if is_scan or not decision(equation):
            for inner in jaxprs_in_params(equation.params):
                yield from recurrences(inner)


def _has_recurrence(jaxpr: Jaxpr) -> bool:
    return any(True for _ in recurrences(jaxpr))


def _largest_input(scan: JaxprEqn) -> Any:
    return max(split_arguments(scan, scan.invars)[2], key=lambda each: each.aval.ndim, default=None)
