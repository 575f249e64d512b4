"""PyTorch's layers, in as modules or state dicts and out as state dicts. Their gate order and layout are ours."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_lstm._core.weights import Weights, check_weights, make_weights
from jax_lstm._importers.arrays import (
    AnyArray,
    as_array,
    as_numpy,
    as_weights,
    config_of,
    join_directions,
    one_direction,
)
from jax_lstm._importers.notices import refuse_foreign_class, refuse_unread, warn
from jax_lstm._importers.torch_keys import PARAMETER, layer_entries

_DIRECTIONS = ("", "_reverse")
# The fields of a config that PyTorch's layers have too, or that belong to their call.
_TORCH_FIELDS = ("input_size", "hidden_size", "num_layers", "direction", "proj_size")
_CALL_FIELDS = ("time_major", "keep_order", "required_inputs", "initial_carry")
_AS_STATE_DICT = "pass its state_dict(), and time_major=True to each call unless it is batch_first"
_UNDO = (
    "If pruning, weight normalization or another parametrization renamed a parameter, undo that before taking the "
    "state dict, with torch.nn.utils's prune.remove, remove_weight_norm, remove_spectral_norm or "
    "parametrize.remove_parametrizations"
)


def from_torch(state_dict: Any, prefix: str = "") -> Any:
    """Reads a `torch.nn.LSTM`, `GRU`, `LSTMCell` or `GRUCell`.

    Args:
        state_dict: The layer or a model that holds it, as a module or as a state dict. A module passes its
            `batch_first` on. A state dict is run batch first, and its values are tensors, NumPy arrays or JAX arrays,
            which may be traced.
        prefix: The layer's place in the model, such as `"encoder.lstm"`. The last dot is optional.

    Returns:
        `LSTMWeights` or `GRUWeights`.
    """
    if isinstance(state_dict, Mapping):
        return _from_state_dict(state_dict, prefix)
    if not hasattr(model := state_dict, "named_modules"):
        raise TypeError(f"Expected a torch.nn.Module or a state dict, got {type(model).__name__}.")
    weights = _from_state_dict(model.state_dict(), prefix)
    layer = dict(model.named_modules(remove_duplicate=False)).get(prefix.removesuffix("."), model)
    _check_module(layer)
    time_major = not getattr(layer, "batch_first", True)  # A cell has no layout.
    return make_weights(weights.layers, dataclasses.replace(weights.config, time_major=time_major))


def _check_module(layer: Any) -> None:
    """Raises if a module may compute more than its parameters say."""
    refuse_foreign_class(layer, ("torch.nn.modules",), _AS_STATE_DICT)
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        raise ValueError(
            f"The {type(layer).__name__} has a forward hook or a replaced forward, and may compute something else. "
            f"If it computes the same, {_AS_STATE_DICT}."
        )
    if getattr(layer, "dropout", 0) and layer.num_layers > 1:
        warn(
            f"dropout={layer.dropout} is not imported. Inference is the same. "
            f"To train alike, give our module dropout_rate={layer.dropout}."
        )


def _from_state_dict(state_dict: Mapping[str, Any], prefix: str) -> Weights:
    prefix, unread = layer_entries(state_dict, prefix)
    names = [key for key in unread if PARAMETER.match(key)]

    def take(key: str) -> AnyArray:
        if key not in unread:
            instead = [prefix + other for other in unread if key in other]
            raise ValueError(f"The state dict lacks {prefix}{key}{f', but has {instead}' * bool(instead)}. {_UNDO}.")
        return as_array(prefix + key, unread.pop(key))

    def direction(suffix: str) -> dict[str, AnyArray]:
        w, r = take(f"weight_ih{suffix}"), take(f"weight_hh{suffix}")
        proj = take(f"weight_hr{suffix}") if any("weight_hr" in name for name in names) else None
        name = f"{prefix}weight_ih{suffix} and weight_hh{suffix}"
        if any("bias_" in name for name in names):
            return one_direction(name, w, r, take(f"bias_ih{suffix}"), take(f"bias_hh{suffix}"), proj)
        # Cells with one bias, such as Equinox's, which keeps a GRU's b_hn as bias_n.
        arrays = one_direction(name, w, r, take(f"bias{suffix}") if has_one_bias else None, proj=proj)
        if has_one_bias and "b_hn" in arrays:
            arrays["b_hn"] = take(f"bias_n{suffix}")
        return arrays

    numbered = (f"_l{index}" for index in itertools.count())
    suffixes = list(itertools.takewhile(lambda suffix: any(suffix in name for name in names), numbered)) or [""]
    directions = _DIRECTIONS if any("_reverse" in name for name in names) else _DIRECTIONS[:1]
    has_one_bias = any(f"bias{suffix}{d}" in unread for suffix in suffixes for d in directions)
    layers = [join_directions([direction(suffix + d) for d in directions]) for suffix in suffixes]
    if altered := [prefix + name for name in names if name in unread]:
        raise ValueError(
            f"The keys {altered} belong to no plain LSTM or GRU. Remove them if they change nothing. {_UNDO}."
        )
    refuse_unread("keys", [prefix + key for key in unread])
    bidirectional = len(directions) == 2
    return as_weights(
        layers, config_of(layers[0], num_layers=len(layers), direction="bidirectional" if bidirectional else "forward")
    )


def to_torch(weights: Weights, prefix: str = "") -> dict[str, Any]:
    """Returns the state dict of the `torch.nn.LSTM` or `torch.nn.GRU` that computes the same. It needs PyTorch.

    The values are CPU tensors. `bias_ih` holds the summed bias, and `bias_hh` is zero but for a GRU's `b_hn`.
    """
    import torch

    check_weights(weights)
    config = weights.config
    others = [field for field in dataclasses.fields(config) if field.name not in (*_TORCH_FIELDS, *_CALL_FIELDS)]
    lacking = [f"{field.name}={value}" for field in others if (value := getattr(config, field.name)) != field.default]
    lacking += ["direction='reverse'"] * (config.direction == "reverse")
    lacking += ["proj_size >= hidden_size"] * ((getattr(config, "proj_size", None) or 0) >= config.hidden_size)
    if lacking:
        raise ValueError(
            f"torch.nn.{config.cell.upper()} has no {' or '.join(lacking)}. Save these weights as a Flax checkpoint."
        )
    if config.initial_carry is not None:
        order = ", ".join(reversed(config.state_names))
        raise ValueError(
            "A state dict has no initial state, and these weights' config has one. Convert them with the config "
            f"dataclasses.replace(config, initial_carry=None), and pass the state to PyTorch's call as ({order})."
        )
    state_dict: dict[str, Any] = {}
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    for index, layer in enumerate(weights.layers):
        ours = {name: as_numpy("A weight", array) for name, array in vars(layer).items() if array is not None}
        theirs = {"weight_ih": ours["w"], "weight_hh": ours["r"], "bias_ih": ours["b"]}
        theirs["bias_hh"] = np.zeros_like(ours["b"])
        if "b_hn" in ours:
            theirs["bias_hh"][:, -config.hidden_size :] = ours["b_hn"]
        if "proj" in ours:
            theirs["weight_hr"] = ours["proj"]
        for d, suffix in enumerate(_DIRECTIONS[: config.directions]):
            state_dict |= {f"{prefix}{name}_l{index}{suffix}": torch.tensor(a[d]) for name, a in theirs.items()}
    return state_dict
