"""PyTorch's state dicts, in and out. Their gate order and layout are ours."""

import itertools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_lstm._config import LSTMConfig
from jax_lstm._importers.arrays import Arrays, as_numpy, as_weights, join_directions
from jax_lstm._weights import LSTMWeights, check_weights

_PARAMETER = re.compile(r"(weight|bias)_(ih|hh|hr)")
_FIRST_WEIGHT = re.compile(r"(.*?)weight_ih(_l0)?")
_DIRECTIONS = ("", "_reverse")


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> LSTMWeights:
    """Reads the weights of a `torch.nn.LSTM` or a `torch.nn.LSTMCell`.

    Args:
        state_dict: Of the layer, or of a model that holds it. Its values are tensors or NumPy arrays.
        prefix: The layer's place in the model, such as `"encoder.lstm"`. The last dot is optional.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, got {type(state_dict).__name__}. Pass module.state_dict().")
    found = [match[1] for key in state_dict if (match := _FIRST_WEIGHT.fullmatch(str(key)))]
    prefix = prefix if prefix in found else _dotted(prefix)
    own = {key.removeprefix(prefix): value for key, value in state_dict.items() if str(key).startswith(prefix)}
    unread = {key: value for key, value in own.items() if _PARAMETER.match(str(key))}
    if not unread:
        remedy = f"Pass one of these as prefix: {found}" if found else f"The first keys are {list(state_dict)[:5]}"
        raise ValueError(f"The state dict has no {prefix}weight_ih_l0 or {prefix}weight_ih. {remedy}.")
    if any(key.startswith("weight_hr") for key in unread):
        raise ValueError("An LSTM with proj_size cannot be represented. Keep it in PyTorch, or train it without one.")

    def take(key: str) -> np.ndarray:
        if key not in unread:
            raise ValueError(
                f"The state dict lacks {prefix}{key}. If pruning or weight normalization renamed it, "
                "remove that from the module before taking its state dict."
            )
        return as_numpy(prefix + key, unread.pop(key))

    biased = any(key.startswith("bias") for key in unread)

    def direction(suffix: str) -> Arrays:
        w, r = take(f"weight_ih{suffix}"), take(f"weight_hh{suffix}")
        if w.ndim != 2 or r.ndim != 2 or len(r) != 4 * r.shape[1]:
            raise ValueError(
                f"{prefix}weight_ih{suffix} and weight_hh{suffix} must be matrices of 4 * hidden rows, got {w.shape} "
                f"and {r.shape}. A GRU has 3 * hidden rows and an RNN has hidden: only LSTMs load."
            )
        return w, r, take(f"bias_ih{suffix}") + take(f"bias_hh{suffix}") if biased else np.zeros(len(r), r.dtype)

    numbered = (f"_l{index}" for index in itertools.count())
    suffixes = list(itertools.takewhile(lambda suffix: any(suffix in key for key in unread), numbered)) or [""]
    directions = _DIRECTIONS if any("_reverse" in key for key in unread) else _DIRECTIONS[:1]
    layers = [join_directions([direction(suffix + d) for d in directions]) for suffix in suffixes]
    if unread:
        raise ValueError(f"The keys {list(unread)} belong to no plain LSTM. Remove them if they change nothing.")
    config = LSTMConfig(
        input_size=layers[0].w.shape[-1],
        hidden_size=layers[0].r.shape[-1],
        num_layers=len(layers),
        direction="bidirectional" if len(directions) == 2 else "forward",
    )
    return as_weights(layers, config)


def to_torch(weights: LSTMWeights, prefix: str = "") -> dict[str, Any]:
    """Returns the state dict of the `torch.nn.LSTM` that computes the same. It needs PyTorch.

    The values are CPU tensors. `bias_ih` holds the whole bias and `bias_hh` is zero.
    """
    import torch

    check_weights(weights)
    config = weights.config
    lacking = [name for name in ("peepholes", "activations", "clip", "input_forget") if getattr(config, name)]
    lacking += ["direction='reverse'"] * (config.direction == "reverse")
    if lacking:
        raise ValueError(f"torch.nn.LSTM has no {' or '.join(lacking)}. Save these weights as a Flax checkpoint.")
    if config.initial_carry is not None:
        warnings.warn(
            "A state dict has no initial state: pass config.initial_carry to PyTorch as (h, c).", stacklevel=2
        )
    state_dict: dict[str, Any] = {}
    for index, layer in enumerate(weights.layers):
        w, r, b = (as_numpy("A weight", array) for array in (layer.w, layer.r, layer.b))
        for d, suffix in enumerate(_DIRECTIONS[: config.directions]):
            arrays = {"weight_ih": w[d], "weight_hh": r[d], "bias_ih": b[d], "bias_hh": np.zeros_like(b[d])}
            state_dict |= {f"{_dotted(prefix)}{name}_l{index}{suffix}": torch.tensor(a) for name, a in arrays.items()}
    return state_dict


def _dotted(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}." if prefix else ""
