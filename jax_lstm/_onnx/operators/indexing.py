"""Slices, gathers and scatters."""

from typing import Any, Literal

import numpy as np

from jax_lstm._onnx.operators.registry import (
    Indices,
    Namespace,
    Setting,
    Static,
    Tensor,
    along,
    ints,
    operator,
)

Reduction = Literal["none", "add", "mul", "max", "min"]
# The method of JAX's `at`, and NumPy's function.
_REDUCTIONS: dict[str, tuple[str, Any]] = {
    "none": ("set", None),
    "add": ("add", np.add),
    "mul": ("multiply", np.multiply),
    "max": ("max", np.maximum),
    "min": ("min", np.minimum),
}
# To onnxruntime, these ends mean "all the way" in either direction.
_NO_END = (2**31 - 1, 2**63 - 1)


def slice_ranges(
    shape: tuple[int, ...], starts: Static, ends: Static, axes: Static = None, steps: Static = None
) -> list[range]:
    """The positions that a Slice keeps of each axis."""
    ranges, count = [range(size) for size in shape], len(ints(starts))
    cuts = zip(ints(axes) or range(count), ints(starts), ints(ends), ints(steps) or [1] * count, strict=True)
    for axis, start, end, step in cuts:
        ranges[axis] = range(shape[axis])[max(start, -shape[axis]) : None if end in _NO_END else end : step]
    return ranges


@operator("Slice")
def _slice(xp: Namespace, x: Tensor, starts: Static, ends: Static, axes: Static = None, steps: Static = None) -> Tensor:
    def as_slice(kept: range) -> slice:
        if len(kept) < 2:  # Its step may be too large for JAX.
            return slice(kept[0], kept[0] + 1) if kept else slice(0)
        return slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step)

    return x[tuple(map(as_slice, slice_ranges(x.shape, starts, ends, axes, steps)))]


def _check(indices: Indices, size: int) -> None:
    """Traced indices cannot be checked. One that is out of range reads NaN or the lowest integer."""
    if isinstance(indices, np.ndarray) and (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise IndexError(f"the index {outside[0]} is outside an axis of size {size}")


def _get(xp: Namespace, x: Tensor, index: list[Indices]) -> Tensor:
    for indices, size in zip(index, x.shape, strict=False):
        _check(indices, size)
    return x[tuple(index)] if xp is np else xp.asarray(x).at[tuple(index)].get(mode="fill")


def _put(xp: Namespace, x: Tensor, index: list[Indices], updates: Tensor, reduction: str) -> Tensor:
    for indices, size in zip(index, x.shape, strict=False):
        _check(indices, size)
    method, function = _REDUCTIONS[reduction]
    if xp is not np:
        return getattr(xp.asarray(x).at[tuple(index)], method)(updates)
    y = x.copy()
    if function:
        function.at(y, tuple(index), updates)
    else:
        y[tuple(index)] = updates
    return y


def _positions(shape: tuple[int, ...]) -> list[Indices]:
    return list(np.indices(shape, np.int32, sparse=True))


def _elements(indices: Indices, axis: int) -> list[Indices]:
    """The index that takes `indices` along one axis, and each element's own position along the others."""
    index = _positions(indices.shape)
    index[axis] = indices
    return index


@operator("Gather")
def _gather(xp: Namespace, x: Tensor, indices: Indices, *, axis: int = 0) -> Tensor:
    _check(indices, x.shape[axis])
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[*[slice(None)] * (axis % x.ndim), int(indices)]
    return xp.take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(xp: Namespace, x: Tensor, indices: Indices, *, axis: int = 0) -> Tensor:
    return _get(xp, x, _elements(indices, axis))


@operator("GatherND")
def _gather_nd(xp: Namespace, x: Tensor, indices: Indices, *, batch_dims: int = 0) -> Tensor:
    index = _positions(indices.shape[:-1])[:batch_dims] + [indices[..., axis] for axis in range(indices.shape[-1])]
    # An empty tuple takes the whole tensor, or its batch's part.
    return xp.broadcast_to(_get(xp, x, index), indices.shape[:-1] + x.shape[len(index) :])


@operator("Scatter", "ScatterElements")
def _scatter_elements(
    xp: Namespace, x: Tensor, indices: Indices, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _put(xp, x, _elements(indices, axis), updates, reduction)


@operator("ScatterND")
def _scatter_nd(
    xp: Namespace, x: Tensor, indices: Indices, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    return _put(xp, x, [indices[..., axis] for axis in range(indices.shape[-1])], updates, reduction)


@operator("ReverseSequence")
def _reverse_sequence(
    xp: Namespace, x: Tensor, lengths: Indices, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    time = x.shape[time_axis]
    _check(lengths, time + 1)
    if isinstance(lengths, np.ndarray) and (lengths == time).all():
        return xp.flip(x, time_axis)
    index, lengths = _positions(x.shape[:2]), along(lengths, batch_axis, 2)
    index[time_axis] = xp.where(index[time_axis] < lengths, lengths - 1 - index[time_axis], index[time_axis])
    return _get(xp, x, index)


@operator("OneHot", grows=True)
def _one_hot(xp: Namespace, indices: Indices, depth: Static, values: Setting, *, axis: int = -1) -> Tensor:
    [depth] = ints(depth)
    indices = xp.expand_dims(indices.astype(np.int32), axis)
    classes = along(xp.arange(depth, dtype=np.int32), axis, indices.ndim)
    return xp.where((indices == classes) | (indices == classes - depth), values[1], values[0])


@operator("NonZero")
def _non_zero(xp: Namespace, x: Static) -> Tensor:
    return np.argwhere(np.atleast_1d(x)).T


@operator("Compress")
def _compress(xp: Namespace, x: Tensor, condition: Static, *, axis: int | None = None) -> Tensor:
    return _gather(xp, x.ravel() if axis is None else x, np.flatnonzero(condition).astype(np.int32), axis=axis or 0)
