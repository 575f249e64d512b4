"""Loops that compile once, though `apply` is called without `jit`.

JAX compiles a loop for the function that is its body, and each call of `apply` makes a new one. So such a call runs
the node under a `jit` of its own, which it keeps.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping

import jax
import numpy as np
from jax import lax

from jax_lstm._onnx.graph.limits import Budget
from jax_lstm._onnx.graph.nodes import Depends, Node, Value
from jax_lstm._onnx.operators.registry import Tensor, is_float
from jax_lstm._onnx.runtime.frame import Evaluator, Frame, NodeError, NotStatic, is_traced, on_device, read_inside

type Results = Iterable[tuple[Value, Tensor]]


@dataclasses.dataclass(frozen=True)
class _Setting:
    """What a compiled node holds fixed. The last two fields follow from the node and from `changed`."""

    traced: tuple[Value, ...]
    static: tuple[tuple[Value, np.dtype, tuple[int, ...], bytes], ...]
    changed: frozenset[Value]
    evaluators: Mapping[Node, Evaluator] = dataclasses.field(compare=False)
    constants: MutableMapping[Value, Tensor] = dataclasses.field(compare=False)


def _follows_shapes(value: Value, x: np.ndarray) -> bool:
    return value.depends < Depends.INPUTS


def _may_decide_shapes(value: Value, x: np.ndarray) -> bool:
    return _follows_shapes(value, x) or x.size == 1 or not is_float(x.dtype)


class CompiledOnce:
    def __init__(self, node: Node, run: Callable[[Frame], Results]) -> None:
        self._node, self._run, self._reads = node, run, dict.fromkeys([*node.own_inputs(), *read_inside(node)])
        self._compiled = jax.jit(self._trace, static_argnums=0)

    def __call__(self, frame: Frame) -> Results:
        """The model's data is traced if it can be, so that other data compiles nothing."""
        is_under_jit = is_traced(lax.add(0, 0))
        for is_static in () if is_under_jit else (_follows_shapes, _may_decide_shapes):
            with contextlib.suppress(NotStatic, NodeError):
                return zip(self._node.outputs, self._call(frame, is_static), strict=False)
        return self._run(frame)  # Its errors name the model's inputs.

    def _call(self, frame: Frame, is_static: Callable[[Value, np.ndarray], bool]) -> list[Tensor]:
        constants = frame.values.maps[-1]
        given = {value: frame[value] for value in self._reads if value in frame.values and value not in constants}
        static = {v: x for v, x in given.items() if v and isinstance(x, np.ndarray) and is_static(v, x)}
        traced = {v: x for v, x in given.items() if v and v not in static}
        described = tuple((value, x.dtype, x.shape, x.tobytes()) for value, x in static.items())
        setting = _Setting(tuple(traced), described, frame.changed, frame.evaluators, constants)
        return self._compiled(setting, on_device(list(traced.values())), frame.key_of_step())

    def _trace(self, setting: _Setting, traced: list[Tensor], key: jax.Array | None) -> list[Tensor]:
        values = {value: np.frombuffer(data, dtype).reshape(shape) for value, dtype, shape, data in setting.static}
        values |= zip(setting.traced, traced, strict=True)
        known = collections.ChainMap(values, setting.constants)
        frame = Frame(setting.evaluators, (), known, Budget(), key, setting.changed)
        return on_device([x for _, x in self._run(frame)])
