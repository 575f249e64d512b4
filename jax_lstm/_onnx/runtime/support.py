"""What a model may hold: each reason to refuse it when it is loaded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import onnx
import onnx_ir as ir

from jax_lstm._onnx.graph.nodes import Body, Node, Value
from jax_lstm._onnx.operators.elementwise import ElementType
from jax_lstm._onnx.operators.operation import Operation
from jax_lstm._onnx.operators.registry import LATEST_OPSET

# Earlier opsets broadcast by other rules.
FIRST_OPSET = 7
_TYPES = frozenset(get_args(ElementType))
# Weights may also be stored in these, for DequantizeLinear or Cast to read.
_STORAGE_TYPES = frozenset(
    ir.DataType[name] for name in ("INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ")
)


def version_refusal(node: Node) -> str | None:
    opset = node.scope.opset
    if "." in node.op or node.op == "ConstantFill":
        return None
    if opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(node.op, opset):
        version = onnx.defs.get_schema(node.op, max(opset, FIRST_OPSET)).since_version
        if version <= min(opset, LATEST_OPSET) and (node.op, version) != ("Scan", 8):
            return None
    return f"{node.op} in opset {opset}"


def outputs_read(node: Node, main: Body) -> int:
    """The number of a node's outputs, up to the last that the model reads."""
    return max((i + 1 for i, value in enumerate(node.outputs) if value.readers or value in main.outputs), default=0)


def operation_refusal(operation: Operation, known: Mapping[Value, Any], main: Body) -> str | None:
    node, operator = operation.node, operation.operator
    if operator.outputs and outputs_read(node, main) > operator.outputs:
        return f"{node.op} with more than {operator.outputs} output(s)"
    operands = [value and known.get(value, ...) for value in node.inputs]
    reason = operator.refusal and operator.refusal(**operation.arguments(operands))
    return f"{node.op} with {reason}" if reason else None


def tensor_refusals(node: Node) -> Iterator[str]:
    """The stored tensors that a node reads in a type that it cannot compute with."""
    tensors = [value.tensor for value in node.inputs if value and value.tensor is not None]
    if node.op == "ConstantOfShape" and "value" in node.attributes:
        tensors.append(node.attribute("value"))
    stored = _STORAGE_TYPES if node.op.endswith("DequantizeLinear") or node.op == "Cast" else ()
    for tensor in tensors:
        if tensor.dtype not in _TYPES and tensor.dtype not in stored:
            yield f"{node.op} on {tensor.dtype.name}"


def interface_refusals(main: Body) -> Iterator[str]:
    for side, values in (("input", main.inputs), ("output", main.outputs)):
        for value in filter(None, values):
            type_ = value.declared.type if value.declared else None
            if type_ is not None and not isinstance(type_, ir.TensorType):
                yield f"an {side} that is no tensor ({value.name!r})"
            elif type_ is not None and type_.dtype and type_.dtype not in _TYPES:
                yield f"an {side} of {type_.dtype.name} ({value.name!r})"


def refuse(model: str, refusals: Mapping[str, Sequence[Node]]) -> ValueError:
    def line(what: str, nodes: Sequence[Node]) -> str:
        others = f" and {len(nodes) - 1} more" * (len(nodes) > 1)
        return f"\n  {what}" + (f": node {nodes[0].name!r}{others}" if nodes else "")

    return ValueError(
        f"{model} needs what load_onnx_model lacks:{''.join(map(line, refusals, refusals.values()))}\n"
        'Pass your own function for an operator, as operators={"Name": f} with f(*inputs, **attributes). '
        f"Ours follow the opsets {FIRST_OPSET} to {LATEST_OPSET}."
    )
