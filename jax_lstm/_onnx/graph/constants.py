"""The shapes and the constant values of a graph, found on demand by ONNX's inference and our operators.

Both go one node at a time, so that a result's size is known, and charged to the budget, before it exists.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
import onnx
import onnx_ir as ir

from jax_lstm._onnx.graph.files import ModelFile
from jax_lstm._onnx.graph.limits import MAX_RANK, Budget, LimitError
from jax_lstm._onnx.graph.nodes import CELLS, Depends, Graph, Node, Value
from jax_lstm._onnx.listing import OnnxSource
from jax_lstm._onnx.operators.operation import FAILURES, Operation, Unsupported

# Their last input is a shape, whose length becomes a rank.
_TAKE_SHAPES = ("Reshape", "Expand", "ConstantOfShape")
# Inference is shown the elements of operands up to this size: shapes, axes and bounds.
_SHOWN_SIZE = 1024
# In a shape, a size that the file leaves open. The other sizes may be picked out from beside it.
_OPEN = np.iinfo(np.int64).min + 12345

type Dims = tuple[int | str, ...]
type Sizes = Callable[[Value], Sequence[int]]


class Unevaluable(ValueError):
    """A value that loading cannot compute. The message completes "it comes from ..."."""


@dataclasses.dataclass(frozen=True)
class TensorType:
    """An ONNX element type, or 0, and a shape, or None. Sizes with the same name are equal at run time."""

    dtype: int = 0
    dims: Dims | None = None

    @classmethod
    def of(cls, array: np.ndarray | None) -> "TensorType":
        return cls() if array is None else cls(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, if it is known."""
        numbers = [size for size in self.dims or () if isinstance(size, int) and size >= 0]
        return math.prod(numbers) if self.dims is not None and len(numbers) == len(self.dims) else None

    def fits(self, limit: int) -> bool:
        return self.size is not None and self.size <= limit


class Constants:
    """An opened model: its file, its graph, the budget for reading it, and what is known of its values."""

    def __init__(self, source: OnnxSource, closed: Collection[str] = ()) -> None:
        self.budget = Budget()
        self.file = ModelFile(source, self.budget)
        self.graph = Graph(self.file.model, self.budget, closed)
        self.stored = self.file.read
        self._arrays: dict[Value, np.ndarray] = {}
        self._types: dict[Value, TensorType] = {}

    def evaluate(
        self,
        value: Value,
        sizes: Sizes | None = None,
        largest: float = math.inf,
        given: Mapping[Value, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Computes a value from stored tensors.

        `sizes` stands in for the shapes of tensors that depend on inputs, and `given` for some such tensors
        themselves. What is computed from those may take `largest` bytes.
        """
        sized = dict(given or {})

        def known(value: Value) -> np.ndarray | None:
            if value.tensor is not None:
                return self.file.read(value.tensor)
            return (sized if value.depends else self._arrays).get(value)

        def get(value: Value) -> np.ndarray:
            if (array := known(value)) is None:
                raise Unevaluable(f"{value.name!r}, which is known only at run time")
            return array

        def operands(node: Node) -> list[Value]:
            if all(known(output) is not None for output in node.outputs):
                return []
            if node.op in ("Shape", "Size"):
                return [value for value in node.inputs if value and not value.depends]
            return [value for value in node.element_inputs() if value not in sized]

        if value.depends == Depends.INPUTS and not given:
            return get(value)
        for node in self.graph.upstream([value], operands):
            if any(known(output) is None for output in node.outputs):
                results = self._run(node, get, sizes or self._fixed_sizes, largest)
                for output, array in zip(node.outputs, results, strict=False):
                    (sized if output.depends else self._arrays)[output] = array
        return get(value)

    def type_of(self, value: Value) -> TensorType:
        """What the file declares of a value and inference adds."""
        for node in self.graph.upstream([value], lambda node: [v for v in node.inputs if v not in self._types]):
            if node.outputs[0] not in self._types:
                inferred = self._infer_layer(node) if node.op in CELLS else self._infer_stored(node)
                for index, output in enumerate(node.outputs):
                    self._types[output] = _merge(output, inferred[index] if index < len(inferred) else TensorType())
        return self._known_type(value)

    def infer(self, node: Node, types: Sequence[TensorType], arrays: Sequence[np.ndarray | None]) -> list[TensorType]:
        """The types of a node's outputs, given its inputs' types and those of their values that are known."""
        self.budget.operate()
        opset = node.scope.opset
        input_types = {f"in{i}": onnx.helper.make_tensor_type_proto(t.dtype, t.dims) for i, t in enumerate(types)}
        shown = {
            f"in{i}": onnx.numpy_helper.from_array(array)
            for i, array in enumerate(arrays)
            if array is not None and array.size <= _SHOWN_SIZE
        }
        try:
            proto = self.as_proto(node)
            schema = onnx.defs.get_schema(proto.op_type, opset)
            imports = [onnx.helper.make_opsetid("", opset)]
            outputs = onnx.shape_inference.infer_node_outputs(schema, proto, input_types, shown, None, imports)
        except Exception as error:  # The checker's C++ exceptions share no other base.
            raise Unevaluable(f"{node}, which is invalid ({error})") from error
        tensors = [outputs.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
        return [TensorType(tensor.elem_type, _dims(tensor)) for tensor in tensors]

    def as_proto(self, node: Node) -> onnx.NodeProto:
        """A node on its own, with its inputs named `in0`, `in1`..."""
        inputs = [f"in{i}" if value else "" for i, value in enumerate(node.inputs)]
        proto = onnx.helper.make_node(node.op, inputs, [f"out{i}" for i in range(len(node.outputs))])
        for name, attribute in node.attributes.items():
            # A tensor goes through the file's checks: ONNX would open external data by itself.
            is_tensor = attribute.type == ir.AttributeType.TENSOR
            value = ir.Tensor(self.stored(attribute.value)) if is_tensor else attribute.value
            proto.attribute.append(ir.serde.serialize_attribute(ir.Attr(name, attribute.type, value)))
        return proto

    def _known_type(self, value: Value | None) -> TensorType:
        if value is None:
            return TensorType()
        return self._types.get(value) or self._types.setdefault(value, _merge(value, TensorType()))

    def _fixed_sizes(self, value: Value) -> Sequence[int]:
        if (dims := self.type_of(value).dims) is None:
            raise Unevaluable(f"the shape of {value.name!r}, which is known only at run time")
        return [size if isinstance(size, int) else _OPEN for size in dims]

    def _infer_stored(self, node: Node) -> list[TensorType]:
        """Inference from the input types and the small constants. Nothing is known where it fails."""
        types = [self._known_type(value) for value in node.inputs]
        if node.op in ("If", "Loop", "Scan") or "." in node.op:
            return []
        if node.op in _TAKE_SHAPES and types and not types[-1].fits(MAX_RANK):
            return [TensorType(types[0].dtype if node.op != "ConstantOfShape" else 0)]
        try:
            arrays = [
                self.evaluate(value) if value and not value.depends and type_.fits(MAX_RANK) else None
                for value, type_ in zip(node.inputs, types, strict=True)
            ]
            return [] if node.outputs[0].tensor is not None else self.infer(node, types, arrays)
        except Unevaluable:
            return []

    def _infer_layer(self, node: Node) -> list[TensorType]:
        x = self._known_type(node.input(0))
        if x.dims is None or len(x.dims) != 3:
            x = TensorType(x.dtype, tuple(f"{id(node.input(0))}:{axis}" for axis in range(3)))
            if (value := node.input(0)) is not None:
                self._types[value] = x
        first, second, _ = x.dims or ()
        directions, hidden = 1 + (node.attribute("direction") == "bidirectional"), node.attribute("hidden_size", "")
        if node.attribute("layout"):
            shapes = [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
        else:
            shapes = [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]
        return [TensorType(x.dtype or self._known_type(node.input(3)).dtype, shape) for shape in shapes]

    def _run(
        self, node: Node, get: Callable[[Value], np.ndarray], sizes: Sizes, largest: float
    ) -> Sequence[np.ndarray]:
        first = node.input(0)
        if node.op in ("Shape", "Size") and first:
            shape = np.array(sizes(first) if first.depends else get(first).shape, np.int64)
            if node.op == "Size":
                return [np.array(_OPEN if _OPEN in shape else shape.prod())]
            return [shape[node.attribute("start") : node.attribute("end")]]
        if node.op == "If" and first and not first.depends:
            branch = node.inputs[1 + len(node.outputs) * bool(get(first).all()) :]  # else_branch comes first
            return [get(value) for value in branch[: len(node.outputs)] if value]
        try:
            operation = Operation.bind(node, self.file)
        except Unsupported:
            operation = None
        if operation is None or not operation.operator.on_host or node.op == "Dropout":
            raise Unevaluable(f"{node}, which loading does not evaluate")

        read = set(node.element_inputs())
        arrays = [None if v is None else get(v) if v in read else self._empty_like(v) for v in node.inputs]
        used = arrays[1:] if node.op in ("Gather", "Slice") else arrays
        if node.outputs[0].depends and any(a.dtype == np.int64 and _OPEN in a for a in jax.tree.leaves(used)):
            raise Unevaluable(f"{node}, which takes a size that is known only at run time")
        self.budget.operate()
        with _failing(node):
            cost = operation.cost(arrays)
        if cost > largest and node.outputs[0].depends:
            raise Unevaluable(f"{node}, which grows with the input")
        self.budget.allocate(cost, f"In the model, {node}")
        with _failing(node):
            return operation.on_host(arrays)

    def _empty_like(self, value: Value) -> np.ndarray:
        if not (dtype := self.type_of(value).dtype):
            raise Unevaluable(f"the type of {value.name!r}, which the model does not state")
        return np.empty(0, ir.DataType(dtype).numpy())


@contextlib.contextmanager
def _failing(node: Node) -> Iterator[None]:
    try:
        yield
    except LimitError:
        raise
    except FAILURES as error:
        raise Unevaluable(f"{node}, which fails ({error})") from error


def _dims(tensor: onnx.TypeProto.Tensor) -> Dims | None:
    if not tensor.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)


def _merge(value: Value, inferred: TensorType) -> TensorType:
    """For each axis, a number before a name, and inferred before declared. An unknown size gets a new name."""
    source = value.tensor if value.tensor is not None else value.declared
    dtype = inferred.dtype or int(0 if source is None else source.dtype or 0)
    shapes = [inferred.dims]
    if source is not None and source.shape is not None:
        shapes.append(tuple(size if isinstance(size, int) else size.value or "" for size in source.shape.dims))
    known = [shape for shape in shapes if shape is not None]
    if not known or len(known[0]) > MAX_RANK:
        return TensorType(dtype)
    dims: list[int | str] = []
    for axis, sizes in enumerate(zip(*(shape for shape in known if len(shape) == len(known[0])), strict=True)):
        numbers = [size for size in sizes if isinstance(size, int) and size >= 0]
        names = [size for size in sizes if isinstance(size, str) and size not in ("", "?")]
        dims.append(numbers[0] if numbers else names[0] if names else f"{id(value)}:{axis}")
    return TensorType(dtype, tuple(dims))
