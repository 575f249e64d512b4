"""The proof that the nodes between two layers only turn one's output into the other's input, in our order.

A tensor is followed as a list of axes, each a product of the factors time, batch, direction and unit.
No element is touched, so the proof costs the same at every size. A size that the file leaves open is
given a large prime, which no constant in the file matches by chance.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from jax_lstm._onnx.graph.constants import Constants, TensorType, Unevaluable
from jax_lstm._onnx.graph.nodes import Node, Value
from jax_lstm._onnx.weights.layers import Layer

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_SELECTIONS = ("Slice", "Gather", "Split")
REARRANGING = (*_RESHAPES, *_SELECTIONS, "Transpose", "Concat", "Cast", "CastLike", "Dropout")
# Each is exact in float32, which some exporters compute shapes in.
_ANY_TIME, _ANY_BATCH, _ANY_OTHER = 16_777_213, 16_777_199, 16_777_183
# The bytes that computing a shape may take.
_LARGEST_SHAPE = 2**16


class _Unproven(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _View:
    """Each axis's factors, slowest first and without those of size 1, and the direction if it has only one of two."""

    axes: tuple[tuple[str, ...], ...]
    direction: int | None = None


def data_inputs(node: Node) -> list[Value | None]:
    """The inputs whose elements a node may be rearranging."""
    return node.inputs if node.op == "Concat" else node.inputs[:1] if node.op in REARRANGING else []


def why_not_rearranged(constants: Constants, stack: Sequence[Layer], between: Sequence[Node], after: Layer) -> str:
    """Empty if the nodes `between` make `after`'s input of the stack's output, and else the reason."""
    open_sizes = _Trace(constants, stack, _ANY_TIME, _ANY_BATCH)
    if not (reason := open_sizes.check(between, after)):
        return ""
    if open_sizes.views.get(after.x) == open_sizes.expected(not after.batch_major):
        return "time and batch change places between them"
    # Exporters bake the sizes that a file fixes into its Reshapes, and drop Transposes of axes of size 1.
    times, batches = zip(*(layer.time_and_batch(constants) for layer in stack), strict=True)
    time = next((size for size in times if isinstance(size, int) and size), _ANY_TIME)
    batch = next((size for size in batches if isinstance(size, int) and size), _ANY_BATCH)
    return reason and _Trace(constants, stack, time, batch).check(between, after)


class _Trace:
    def __init__(self, constants: Constants, stack: Sequence[Layer], time: int, batch: int) -> None:
        self._constants = constants
        self._stack = stack
        last = stack[-1]
        self._sizes = {
            "time": time,
            "batch": batch,
            "direction": last.config.directions,
            "unit": last.config.hidden_size,
        }
        order = ("batch", "time", "direction", "unit") if last.batch_major else ("time", "direction", "batch", "unit")
        self.views = {last.node.outputs[0]: self._view([[factor] for factor in order])}

    def expected(self, batch_major: bool) -> _View:
        return self._view([*([["batch"], ["time"]] if batch_major else [["time"], ["batch"]]), ["direction", "unit"]])

    def check(self, between: Sequence[Node], after: Layer) -> str:
        for node in between:
            try:
                self.views.update(zip(node.outputs, self._apply(node), strict=False))
            except (_Unproven, Unevaluable):
                return f"{node} between them is not shown to keep every value and its order"
        same = self.views.get(after.x) == self.expected(after.batch_major)
        return "" if same else "the nodes between them leave the values in another order"

    def _view(self, axes: Sequence[Sequence[str]], direction: int | None = None) -> _View:
        return _View(tuple(tuple(factor for factor in axis if self._sizes[factor] > 1) for axis in axes), direction)

    def _shape(self, view: _View) -> tuple[int, ...]:
        return tuple(math.prod(self._sizes[factor] for factor in axis) for axis in view.axes)

    def _sizes_of(self, value: Value) -> Sequence[int]:
        if value in self.views:
            return self._shape(self.views[value])
        if (dims := self._constants.type_of(value).dims) is None:
            raise _Unproven
        names: dict[int | str, int] = {}
        self._constants.budget.visit(len(self._stack))
        for layer in self._stack:
            time, batch = layer.time_and_batch(self._constants)
            names |= {time: self._sizes["time"], batch: self._sizes["batch"]}
        return [size if isinstance(size, int) else names.get(size, _ANY_OTHER) for size in dims]

    def _apply(self, node: Node) -> list[_View]:
        sources = data_inputs(node)
        views = [self.views[value] for value in sources if value in self.views]
        if not views or len(views) < len(sources):
            raise _Unproven
        view = views[0]
        if node.op in ("Cast", "CastLike"):
            like = node.input(1)
            self._require_lossless(self._constants.type_of(like).dtype if like else node.attribute("to"))
            return [view]
        operands = [
            None if value is None else self._constants.evaluate(value, self._sizes_of, _LARGEST_SHAPE)
            for value in node.inputs[len(views) :]
        ]
        if node.op == "Dropout":
            ratio, training = [*operands, None, None][:2]
            if training is not None and training.any() and (ratio is None or ratio.any()):
                raise _Unproven
            return [view]

        # Inference validates the node, and gives its shapes by the rules of its opset.
        types = [TensorType(onnx.TensorProto.FLOAT, self._shape(view)) for view in views]
        types += [TensorType.of(array) for array in operands]
        outputs = self._constants.infer(node, types, [*[None] * len(views), *operands])
        if not all(output.size is not None for output in outputs):
            raise _Unproven
        shapes = [[int(size) for size in output.dims or ()] for output in outputs]
        if node.op in _RESHAPES:
            return [self._reshape(view, shapes[0])]
        if node.op == "Transpose":
            order = node.attribute("perm", range(len(view.axes))[::-1])
            return [_View(tuple(view.axes[axis] for axis in order), view.direction)]
        if node.op == "Concat":
            return [_join(views, node.attribute("axis"))]
        return [
            self._reshape(self._select(view, kept), shape)
            for kept, shape in zip(_kept(node, self._shape(view), operands, shapes), shapes, strict=True)
        ]

    def _require_lossless(self, dtype: int) -> None:
        source = self._stack[-1].dtype
        if dtype not in (source, ir.DataType.DOUBLE) and (dtype != ir.DataType.FLOAT or source == ir.DataType.DOUBLE):
            raise _Unproven

    def _reshape(self, view: _View, shape: Sequence[int]) -> _View:
        factors = [factor for axis in view.axes for factor in axis]
        axes = []
        for size in shape:
            axis = []
            while factors and size and size % self._sizes[factors[0]] == 0:
                size //= self._sizes[factors[0]]
                axis.append(factors.pop(0))
            if size != 1:
                raise _Unproven
            axes.append(tuple(axis))
        if factors:
            raise _Unproven
        return _View(tuple(axes), view.direction)

    def _select(self, view: _View, kept: Mapping[int, range]) -> _View:
        """Each axis must be kept whole, or be cut down to one direction."""
        axes, direction = list(view.axes), view.direction
        for axis, indices in kept.items():
            size = self._shape(view)[axis]
            halves = [range(size // 2), range(size // 2, size)]
            if axes[axis][:1] == ("direction",) and indices in halves:
                axes[axis], direction = axes[axis][1:], halves.index(indices)
            elif indices != range(size):
                raise _Unproven
        return _View(tuple(axes), direction)


def _join(views: Sequence[_View], axis: int) -> _View:
    """Concat may put the two directions together again, the forward one first."""
    if len(views) == 1:
        return views[0]
    if list(views) != [_View(views[0].axes, 0), _View(views[0].axes, 1)]:
        raise _Unproven
    axes = list(views[0].axes)
    axes[axis] = ("direction", *axes[axis])
    return _View(tuple(axes))


def _kept(
    node: Node, shape: Sequence[int], operands: Sequence[np.ndarray | None], outputs: Sequence[Sequence[int]]
) -> list[dict[int, range]]:
    """For each output of a Slice, Gather or Split, the indices that it keeps of the axes that it cuts."""
    axis = node.attribute("axis", 0)
    if node.op == "Split":
        ends = np.cumsum([output[axis] for output in outputs]).tolist()
        return [{axis: range(start, end)} for start, end in zip([0, *ends], ends, strict=False)]
    if node.op == "Gather":
        if (indices := operands[0]) is None or indices.size != 1:
            raise _Unproven
        return [{axis: range(shape[axis])[indices.item() :][:1]}]
    names = ("starts", "ends", "axes", "steps")
    given = {name: node.attribute(name) for name in names if name in node.attributes}
    given |= {name: array.tolist() for name, array in zip(names, operands, strict=False) if array is not None}
    count = len(given["starts"])
    cuts = zip(
        given.get("axes", range(count)), given["starts"], given["ends"], given.get("steps", [1] * count), strict=True
    )
    return [{axis: range(shape[axis])[start:end:step] for axis, start, end, step in cuts}]
