"""Fourier transforms. ONNX keeps the real and imaginary parts in a last axis, of size 1 for a real signal."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.registry import Namespace, Static, Tensor, ints, operator, widened


def _as_complex(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary one")
    return lax.complex(*jnp.unstack(widened(x), axis=-1)) if x.shape[-1] == 2 else widened(x)[..., 0]


def _as_parts(z: Tensor, dtype: np.dtype) -> Tensor:
    return jnp.stack([z.real, z.imag] if jnp.iscomplexobj(z) else [z], axis=-1).astype(dtype)


@operator("DFT", since=20, on_host=False)
def _dft(
    xp: Namespace, x: Tensor, dft_length: Static = None, axis: Static = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    [axis], length = ints(axis) or [-2], None if dft_length is None else dft_length.item()
    transform = [[jnp.fft.fft, jnp.fft.rfft], [jnp.fft.ifft, jnp.fft.irfft]][bool(inverse)][bool(onesided)]
    return _as_parts(transform(_as_complex(x), length, axis % x.ndim), x.dtype)


@operator("DFT", on_host=False)
def _early_dft(
    xp: Namespace, x: Tensor, dft_length: Static = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return _dft(xp, x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", on_host=False)
def _stft(
    xp: Namespace,
    x: Tensor,
    frame_step: Static,
    window: Tensor = None,
    frame_length: Static = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = _as_complex(x) if x.ndim == 3 else widened(x)  # PyTorch leaves out the last axis.
    [step], [length] = ints(frame_step), ints(frame_length) or [x.shape[1] if window is None else len(window)]
    if length > x.shape[1]:
        raise ValueError(f"the signal is shorter than a frame of {length}")
    starts = jnp.arange(0, x.shape[1] - length + 1, step, dtype=np.int32)
    frames = jnp.asarray(signal)[:, starts[:, None] + jnp.arange(length, dtype=np.int32)]
    spectrum = (jnp.fft.rfft if onesided else jnp.fft.fft)(frames if window is None else frames * window)
    return _as_parts(spectrum, x.dtype)
