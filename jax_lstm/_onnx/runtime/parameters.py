"""Which of a file's tensors are its weights."""

import dataclasses
from collections.abc import Collection, Sequence

from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.limits import MAX_RANK
from jax_lstm._onnx.graph.nodes import CELLS, Depends, Follow, Node, Value, unique_names
from jax_lstm._onnx.operators.registry import Setting, Static, Statistic, find
from jax_lstm._onnx.runtime.recurrent import state_inputs
from jax_lstm._onnx.weights.states import is_zeros

_LAYERS = {*CELLS, "RNN", "Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "PRelu"}
_LAYERS |= {f"com.microsoft.Fused{kind}" for kind in ("Conv", "Gemm", "MatMul")}
_LAYERS |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}


@dataclasses.dataclass(frozen=True)
class Tensors:
    """A file's float tensors with their keys in `params`, and those that should train.

    A function's calls each have a value for the tensor that they share. The second tensor of a name is `name#2`.
    """

    names: dict[Value, str]
    trained: frozenset[Value]


def find_tensors(constants: Constants, replaced: Collection[str] = ()) -> Tensors:
    """Nothing is assumed about the inputs of the operators that the user has `replaced`."""
    graph = constants.graph
    nodes = graph.upstream(graph.main.outputs, lambda node: node.inputs)
    fixed = _fixed(constants, nodes, replaced)
    read = dict.fromkeys(value for node in nodes for value in node.element_inputs())
    weights = [value for value in read if _is_weight(value) and value not in fixed]
    # The weights come first, so that their keys do not depend on the other tensors.
    stored = [*weights, *graph.initializers, *(value for node in graph.nodes for value in node.outputs)]
    floats = [value for value in stored if value.tensor is not None and value.tensor.dtype.is_floating_point()]
    tensors = {id(value.tensor): value.name for value in floats}
    names = dict(zip(tensors, unique_names(list(tensors.values())), strict=True))
    statistics = _sources(constants, _inputs_with(Statistic, nodes, replaced), _without_data)
    return Tensors({value: names[id(value.tensor)] for value in floats}, frozenset(weights) - statistics)


def _is_weight(value: Value) -> bool:
    """A single number is more likely a literal of the model's code, such as the 6 of a hard swish."""
    if (tensor := value.tensor) is None or not tensor.dtype.is_floating_point() or tensor.dtype.bitwidth < 16:
        return False
    if tensor.size != 1:
        return tensor.size > 1
    return any(reader.op in _LAYERS for reader in value.readers) or bool(len(tensor.shape) and not value.producer)


def _fixed(constants: Constants, nodes: Sequence[Node], replaced: Collection[str]) -> set[Value | None]:
    """What shapes, settings and control flow are computed from, and the zeros of default states."""
    shapes, settings = (_inputs_with(role, nodes, replaced) for role in (Static, Setting))
    states: list[Value | None] = []
    for node in nodes:
        if node.op in CELLS:
            states += [value for value in state_inputs(node) if is_zeros(constants, value)]
        elif node.op == "If":
            settings += node.inputs[:1]
        elif node.op == "Loop":
            settings += node.own_inputs()[:2]

    def up_to_layers(node: Node) -> list[Value]:
        return [] if node.op in _LAYERS else node.element_inputs()

    sizes = _sources(constants, shapes, up_to_layers)
    small = {value for value in sizes if value and value.tensor is not None and value.tensor.size <= MAX_RANK}
    return (
        small
        | _sources(constants, [*shapes, *settings], _without_data)
        | _sources(constants, states, Node.moved_inputs)
    )


def _inputs_with(role: object, nodes: Sequence[Node], replaced: Collection[str]) -> list[Value | None]:
    ours = [(node, find(node.op, node.scope.opset)) for node in nodes if node.op not in replaced]
    return [v for node, operator in ours if operator for i, v in enumerate(node.inputs) if operator.role(i) is role]


def _sources(constants: Constants, values: Sequence[Value | None], follow: Follow) -> set[Value | None]:
    return {*values, *(value for node in constants.graph.upstream(values, follow) for value in follow(node))}


def _without_data(node: Node) -> list[Value]:
    return node.element_inputs() if node.outputs[0].depends < Depends.INPUTS else []
