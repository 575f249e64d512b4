"""From a file to `apply` and `params`."""

import collections
import contextlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._onnx.api import Apply
from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.graph.limits import Budget
from jax_lstm._onnx.graph.nodes import QUANTIZED_LSTM, RANDOM, Value
from jax_lstm._onnx.listing import OnnxSource
from jax_lstm._onnx.operators.registry import promoting
from jax_lstm._onnx.runtime import interface
from jax_lstm._onnx.runtime.frame import Frame
from jax_lstm._onnx.runtime.parameters import find_tensors
from jax_lstm._onnx.runtime.program import CONTROL, Operators, Program
from jax_lstm._onnx.weights.layers import DEQUANTIZED


def load(
    source: OnnxSource,
    precision: Precision,
    implementation: Implementation,
    operators: Operators,
    outputs: Sequence[str] | None,
) -> tuple[Apply, dict[str, Any]]:
    arguments.check_path(precision, implementation)
    if not isinstance(operators, Mapping) or not all(map(callable, operators.values())):
        raise TypeError(f"operators must be a dict from operators' names to functions, got {operators!r:.80}.")
    if control := sorted(operators.keys() & CONTROL.keys()):
        raise ValueError(f"operators cannot replace {' and '.join(control)}, whose attributes are graphs.")

    constants = Constants(source, closed=operators.keys())
    program = Program(constants, outputs, implementation, operators)
    ours = [node for node in program.nodes if node.op not in operators]
    if quantized := next((node for node in ours if node.op == QUANTIZED_LSTM), None):
        warnings.warn(f"{quantized.name!r} {DEQUANTIZED}", skip_file_prefixes=arguments.LIBRARIES)
    random = [node for node in ours if node.op in RANDOM]
    all_inputs = [value.name for value in constants.graph.main.inputs if value.tensor is None]

    tensors = find_tensors(constants, operators.keys())
    names = {value: name for value, name in tensors.names.items() if value in program.read}
    arrays = {name: program.known[value] for value, name in names.items()}
    types = {name: interface.parameter_type(array) for name, array in arrays.items()}
    trained = dict.fromkeys(name for value, name in names.items() if value in tensors.trained)
    all_tensors = set(tensors.names.values())
    program.known = _without(program.known, _computed_from(program, tensors.trained))
    matmul_precision = None if precision is None else lax.Precision(precision).name.lower()

    def apply(params: Mapping[str, Any], inputs: Mapping[str, Any], key: jax.Array | None = None) -> dict[str, Any]:
        """Runs the model: from a dict of its inputs to a dict of its outputs. One that samples needs a random `key`."""
        interface.check_names("params", params, trained, all_tensors)
        interface.check_names("inputs", inputs, [value.name for value in program.inputs], all_inputs)
        if random:
            interface.check_key(key, random[0], lambda: program.outputs_without(random))
        weights = {name: interface.as_parameter(name, params[name], types[name]) for name in types if name in params}
        values = {value: weights[name] for value, name in names.items() if name in weights}
        changed = _computed_from(program, values.keys() - tensors.trained)
        values |= {value: interface.as_input(value, inputs[value.name]) for value in program.inputs}
        known = collections.ChainMap(values, _without(program.known, changed))
        frame = Frame(program.evaluators, program.inputs, known, Budget(), key if random else None, changed)
        with (
            promoting(),
            jax.default_matmul_precision(matmul_precision) if matmul_precision else contextlib.nullcontext(),
        ):
            frame.evaluate(list(program.outputs.values()))
            return {name: interface.as_output(value, frame[value]) for name, value in program.outputs.items()}

    # float64 stays in NumPy where JAX would narrow it. A copy frees the weights from the file, which may be mapped.
    with jax.ensure_compile_time_eval():
        stays = np.float64 if not jax.enable_x64.value else None
        return apply, {name: (np if arrays[name].dtype.type is stays else jnp).array(arrays[name]) for name in trained}


def _computed_from(program: Program, tensors: Collection[Value]) -> frozenset[Value]:
    """These tensors, and every value whose elements depend on theirs."""
    found = set(tensors)
    for node in program.nodes if found else ():
        found.update(node.outputs * any(value in found for value in node.element_inputs()))
    return frozenset(found)


def _without(known: dict[Value, np.ndarray], values: Collection[Value]) -> dict[Value, np.ndarray]:
    return {value: array for value, array in known.items() if value not in values}
