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
    function = custom_vmap(sharded(run))
    function.def_vmap(functools.partial(_rule, run))
    return function(inputs)


def fold(
    function: Callable[[Arrays], Arrays],
    in_axes: RowAxes,
    out_axes: RowAxes,
    size: int,
    mapped: PyTree[bool],
    inputs: Arrays,
) -> Arrays:
    """Maps `function` over the `mapped` inputs' first axis, which it takes at `in_axes` and gives at `out_axes`."""

    def add_axis(axis: int | None, array: Shaped[Array, "..."], has_axis: bool) -> Shaped[Array, "..."]:
        return (
            array if axis is None else jnp.moveaxis(array if has_axis else jax.lax.broadcast(array, (size,)), 0, axis)
        )

    outputs = function(map_with_axis(add_axis, in_axes, inputs, mapped))
    return map_with_axis(lambda axis, array: jnp.moveaxis(array, axis, 0), out_axes, outputs)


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


def _rule(run: Pass, size: int, in_batched: list[PyTree[bool]], inputs: Arrays) -> tuple[Arrays, PyTree[bool]]:
    (mapped,) = in_batched
    if size == 0:
        one = jax.tree.map(lambda array, has: array.sum(0, array.dtype) if has else array, inputs, mapped)
        shapes = jax.eval_shape(functools.partial(mappable, run), one)
        empty = jax.tree.map(lambda like: jnp.zeros((0, *like.shape), like.dtype), shapes)
        return empty, jax.tree.map(lambda _: True, empty)

    ensemble, rows, own = dataclasses.astuple(run.groups)
    of_weights = any(jax.tree.leaves(map_with_axis(lambda axis, has: has and axis is None, run.in_axes, mapped)))

    def place(row_axis: int | None) -> int | None:
        return 0 if of_weights else None if row_axis is None else ensemble + max(row_axis, 0)

    groups = Groups(ensemble + 1, rows, own) if of_weights else Groups(ensemble, rows + 1, own)
    in_axes, out_axes = jax.tree.map(place, (run.in_axes, run.out_axes), is_leaf=lambda axis: axis is None)
    wider = functools.partial(mappable, dataclasses.replace(run, groups=groups))
    outputs = fold(wider, in_axes, out_axes, size, mapped, inputs)
    return outputs, jax.tree.map(lambda _: True, outputs)
