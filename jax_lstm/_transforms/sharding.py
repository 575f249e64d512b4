"""Runs a pass on each shard of the independent axes, for explicit mesh axes and for automatic ones."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jax_lstm._transforms.axes import SUMMED, Arrays, Groups, Pass, RowAxes, map_with_axis
from jax_lstm._transforms.mesh_types import unhidden, vary_like, without_varying_types


def align(row_axes: RowAxes, groups: Groups, arrays: Arrays) -> Arrays:
    """Give `arrays` the sharding types that the kernels work in: split by independent axes, and varying alike.

    Done before the custom derivative, this leaves it to JAX to bring each cotangent back to its argument's type.
    """
    if (mesh := _explicit_mesh(arrays)) is not None:
        mesh_axes = _mesh_axes(groups, row_axes, jax.tree.map(jax.typeof, arrays))
        arrays = jax.reshard(arrays, _shardings(mesh, _specs(groups, row_axes, arrays, mesh_axes)))
    return vary_like(arrays, arrays)


def sharded(run: Pass) -> Callable[[Arrays], Arrays]:
    """The pass, as a function of arrays that may be sharded in any way."""
    return without_varying_types(functools.partial(_over_explicit_axes, run))


def _over_explicit_axes(run: Pass, inputs: Arrays) -> Arrays:
    mesh, groups = _explicit_mesh(inputs), run.groups
    if mesh is None:
        return _over_automatic_axes(run, inputs)
    mesh_axes = _mesh_axes(groups, run.in_axes, jax.tree.map(jax.typeof, inputs))
    in_specs = _specs(groups, run.in_axes, inputs, mesh_axes)

    def out_spec(row_axis: int) -> PartitionSpec:
        rank = max(groups.positions(row_axis), default=-1) + 1
        return PartitionSpec(*groups.labels(row_axis, rank, mesh_axes, itertools.repeat(None)))

    with unhidden(mesh.explicit_axes):
        return jax.shard_map(
            lambda shard: _complete_sums(run, mesh_axes, _over_automatic_axes(run, shard)),
            mesh=mesh,
            axis_names=frozenset(mesh.explicit_axes),
            in_specs=(in_specs,),
            out_specs=jax.tree.map(out_spec, run.out_axes),
            check_vma=False,
        )(jax.reshard(inputs, _shardings(mesh, in_specs)))


def _over_automatic_axes(run: Pass, inputs: Arrays) -> Arrays:
    if jax.device_count() == 1:
        return run.on_shard(inputs)
    groups = run.groups

    def partition(mesh: jax.sharding.Mesh, arguments: tuple[Arrays], outputs: Arrays) -> tuple[Any, ...]:
        mesh_axes = _mesh_axes(groups, run.in_axes, *arguments)
        in_specs = _specs(groups, run.in_axes, *arguments, mesh_axes)
        out_specs = _specs(groups, run.out_axes, outputs, mesh_axes)

        def on_shard(shard: Arrays) -> Arrays:
            return _complete_sums(run, mesh_axes, run.on_shard(shard))

        return mesh, on_shard, _shardings(mesh, out_specs), (_shardings(mesh, in_specs),)

    def sharding_rule(_mesh: Any, operands: list[Any], results: list[Any]) -> tuple[str, dict[str, Any]]:
        shared = [f"i{index}" for index in range(groups.ensemble + groups.rows)]
        unique = (f"u{index}" for index in itertools.count())

        def factors(row_axes: RowAxes, tree: jax.tree_util.PyTreeDef, types: list[Any]) -> str:
            ranks = tree.unflatten([each.rank for each in types])
            words = map_with_axis(lambda axis, n: " ".join(groups.labels(axis, n, shared, unique)), row_axes, ranks)
            return ", ".join(jax.tree.leaves(words))

        rule = f"{factors(run.in_axes, in_tree, operands)} -> {factors(run.out_axes, out_tree, results)}"
        whole = tuple(word for word in rule.replace(",", "").split() if word.startswith("u"))
        return rule, {"need_replication_factors": whole}

    partitioned = custom_partitioning(run.on_shard)
    partitioned.def_partition(partition, sharding_rule=sharding_rule)
    outputs = partitioned(inputs)
    in_tree, out_tree = jax.tree.structure(inputs), jax.tree.structure(outputs)
    return outputs


def _complete_sums(run: Pass, mesh_axes: list[Any], outputs: Arrays) -> Arrays:
    """Completes the shard's sums with those of the others."""
    names = tuple(jax.tree.leaves(mesh_axes[run.groups.kept :]))
    return map_with_axis(lambda axis, a: jax.lax.psum(a, names) if axis == SUMMED else a, run.out_axes, outputs)


def _mesh_axes(groups: Groups, row_axes: RowAxes, types: Arrays) -> list[Any]:
    """For each independent axis, the mesh axes of the first array that splits it evenly, or `None`."""
    found: list[Any] = [None] * (groups.ensemble + groups.rows)
    taken: set[str] = set()

    def visit(row_axis: int | None, array: jax.ShapeDtypeStruct) -> None:
        spec = dict(enumerate(array.sharding.spec.partitions))
        for index, axis in enumerate(groups.positions(row_axis)):
            names = jax.tree.leaves(spec.get(axis))
            even = array.shape[axis] % math.prod(array.sharding.mesh.shape[name] for name in names) == 0
            if found[index] is None and even and taken.isdisjoint(names):
                found[index] = spec.get(axis)
                taken.update(names)

    map_with_axis(visit, row_axes, types)
    return found


def _specs(groups: Groups, row_axes: RowAxes, arrays: Arrays, mesh_axes: list[Any]) -> PyTree[PartitionSpec]:
    """Specs that split the independent axes over `mesh_axes` and nothing else."""
    whole = itertools.repeat(None)
    return map_with_axis(
        lambda axis, a: PartitionSpec(*groups.labels(axis, a.ndim, mesh_axes, whole)), row_axes, arrays
    )


def _explicit_mesh(arrays: Arrays) -> jax.sharding.AbstractMesh | None:
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _shardings(mesh: Any, specs: PyTree[PartitionSpec]) -> PyTree[NamedSharding]:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
