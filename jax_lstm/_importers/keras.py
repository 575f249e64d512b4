"""Keras's layers, of version 2 or 3. Their gate order is ours, and their matrices are transposed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jax_lstm._activations import Activation
from jax_lstm._importers.arrays import as_numpy
from jax_lstm._importers.cells import Cell, Layer, identify, stack
from jax_lstm._weights import LSTMWeights

# These hand their input on unchanged at inference.
_IDLE = ("InputLayer", "Identity", "Dropout", "SpatialDropout1D", "GaussianDropout", "GaussianNoise")


def from_keras(layers: Any) -> LSTMWeights:
    """Reads the weights and activations of Keras's LSTM layers.

    Args:
        layers: A built `LSTM`, `Bidirectional(LSTM)`, `LSTMCell` or `RNN` of such cells, or a list or
            `Sequential` of them in which each reads the one before. Dropout layers are skipped.
    """
    layers = layers.layers if _kind(layers) == "Sequential" else layers
    layers = [
        layer for layer in (layers if isinstance(layers, list | tuple) else [layers]) if _kind(layer) not in _IDLE
    ]
    read = [part for layer in layers for part in _read(layer)]
    for layer in layers[:-1]:
        if not getattr(layer, "return_sequences", True):
            raise ValueError(
                f"The layers are not one stack: {layer.name!r} has return_sequences=False. Import it apart."
            )
    if len({getattr(layer, "time_major", False) for layer in layers}) > 1:
        raise ValueError("The layers are not one stack: they differ in time_major. Import each apart.")
    return stack(read)


def _kind(layer: Any) -> str:
    """A subclass has another name, and may compute anything."""
    return type(layer).__name__


def _read(layer: Any) -> Iterator[Layer]:
    if _kind(layer) == "Bidirectional":
        if layer.merge_mode != "concat":
            raise ValueError(
                f"{layer.name!r} has merge_mode={layer.merge_mode!r}, and only 'concat' can be represented. Set its "
                "merge_mode to 'concat', and merge the two halves of the output yourself."
            )
        halves = [*_read(layer.forward_layer), *_read(layer.backward_layer)]
        if [half.backwards for half in halves] != [False, True]:
            raise ValueError(
                f"{layer.name!r} must hold one forward cell, then one with go_backwards=True. "
                "Import its forward_layer and its backward_layer apart."
            )
        yield Layer(repr(layer.name), [half.cells[0] for half in halves])
    elif _kind(layer) in ("LSTM", "RNN"):
        cells = layer.cell.cells if _kind(layer.cell) == "StackedRNNCells" else [layer.cell]
        for index, cell in enumerate(cells):
            flips = layer.go_backwards and layer.return_sequences and index == len(cells) - 1
            yield Layer(repr(layer.name), [_cell(cell)], layer.go_backwards, flips)
    else:
        yield Layer(repr(getattr(layer, "name", "")), [_cell(layer)])


def _cell(cell: Any) -> Cell:
    if _kind(cell) != "LSTMCell":
        remedy = "Pass seq_lengths in its place" if _kind(cell) == "Masking" else "Pass the model's LSTM layers alone"
        raise TypeError(f"Expected Keras's LSTM, Bidirectional or LSTMCell, got {_kind(cell)}. {remedy}.")
    if not (arrays := [as_numpy("A Keras weight", array) for array in cell.get_weights()]):
        raise ValueError("The layer has no weights yet. Build it or load its model first.")
    w, r = arrays[0].T, arrays[1].T

    def activation(name: str) -> Activation:
        function = getattr(cell, name)
        # Keras 2's functions take only the backend's own tensors, and a weight is one way to make those.
        zero = cell.kernel[0, :1] * 0
        return identify(
            name, function, lambda xs: np.concatenate([as_numpy(name, function(zero + x)) for x in xs.tolist()])
        )

    inner = activation("activation")
    return Cell(
        (w, r, arrays[2] if cell.use_bias else np.zeros(len(r), r.dtype)),
        (activation("recurrent_activation"), inner, inner),
    )
