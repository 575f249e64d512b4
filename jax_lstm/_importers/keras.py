"""Keras's layers, of version 2 or 3. Their matrices are ours transposed, and a GRU's first two gates are swapped."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_lstm._core.activations import Activation
from jax_lstm._importers.arrays import AnyArray, as_array, as_numpy, namespace, one_direction
from jax_lstm._importers.cells import Cell, Layer, stack
from jax_lstm._importers.functions import identify
from jax_lstm._importers.notices import refuse_foreign_class, refuse_unread, warn

_PACKAGES = ("keras", "tf_keras", "tensorflow")
# These hand their input on unchanged at inference.
_IDLE = ("InputLayer", "Identity", "Dropout", "SpatialDropout1D", "GaussianDropout", "GaussianNoise")
_WEIGHTS = ("kernel", "recurrent_kernel", "bias")
# The options that change only training, by what to do about them. Each is off when it is false or None.
_OPTIONS = {
    "Inference is the same. To train alike, drop the inputs out yourself": ["dropout"],
    "Inference is the same. For training, give the module a recurrent_dropout_rate": ["recurrent_dropout"],
    "To train alike, add the penalty to your loss": [
        f"{name}_regularizer" for name in ("kernel", "recurrent", "bias", "activity")
    ],
    "To train alike, apply it after each update": [f"{name}_constraint" for name in ("kernel", "recurrent", "bias")],
}


def from_keras(layers: Any) -> Any:
    """Reads Keras's LSTM or GRU layers: their weights, activations, order of outputs and present state.

    On the JAX backend the weights may be traced, as in `stateless_call`. A warning names each option that changes
    only training, such as `dropout`.

    Args:
        layers: A built `LSTM`, `GRU`, `Bidirectional` of either, `LSTMCell`, `GRUCell` or `RNN` of such cells, or a
            list or `Sequential` of them in which each reads the one before. Dropout layers are skipped.

    Returns:
        `LSTMWeights` or `GRUWeights`.
    """
    sources = layers if isinstance(layers, list | tuple) else [layers]
    layers = layers.layers if _kind(layers) == "Sequential" else sources
    layers = [layer for layer in layers if _kind(layer) not in _IDLE]
    read = [part for layer in layers for part in _read(layer)]
    for layer in layers[:-1]:
        if not getattr(layer, "return_sequences", True):
            raise ValueError(
                f"The layers are not one stack: {layer.name!r} has return_sequences=False. Import it apart."
            )
    for source in sources:
        _refuse_the_rest(source)
    weights = stack(read)
    for layer in layers:
        _warn_about_options(layer)
    return weights


def _kind(layer: Any) -> str:
    """A subclass has another name, and may compute anything."""
    return type(layer).__name__


def _children(layer: Any) -> Sequence[Any]:
    match _kind(layer):
        case "Sequential":
            return layer.layers
        case "Bidirectional":
            return layer.forward_layer, layer.backward_layer
        case "LSTM" | "GRU" | "RNN":
            return [layer.cell]
        case "StackedRNNCells":
            return layer.cells
    return []


def _read(layer: Any) -> Iterator[Layer]:
    if _kind(layer) == "Bidirectional":
        if layer.merge_mode != "concat":
            raise ValueError(
                f"{layer.name!r} has merge_mode={layer.merge_mode!r}, and only 'concat' can be represented. Set its "
                "merge_mode to 'concat', and merge the two halves of the output yourself."
            )
        halves = [half for child in _children(layer) for half in _read(child)]
        if [half.backwards for half in halves] != [False, True]:
            raise ValueError(
                f"{layer.name!r} must hold one forward cell, then one with go_backwards=True. "
                "Import its forward_layer and its backward_layer apart."
            )
        yield Layer(repr(layer.name), [half.cells[0] for half in halves], time_major=halves[0].time_major)
    elif _kind(layer) in ("LSTM", "GRU", "RNN"):
        cells = layer.cell.cells if _kind(layer.cell) == "StackedRNNCells" else [layer.cell]
        variables = _state_variables(layer)
        count = len(variables) // len(cells)
        time_major = getattr(layer, "time_major", False)  # Keras 2's
        for index, cell in enumerate(cells):
            states = _states(variables[index * count : (index + 1) * count])
            flips = layer.go_backwards and layer.return_sequences and index == len(cells) - 1
            yield Layer(repr(layer.name), [_cell(cell, states)], layer.go_backwards, flips, time_major)
    else:
        yield Layer(repr(getattr(layer, "name", "")), [_cell(layer)])


def _state_variables(layer: Any) -> list[Any]:
    """A stateful layer's: those of each of its cells in turn."""

    def flatten(nest: Any) -> list[Any]:
        return [leaf for child in nest for leaf in flatten(child)] if isinstance(nest, list | tuple) else [nest]

    states = getattr(layer, "states", None) if getattr(layer, "stateful", False) else None
    return [variable for variable in flatten(states) if variable is not None]


def _states(variables: Sequence[Any]) -> list[np.ndarray] | None:
    """One cell's, in our order, where Keras has h first. `None` if they are traced."""
    arrays = [_array(variable) for variable in reversed(variables)]
    return [np.asarray(array) for array in arrays] if namespace(*arrays) is np else None


def _cell(cell: Any, states: Sequence[np.ndarray] | None = ()) -> Cell:
    if _kind(cell) not in ("LSTMCell", "GRUCell"):
        remedy = "Pass the model's recurrent layers alone"
        if _kind(cell) == "Masking":
            remedy += f", and call ours with mask=(x != {cell.mask_value}).any(axis=-1)"
        elif getattr(cell, "mask_zero", False):
            remedy += ", and call ours with mask=(tokens != 0)"
        raise TypeError(f"Expected Keras's LSTM, GRU, Bidirectional, LSTMCell or GRUCell, got {_kind(cell)}. {remedy}.")
    if not cell.weights:
        raise ValueError("The layer has no weights yet. Build it or load its model first.")
    arrays = [_array(getattr(cell, name)) for name in _WEIGHTS if name != "bias" or cell.use_bias]
    gate, candidate = _activation(cell, "recurrent_activation"), _activation(cell, "activation")
    if _kind(cell) == "LSTMCell":
        w, r, *biases = arrays
        return Cell(one_direction(repr(cell.name), w.T, r.T, *biases), gate, candidate, states)
    w, r, *biases = map(_reset_gate_first, arrays)
    if biases and cell.reset_after:  # A row for the input's bias, and one for the recurrent bias
        biases = list(biases[0])
    fields = {"reset_after": bool(cell.reset_after)}
    return Cell(one_direction(repr(cell.name), w.T, r.T, *biases), gate, candidate, states, fields)


def _reset_gate_first(array: AnyArray) -> AnyArray:
    xp = namespace(array)
    update, reset, candidate = xp.split(array, 3, axis=-1)
    return xp.concatenate([reset, update, candidate], axis=-1)


def _is_jax(variable: Any) -> bool:
    return isinstance(getattr(variable, "value", None), jax.Array)


def _array(variable: Any) -> AnyArray:
    return as_array("A Keras weight", variable.value if _is_jax(variable) else variable.numpy())


def _activation(cell: Any, name: str) -> Activation:
    function = getattr(cell, name)
    if _is_jax(cell.kernel):
        return identify(name, function)
    # Keras 2's functions take only the backend's own tensors, and a weight is one way to make those.
    zero = cell.kernel[0, :1] * 0
    return identify(
        name,
        function,
        lambda xs: np.concatenate([as_numpy(name, function(zero + x)) for x in xs.tolist()]),
        rounded=cell.dtype in ("bfloat16", "float16"),
    )


def _parts(layer: Any) -> list[Any]:
    """A layer and all that it wraps."""
    return [layer, *(part for child in _children(layer) for part in _parts(child))]


def _refuse_the_rest(layer: Any) -> None:
    """Raises if the layer has a class or a variable with which it may compute more than was read."""
    parts = _parts(layer)
    for part in parts:
        refuse_foreign_class(part, _PACKAGES, "give its weights to Keras's own layer, and pass that")
    read = {id(variable) for part in parts for variable in (*_cell_variables(part), *_state_variables(part))}
    refuse_unread("variables", [getattr(v, "path", v.name) for v in layer.weights if id(v) not in read])


def _cell_variables(layer: Any) -> list[Any]:
    variables = [getattr(layer, name, None) for name in _WEIGHTS if not _children(layer)]
    return [variable for variable in variables if variable is not None]


def _warn_about_options(layer: Any) -> None:
    """Names the options that change only how a layer trains or rounds."""
    parts = _parts(layer)
    notes = []
    for part in parts:
        for remedy, options in _OPTIONS.items():
            for option in options:
                if value := getattr(part, option, None):
                    notes.append(f"{option}={value if isinstance(value, int | float) else _kind(value)}. {remedy}.")
        if part.compute_dtype in ("bfloat16", "float16"):
            notes.append(f"dtype={part.dtype_policy.name}. Cast the input to {part.compute_dtype} for such an output.")
    frozen = {id(variable) for variable in layer.non_trainable_weights}
    if any(id(variable) in frozen for part in parts for variable in _cell_variables(part)):
        notes.append("trainable=False. To train alike, keep these weights from the optimizer.")
    if notes:
        warn("\n  ".join([f"These options of {layer.name!r} are not imported:", *dict.fromkeys(notes)]))
