"""Decides how one scan runs, and runs it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

import pallas_kernels
from jax_lstm._compiler import groups
from jax_lstm._compiler.all_steps import AllSteps
from jax_lstm._compiler.graph import Body, ancestors, split_arguments
from jax_lstm._compiler.groups import Group
from jax_lstm._compiler.launch import run_layer
from jax_lstm._compiler.layer import Layer
from jax_lstm._compiler.source import Refusal, is_backward, location, refusal
from jax_lstm._core import dispatch
from jax_lstm._core.arguments import Implementation
from jax_lstm._core.dispatch import Kernels, Scan
from jax_lstm._core.refusals import SYMBOLIC, cannot_run
from jax_lstm._private import NamedAxisEffect


class Loop:
    """A scan's equation with its arguments."""

    def __init__(self, scan: JaxprEqn, arguments: Sequence[Any]) -> None:
        self._scan, self._arguments, self._body = scan, arguments, Body.of(scan, arguments)
        self._groups = groups.find_groups(self._body)
        self._recurrent = [group for group in self._groups if groups.recurrent_products(self._body, group)]

    @classmethod
    def of(cls, scan: JaxprEqn) -> "Loop":
        """One that is only to be looked at."""
        return cls(scan, [None] * len(scan.invars))

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent)

    def choose(self, implementation: Implementation, batch_major: bool = False) -> "Scan | Fused":
        """`batch_major` says that the xs were transposed to make time their first axis."""
        _, init, xs = split_arguments(self._scan, self._arguments)
        if any(0 in jax.typeof(each).shape[:2] for each in init) or self._scan.params["length"] == 0:
            return Scan(True, False, "it is empty")
        gpus = dispatch.gpus_of(next(iter([*xs, *init]), None))
        if reason := dispatch.scan_preferred(gpus, self._scan.params["length"], implementation):
            return Scan(True, False, reason)
        try:
            portable = implementation is None
            layers = {each.group: (each, self._kernels(each, gpus, batch_major, portable)) for each in self.layers()}
        except Refusal as error:
            if implementation == "mosaic":
                raise cannot_run(str(error)) from None
            return Scan(True, False, str(error), warns=True)
        if portable and not all(_pays(*each) for each in layers.values()):
            return Scan(True, False, dispatch.LARGE_BATCH)
        return Fused(self, layers)

    def layers(self) -> list[Layer]:
        """One for each group with a recurrent product, or a `Refusal`."""
        scan, body = self._scan, self._body
        values = [value for node in ancestors([*body.new, *body.ys]) for value in (*node.inputs, *node.outputs)]
        if any(map(jax.export.is_symbolic_dim, [scan.params["length"], *(n for each in values for n in each.shape)])):
            raise Refusal(SYMBOLIC)
        if not self._recurrent:
            raise self._no_product()
        if is_backward(scan):
            raise refusal(scan, "is already differentiated", "take the loop itself, as in `grad(fuse(loss))`")
        if equation := _side_effect(scan):
            raise refusal(equation, "has a side effect at each step", "run steps that only compute")
        layers: list[Layer] = []
        for group in self._recurrent:
            try:
                layers.append(self._widest(Layer.of(body, group), [n for layer in layers for n in layer.group]))
            except RecursionError:
                raise refusal(scan, "has a step of too many operations in a row", "take about a hundred") from None
        return layers

    def run(self, layers: dict[Group, tuple[Layer, Kernels]]) -> list[Any]:
        """The scan's results."""
        steps = AllSteps(self._scan, self._body, self._arguments)
        others = [group for group in self._groups if not any(group & each for each in layers)]
        for group in groups.in_order(self._body, [*layers, *others]):
            if group in layers:
                layer, choice = layers[group]
                run_layer(layer, steps, choice)
            else:
                steps.advance(group)
        results = [*(steps.final[n] for n in range(len(self._body.old))), *map(steps.stacked, self._body.ys)]
        return [_typed_as(each.aval, result) for each, result in zip(self._scan.outvars, results, strict=True)]

    def _widest(self, layer: Layer, taken: Sequence[int]) -> Layer:
        """Takes in the carries that can be further states, each of which would otherwise need a loop of its own."""
        for other in self._groups:
            if other.isdisjoint(taken) and groups.can_join(self._body, layer.group, other):
                with contextlib.suppress(Refusal):
                    wider = Layer.of(self._body, layer.group | other)
                    layer = wider if layer.cell.rounds or not wider.cell.rounds else layer  # which holds larger layers
        return layer

    def _kernels(self, layer: Layer, gpus: list[Any], batch_major: bool, portable: bool) -> Kernels:
        rows, heads, hidden = layer.recurrence.shape
        reverse = (self._scan.params["reverse"],) * (1 if layer.is_ensemble else heads)
        # `vmap` puts its axis first, where it can join a single row without a copy.
        options = dispatch.options_for(gpus, layer.cell, hidden, reverse, not (batch_major or rows == 1), layer.highest)
        if isinstance(options, str):
            raise Refusal(f"{options} (the loop at {location(self._scan)})")
        return Kernels(options, pallas_kernels.plan(hidden, rows, heads, options), portable)

    def _no_product(self) -> Refusal:
        would_fit = "need a product of a state with a matrix that is the same at every step"
        for node in (node for group in self._groups for node in groups.cycle(self._body, group)):
            if groups.is_product(node):
                return refusal(node.source, "multiplies a state by a matrix that changes", would_fit)
            if node.name in ("conv_general_dilated", "scan", "while"):
                return refusal(node.source, "is the step's only way from one unit to another", would_fit)
        return refusal(self._scan, "has no recurrent product", would_fit)


@dataclasses.dataclass(frozen=True)
class Fused:
    """The choice of the kernels, for each recurrent group of a loop."""

    loop: Loop
    layers: dict[Group, tuple[Layer, Kernels]]

    def run(self) -> list[Any]:
        return self.loop.run(self.layers)


def _pays(layer: Layer, choice: Kernels) -> bool:
    rows, heads, hidden = layer.recurrence.shape
    return pallas_kernels.pays(hidden, rows, heads, choice.options)


def _side_effect(equation: JaxprEqn) -> JaxprEqn | None:
    """The innermost equation that has one. The use of a named axis, which JAX counts as an effect, is harmless."""
    if all(isinstance(effect, NamedAxisEffect) for effect in equation.effects):
        return None
    inner = (_side_effect(each) for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return next(filter(None, inner), equation)


def _typed_as(aval: Any, array: Any) -> Any:
    """With the sharding that `lax.scan`'s result has in its type."""
    return jax.reshard(array, aval.sharding) if aval.sharding.mesh.explicit_axes else array
