"""PyTorch's state dicts, in and out. Their gate order and layout are ours."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_lstm._core.weights import Weights, check_weights
from jax_lstm._importers.arrays import (
    AnyArray,
    as_array,
    as_numpy,
    as_weights,
    config_of,
    join_directions,
    one_direction,
)
from jax_lstm._importers.notices import warn, warn_unread
from jax_lstm._importers.torch_keys import PARAMETER, layer_entries

_DIRECTIONS = ("", "_reverse")
_UNDO = (
    "If pruning, weight normalization or another parametrization renamed a parameter, undo that before taking the "
    "state dict, with torch.nn.utils's prune.remove, remove_weight_norm, remove_spectral_norm or "
    "parametrize.remove_parametrizations"
)


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Any:
    """Reads the weights of a `torch.nn.LSTM`, `GRU`, `LSTMCell` or `GRUCell`. A warning names any other key.

    Args:
        state_dict: Of the layer, or of a model that holds it. Its values are tensors, NumPy arrays or JAX
            arrays, which may be traced.
        prefix: The layer's place in the model, such as `"encoder.lstm"`. The last dot is optional.

    Returns:
        `LSTMWeights` or `GRUWeights`.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, got {type(state_dict).__name__}. Pass module.state_dict().")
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
        fits = np.shape(unread.get(f"bias{suffix}", ())) == r.shape[:1]
        arrays = one_direction(name, w, r, take(f"bias{suffix}") if fits else None, proj=proj)
        if "b_hn" in arrays and f"bias_n{suffix}" in unread:
            arrays["b_hn"] = take(f"bias_n{suffix}")
        return arrays

    numbered = (f"_l{index}" for index in itertools.count())
    suffixes = list(itertools.takewhile(lambda suffix: any(suffix in name for name in names), numbered)) or [""]
    directions = _DIRECTIONS if any("_reverse" in name for name in names) else _DIRECTIONS[:1]
    layers = [join_directions([direction(suffix + d) for d in directions]) for suffix in suffixes]
    if altered := [prefix + name for name in names if name in unread]:
        raise ValueError(
            f"The keys {altered} belong to no plain LSTM or GRU. Remove them if they change nothing. {_UNDO}."
        )
    warn_unread("keys", [prefix + key for key in unread])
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
    lacking = [name for name in ("peepholes", "activations", "clip", "input_forget") if getattr(config, name, None)]
    lacking += ["direction='reverse'"] * (config.direction == "reverse")
    lacking += ["reset_after=False"] * (not getattr(config, "reset_after", True))
    lacking += ["proj_size >= hidden_size"] * ((getattr(config, "proj_size", None) or 0) >= config.hidden_size)
    if lacking:
        raise ValueError(
            f"torch.nn.{config.cell.upper()} has no {' or '.join(lacking)}. Save these weights as a Flax checkpoint."
        )
    if config.initial_carry is not None:
        order = ", ".join(reversed(config.state_names))
        warn(f"A state dict has no initial state: pass config.initial_carry to PyTorch as ({order}).")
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
