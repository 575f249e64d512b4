"""Where a unit's element lies in an array.

A step may split, slice and reshape its arrays in any way. To learn what goes where, those operations are run on arrays
of positions. `take` turns positions back into slices and transposes, which XLA can fuse.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from jax_lstm._compiler.graph import Node, Value, ancestors, evaluate

ROWS, HEADS, UNITS = range(3)


class Index:
    """Positions in a flattened array, as a dictionary's key. Most have the axes `[rows, heads, units]`."""

    def __init__(self, positions: Int[np.ndarray, "..."]) -> None:
        self.positions = np.ascontiguousarray(positions, np.int64)

    @functools.cached_property
    def _key(self) -> tuple[tuple[int, ...], bytes]:
        return self.positions.shape, hashlib.sha256(self.positions.data).digest()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self._key == other._key


def is_constant(positions: np.ndarray, *axes: int) -> bool:
    """Whether the positions stay the same along these axes."""
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(positions.ndim))
    return bool((positions == positions[first]).all())


def distinct(index: Index) -> Int[np.ndarray, " elements"]:
    """The positions, without those that only repeat the unit before."""
    return index.positions[np.diff(index.positions, axis=UNITS, prepend=-1) != 0]


def numbered(shape: Sequence[int]) -> Int[np.ndarray, "..."]:
    return np.arange(math.prod(shape)).reshape(shape)


def broadcast_index(index: Index, result: Value, operand: Value) -> Index:
    """Where an element-wise operation reads an operand, which may lack axes or have them of size 1."""
    if operand.shape == result.shape:
        return index
    return Index(np.broadcast_to(numbered(operand.shape), result.shape).ravel()[index.positions])


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions).tolist()).reshape(
        [sizes.get(axis, 1) for axis in range(len(shape))]
    )
    return np.broadcast_to(x, shape)


def _reshape(x: np.ndarray, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_COPIES = "copy device_put name optimization_barrier pvary reshard sharding_constraint"
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_COPIES.split(), lambda *arrays, **_: list(arrays)),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}
# For those that NumPy lacks, which inputs are data. The others are indices, which have to be constants.
_INDEXING = {"dynamic_slice": [0], "dynamic_update_slice": [0, 1], "gather": [0], "pad": [0, 1], "scatter": [0, 2]}


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """An operation that only moves elements. `origins` are its results, had the `data` been numbered in a row."""

    data: Sequence[Value]
    origins: Sequence[Int[np.ndarray, "..."]]

    @classmethod
    def of(cls, node: Node) -> "Rearrangement | None":
        if node.name in _REARRANGEMENTS:
            origins = _REARRANGEMENTS[node.name](*_numbered_in_a_row(node.inputs), **node.params)
            return cls(node.inputs, list(map(np.ravel, origins if isinstance(origins, list) else [origins])))
        if node.name not in _INDEXING or not node.outputs[0].carries:
            return None
        data = [node.inputs[n] for n in _INDEXING[node.name]]
        arrays: dict[int, Any] = dict(zip(_INDEXING[node.name], _numbered_in_a_row(data), strict=True))
        indices = {n: value for n, value in enumerate(node.inputs) if n not in arrays}
        leaves = [*indices.values(), *(value for each in ancestors(indices.values()) for value in each.inputs)]
        if any(not value.node and isinstance(value.given, jax.core.Tracer | None) for value in leaves):
            return None
        with jax.ensure_compile_time_eval():
            arrays |= zip(indices, evaluate(list(indices.values()), {}), strict=True)
            params = node.params | ({"fill_value": -1} if node.name == "gather" else {})
            result = node.equation.primitive.bind(*(arrays[n] for n in sorted(arrays)), **params)
        return None if np.min(np.asarray(result)) < 0 else cls(data, [np.ravel(result)])

    def source(self, output: int, index: Index) -> tuple[Value, Index] | None:
        """The input that these elements of an output come from, and their places in it, unless there are several."""
        positions = self.origins[output][index.positions]
        for value in self.data:
            if positions.min() >= 0 and positions.max() < value.aval.size:
                return value, Index(positions)
            positions -= value.aval.size
        return None


def _numbered_in_a_row(values: Sequence[Value]) -> list[np.ndarray]:
    starts = itertools.accumulate((value.aval.size for value in values), initial=0)
    return [np.asarray(numbered(value.shape) + start) for value, start in zip(values, starts, strict=False)]


def product_axes(node: Node, side: int) -> tuple[list[int], list[int], list[int]]:
    """The batch axes, the free axes and the summed axes of an operand of `dot_general`."""
    summed, batch = (list(axes[side]) for axes in node.params["dimension_numbers"])
    return batch, [axis for axis in range(len(node.inputs[side].shape)) if axis not in batch + summed], summed


def product_lines(node: Node, side: int, index: Index) -> Int[np.ndarray, "..."]:
    """For elements of a product, which line of an operand each sums over. Lines count its batch and free axes."""
    left, right = (math.prod(node.inputs[n].shape[axis] for axis in product_axes(node, n)[1]) for n in range(2))
    positions = index.positions
    return positions // right if side == 0 else positions // (left * right) * right + positions % right


def line_positions(node: Node, side: int) -> Int[np.ndarray, "lines summed"]:
    """Where each line of a product's operand lies in it."""
    shape, (batch, free, summed) = node.inputs[side].shape, product_axes(node, side)
    return numbered(shape).transpose(batch + free + summed).reshape(-1, math.prod(shape[axis] for axis in summed))


def take(array: Shaped[Array, "..."], positions: Int[np.ndarray, "..."], leading: int = 0) -> Shaped[Array, "..."]:
    """`array.ravel()[positions]`, for each entry of some `leading` axes. Only irregular positions need a gather."""
    kept, shape = array.shape[:leading], array.shape[leading:]
    runs = _runs(positions, shape)
    if runs is not None:
        strides = sorted({math.prod(shape), *_strides(shape), *(stride for _, stride in runs if stride)}, reverse=True)
        sizes = [outer // inner for outer, inner in itertools.pairwise(strides)]
        lengths = {stride: length for length, stride in runs if stride}
        if math.prod(sizes) == math.prod(shape) and len(lengths) == sum(stride > 0 for _, stride in runs):
            starts = [int(start) for start in np.unravel_index(positions.flat[0], sizes)] if sizes else []
            stops = [start + lengths.get(stride, 1) for start, stride in zip(starts, strides[1:], strict=True)]
            if all(stop <= size for stop, size in zip(stops, sizes, strict=True)):
                block = lax.slice(array.reshape(*kept, *sizes), [0] * leading + starts, [*kept, *stops])
                order = [leading + strides.index(stride) - 1 for stride in lengths]
                block = jnp.moveaxis(block, order, range(leading, leading + len(order)))
                block = block.reshape((*kept, *(length if stride else 1 for length, stride in runs)))
                block = jnp.broadcast_to(block, (*kept, *(length for length, _ in runs)))
                return block.reshape((*kept, *positions.shape))
    return array.reshape(*kept, -1)[..., positions]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _runs(positions: np.ndarray, shape: Sequence[int]) -> list[tuple[int, int]] | None:
    """The lengths and strides of nested loops that visit the positions, outermost first, each within one axis."""
    flat, runs = positions.ravel(), list[tuple[int, int]]()
    while len(flat) > 1:
        steps = np.diff(flat)
        stride, length = int(steps[0]), int(np.argmax(steps != steps[0])) + 1 if np.ptp(steps) else len(flat)
        for outer in _strides(shape):
            if stride < outer < stride * length and outer % stride == 0 and length % (outer // stride) == 0:
                length = outer // stride
        if stride < 0 or len(flat) % length or (np.diff(flat.reshape(-1, length)) != stride).any():
            return None
        flat, runs = flat[::length], [(length, stride), *runs]
    return runs
