"""From a file to `apply` and `params`."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._onnx.graph.constants import Constants, Unevaluable
from jax_lstm._onnx.graph.limits import Budget
from jax_lstm._onnx.graph.nodes import CELLS, QUANTIZED_LSTM, Depends, Node, Value
from jax_lstm._onnx.listing import OnnxSource
from jax_lstm._onnx.operators.operation import Operation, Unsupported, read_attributes
from jax_lstm._onnx.recurrent import attributes_config, is_batch_major
from jax_lstm._onnx.runtime import interface, support
from jax_lstm._onnx.runtime.control import IfEvaluator, ScanEvaluator
from jax_lstm._onnx.runtime.frame import Evaluator, Frame
from jax_lstm._onnx.runtime.loop import LoopEvaluator
from jax_lstm._onnx.runtime.parameters import find_parameters
from jax_lstm._onnx.runtime.plain import CountEvaluator, OperatorEvaluator, UserEvaluator, counts_nonzeros
from jax_lstm._onnx.runtime.recurrent import recurrent_evaluators
from jax_lstm._onnx.weights.layers import DEQUANTIZED, attributes_of, cell_of

type Operators = Mapping[str, Callable[..., Any]]

_CONTROL: dict[str, Callable[[Node], Evaluator]] = {"If": IfEvaluator, "Loop": LoopEvaluator, "Scan": ScanEvaluator}


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    evaluators: Mapping[Node, Evaluator]
    inputs: Sequence[Value]
    outputs: Mapping[str, Value | None]
    known: dict[Value, np.ndarray]
    parameters: Mapping[Value, str]
    stored: Mapping[str, jax.ShapeDtypeStruct]
    precision: str | None

    def run(self, params: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        interface.check_names("params", params, self.stored)
        interface.check_names("inputs", inputs, [value.name for value in self.inputs])
        weights = {name: interface.as_parameter(name, params[name], stored) for name, stored in self.stored.items()}
        values = {value: weights[name] for value, name in self.parameters.items()}
        values |= {value: interface.as_input(value, inputs[value.name]) for value in self.inputs}
        frame = Frame(self.evaluators, self.inputs, collections.ChainMap(values, self.known), Budget())
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision(self.precision) if self.precision else contextlib.nullcontext(),
        ):
            frame.evaluate(list(self.outputs.values()))
            return {name: interface.as_output(value, frame[value]) for name, value in self.outputs.items()}


def load(
    source: OnnxSource, precision: Precision, implementation: Implementation, operators: Operators
) -> tuple[Callable[..., dict[str, jax.Array]], dict[str, Any]]:
    arguments.check_path(precision, implementation)
    if not isinstance(operators, Mapping) or not all(map(callable, operators.values())):
        raise TypeError(f"operators must be a dict from operators' names to functions, got {operators!r:.80}.")
    if control := sorted(operators.keys() & _CONTROL.keys()):
        raise ValueError(f"operators cannot replace {' and '.join(control)}, whose attributes are graphs.")

    constants = Constants(source, closed=operators.keys())
    main = constants.graph.main
    nodes = constants.graph.upstream(main.outputs, lambda node: node.inputs)
    _check_defined(constants, nodes)
    known = _fold(constants, nodes, operators)
    evaluators, operations = _plain_evaluators(constants, nodes, operators, known)
    layers = [node for node in nodes if node not in evaluators]
    evaluators |= recurrent_evaluators(constants, layers, known, implementation)
    if quantized := next((node for node in layers if node.op == QUANTIZED_LSTM), None):
        warnings.warn(f"{quantized.name!r} {DEQUANTIZED}", skip_file_prefixes=arguments.LIBRARIES)

    parameters = find_parameters(constants, nodes, operations)
    arrays = {name: known[value] for value, name in parameters.items()}
    trained = set(parameters)
    for node in nodes:
        trained.update(node.outputs * any(value in trained for value in node.element_inputs()))
    program = _Program(
        evaluators,
        [value for value in main.inputs if value.tensor is None],
        {
            output.name or "": value
            for output, value in zip(constants.file.model.graph.outputs, main.outputs, strict=True)
        },
        {value: array for value, array in known.items() if value not in trained},
        parameters,
        {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()},
        None if precision is None else lax.Precision(precision).name.lower(),
    )

    def apply(params: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Runs the model: from a dict of its inputs to a dict of its outputs."""
        return program.run(params, inputs)

    # float64 stays in NumPy where JAX would narrow it. A copy frees the weights from the file, which may be mapped.
    with jax.ensure_compile_time_eval():
        stays = np.float64 if not jax.enable_x64.value else None
        return apply, {name: np.array(x) if x.dtype.type is stays else jnp.array(x) for name, x in arrays.items()}


def _check_defined(constants: Constants, nodes: Sequence[Node]) -> None:
    main = constants.graph.main
    inputs = {*main.inputs, *(value for node in nodes for body in node.bodies.values() for value in body.inputs)}
    for value in filter(None, [*main.outputs, *(value for node in nodes for value in node.inputs)]):
        if value.tensor is None and value.producer is None and value not in inputs:
            raise ValueError(f"{constants.file.name} reads {value.name!r}, which nothing defines. Export it again.")


def _fold(constants: Constants, nodes: Sequence[Node], operators: Operators) -> dict[Value, np.ndarray]:
    """The stored tensors, and what follows from them alone. Computing that now holds it to the limits."""
    read = [*constants.graph.main.outputs, *(value for node in nodes for value in node.inputs)]
    known = {value: constants.stored(value.tensor) for value in read if value and value.tensor is not None}
    for node in nodes:
        is_constant = node.outputs[0].depends == Depends.NOTHING and node.outputs[0].tensor is None
        if is_constant and node.op not in operators and all(value in known for value in node.element_inputs()):
            # What fails here fails again, with its operands' shapes, if a call ever reaches it.
            with contextlib.suppress(Unevaluable):
                known |= {value: constants.evaluate(value) for value in node.outputs if value.name}
    return known


def _plain_evaluators(
    constants: Constants, nodes: Sequence[Node], operators: Operators, known: Mapping[Value, np.ndarray]
) -> tuple[dict[Node, Evaluator], dict[Node, Operation]]:
    """The evaluators of all nodes but our layers. Raises once, for everything that we lack."""
    main, evaluators, operations = constants.graph.main, dict[Node, Evaluator](), {}
    refusals = collections.defaultdict[str, list[Node]](list, {what: [] for what in support.interface_refusals(main)})
    for node in nodes:
        if node.op in operators and not node.bodies:
            attributes = read_attributes(node, constants.file)
            evaluators[node] = UserEvaluator(node, operators[node.op], attributes, support.outputs_read(node, main))
            continue
        reason = None
        if node.op in _CONTROL:
            evaluators[node] = _CONTROL[node.op](node)
        elif node.op in CELLS:
            try:
                attributes_config(cell_of(node), attributes_of(node))
                is_batch_major(attributes_of(node))
            except ValueError as error:
                reason = f"{node.op} ({str(error).rstrip('.')})"
        else:
            try:
                operations[node] = operation = Operation.bind(node, constants.file)
                is_count = counts_nonzeros(node) and "NonZero" not in operators
                evaluators[node] = CountEvaluator(node) if is_count else OperatorEvaluator(operation)
                reason = support.operation_refusal(operation, known, main)
            except Unsupported as error:
                reason = str(error)
        if reason := reason or support.version_refusal(node) or next(support.tensor_refusals(node), None):
            refusals[reason].append(node)
    if refusals:
        raise support.refuse(constants.file.name, refusals)
    return evaluators, operations
