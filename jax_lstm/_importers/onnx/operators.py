"""The operators that constants may be computed with: what a node will cost, and its result from ONNX's evaluator."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from jax_lstm._importers.onnx.files import ModelFile
from jax_lstm._importers.onnx.graph import Node

# Their output has only elements of their first input. Concat takes them from every input.
MOVES = frozenset(
    {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_QUANTIZATION = ("DequantizeLinear", "QuantizeLinear")
_PRODUCTS = ("MatMul", "Gemm")
# Each one's time and memory follow from its operands' sizes.
_EVALUATED = MOVES | {
    *_QUANTIZATION,
    *_PRODUCTS,
    *("Constant", "ConstantOfShape", "Range", "Pad", "Where"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sign", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Sum"),
    *("Min", "Max", "Clip", "Round", "Floor", "Ceil", "Relu", "Sigmoid", "Tanh"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"),
    *("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
# The evaluator lacks the early quantization operators. This opset computes the same for their operands.
_QUANTIZATION_OPSET = 21
# In the time that it takes to write a byte. Types that BLAS lacks manage one.
_MULTIPLICATIONS_PER_BYTE = 64

type Operands = Sequence[np.ndarray | None]


class Unevaluable(ValueError):
    """A value that loading cannot compute. The message completes "it comes from ..."."""


def is_evaluated(node: Node) -> bool:
    return _operator(node) in _EVALUATED


def cost(node: Node, operands: Operands, count: int, dtype: np.dtype) -> int:
    """The bytes to charge for a node whose outputs have `count` elements, or their worth in time."""
    op, arrays = _operator(node), [array for array in operands if array is not None]
    if not _is_bounded(node, arrays):
        raise Unevaluable(f"{node}, whose operands do not fit one another")
    if op in MOVES:
        return count * dtype.itemsize
    if op in _QUANTIZATION:
        count = max(count, arrays[1].size * node.attribute("block_size", 0))
    else:
        # NumPy broadcasts where ONNX would not, and a reduction reads more than it writes.
        axes = itertools.zip_longest(*(array.shape[::-1] for array in arrays), fillvalue=1)
        count = max(count, math.prod(map(max, axes))) * max(1, len(arrays) - 2)
    size = count * max(4, dtype.itemsize)  # Narrow types are computed in float32.
    if op in _PRODUCTS:
        multiplications = count * arrays[0].shape[0 if node.attribute("transA") else -1]
        size += multiplications // (_MULTIPLICATIONS_PER_BYTE if dtype in (np.float32, np.float64) else 1)
    return size


def compute(node: Node, file: ModelFile, operands: Operands) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most files store their weights as they are.

    proto, opset = as_proto(node, file)
    feeds = {name: array for name, array in zip(proto.input, operands, strict=True) if name}
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([proto], "constant", list(map(untyped, feeds)), list(map(untyped, proto.output)))
    try:
        return [np.asarray(array) for array in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)]
    except Exception as error:  # The evaluator passes on whatever NumPy raises.
        raise Unevaluable(f"{node}, which fails ({error})") from error


def as_proto(node: Node, file: ModelFile) -> tuple[onnx.NodeProto, int]:
    """A node on its own, with its inputs named `in0`, `in1`..., and the opset to read it by."""
    op = _operator(node)
    inputs = [f"in{i}" if value else "" for i, value in enumerate(node.inputs)]
    proto = onnx.helper.make_node(op, inputs, [f"out{i}" for i in range(len(node.outputs))])
    for name, attribute in node.attributes.items():
        # A tensor goes through the file's checks: the evaluator would open external data by itself.
        value = ir.Tensor(file.read(attribute.value)) if attribute.type == ir.AttributeType.TENSOR else attribute.value
        proto.attribute.append(ir.serde.serialize_attribute(ir.Attr(name, attribute.type, value)))
    return proto, max(node.scope.opset, _QUANTIZATION_OPSET) if op in _QUANTIZATION else node.scope.opset


def _operator(node: Node) -> str:
    """onnxruntime's quantizer may write its own twins of the quantization operators."""
    twin = node.op.removeprefix("com.microsoft.")
    return twin if twin in _QUANTIZATION else node.op


def _is_bounded(node: Node, arrays: Sequence[np.ndarray]) -> bool:
    """The checks that inference omits, without which the evaluator could build more than it predicts."""
    if node.op == "Split":
        return node.attribute("num_outputs", len(node.outputs)) == len(node.outputs)
    if node.op == "Pad":
        return bool(np.min(node.attribute("pads") or arrays[1], initial=0) >= 0)
    if _operator(node) not in _QUANTIZATION:
        return True
    x, *factors = arrays
    axis, block = node.attribute("axis", 1) % max(x.ndim, 1), node.attribute("block_size", 0)
    shape = x.shape[axis : axis + 1]
    if block and shape:
        shape = (*x.shape[:axis], -(-shape[0] // block), *x.shape[axis + 1 :])
    return all(factor.size == 1 or factor.shape == shape for factor in factors)
