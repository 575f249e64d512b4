"""Warnings about what an importer was given and did not import."""

import os
import warnings
from pathlib import Path
from typing import Any

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def warn(message: str) -> None:
    """Warns at the line that called into this package."""
    warnings.warn(message, skip_file_prefixes=(_PACKAGE,), stacklevel=2)


def warn_unread(what: str, names: list[str]) -> None:
    """Names the keys or variables that no weight came from, if there are any."""
    if names:
        warn(
            f"The {what} {names} are not imported. If the layer computes with them, ours gives another result. "
            "If it does not, leave them out."
        )


def warn_if_namesake(layer: Any, packages: tuple[str, ...]) -> None:
    """Layers are told by their class's name, which a class from elsewhere may have too."""
    cls = type(layer)
    if cls.__module__.partition(".")[0] not in packages:
        warn(
            f"{cls.__module__}.{cls.__qualname__} is read as {packages[0]}'s own {cls.__name__}. "
            "Whatever it computes differently is not imported."
        )
