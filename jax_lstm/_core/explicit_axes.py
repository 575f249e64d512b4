"""Plain JAX code over a batch whose arrays may be sharded over explicit mesh axes."""

from typing import Any

import jax


def shard_by_rows(arguments: tuple[Any, ...], batch_axes: tuple[int | None, ...]) -> tuple[Any, ...]:
    """Splits each argument's batch axis as the first argument's is split, and no other axis.

    An argument is a pytree of arrays with the same batch axis, or with none. Without explicit axes, nothing changes.
    """
    meshes = [mesh for array in jax.tree.leaves(arguments) if (mesh := jax.typeof(array).sharding.mesh).explicit_axes]
    if not meshes:
        return arguments
    rows = jax.typeof(arguments[0]).sharding.spec[batch_axes[0]]
    specs = (jax.P() if axis is None else jax.P(*[None] * axis, rows) for axis in batch_axes)
    return jax.sharding.reshard(arguments, tuple(jax.NamedSharding(meshes[0], spec) for spec in specs))


def replicated[Tree](tree: Tree) -> Tree:
    """With each array whole on every device of its explicit axes."""

    def gather(leaf: Any) -> Any:
        is_split = isinstance(leaf, jax.Array) and any((sharding := jax.typeof(leaf).sharding).spec)
        return jax.sharding.reshard(leaf, sharding.update(spec=jax.P())) if is_split else leaf

    return jax.tree.map(gather, tree)
