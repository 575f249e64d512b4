"""Adjustments to what JAX's types say about mesh axes. None moves any data."""

import contextlib
from collections.abc import Callable, Iterable

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Shaped

from jax_lstm._private import check_vma, remove_explicit_mesh_axis_names
from jax_lstm._transforms.axes import Arrays

# The identity, typed as if its result were the same on every device. `lax.pcast` only casts the other way.
_forget_varying = Primitive("forget_varying")
_forget_varying.def_impl(lambda array: array)
_forget_varying.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_forget_varying, lambda _context, value: [value])


def vary_like(arrays: Arrays, others: Arrays) -> Arrays:
    """Under `shard_map`, mark `arrays` as varying over each mesh axis that any of `others` varies over."""
    varying = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in jax.tree.leaves(others)))

    def vary(array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        missing = varying - jax.typeof(array).manual_axis_type.varying
        return jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def without_varying_types(function: Callable[[Arrays], Arrays]) -> Callable[[Arrays], Arrays]:
    """Hides from `function` which values vary under `shard_map`, as Pallas cannot follow that. Its results all do."""

    def wrapper(inputs: Arrays) -> Arrays:
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return function(inputs)
        with check_vma(False):
            outputs = function(jax.tree.map(_forget_varying.bind, inputs))
        return vary_like(outputs, inputs)

    return wrapper


def unhidden(mesh_axes: Iterable[str]) -> contextlib.AbstractContextManager[None]:
    """Lets `shard_map` take explicit axes that an enclosing `vmap` hides, as it does even from its own rule."""
    return remove_explicit_mesh_axis_names(tuple(mesh_axes))
