"""Nodes that are not valid ONNX, as those of a damaged file."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from jax_lstm._onnx.graph.limits import LimitError
from jax_lstm._onnx.graph.nodes import Node
from jax_lstm._onnx.operators.operation import FAILURES, Unsupported


@contextlib.contextmanager
def reading(node: Node) -> Iterator[None]:
    """Names the node in whatever goes wrong."""
    try:
        yield
    except (Unsupported, LimitError):
        raise
    except (*FAILURES, ir.serde.SerdeError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"In the model, {node} is not valid ONNX: {cause}. Export it again.") from error


def check_node(node: Node) -> None:
    """Holds a standard node to its schema: the inputs and graphs that it must have, and its attributes' types."""
    opset = min(max(node.scope.opset, 0), onnx.defs.onnx_opset_version())
    if not onnx.defs.has(node.op, opset):
        return
    schema, inputs = onnx.defs.get_schema(node.op, opset), node.own_inputs()
    with reading(node):
        for index, formal in enumerate(schema.inputs):
            if formal.option == schema.FormalParameterOption.Single and not any(inputs[index : index + 1]):
                raise ValueError(f"it lacks its input {formal.name}")
        types = {name: a.type.name for name, a in node.attributes.items()} | dict.fromkeys(node.bodies, "GRAPH")
        for name, attribute in schema.attributes.items():
            expected = attribute.type.name  # type: ignore[attr-defined]
            if types.get(name) != expected and (name in types or expected == "GRAPH"):
                raise ValueError(f"its attribute {name} must be {expected}, and is {types.get(name, 'missing')}")
