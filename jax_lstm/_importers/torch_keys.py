"""Which keys of a model's state dict belong to one recurrent layer."""

import re
from collections.abc import Mapping
from typing import Any

from jax_lstm._importers.notices import refuse_unread, warn

# How a parameter's key begins, also where pruning or a parametrization has renamed it.
PARAMETER = re.compile(r"(parametrizations\.)?(weight|bias)_(ih|hh|hr)")
# Its group is a layer's prefix. A weight-dropout wrapper's `_raw` key marks no layer.
_FIRST_PARAMETER = re.compile(r"(.*?)(?:parametrizations\.)?(?:weight|bias)_ih(?:_l0)?(?:_orig|_v|\.original\d*)?")


def layer_entries(state_dict: Mapping[Any, Any], prefix: str) -> tuple[str, dict[str, Any]]:
    """The layer's whole prefix, and the entries under it by the rest of their keys."""
    entries = {str(key): value for key, value in state_dict.items() if value is not None}
    layers = list(dict.fromkeys(match[1] for key in entries if (match := _FIRST_PARAMETER.fullmatch(key))))
    if prefix and prefix not in layers:
        prefix = f"{prefix.removesuffix('.')}."
    own = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
    if not any(PARAMETER.match(key) and not key.endswith("_raw") for key in own):
        remedy = f"Pass one of these as prefix: {layers}" if layers else f"The first keys are {list(entries)[:5]}"
        raise ValueError(f"The state dict has no {prefix}weight_ih_l0 or {prefix}weight_ih. {remedy}.")

    # A wrapper keeps a trained matrix beside or inside its layer, whose own is what the last step made of it.
    raw, outside = [], []
    for key in filter(PARAMETER.search, entries):
        name, owners = key.rpartition(".")[2], _owners(key, layers)
        if owners == [prefix] and PARAMETER.match(name) and name.endswith("_raw"):
            own.pop(key.removeprefix(prefix), None)
            own[name.removesuffix("_raw")] = entries[key]
            raw.append(key)
        elif prefix in owners and not key.startswith(prefix):
            outside.append(key)
    refuse_unread("keys", outside)
    if raw:
        warn(
            f"The keys {raw} are read in place of those without _raw, where a weight-dropout wrapper leaves its "
            "last dropped copies. The weight dropout itself is not imported."
        )
    return prefix, own


def _owners(key: str, layers: list[str]) -> list[str]:
    """The layers that a key may belong to: the one that it is a key of, or else the nearest ones."""
    if own := [layer for layer in layers if key.startswith(layer) and PARAMETER.match(key.removeprefix(layer))]:
        return own
    modules = key.split(".")[:-1]
    parents = ("".join(f"{module}." for module in modules[:depth]) for depth in range(len(modules), -1, -1))
    return next(filter(None, ([layer for layer in layers if layer.startswith(parent)] for parent in parents)), [])
