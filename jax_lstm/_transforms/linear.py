"""A linear map with a transpose of its own, neither of which is traced before it is needed.

`jax.custom_derivatives.linear_call` traces the map at once, which every gradient would pay for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jax_lstm._transforms.axes import Arrays

type Map = Callable[[Arrays, Arrays], Arrays]
type _Flat = Callable[..., list[Array]]

_linear = Primitive("jax_lstm_tangent")
_linear.multiple_results = True


def linear_call(apply: Map, transpose: Map, residuals: Arrays, vectors: list[Array], *, like: Arrays) -> Arrays:
    """`apply(residuals, vectors)`, which has the types of `like`. Any transformation but transposition expands it."""
    leaves, tree = jax.tree.flatten((residuals, vectors))
    outputs, out_tree = jax.tree.flatten(like)

    def flat_apply(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(apply(*jax.tree.unflatten(tree, arrays)))

    def flat_transpose(cotangents: list[Array], *arrays: Array) -> list[Array | None]:
        known = jax.tree.unflatten(tree, arrays)[0]
        return [None] * len(jax.tree.leaves(known)) + transpose(known, jax.tree.unflatten(out_tree, cotangents))

    types = tuple(jax.typeof(output).to_tangent_aval() for output in outputs)
    return jax.tree.unflatten(out_tree, _linear.bind(*leaves, apply=flat_apply, transpose=flat_transpose, types=types))


def _run(*arrays: Array, apply: _Flat, **_: Any) -> list[Array]:
    return apply(*arrays)


def _transpose(cotangents: Sequence[Any], *arrays: Any, transpose: _Flat, **_: Any) -> list[Array | None]:
    results = transpose([ad.instantiate_zeros(each) for each in cotangents], *arrays)
    return [result if ad.is_undefined_primal(array) else None for result, array in zip(results, arrays, strict=True)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, apply: _Flat, **_: Any) -> Any:
    return jax.jvp(apply, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _vmap(arrays: Sequence[Array], axes: Sequence[int | None], *, apply: _Flat, **_: Any) -> Any:
    outputs = jax.vmap(apply, tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


_linear.def_impl(_run)
_linear.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_linear, mlir.lower_fun(_run))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _vmap
