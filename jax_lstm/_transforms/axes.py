"""Where the independent work lies in each array.

The kernels know two axes of it: the *ensemble*, each entry of which has its own weights, and the *rows*, which share
theirs. Above the kernels either may be any number of axes, so an array's shape is `[*ensemble, ..., *rows, ...]`.
`vmap` adds an axis to one of the two groups, and any of these axes may be sharded. Each group is flattened only inside
a shard, where that takes no communication.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jaxtyping import Array, PyTree, Shaped

type Arrays = PyTree[Shaped[Array, "..."]]
# Where the rows are in each array of a pytree, not counting the ensemble: like `vmap`'s `in_axes`, `None` for weights.
type RowAxes = PyTree[int | None]
# In their place, for an output that is a sum over the call's own rows. Row axes that `vmap` adds stay, in front.
SUMMED = -1


def map_with_axis(function: Callable[..., Any], row_axes: RowAxes, *trees: Arrays) -> Any:
    """`jax.tree.map` that also passes each leaf's row axis, first."""

    def map_subtrees(row_axis: int | None, *subtrees: Arrays) -> Any:
        return jax.tree.map(functools.partial(function, row_axis), *subtrees)

    return jax.tree.map(map_subtrees, row_axes, *trees, is_leaf=lambda axis: axis is None)


@dataclasses.dataclass(frozen=True)
class Groups:
    """How many axes make up the ensemble and the rows. Together they are the *independent* axes.

    The last `own` of them are the rows of one call.
    """

    ensemble: int = 0
    rows: int = 1
    own: int = 1

    @property
    def kept(self) -> int:
        """The independent axes of a sum."""
        return self.ensemble + self.rows - self.own

    def positions(self, row_axis: int | None) -> list[int]:
        """The independent axes of an array: its ensemble's and then, unless it is a weight, its rows'."""
        if row_axis == SUMMED:
            return list(range(self.kept))
        rows = [] if row_axis is None else [self.ensemble + row_axis + row for row in range(self.rows)]
        return [*range(self.ensemble), *rows]

    def labels[T](self, row_axis: int | None, rank: int, independent: list[T], others: Iterator[T]) -> list[T]:
        """A label for each axis of an array, from `independent` if it is such an axis and from `others` if not."""
        known = dict(zip(self.positions(row_axis), independent, strict=False))
        return [known[axis] if axis in known else next(others) for axis in range(rank)]


@dataclasses.dataclass(frozen=True)
class Pass:
    """A `function` of one ensemble axis and one row axis, called on arrays that have `groups` of them.

    `function` is also told how many calls' rows it has, and gives each sum an axis for them after the ensemble's.
    """

    function: Callable[[Arrays, int], Arrays]
    in_axes: RowAxes
    out_axes: RowAxes
    groups: Groups

    def on_shard(self, inputs: Arrays) -> Arrays:
        ensemble, rows, kept = self.groups.ensemble, self.groups.rows, self.groups.kept
        sizes: list[int] = []

        def measure(row_axis: int | None, array: Shaped[Array, "..."]) -> None:
            if row_axis is not None:
                sizes[:] = (array.shape[axis] for axis in self.groups.positions(row_axis))

        def flatten(row_axis: int | None, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
            if row_axis is not None:
                array = jax.lax.collapse(array, ensemble + row_axis, ensemble + row_axis + rows)
            return jax.lax.collapse(array, 0, ensemble)

        def unflatten(row_axis: int, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
            if row_axis == SUMMED:
                return array.reshape(*sizes[:kept], *array.shape[2:])
            before, after = array.shape[1 : 1 + row_axis], array.shape[2 + row_axis :]
            return array.reshape(*sizes[:ensemble], *before, *sizes[ensemble:], *after)

        map_with_axis(measure, self.in_axes, inputs)
        outputs = self.function(map_with_axis(flatten, self.in_axes, inputs), math.prod(sizes[ensemble:kept]))
        return map_with_axis(unflatten, self.out_axes, outputs)
