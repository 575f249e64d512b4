"""Where to cut a vector that has more elements than a row has units, or that is joined from several arrays."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Int, UInt

from jax_lstm._compiler.graph import CUSTOM_RULES, Node, Value
from jax_lstm._compiler.groups import Group
from jax_lstm._compiler.indices import Rearrangement
from jax_lstm._compiler.unitwise import ELEMENTWISE

MOST_PIECES = 8


@dataclasses.dataclass(frozen=True)
class Run:
    """Columns of a vector that are computed alike."""

    columns: list[int]
    has_state: bool

    def __len__(self) -> int:
        return len(self.columns)


class Sources:
    """Labels the elements of values by the arrays that they come from. Zero is for those that no state reaches."""

    def __init__(self, group: Group, rearrangement: Callable[[Node], Rearrangement | None]) -> None:
        self._group, self._rearrangement = group, rearrangement
        self._labels, self._rng = dict[Value, np.ndarray](), np.random.default_rng(0)

    def of(self, value: Value) -> UInt[np.ndarray, "..."]:
        if value not in self._labels:
            self._labels[value] = np.broadcast_to(self._label(value), value.shape)
        return self._labels[value]

    def runs(self, value: Value, positions: Int[np.ndarray, " columns"]) -> list[Run]:
        labels = self.of(value).ravel()[positions]
        return [Run(np.flatnonzero(labels == label).tolist(), label != 0) for label in dict.fromkeys(labels.tolist())]

    def _label(self, value: Value) -> np.ndarray:
        node = value.node
        if not value.carries & self._group:
            return np.zeros((), np.uint64)
        if node and (moved := self._rearrangement(node)):
            labels = np.concatenate([self.of(each).ravel() for each in moved.data])
            return labels[moved.origins[node.outputs.index(value)]].reshape(value.shape)
        if node and (node.name in ELEMENTWISE or _keeps_shape(node)):
            return functools.reduce(np.bitwise_xor, (self.of(each) * self._fresh() for each in node.inputs))
        return self._fresh()

    def _fresh(self) -> UInt[np.ndarray, ""]:
        """An odd number, so that a product with it is zero only for zero."""
        return np.asarray(self._rng.integers(2**64, dtype=np.uint64) | np.uint64(1))


def _keeps_shape(node: Node) -> bool:
    """Whether it may be an activation with a rule of its own. Reading it will tell."""
    return node.name in CUSTOM_RULES and all(each.shape in ((), node.outputs[0].shape) for each in node.inputs)
