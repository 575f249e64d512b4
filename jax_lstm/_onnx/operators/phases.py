"""A spectrum with onnxruntime's errors in it, for a model that takes its phases.

Vocoders such as Kokoro's compute `atan(imag / real)` of every bin, also of those that are zero in exact
arithmetic. onnxruntime's tables of sines are rounded to float32, which leaves about 1e-7 of the frame there. An exact
transform gives NaN instead, and one with other errors another sound. The errors of the tables are linear in the frame,
so they fit in the matrix of a product.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from jax_lstm._onnx.operators.rounding import rounded_once

# The matrix of this many samples takes 16 MB.
LONGEST_FRAME = 1024


def spectrum_for_phases(frames: Float[Array, "*batch length"], onesided: int) -> Complex[Array, "*batch bins"]:
    parts = rounded_once(_parts, frames)[..., : frames.shape[-1] // 2 + 1 if onesided else None, :]
    return lax.complex(*jnp.unstack(parts, axis=-1))


def _parts(frames: Float[Array, "*batch length"]) -> Float[Array, "*batch length 2"]:
    matrix = _matrix(frames.shape[-1])
    parts = np.stack([matrix.real, matrix.imag], axis=-1).astype(frames.dtype)
    return jnp.tensordot(frames, parts, 1, precision=lax.Precision.HIGHEST)


@functools.lru_cache(4)
def _matrix(length: int) -> Complex[np.ndarray, "length length"]:
    """A power of two is transformed directly, and another length by Bluestein's convolution with a chirp."""
    if length.bit_count() == 1:
        return _radix_two(np.eye(length))
    size, index = 2 ** (2 * length - 1).bit_length(), np.arange(length)
    position = index.astype(np.float32)
    chirp = _on_the_circle(np.float32(-np.pi) * position * position / np.float32(length))
    kernel = np.zeros(size, np.complex64)
    kernel[index] = kernel[-index] = chirp.conj()
    product = _radix_two(np.eye(length, size) * chirp[:, None]) * _radix_two(kernel)
    return _radix_two(product)[:, -index] * chirp / size  # A second transform, read backwards, is the inverse.


def _radix_two(x: np.ndarray) -> Complex[np.ndarray, "... size"]:
    """An FFT along the last axis, in `x`'s precision, with float32's table."""
    size = x.shape[-1]
    table = _on_the_circle(np.arange(size, dtype=np.float32) * np.float32(-2 * np.pi / size))
    spectra = x[..., None]
    while (half := spectra.shape[-2] // 2) > 0:
        even, odd = (np.tile(part, 2) for part in np.split(spectra, 2, axis=-2))
        # In two products, which NumPy cannot fuse with their sum as it would on some processors.
        spectra = even + (odd * table[::half].real + 1j * odd * table[::half].imag)
    return spectra[..., 0, :]


def _on_the_circle(angles: Float[np.ndarray, " count"]) -> Complex[np.ndarray, " count"]:
    return np.exp(1j * angles.astype(np.float64)).astype(np.complex64)
