"""A rule for a `vmap` that comes before differentiation.

JAX would map the backward pass and then add up a shared argument's cotangents, which takes a weight gradient for
every mapped call. `custom_vmap` around a custom derivative cannot be differentiated in reverse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla
from jaxtyping import Array, PyTree

from jax_lstm._transforms.axes import Arrays

type Rule = Callable[[int, PyTree[bool], Arrays], Arrays]
"""From the mapped axis's size, which arrays have it and the arrays, to outputs. The axis is the first in both."""

_call = Primitive("jax_lstm_layer")  # `jax.debug_nans` blames a NaN on this name
_call.multiple_results = True


def with_early_vmap(function: Callable[[Arrays], Arrays], rule: Rule, inputs: Arrays) -> Arrays:
    """Calls `function`. If `vmap` gets to the call first, `rule` replaces it; differentiation drops the rule."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    leaves, tree = jax.tree.flatten(inputs)

    def flat_rule(size: int, mapped: Sequence[bool], arrays: Sequence[Array]) -> list[Array]:
        return jax.tree.leaves(rule(size, jax.tree.unflatten(tree, mapped), jax.tree.unflatten(tree, arrays)))

    return jax.tree.unflatten(jax.tree.structure(shapes), _call.bind(*leaves, call=jaxpr, rule=flat_rule))


def _run(*arrays: Array, call: ClosedJaxpr, rule: Any) -> list[Array]:
    return jaxpr_as_fun(call)(*arrays)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: ClosedJaxpr, rule: Any) -> Any:
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def run(values: dict[int, Array]) -> list[Array]:
        return jaxpr_as_fun(call)(*(values.get(index, primal) for index, primal in enumerate(primals)))

    return jax.jvp(run, ({index: primals[index] for index in moving},), (moving,))


def _vmap(arrays: Sequence[Array], axes: Sequence[int | None], *, call: ClosedJaxpr, rule: Any) -> Any:
    arrays = [
        array if axis is None else jax.numpy.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)
    ]
    mapped = [axis is not None for axis in axes]
    outputs = rule(arrays[mapped.index(True)].shape[0], mapped, arrays)
    return outputs, [0] * len(outputs)


_call.def_impl(functools.partial(xla.apply_primitive, _call))
_call.def_effectful_abstract_eval(lambda *_, call, rule: (call.out_avals, call.effects))
mlir.register_lowering(_call, mlir.lower_fun(_run))
ad.primitive_jvps[_call] = _jvp
batching.primitive_batchers[_call] = _vmap
