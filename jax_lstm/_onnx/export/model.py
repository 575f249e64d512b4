"""A whole model with new values for its float tensors."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx_ir as ir

from jax_lstm._onnx.export.files import Copy
from jax_lstm._onnx.graph.constants import Constants
from jax_lstm._onnx.listing import OnnxSource
from jax_lstm._onnx.runtime.parameters import find_tensors


def save(source: OnnxSource, params: Mapping[str, Any], destination: str | os.PathLike[str]) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of arrays, as from load_onnx_model, got a {type(params).__name__}.")
    if not isinstance(destination, str | os.PathLike):
        raise TypeError(f"destination must be a path, got a {type(destination).__name__}.")
    path = Path(destination)
    if path.is_dir():
        raise IsADirectoryError(f"The destination {path} is a folder. Give the new file's own name.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The destination's folder, {path.parent}, does not exist. Make it first.")

    copy = Copy.of(source)
    constants = Constants(copy.proto)
    tensors: dict[str, Any] = {name: value.tensor for value, name in find_tensors(constants).names.items()}
    if unknown := [name for name in params if name not in tensors]:
        near = "".join(f", only {name!r}" for name in difflib.get_close_matches(str(unknown[0]), tensors, n=1))
        raise ValueError(
            f"The source has no float tensor named {unknown[0]!r}{near}: {len(unknown)} of params' {len(params)} keys "
            "are unknown. Pass the file that load_onnx_model read, and the flat dict that apply takes."
        )
    for name, given in params.items():
        stored = constants.stored(tensors[name])
        array = _as_stored(name, given, stored)
        if array.tobytes() != stored.tobytes():
            _overwrite(tensors[name].raw, array)
    copy.write(path)


def _as_stored(name: str, given: Any, stored: np.ndarray) -> np.ndarray:
    """A parameter in the type of the file's tensor."""
    if isinstance(given, jax.core.Tracer):
        raise TypeError("save_onnx_model needs the parameters' values. Call it outside jit, grad and vmap.")
    array = np.asarray(given)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"params[{name!r}] must be an array of floats, got a {type(given).__name__} of {array.dtype}.")
    if array.shape != stored.shape:
        raise ValueError(f"params[{name!r}] must have the shape {stored.shape}, got {array.shape}.")
    with np.errstate(over="ignore"):
        rounded = array.astype(stored.dtype)
    if (lost := array[np.isfinite(array) & ~np.isfinite(rounded)]).size:
        raise ValueError(
            f"params[{name!r}] holds {lost[0]}, which is outside the range of the file's {stored.dtype}. "
            "Clip it, or fine-tune a file of a wider type."
        )
    return rounded


def _overwrite(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    tensor.ClearField(onnx.helper.tensor_dtype_to_field(tensor.data_type))
    tensor.raw_data = ir.Tensor(array).tobytes()
