"""What Keras and Flax have in common: layers made of cells, which must add up to one stack."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_lstm._core.activations import Activation
from jax_lstm._core.config import Config
from jax_lstm._core.weights import LayerWeights
from jax_lstm._importers.arrays import AnyArray, as_weights, config_of, join_directions
from jax_lstm._importers.notices import warn


@dataclasses.dataclass(frozen=True)
class Cell:
    """What `one_direction` returns, the cell's functions if they are not the standard ones, and more config fields."""

    arrays: dict[str, AnyArray]
    activations: tuple[Activation, ...] | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One cell, or a forward and a backward one. `flips`: its output comes last step first."""

    name: str
    cells: Sequence[Cell]
    backwards: bool = False
    flips: bool = False


def stack(layers: Sequence[Layer]) -> Any:
    """The weights of layers that each read the one before, if they are one stack."""
    if not layers:
        raise ValueError("Expected at least one LSTM or GRU layer, got none.")
    weights = [join_directions([cell.arrays for cell in layer.cells]) for layer in layers]
    configs = []
    flipped = False
    for layer, arrays in zip(layers, weights, strict=True):
        configs.append(_config(layer, arrays, flipped))
        flipped ^= layer.flips
    first = configs[0]
    above = _description(first) | {"input_size": first.output_size}
    for layer, config in zip(layers[1:], configs[1:], strict=True):
        for field, value in _description(config).items():
            if value != above[field]:
                raise ValueError(
                    f"The layers are not one stack: {layer.name} has {field}={value!r}, where the "
                    f"layers before it need {above[field]!r}. Import it apart, and chain the results."
                )
    if flipped:
        warn(
            "The original layer returns its outputs last step first. Ours are aligned with the input's time: "
            "flip them to get the same array."
        )
    return as_weights(weights, dataclasses.replace(first, num_layers=len(layers)))


def _config(layer: Layer, arrays: LayerWeights, flipped: bool) -> Config:
    """The config of this layer alone. `flipped`: its input comes last step first."""
    fields = [cell.fields for cell in layer.cells]
    if fields[0] != fields[-1]:
        raise ValueError(f"The two directions of {layer.name} must be the same cell, got {fields}. Import each alone.")
    direction = "bidirectional" if len(layer.cells) == 2 else "reverse" if layer.backwards != flipped else "forward"
    activations = [cell.activations for cell in layer.cells if cell.activations] or None
    return config_of(arrays, direction=direction, activations=activations, **fields[0])


def _description(config: Config) -> dict[str, Any]:
    """The cell and the config's fields, with `input_size` last: it often differs because another one does."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    input_size = fields.pop("input_size")
    return {"cell": config.cell, **fields, "input_size": input_size}
