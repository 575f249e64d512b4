"""Runs a jaxpr with its recurrent scans on the kernels."""

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

import pallas_kernels
from jax_lstm._compiler.graph import bind, in_place_of, split_arguments
from jax_lstm._compiler.loop import Fused, Loop
from jax_lstm._compiler.source import decision, is_layer
from jax_lstm._core.arguments import Implementation
from jax_lstm._core.dispatch import gpus_of
from jax_lstm._core.refusals import warn_once
from jax_lstm._private import check_vma

# A jitted function keeps its jaxpr from call to call. It has to keep the rewritten one too, or it would compile again.
_REWRITTEN = weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Jaxpr]]()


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
                self.found = True
            if equation.primitive.name == "scan" and not decision(equation):
                results = self._scan(self._within(equation), operands, _main_input(equation) in transposed)
            else:
                results = bind(self._within(equation), operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _scan(self, equation: JaxprEqn, operands: Sequence[Any], batch_major: bool) -> list[Any]:
        loop = Loop(equation, operands)
        if self._nested and not loop.is_recurrent:
            return bind(equation, operands)
        self.found, choice = True, loop.choose(self._implementation, batch_major)
        if isinstance(choice, Fused):
            with in_place_of(equation):
                return choice.run()
        if choice.warns:
            warn_once(choice.reason)
        with jax.named_scope(choice.scope):
            return bind(equation, operands)

    def _within(self, equation: JaxprEqn) -> JaxprEqn:
        """The equation, with the jaxprs among its parameters rewritten."""
        if not self._nested or is_layer(equation) or not any(map(_has_recurrence, jaxprs_in_params(equation.params))):
            return equation
        self.found, gpus = True, gpus_of(None)
        key = self._implementation, pallas_kernels.device.read(gpus) if gpus else None
        axes = list(equation.params["mesh"].shape.items()) if equation.primitive.name == "shard_map" else None
        checks = equation.params.get("check_vma", check_vma.value)

        def rewrite(parameter: Any) -> Any:
            if type(parameter) is tuple:
                return tuple(map(rewrite, parameter))
            if not isinstance(parameter, Jaxpr) or not _has_recurrence(parameter):
                return parameter
            if key not in (versions := _REWRITTEN.setdefault(parameter, {})):
                # Under `jit`, new constants stay inside, where every primitive accepts them.
                function = jax.jit(functools.partial(self.evaluate, parameter))
                with parameter.eqns[0].ctx.manager, check_vma(checks):
                    versions[key] = jax.make_jaxpr(function, axis_env=axes)(*parameter.in_avals)
            return versions[key]

        return equation.replace(params={name: rewrite(value) for name, value in equation.params.items()})


def recurrences(jaxpr: Jaxpr, *outer: JaxprEqn) -> Iterator[tuple[JaxprEqn, ...]]:
    """The equation of each recurrent layer or loop, at any depth, followed by those that it is inside of."""
    for equation in jaxpr.eqns:
        if decision(equation) or (equation.primitive.name == "scan" and Loop.of(equation).is_recurrent):
            yield equation, *outer
        if not is_layer(equation):
            for inner in jaxprs_in_params(equation.params):
                yield from recurrences(inner, equation, *outer)


def _has_recurrence(jaxpr: Jaxpr) -> bool:
    return any(recurrences(jaxpr))


def _main_input(scan: JaxprEqn) -> Var | None:
    xs: list[Any] = [each for each in split_arguments(scan, scan.invars)[2] if isinstance(each, Var)]
    return max(xs, key=lambda each: each.aval.ndim, default=None)
