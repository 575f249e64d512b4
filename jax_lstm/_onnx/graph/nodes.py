"""A model as one flat list of nodes in running order, with its subgraphs and function calls opened up."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, cast

import onnx_ir as ir

from jax_lstm._onnx.graph.limits import MAX_NESTING, Budget, LimitError

QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
# The operators that our layers compute, with their cells.
CELLS = {"LSTM": "lstm", QUANTIZED_LSTM: "lstm", "GRU": "gru"}
# Their results follow a random key.
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Their output has only elements of their first input. Concat takes them from every input.
MOVES = frozenset(
    {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
# The operators that read an input's shape or type and none of its elements, with that input's position.
_READS_NO_ELEMENTS = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0}


class Depends(enum.IntEnum):
    """What a value's elements depend on."""

    NOTHING = 0
    SIZES = 1
    INPUTS = 2


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    name: str
    depends: Depends
    declared: ir.Value | None = None
    tensor: ir.TensorProtocol | None = None
    producer: "Node | None" = dataclasses.field(default=None, repr=False)
    readers: "list[Node]" = dataclasses.field(default_factory=list, repr=False)


@dataclasses.dataclass(frozen=True)
class Body:
    """A graph or subgraph. Its nodes begin at the order `start`.

    An input that a loop hands on unchanged is the outer value itself, and so is an output that only copies another.
    """

    inputs: list[Value]
    outputs: list[Value | None]
    start: int


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """A node. The outputs of its subgraphs, if it has any, follow its own inputs, in the order of their names."""

    op: str
    name: str
    inputs: list[Value | None] = dataclasses.field(repr=False)
    outputs: list[Value] = dataclasses.field(repr=False)
    attributes: dict[str, ir.Attr] = dataclasses.field(repr=False)
    scope: "Scope" = dataclasses.field(repr=False)
    order: int
    bodies: dict[str, Body] = dataclasses.field(default_factory=dict, repr=False)

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def own_inputs(self) -> list[Value | None]:
        return self.inputs[: len(self.inputs) - sum(len(body.outputs) for body in self.bodies.values())]

    def moved_inputs(self) -> list[Value | None]:
        """The inputs that its elements are copied from, if that is all it does."""
        return self.inputs if self.op == "Concat" else self.inputs[:1] if self.op in MOVES else []

    def element_inputs(self) -> list[Value]:
        """The inputs whose elements it reads."""
        return [value for i, value in enumerate(self.inputs) if value and i != _READS_NO_ELEMENTS.get(self.op)]

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where nodes are. Those with the same `block` run together: a function call does not start a new one."""

    opset: int
    location: tuple[str, ...] = ()
    block: object = None
    functions: tuple[ir.OperatorIdentifier, ...] = ()
    arguments: Mapping[str, ir.Attr] = dataclasses.field(default_factory=dict)


type Follow = Callable[[Node], Iterable[Value | None]]
type _Values = MutableMapping[ir.Value, Value | None]


def upstream(values: Iterable[Value | None], follow: Follow, budget: Budget | None = None) -> list[Node]:
    """The producers of `values`, of what `follow` gives for each of those, and so on, in running order."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) and (node := value.producer) and node not in found:
            if budget:
                budget.visit(1 + len(node.inputs))
            found.add(node)
            pending += follow(node)
    return sorted(found, key=lambda node: node.order)


class Graph:
    def __init__(self, model: ir.Model, budget: Budget, closed: Collection[str] = ()) -> None:
        """The functions named in `closed` are not opened up."""
        self.nodes: list[Node] = []
        self.initializers: list[Value] = []
        self._functions = model.functions
        self._closed = {*closed, *CELLS}
        self._budget = budget
        try:
            model.graph.sort()
            for function in model.functions.values():
                function.sort()
        except ValueError as error:
            raise ValueError("The model's graph has a cycle, so it is not valid ONNX. Export it again.") from error
        self.main = self._add_graph(model.graph, {}, Scope(_opset(model.opset_imports, 1)))

    def upstream(self, values: Iterable[Value | None], follow: Follow) -> list[Node]:
        return upstream(values, follow, self._budget)

    def _add_graph(self, graph: ir.Graph, values: _Values, scope: Scope) -> Body:
        """Adds a graph's nodes. `values` has the outer scope and the inputs that are known."""
        if len(scope.location) > MAX_NESTING:
            raise LimitError(f"The model's subgraphs and functions are nested over {MAX_NESTING} deep")
        self._budget.visit(1 + len(graph.inputs) + len(graph.initializers) + len(graph.outputs))
        for source in (*graph.inputs, *graph.initializers.values()):
            if source not in values:
                depends = Depends.INPUTS if source.const_value is None else Depends.NOTHING
                values[source] = value = Value(source.name or "", depends, source, source.const_value)
                self.initializers += [value] * (value.tensor is not None)
        start = len(self.nodes)
        for node in graph:
            self._budget.visit(1 + len(node.inputs) + len(node.outputs) + len(node.attributes))
            self._budget.expand(bool(scope.functions), "The model's functions expand")
            values.update(zip(node.outputs, self._add_node(node, values, scope), strict=False))
        inputs = [values[source] or Value("", Depends.INPUTS) for source in graph.inputs]
        return Body(inputs, [_look_up(output, values) for output in graph.outputs], start)

    def _add_node(self, node: ir.Node, values: _Values, scope: Scope) -> Sequence[Value | None]:
        op = str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        inputs = [_look_up(value, values) for value in node.inputs]
        attributes = {
            name: resolved
            for name, attribute in node.attributes.items()
            if (resolved := scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute)
            is not None
        }
        if op == "Identity" and op not in self._closed:
            return inputs
        if op not in self._closed and (function := self._functions.get(node.op_identifier())) is not None:
            return self._add_call(node, function, inputs, attributes, scope)

        bodies = {}
        for name in [name for name, attribute in attributes.items() if attribute.type == ir.AttributeType.GRAPH]:
            body = attributes.pop(name).as_graph()
            inner = dataclasses.replace(
                scope, location=(*scope.location, f"{name} of {op} {node.name!r}"), block=object()
            )
            # Each value belongs to one graph, so a subgraph can add its own to the outer scope's table.
            for source in body.inputs:
                values.pop(source, None)
            values.update(_invariants(op, body, inputs, attributes))
            bodies[name] = self._add_graph(body, values, inner)
        inputs += [value for name in sorted(bodies) for value in bodies[name].outputs]

        added = Node(op, node.name or node.op_type, inputs, [], attributes, scope, len(self.nodes), bodies)
        depends = _depends(added)
        stored = attributes.get("value") if op == "Constant" else None
        tensor = stored.value if stored is not None and stored.type == ir.AttributeType.TENSOR else None
        # A function's declared shapes need not hold for each of its calls.
        added.outputs = [
            Value(v.name or "", depends, None if scope.functions else v, tensor, added) for v in node.outputs
        ]
        for value in filter(None, inputs):
            value.readers.append(added)
        self.nodes.append(added)
        return added.outputs

    def _add_call(
        self, call: ir.Node, function: ir.Function, inputs: list[Value | None], given: dict[str, ir.Attr], scope: Scope
    ) -> list[Value | None]:
        if function.identifier() in scope.functions:
            raise ValueError(
                f"The model's function {function.name!r} calls itself in a cycle, which is not valid ONNX."
            )
        self._budget.visit(len(function.attributes))
        defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
        inner = Scope(
            _opset(function.opset_imports, scope.opset),
            (*scope.location, f"function {function.name!r} called by {call.name!r}"),
            scope.block,
            (*scope.functions, function.identifier()),
            defaults | given,
        )
        values: _Values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        return self._add_graph(function.graph, values, inner).outputs


def _depends(node: Node) -> Depends:
    if node.op in CELLS:
        return Depends.INPUTS
    if node.op in ("Shape", "Size") and (measured := node.input(0)):
        return min(measured.depends, Depends.SIZES)
    return max((value.depends for value in node.element_inputs()), default=Depends.NOTHING)


def _opset(imports: Mapping[str, int], default: int) -> int:
    return imports.get("", imports.get("ai.onnx", default))


def _look_up(source: ir.Value | None, values: _Values) -> Value | None:
    if source is None or not source.name:
        return None
    # A name that nothing defines is as unknown as an input.
    return values[source] if source in values else values.setdefault(source, Value(source.name, Depends.INPUTS))


def _invariants(op: str, body: ir.Graph, inputs: list[Value | None], attributes: dict[str, ir.Attr]) -> _Values:
    """The inputs of a loop's body that it hands on unchanged, as tf2onnx passes weights, with their outer values."""
    if op == "Loop":
        carried = zip(body.inputs[2:], body.outputs[1:], inputs[2:], strict=False)
    elif op == "Scan" and (count := attributes.get("num_scan_inputs")) and len(inputs) == len(body.inputs):
        carried = zip(
            body.inputs[: -count.value if count.type == ir.AttributeType.INT else 0], body.outputs, inputs, strict=False
        )
    else:
        return {}
    invariants: _Values = {}
    for before, after, outer in carried:
        while (copy := after.producer()) is not None and copy.op_type == "Identity" and any(copy.inputs[:1]):
            after = cast(ir.Value, copy.inputs[0])
        if after is before:
            invariants[before] = outer
    return invariants


def unique_names(names: Sequence[str]) -> list[str]:
    """The second of a name becomes `name#2`, and so on."""
    taken, counts, unique = set(names), collections.Counter[str](), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name}#{counts[name]}" in taken:
            counts[name] += 1
        unique.append(f"{name}#{counts[name]}" if counts[name] > 1 else name)
    return unique
