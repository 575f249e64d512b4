"""What a model may hold: each reason to refuse it when it is loaded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import onnx
import onnx_ir as ir

from jax_lstm._onnx.graph.nodes import Node, Value
from jax_lstm._onnx.operators.elementwise import ElementType
from jax_lstm._onnx.operators.operation import Operation, Unsupported
from jax_lstm._onnx.operators.registry import LATEST_OPSET

# Earlier opsets broadcast by other rules.
FIRST_OPSET = 7
# onnxruntime runs these in opsets that lack them, and its optimizer writes the normalizations there.
_BEYOND_THE_STANDARD = {"Affine", "ConstantFill", "ParametricSoftplus", "ScaledTanh", "ThresholdedRelu"}
_BEYOND_THE_STANDARD |= {"LayerNormalization", "SimplifiedLayerNormalization"}
_FOR_ONE_PROCESSOR = (
    "onnxruntime laid the nchwc nodes' weights out for one processor, and the file does not say which. Load the "
    "original, or optimize it at the level ORT_ENABLE_EXTENDED."
)
_TYPES = frozenset(get_args(ElementType))
# Weights may also be stored in these, for DequantizeLinear or Cast to read.
_STORAGE_TYPES = frozenset(
    ir.DataType[name] for name in ("INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ")
)


class Refused(ValueError):
    """All that a model needs and we lack, with the nodes that need it, and the `outputs` that need none of it."""

    def __init__(self, model: str, lacking: Mapping[str, Sequence[Node]], outputs: list[str]) -> None:
        def line(what: str, nodes: Sequence[Node]) -> str:
            others = f" and {len(nodes) - 1} more" * (len(nodes) > 1)
            return f"\n  {what}" + (f": node {nodes[0].name!r}{others}" if nodes else "")

        remedies = [_FOR_ONE_PROCESSOR] * any(what.startswith("com.microsoft.nchwc.") for what in lacking)
        remedies += [f"The outputs={outputs} need none of this."] * bool(outputs)
        remedies += [
            'Pass your own function for an operator, as operators={"Name": f} with f(*inputs, **attributes).',
            f"Ours follow the opsets {FIRST_OPSET} to {LATEST_OPSET}.",
        ]
        lines = "".join(map(line, lacking, lacking.values()))
        super().__init__(f"{model} needs what load_onnx_model lacks:{lines}\n{' '.join(remedies)}")
        self.lacking = list(lacking)


def check_version(node: Node) -> None:
    opset = node.scope.opset
    if "." in node.op or (node.op in _BEYOND_THE_STANDARD and opset <= LATEST_OPSET):
        return
    if 0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(node.op, opset):
        version = onnx.defs.get_schema(node.op, max(opset, FIRST_OPSET)).since_version
        if version <= min(opset, LATEST_OPSET) and (node.op, version) != ("Scan", 8):
            return
    raise Unsupported(f"{node.op} in opset {opset}")


def check_operation(operation: Operation, known: Mapping[Value, Any], outputs: int) -> None:
    """The model reads the first `outputs` of the node's results."""
    node, operator = operation.node, operation.operator
    if operator.outputs and outputs > operator.outputs:
        raise Unsupported(f"{node.op} with more than {operator.outputs} output(s)")
    operands = [value and known.get(value, ...) for value in node.inputs]
    if reason := operator.refusal and operator.refusal(**operation.arguments(operands)):
        raise Unsupported(f"{node.op} with {reason}")


def check_tensors(node: Node) -> None:
    """Refuses a stored tensor that a node reads in a type that it cannot compute with."""
    tensors = [value.tensor for value in node.inputs if value and value.tensor is not None]
    if node.op == "ConstantOfShape" and "value" in node.attributes:
        tensors.append(node.attribute("value"))
    stored = _STORAGE_TYPES if node.op.endswith("DequantizeLinear") or node.op == "Cast" else ()
    for tensor in tensors:
        if tensor.dtype not in _TYPES and tensor.dtype not in stored:
            raise Unsupported(f"{node.op} on {tensor.dtype.name}")


def interface_refusals(inputs: Iterable[Value], outputs: Iterable[Value | None]) -> Iterator[str]:
    for side, values in (("input", inputs), ("output", outputs)):
        for value in filter(None, values):
            type_ = value.declared.type if value.declared else None
            if type_ is not None and not isinstance(type_, ir.TensorType):
                yield f"an {side} that is no tensor ({value.name!r})"
            elif type_ is not None and type_.dtype and type_.dtype not in _TYPES:
                yield f"an {side} of {type_.dtype.name} ({value.name!r})"
