"""Resizing, by the nearest element or linearly. Positions are computed in float32, as onnxruntime's are."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.operators.registry import Namespace, Static, Tensor, along, ints, operator, widened

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(size: int, resized: int, scale: np.float32, transformation: str) -> np.ndarray:
    """Where in the input each output lies."""
    index = np.arange(resized, dtype=np.float32)
    if transformation == "asymmetric":
        return index / scale
    if transformation == "align_corners" or (transformation == "pytorch_half_pixel" and resized == 1):
        return index * (size - 1) / max(1, resized - 1)
    return (index + 0.5) / scale - (0 if transformation == "tf_half_pixel_for_nn" else 0.5)


def _resize_axis(x: Tensor, axis: int, positions: np.ndarray, mode: str, rounding: str) -> Tensor:
    def take(index: np.ndarray) -> Tensor:
        return jnp.take(x, np.clip(index, 0, x.shape[axis] - 1).astype(np.int32), axis, mode="clip")

    if mode == "nearest":
        return take(_ROUNDINGS[rounding](positions))
    positions = np.clip(positions, 0, x.shape[axis] - 1)
    below = np.floor(positions)
    share = along(positions - below, axis, x.ndim)
    return widened(take(below)) * (1 - share) + widened(take(below + 1)) * share


def _disputed(coordinate_transformation_mode: str = "", scales: Static = None, **_: object) -> str | None:
    """Where the scaled size is a fraction, the specification aligns its corner, and onnxruntime the rounded one's."""
    if coordinate_transformation_mode == "align_corners" and scales is not None and (scales is ... or any(scales % 1)):
        return "align_corners and scales that may be fractions"
    return None


@operator("Resize", since=11, on_host=False, refusal=_disputed)
def _resize(
    xp: Namespace,
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    antialias: Literal[0] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Literal[
        "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
    ] = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", None] = "round_prefer_floor",
) -> Tensor:
    targets = {}
    for axis, given in zip(axes or range(x.ndim), ints(sizes) or np.asarray(scales, np.float32).tolist(), strict=True):
        size = np.float32(x.shape[axis])
        targets[axis] = (given, given / size) if ints(sizes) else (int(size * given), np.float32(given))
    if all(resized == x.shape[axis] for axis, (resized, _) in targets.items()):
        return x  # As in onnxruntime, whatever the scales are.
    y = x
    for axis, (resized, scale) in targets.items():
        if scale != 1:
            positions = _positions(x.shape[axis], resized, scale, coordinate_transformation_mode)
            rounding = nearest_mode or ("ceil" if scale < 1 else "floor")
            y = _resize_axis(y, axis, positions, mode, rounding)
    return y.astype(x.dtype)


@operator("Resize", "Upsample", on_host=False)
def _early_resize(
    xp: Namespace, x: Tensor, scales: Static, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    """It rounds positions down where it enlarges, and up where it shrinks."""
    return _resize(xp, x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=None)
