"""What an importer says about the parts of its source that it does not import."""

import os
import warnings
from pathlib import Path
from typing import Any

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def warn(message: str) -> None:
    """For what cannot change a result. Points at the line that called into this package."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE,), stacklevel=2)


def refuse_unread(what: str, names: list[str]) -> None:
    """Raises if there are keys or variables that no weight came from."""
    if names:
        raise ValueError(
            f"The {what} {names} belong to no plain LSTM or GRU, and the layer may compute with them. "
            "If it does not, leave them out. If it does, keep the layer in its own library."
        )


def refuse_foreign_class(layer: Any, packages: tuple[str, ...], remedy: str) -> None:
    """Layers are told by their class's name, which a subclass or another library's class may have too."""
    cls = type(layer)
    if not f"{cls.__module__}.".startswith(tuple(f"{package}." for package in packages)):
        raise TypeError(
            f"{cls.__module__}.{cls.__qualname__} is not {packages[0]}'s own class, and may compute something else. "
            f"If it computes the same, {remedy}."
        )
