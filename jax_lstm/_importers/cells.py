"""What Keras and Flax have in common: layers made of cells, which must add up to one stack."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jax_lstm._core.activations import Activation
from jax_lstm._core.config import Config
from jax_lstm._core.weights import LayerWeights
from jax_lstm._importers.arrays import AnyArray, as_weights, config_of, join_directions


@dataclasses.dataclass(frozen=True)
class Cell:
    """One direction of one layer.

    Attributes:
        arrays: What `one_direction` returns.
        gate: The function of the gates.
        activation: The function of the candidate and, where the cell has one, of the output.
        states: The initial states, in our carry's order. Empty for zeros, and `None` if a config cannot hold them.
        fields: More fields of the config.
    """

    arrays: dict[str, AnyArray]
    gate: Activation
    activation: Activation
    states: Sequence[Float[np.ndarray, "rows hidden"]] | None = ()
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One cell, or a forward and a backward one. `flips`: its output comes last step first."""

    name: str
    cells: Sequence[Cell]
    backwards: bool = False
    flips: bool = False
    time_major: bool = False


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
    cells = [cell for layer in layers for cell in layer.cells]
    config = dataclasses.replace(
        first,
        num_layers=len(layers),
        keep_order=not flipped,
        initial_carry=_initial_carry(first, cells),
        required_inputs=("initial_carry",) * any(cell.states is None for cell in cells),
    )
    return as_weights(weights, config)


def _initial_carry(config: Config, cells: Sequence[Cell]) -> Any:
    zeros = [np.zeros((1, size)) for size in config.state_sizes]
    states = [cell.states or zeros for cell in cells]
    if len(batches := {len(state) for each in states for state in each} - {1}) > 1:
        raise ValueError(
            f"The layers are not one stack: they have states for the batches {batches}. Import each apart."
        )
    return config.to_carry([np.stack(np.broadcast_arrays(*column)) for column in zip(*states, strict=True)])


def _config(layer: Layer, arrays: LayerWeights, flipped: bool) -> Config:
    """The config of this layer alone. `flipped`: its input comes last step first."""
    fields = [cell.fields for cell in layer.cells]
    if fields[0] != fields[-1]:
        raise ValueError(f"The two directions of {layer.name} must be the same cell, got {fields}. Import each alone.")
    direction = "bidirectional" if len(layer.cells) == 2 else "reverse" if layer.backwards != flipped else "forward"
    config = config_of(arrays, direction=direction, time_major=layer.time_major, **fields[0])
    others = len(config.standard_activations) - 1
    activations: Any = [[cell.gate, *[cell.activation] * others] for cell in layer.cells]
    return dataclasses.replace(config, activations=activations)


def _description(config: Config) -> dict[str, Any]:
    """The cell and the config's fields, with `input_size` last: it often differs because another one does."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    input_size = fields.pop("input_size")
    return {"cell": config.cell, **fields, "input_size": input_size}
