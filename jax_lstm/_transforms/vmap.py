"""Folds a mapped axis into the ensemble or the rows, so that all mapped calls are one launch."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree, Shaped

from jax_lstm._transforms.axes import SUMMED, Arrays, Groups, Pass, RowAxes, map_with_axis
from jax_lstm._transforms.sharding import sharded


def mappable(run: Pass, inputs: Arrays) -> Arrays:
    """Calls the pass in a way that `vmap` and JAX's sharding see through."""

    def with_groups(groups: Groups, inputs: Arrays) -> Arrays:
        return mappable(dataclasses.replace(run, groups=groups), inputs)

    def rule(size: int, in_batched: list[PyTree[bool]], inputs: Arrays) -> tuple[Arrays, PyTree[bool]]:
        outputs = fold(with_groups, run.groups, run.in_axes, run.out_axes, size, in_batched[0], inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    function = custom_vmap(sharded(run))
    function.def_vmap(rule)
    with jax.disable_jit(False):  # a kernel's loops cannot run in Python
        return function(inputs)


def fold(
    function: Callable[[Groups, Arrays], Arrays],
    groups: Groups,
    in_axes: RowAxes,
    out_axes: RowAxes,
    size: int,
    mapped: PyTree[bool],
    inputs: Arrays,
) -> Arrays:
    """Maps `function(groups, inputs)` over the `mapped` inputs' first axis, by adding that axis to a group."""

    def pick(element: Callable[[Array], Array]) -> Arrays:
        return jax.tree.map(lambda array, has_axis: element(array) if has_axis else array, inputs, mapped)

    if jax.export.is_symbolic_dim(size):  # no launch can be planned for it
        return jax.lax.map(lambda index: function(groups, pick(lambda array: array[index])), jnp.arange(size))
    if size == 0:
        shapes = jax.eval_shape(functools.partial(function, groups), pick(lambda array: array.sum(0, array.dtype)))
        return jax.tree.map(lambda like: jnp.zeros((0, *like.shape), like.dtype), shapes)

    of_weights = any(jax.tree.leaves(map_with_axis(lambda axis, has: has and axis is None, in_axes, mapped)))

    def place(row_axis: int) -> int:
        return 0 if of_weights else groups.ensemble + max(row_axis, 0)

    def add_axis(row_axis: int | None, array: Shaped[Array, "..."], has_axis: bool) -> Shaped[Array, "..."]:
        if row_axis is None and not of_weights:
            return array
        return jnp.moveaxis(array if has_axis else jax.lax.broadcast(array, (size,)), 0, place(row_axis or 0))

    wider = Groups(groups.ensemble + of_weights, groups.rows + (not of_weights), groups.own)
    outputs = function(wider, map_with_axis(add_axis, in_axes, inputs, mapped))
    return map_with_axis(lambda row_axis, array: jnp.moveaxis(array, place(row_axis), 0), out_axes, outputs)


def map_parts(
    function: Callable[[Arrays], Arrays], in_axes: RowAxes, out_axes: RowAxes, parts: int
) -> Callable[[Arrays], Arrays]:
    """`function` on each of the equal parts of the rows. Its sums get a first axis for the parts."""

    def split(axis: int | None, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        return array if axis is None else array.reshape(*array.shape[:axis], parts, -1, *array.shape[axis + 1 :])

    def join(axis: int, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        return array if axis == SUMMED else jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)

    mapped = jax.vmap(function, (in_axes,))
    return lambda inputs: map_with_axis(join, out_axes, mapped(map_with_axis(split, in_axes, inputs)))
