"""Sequences of tensors, in which TorchScript collects a loop's steps.

A sequence is a list of runs: a run stacks successive tensors of one shape, so a loop adds all its steps at once.
"""

from typing import Any, Literal

import numpy as np

from jax_lstm._onnx.operators.registry import Indices, Namespace, Static, Tensor, ints, operator

type Runs = list[Any]


def _singles(runs: Runs) -> Runs:
    return [run[index : index + 1] for run in runs for index in range(len(run))]


@operator("SequenceEmpty")
def _empty(xp: Namespace, *, dtype: int = 1) -> Runs:
    return []


@operator("SequenceConstruct")
def _construct(xp: Namespace, *xs: Tensor) -> Runs:
    return [x[None] for x in xs]


@operator("SequenceLength")
def _length(xp: Namespace, runs: Runs) -> Tensor:
    return np.array(sum(map(len, runs)), np.int64)


@operator("SequenceInsert")
def _insert(xp: Namespace, runs: Runs, x: Tensor, position: Static = None) -> Runs:
    if position is None:
        return [*runs, x[None]]
    singles = _singles(runs)
    singles.insert(position.item(), x[None])
    return singles


@operator("SequenceErase")
def _erase(xp: Namespace, runs: Runs, position: Static = None) -> Runs:
    singles = _singles(runs)
    del singles[-1 if position is None else position.item()]
    return singles


@operator("SequenceAt")
def _at(xp: Namespace, runs: Runs, position: Indices) -> Tensor:
    if not isinstance(position, np.ndarray):
        return xp.take(xp.concatenate(runs), position.reshape(()), axis=0)
    run, index = [(run, index) for run in runs for index in range(len(run))][position.item()]
    return run[index]


@operator("SplitToSequence")
def _split(xp: Namespace, x: Tensor, split: Static = None, *, axis: int = 0, keepdims: Literal[0, 1] = 1) -> Runs:
    # The specification ignores keepdims beside a split. PyTorch's unbind relies on onnxruntime, which does not.
    if split is None or split.tolist() == 1:
        return [xp.expand_dims(xp.moveaxis(x, axis, 0), [axis % x.ndim + 1] * keepdims)]
    ends = np.cumsum(split)[:-1] if split.ndim else range(int(split), x.shape[axis], int(split))
    return _construct(xp, *xp.split(x, ints(ends), axis))


@operator("ConcatFromSequence")
def _concat(xp: Namespace, runs: Runs, *, axis: int, new_axis: int = 0) -> Tensor:
    if new_axis:
        return xp.moveaxis(xp.concatenate(runs), 0, axis)
    axis %= runs[0].ndim - 1
    runs = [xp.moveaxis(run, 0, axis) for run in runs]
    joined = [(*run.shape[:axis], run.shape[axis] * run.shape[axis + 1], *run.shape[axis + 2 :]) for run in runs]
    return xp.concatenate([run.reshape(shape) for run, shape in zip(runs, joined, strict=True)], axis)
