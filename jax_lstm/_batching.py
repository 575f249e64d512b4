"""Lets `vmap` and JAX's sharding see through a function that calls the kernels.

The kernels know two axes of independent work: *members*, each with its own weights, and *rows*, which share
their member's. Here either may be any number of axes, so an array's shape is `[*members, ..., *rows, ...]`.
`vmap` adds an axis to one of the two groups, and any of these axes may be sharded. Each group is flattened
only inside a shard, where that takes no communication.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from jax_lstm._mesh_types import Arrays, unhidden, vary_like, without_varying_types

# Where the rows are in each array of a pytree, not counting members: like `vmap`'s `in_axes`, `None` for weights.
type RowAxes = PyTree[int | None]
# In their place, for an output that is a sum over the call's own rows. Row axes that `vmap` adds stay, in front.
SUMMED = -1


def _map(function: Callable[..., Any], row_axes: RowAxes, *trees: Arrays) -> Any:
    """`jax.tree.map` that also passes each leaf's row axis, first."""

    def map_subtrees(row_axis: int | None, *subtrees: Arrays) -> Any:
        return jax.tree.map(functools.partial(function, row_axis), *subtrees)

    return jax.tree.map(map_subtrees, row_axes, *trees, is_leaf=lambda axis: axis is None)


@dataclasses.dataclass(frozen=True)
class _Groups:
    """How many axes make up the members and the rows. Together they are the *independent* axes.

    The last `own` of them are the rows of one call.
    """

    members: int
    rows: int
    own: int

    @property
    def kept(self) -> int:
        """The independent axes of a sum."""
        return self.members + self.rows - self.own

    def positions(self, row_axis: int | None) -> list[int]:
        """The independent axes of an array: its members' and then, unless it is a weight, its rows'."""
        if row_axis == SUMMED:
            return list(range(self.kept))
        rows = [] if row_axis is None else [self.members + row_axis + row for row in range(self.rows)]
        return [*range(self.members), *rows]

    def labels[T](self, row_axis: int | None, rank: int, independent: list[T], others: Iterator[T]) -> list[T]:
        """A label for each axis of an array, from `independent` if it is such an axis and from `others` if not."""
        known = dict(zip(self.positions(row_axis), independent, strict=False))
        return [known[axis] if axis in known else next(others) for axis in range(rank)]

    def mesh_axes(self, row_axes: RowAxes, types: Arrays) -> list[Any]:
        """For each independent axis, the mesh axes of the first array that splits it evenly, or `None`."""
        found: list[Any] = [None] * (self.members + self.rows)
        taken: set[str] = set()

        def visit(row_axis: int | None, array: jax.ShapeDtypeStruct) -> None:
            spec = dict(enumerate(array.sharding.spec.partitions))
            for index, axis in enumerate(self.positions(row_axis)):
                names = jax.tree.leaves(spec.get(axis))
                even = array.shape[axis] % math.prod(array.sharding.mesh.shape[name] for name in names) == 0
                if found[index] is None and even and taken.isdisjoint(names):
                    found[index] = spec.get(axis)
                    taken.update(names)

        _map(visit, row_axes, types)
        return found

    def specs(self, row_axes: RowAxes, arrays: Arrays, mesh_axes: list[Any]) -> PyTree[PartitionSpec]:
        """Specs that split the independent axes over `mesh_axes` and nothing else."""
        whole = itertools.repeat(None)
        return _map(lambda axis, a: PartitionSpec(*self.labels(axis, a.ndim, mesh_axes, whole)), row_axes, arrays)


def _explicit_mesh(arrays: Arrays) -> jax.sharding.AbstractMesh | None:
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _shardings(mesh: Any, specs: PyTree[PartitionSpec]) -> PyTree[NamedSharding]:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def align(row_axes: RowAxes, rows: int, arrays: Arrays) -> Arrays:
    """Give `arrays` the sharding types that the kernels work in: split by rows alone, and all varying alike.

    Done before a `custom_vjp`, this leaves it to JAX to bring each cotangent back to its argument's type.
    """
    if (mesh := _explicit_mesh(arrays)) is not None:
        groups = _Groups(0, rows, rows)
        mesh_axes = groups.mesh_axes(row_axes, jax.tree.map(jax.typeof, arrays))
        arrays = jax.reshard(arrays, _shardings(mesh, groups.specs(row_axes, arrays, mesh_axes)))
    return vary_like(arrays, arrays)


def fold(
    function: Callable[[Arrays], Arrays],
    in_axes: RowAxes,
    out_axes: RowAxes,
    size: int,
    mapped: PyTree[bool],
    inputs: Arrays,
) -> Arrays:
    """Maps `function` over the `mapped` inputs' first axis, which it takes at `in_axes` and gives at `out_axes`."""
    outputs = function(_map(functools.partial(_add_axis, size), in_axes, inputs, mapped))
    return _map(lambda axis, array: jnp.moveaxis(array, axis, 0), out_axes, outputs)


def _add_axis(size: int, axis: int | None, array: Shaped[Array, "..."], mapped: bool) -> Shaped[Array, "..."]:
    return array if axis is None else jnp.moveaxis(array if mapped else jax.lax.broadcast(array, (size,)), 0, axis)


def map_parts(
    function: Callable[[Arrays], Arrays], in_axes: RowAxes, out_axes: RowAxes, parts: int
) -> Callable[[Arrays], Arrays]:
    """`function` on each of the equal parts of the rows. Its sums get a first axis for the parts."""

    def split(axis: int | None, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        return array if axis is None else array.reshape(*array.shape[:axis], parts, -1, *array.shape[axis + 1 :])

    def join(axis: int, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        return array if axis == SUMMED else jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)

    return lambda inputs: _map(join, out_axes, jax.vmap(function, (in_axes,))(_map(split, in_axes, inputs)))


def batched(
    function: Callable[[Arrays, int], Arrays], in_axes: RowAxes, out_axes: RowAxes, rows: int
) -> Callable[[Arrays], Arrays]:
    """A `function` of one axis of members and one of rows, as one that can be mapped and sharded.

    A call takes arrays with no member axis and `rows` row axes, which start at `in_axes` and `out_axes`.
    `function` is also told how many calls' rows it has, and gives each sum an axis for them after the members'.
    """
    return _Batched(function, in_axes, out_axes, _Groups(0, rows, rows))


@dataclasses.dataclass(frozen=True)
class _Batched:
    function: Callable[[Arrays, int], Arrays]
    in_axes: RowAxes
    out_axes: RowAxes
    groups: _Groups

    def __call__(self, inputs: Arrays) -> Arrays:
        mappable = custom_vmap(without_varying_types(self._over_explicit_axes))
        mappable.def_vmap(self._vmap_rule)
        return mappable(inputs)

    def _vmap_rule(self, size: int, in_batched: list[PyTree[bool]], inputs: Arrays) -> tuple[Arrays, PyTree[bool]]:
        (mapped,) = in_batched
        if size == 0:
            one = jax.tree.map(lambda array, has: array.sum(0, array.dtype) if has else array, inputs, mapped)
            empty = jax.tree.map(lambda like: jnp.zeros((0, *like.shape), like.dtype), jax.eval_shape(self, one))
            return empty, jax.tree.map(lambda _: True, empty)

        members, rows, own = dataclasses.astuple(self.groups)
        ensemble = any(jax.tree.leaves(_map(lambda axis, has: has and axis is None, self.in_axes, mapped)))

        def place(row_axis: int | None) -> int | None:
            return 0 if ensemble else None if row_axis is None else members + max(row_axis, 0)

        groups = _Groups(members + 1, rows, own) if ensemble else _Groups(members, rows + 1, own)
        in_axes, out_axes = jax.tree.map(place, (self.in_axes, self.out_axes), is_leaf=lambda axis: axis is None)
        outputs = fold(dataclasses.replace(self, groups=groups), in_axes, out_axes, size, mapped, inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    def _over_explicit_axes(self, inputs: Arrays) -> Arrays:
        mesh = _explicit_mesh(inputs)
        if mesh is None:
            return self._over_automatic_axes(inputs)
        mesh_axes = self.groups.mesh_axes(self.in_axes, jax.tree.map(jax.typeof, inputs))
        in_specs = self.groups.specs(self.in_axes, inputs, mesh_axes)

        def out_spec(row_axis: int) -> PartitionSpec:
            rank = max(self.groups.positions(row_axis), default=-1) + 1
            return PartitionSpec(*self.groups.labels(row_axis, rank, mesh_axes, itertools.repeat(None)))

        with unhidden(mesh.explicit_axes):
            return jax.shard_map(
                functools.partial(self._summing, self._over_automatic_axes, mesh_axes),
                mesh=mesh,
                axis_names=frozenset(mesh.explicit_axes),
                in_specs=(in_specs,),
                out_specs=jax.tree.map(out_spec, self.out_axes),
                check_vma=False,
            )(jax.reshard(inputs, _shardings(mesh, in_specs)))

    def _over_automatic_axes(self, inputs: Arrays) -> Arrays:
        if jax.device_count() == 1:
            return self._on_shard(inputs)

        def partition(mesh: jax.sharding.Mesh, arguments: tuple[Arrays], outputs: Arrays) -> tuple[Any, ...]:
            mesh_axes = self.groups.mesh_axes(self.in_axes, *arguments)
            in_specs = self.groups.specs(self.in_axes, *arguments, mesh_axes)
            out_specs = self.groups.specs(self.out_axes, outputs, mesh_axes)
            run = functools.partial(self._summing, self._on_shard, mesh_axes)
            return mesh, run, _shardings(mesh, out_specs), (_shardings(mesh, in_specs),)

        def sharding_rule(_mesh: Any, operands: list[Any], results: list[Any]) -> tuple[str, dict[str, Any]]:
            shared = [f"i{index}" for index in range(self.groups.members + self.groups.rows)]
            unique = (f"u{index}" for index in itertools.count())

            def factors(row_axes: RowAxes, tree: jax.tree_util.PyTreeDef, types: list[Any]) -> str:
                ranks = tree.unflatten([each.rank for each in types])
                words = _map(
                    lambda axis, rank: " ".join(self.groups.labels(axis, rank, shared, unique)), row_axes, ranks
                )
                return ", ".join(jax.tree.leaves(words))

            rule = f"{factors(self.in_axes, in_tree, operands)} -> {factors(self.out_axes, out_tree, results)}"
            whole = tuple(word for word in rule.replace(",", "").split() if word.startswith("u"))
            return rule, {"need_replication_factors": whole}

        partitioned = custom_partitioning(self._on_shard)
        partitioned.def_partition(partition, sharding_rule=sharding_rule)
        outputs = partitioned(inputs)
        in_tree, out_tree = jax.tree.structure(inputs), jax.tree.structure(outputs)
        return outputs

    def _summing(self, on_shard: Callable[[Arrays], Arrays], mesh_axes: list[Any], inputs: Arrays) -> Arrays:
        """Completes the shard's sums with those of the others."""
        names = tuple(jax.tree.leaves(mesh_axes[self.groups.kept :]))
        return _map(
            lambda axis, array: jax.lax.psum(array, names) if axis == SUMMED else array, self.out_axes, on_shard(inputs)
        )

    def _on_shard(self, inputs: Arrays) -> Arrays:
        members = self.groups.members
        sizes: list[int] = []

        def measure(row_axis: int | None, array: Shaped[Array, "..."]) -> None:
            if row_axis is not None:
                sizes[:] = (array.shape[axis] for axis in self.groups.positions(row_axis))

        def flatten(row_axis: int | None, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
            if row_axis is not None:
                array = jax.lax.collapse(array, members + row_axis, members + row_axis + self.groups.rows)
            return jax.lax.collapse(array, 0, members)

        def unflatten(row_axis: int, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
            if row_axis == SUMMED:
                return array.reshape(*sizes[: self.groups.kept], *array.shape[2:])
            before, after = array.shape[1 : 1 + row_axis], array.shape[2 + row_axis :]
            return array.reshape(*sizes[:members], *before, *sizes[members:], *after)

        _map(measure, self.in_axes, inputs)
        calls = math.prod(sizes[members : self.groups.kept])
        return _map(unflatten, self.out_axes, self.function(_map(flatten, self.in_axes, inputs), calls))
