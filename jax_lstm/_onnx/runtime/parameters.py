"""Which of a file's tensors are its weights."""

from collections.abc import Mapping, Sequence

from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.limits import MAX_RANK
from jax_lstm._onnx.graph.nodes import CELLS, Depends, Follow, Node, Value, unique_names
from jax_lstm._onnx.operators.operation import Operation
from jax_lstm._onnx.operators.registry import Setting, Static
from jax_lstm._onnx.runtime.recurrent import state_inputs
from jax_lstm._onnx.weights.states import is_zeros

_LAYERS = {*CELLS, "RNN", "Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "PRelu"}
_LAYERS |= {f"com.microsoft.Fused{kind}" for kind in ("Conv", "Gemm", "MatMul")}
_LAYERS |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}


def find_parameters(
    constants: Constants, nodes: Sequence[Node], operations: Mapping[Node, Operation]
) -> dict[Value, str]:
    """The float tensors that training may change, with their names. The calls of a function share its tensors."""
    fixed = _fixed(constants, nodes, operations)
    read = dict.fromkeys(value for node in nodes for value in node.element_inputs())
    weights = [value for value in read if _is_weight(value) and value not in fixed]
    tensors = {id(value.tensor): value.name for value in weights}
    names = dict(zip(tensors, unique_names(list(tensors.values())), strict=True))
    return {value: names[id(value.tensor)] for value in weights}


def _is_weight(value: Value) -> bool:
    """A single number is more likely a literal of the model's code, such as the 6 of a hard swish."""
    if (tensor := value.tensor) is None or not tensor.dtype.is_floating_point() or tensor.dtype.bitwidth < 16:
        return False
    if tensor.size != 1:
        return tensor.size > 1
    return any(reader.op in _LAYERS for reader in value.readers) or bool(len(tensor.shape) and not value.producer)


def _fixed(constants: Constants, nodes: Sequence[Node], operations: Mapping[Node, Operation]) -> set[Value | None]:
    """What shapes, settings and control flow are computed from, and the zeros of default states."""
    shapes: list[Value | None] = []
    settings: list[Value | None] = []
    states: list[Value | None] = []
    for node in nodes:
        if node in operations:
            roles = list(zip(node.inputs, operations[node].roles, strict=True))
            shapes += [value for value, role in roles if role is Static]
            settings += [value for value, role in roles if role is Setting]
        elif node.op in CELLS:
            states += [value for value in state_inputs(node) if is_zeros(constants, value)]
        elif node.op == "If":
            settings += node.inputs[:1]
        elif node.op == "Loop":
            settings += node.own_inputs()[:2]

    def sources(values: Sequence[Value | None], follow: Follow) -> set[Value | None]:
        return {*values, *(value for node in constants.graph.upstream(values, follow) for value in follow(node))}

    def up_to_layers(node: Node) -> list[Value]:
        return [] if node.op in _LAYERS else node.element_inputs()

    def without_data(node: Node) -> list[Value]:
        return node.element_inputs() if node.outputs[0].depends < Depends.INPUTS else []

    small = {v for v in sources(shapes, up_to_layers) if v and v.tensor is not None and v.tensor.size <= MAX_RANK}
    return small | sources([*shapes, *settings], without_data) | sources(states, Node.moved_inputs)
