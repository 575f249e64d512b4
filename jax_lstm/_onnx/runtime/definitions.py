"""The operators that ONNX defines as functions of others, and that we have not written ourselves.

A definition may depend on its operands' types and shapes, so it is opened up while tracing, as a model of its own.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from jax_lstm._onnx.graph.constants import Constants, TensorType
from jax_lstm._onnx.graph.nodes import RANDOM, Node, Value
from jax_lstm._onnx.operators.operation import Unsupported
from jax_lstm._onnx.operators.registry import LATEST_OPSET, Tensor, is_float
from jax_lstm._onnx.runtime.frame import Frame, NodeError, NotStatic, is_traced
from jax_lstm._onnx.runtime.support import Refused

if TYPE_CHECKING:
    from jax_lstm._onnx.runtime.program import Program

# ONNX's OpSchema, whose stubs lack the functions.
type Schema = Any

_DOMAIN = "defined"


def find_definition(op: str, opset: int) -> Schema | None:
    """The operator's version in this opset, or else the first later one that is a function."""
    for version in range(opset, min(LATEST_OPSET, onnx.defs.onnx_opset_version()) + 1):
        if onnx.defs.has(op, version) and _versions(schema := onnx.defs.get_schema(op, version)):
            return schema
    return None


def _versions(schema: Schema) -> list[int]:
    return sorted({*schema.function_opset_versions, *schema.context_dependent_function_opset_versions})


class DefinedEvaluator:
    def __init__(
        self, node: Node, schema: Schema, constants: Constants, build: Callable[[Constants], "Program"]
    ) -> None:
        self.node, self.needs = node, node.inputs
        self._schema, self._build, self._call = schema, build, constants.as_proto(node)
        self._programs: dict[tuple[TensorType, ...], Program | None] = {}
        self._call.output[:] = [name * bool(v.name) for name, v in zip(self._call.output, node.outputs, strict=True)]
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": schema.since_version}
        try:
            onnx.checker.check_node(self._call, context)
        except onnx.checker.ValidationError as error:
            raise Unsupported(f"{node.op} with these inputs and attributes ({str(error).splitlines()[0]})") from error

        # What the file says of the types is enough to tell whether the definition needs something that we lack.
        is_typed = schema.has_context_dependent_function
        types = [constants.type_of(value) if value and is_typed else TensorType() for value in node.inputs]
        try:
            self._program(tuple(TensorType(type_.dtype or onnx.TensorProto.FLOAT, type_.dims) for type_ in types))
        except Refused as error:
            raise Unsupported(f"{node.op}, whose definition needs {' and '.join(error.lacking)}") from error

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        if (program := self._program(tuple(TensorType.of(frame[value]) for value in self.needs))) is None:
            raise ValueError("ONNX does not define it for these operands")
        given = [value for value in self.needs if value]
        values = dict(zip(program.inputs, (frame[value] for value in given), strict=True))
        key = frame.key_of(self.node) if self.node.op in RANDOM else None
        inner = Frame(program.evaluators, (), collections.ChainMap(values, program.known), frame.budget, key)
        try:
            results = inner.evaluate(list(program.outputs.values()))
        except NodeError as error:
            raise ValueError(error.__cause__) from error
        except NotStatic as error:
            traced = [value for value in given if is_traced(frame[value])]
            culprit = min(traced, key=lambda value: is_float(frame[value].dtype))
            raise frame.not_static(self.node, culprit, "it decides a shape") from error
        return zip((value for value in self.node.outputs if value.name), results, strict=True)

    def _program(self, types: tuple[TensorType, ...]) -> "Program | None":
        types = types if self._schema.has_context_dependent_function else ()
        if types not in self._programs:
            function = self._function(types)
            self._programs[types] = self._build(Constants(self._model(function))) if function.node else None
        return self._programs[types]

    def _function(self, types: Sequence[TensorType]) -> onnx.FunctionProto:
        schema, versions = self._schema, _versions(self._schema)
        version = max([versions[0], *(version for version in versions if version <= self.node.scope.opset)])
        if version in schema.function_opset_versions:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        protos = [
            onnx.helper.make_tensor_type_proto(type_.dtype, type_.dims) if value else onnx.TypeProto()
            for value, type_ in zip(self.needs, types, strict=True)
        ]
        call, operands = self._call.SerializeToString(), [proto.SerializeToString() for proto in protos]
        return onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(version, call, operands)
        )

    def _model(self, function: onnx.FunctionProto) -> onnx.ModelProto:
        """A model that only calls the function, with the defaults of the attributes that the node leaves out."""
        inputs, outputs = (
            [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
            for names in (self._call.input, self._call.output)
        )
        function.domain = _DOMAIN
        # A definition may list an optional output that it does not compute.
        function.output[:] = [name for name, wanted in zip(function.output, self._call.output, strict=False) if wanted]
        graph = onnx.helper.make_graph([self._call], self.node.op, inputs, outputs)
        model = onnx.helper.make_model(graph, functions=[function], opset_imports=function.opset_import)
        call = model.graph.node[0]
        call.domain, call.output[:] = _DOMAIN, [output.name for output in outputs]
        defaults = (a.default_value for name, a in self._schema.attributes.items() if name not in self.node.attributes)
        call.attribute.extend(default for default in defaults if default.name)
        return model
