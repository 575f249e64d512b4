"""Fourier transforms. ONNX keeps the real and imaginary parts in a last axis, of size 1 for a real signal."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.phases import LONGEST_FRAME, spectrum_for_phases
from jax_lstm._onnx.operators.registry import Namespace, Static, Tensor, ints, operator, widened


def _as_complex(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary one")
    return lax.complex(*jnp.unstack(widened(x), axis=-1)) if x.shape[-1] == 2 else widened(x)[..., 0]


def _as_parts(z: Tensor, dtype: np.dtype) -> Tensor:
    return jnp.stack([z.real, z.imag] if jnp.iscomplexobj(z) else [z], axis=-1).astype(dtype)


def _transform(x: Tensor, onesided: int, for_phases: bool) -> Tensor:
    """Along the last axis. `for_phases` is no attribute of ONNX's: the runtime sets it where phases are taken."""
    if for_phases and x.dtype == np.float32 and x.shape[-1] <= LONGEST_FRAME:
        return spectrum_for_phases(x, onesided)
    return (jnp.fft.rfft if onesided else jnp.fft.fft)(x)


@operator("DFT", since=20, on_host=False)
def _dft(
    xp: Namespace,
    x: Tensor,
    dft_length: Static = None,
    axis: Static = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    for_phases: bool = False,
) -> Tensor:
    [axis], length = ints(axis) or [-2], None if dft_length is None else dft_length.item()
    signal = jnp.moveaxis(_as_complex(x), axis % x.ndim, -1)
    if inverse:
        result = (jnp.fft.irfft if onesided else jnp.fft.ifft)(signal, length)
    else:
        missing = 0 if length is None else max(0, length - signal.shape[-1])
        signal = jnp.pad(signal[..., :length], [(0, 0)] * (signal.ndim - 1) + [(0, missing)])
        result = _transform(signal, onesided, for_phases)
    return _as_parts(jnp.moveaxis(result, -1, axis % x.ndim), x.dtype)


@operator("DFT", on_host=False, extends=_dft)
def _early_dft(xp: Namespace, x: Tensor, dft_length: Static = None, *, axis: int = 1, **attributes: Any) -> Tensor:
    return _dft(xp, x, dft_length, axis, **attributes)


@operator("STFT", on_host=False)
def _stft(
    xp: Namespace,
    x: Tensor,
    frame_step: Static,
    window: Tensor = None,
    frame_length: Static = None,
    *,
    onesided: int = 1,
    for_phases: bool = False,
) -> Tensor:
    signal = _as_complex(x) if x.ndim == 3 else widened(x)  # PyTorch leaves out the last axis.
    [step], [length] = ints(frame_step), ints(frame_length) or [x.shape[1] if window is None else len(window)]
    if length > x.shape[1]:
        raise ValueError(f"the signal is shorter than a frame of {length}")
    starts = jnp.arange(0, x.shape[1] - length + 1, step, dtype=np.int32)
    frames = jnp.asarray(signal)[:, starts[:, None] + jnp.arange(length, dtype=np.int32)]
    return _as_parts(_transform(frames if window is None else frames * window, onesided, for_phases), x.dtype)
