"""pyannote's segmentation-3.0 in Flax: SincNet, four bidirectional LSTM layers and a classifier."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from _model_files import load_parameters

WINDOW = 160_000  # Samples that the model sees at once: 10 s.
HOP = 16_000  # Samples from one window to the next: 1 s.
FRAMES = 589  # Outputs for each window.
FRAME_HOP = 270  # Samples from one output to the next.
FRAME_SIZE = 991  # Samples that SincNet reads for one output.

# Which of a window's three speakers talk in each of the seven classes.
CLASS_SPEAKERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)

_TAPS, _STRIDE, _FILTERS = 251, 10, 80  # The first convolution.
_POOL = 3
_EPSILON = 1e-5
assert HOP % _STRIDE == 0, "windows can share the first convolution only if they start on its grid"

# Weights that the file is about to replace need no random start.
_Conv = partial(nnx.Conv, padding="VALID", kernel_init=nnx.initializers.zeros)
_Linear = partial(nnx.Linear, kernel_init=nnx.initializers.zeros)


class InstanceNorm(nnx.Module):
    """Normalizes each channel of each window over time."""

    def __init__(self, channels: int):
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def coefficients(
        self, x: Float[Array, "windows time channels"]
    ) -> tuple[Float[Array, "windows 1 channels"], Float[Array, "windows 1 channels"]]:
        """Returns the gain and the offset that normalize `x`."""
        # Both moments come from one pass over x. Taking them about the first sample keeps their difference accurate.
        first = x[:, :1]
        mean = (x - first).mean(axis=1, keepdims=True)
        variance = jnp.square(x - first).mean(axis=1, keepdims=True) - jnp.square(mean)
        gain = self.scale[...] * jax.lax.rsqrt(jnp.maximum(variance, 0) + _EPSILON)
        return gain, self.bias[...] - gain * (first + mean)

    def __call__(self, x: Float[Array, "windows time channels"]) -> Float[Array, "windows time channels"]:
        gain, offset = self.coefficients(x)
        return gain * x + offset


class SincNet(nnx.Module):
    """The front end: a bank of band-pass filters and two convolutions, each pooled and normalized."""

    def __init__(self, rngs: nnx.Rngs):
        self.audio_norm = InstanceNorm(1)
        self.filters = nnx.Param(jnp.zeros((_TAPS, 1, _FILTERS)))
        self.norms = nnx.List(InstanceNorm(channels) for channels in (_FILTERS, 60, 60))
        self.convs = nnx.List(_Conv(channels, 60, 5, rngs=rngs) for channels in (_FILTERS, 60))

    def __call__(self, audio: Float[Array, " samples"]) -> Float[Array, "windows frames 60"]:
        count = (len(audio) - WINDOW) // HOP + 1
        # The model normalizes each window and then filters it. Both steps are linear, so we filter the audio once
        # for the ten windows that overlap, and apply each window's gain and offset to the result.
        filters = self.filters[...][:, 0]
        gain, offset = self.audio_norm.coefficients(_windows(audio[:, None], count, HOP, WINDOW))
        bands = _windows(_filter(audio, filters), count, HOP // _STRIDE, (WINDOW - _TAPS) // _STRIDE + 1)
        x = jnp.abs(gain * bands + offset * filters.sum(axis=0))
        x = nnx.leaky_relu(self.norms[0](_max_pool(x)))
        for conv, norm in zip(self.convs, self.norms[1:], strict=True):
            x = nnx.leaky_relu(norm(_max_pool(conv(x))))
        return x


class Segmentation(nnx.Module):
    """The whole model. It takes a stretch of audio and scores every window in it, `HOP` samples apart."""

    def __init__(self, path: Path, lstm: Callable[[Array], Array]):
        rngs = nnx.Rngs(0)
        self.sincnet = front = SincNet(rngs)
        self.lstm = lstm
        self.head = nnx.List(_Linear(*sizes, rngs=rngs) for sizes in [(256, 128), (128, 128), (128, 7)])

        layers = [front.audio_norm, front.norms[0], front.convs[0], front.norms[1], front.convs[1], front.norms[2]]
        parameters = [
            parameter
            for layer in [*layers, *self.head]
            for parameter in (layer.scale if isinstance(layer, InstanceNorm) else layer.kernel, layer.bias)
        ]
        load_parameters([*parameters[:2], front.filters, *parameters[2:]], path, "pyannote's segmentation-3.0")

    def __call__(self, audio: Float[Array, " samples"]) -> Float[Array, "windows frames 7"]:
        """Returns each class's log-probability."""
        x = self.lstm(self.sincnet(audio))
        for linear in self.head[:-1]:
            x = nnx.leaky_relu(linear(x))
        return nnx.log_softmax(self.head[-1](x))


def _windows(x: Float[Array, "time ..."], count: int, hop: int, size: int) -> Float[Array, "count size ..."]:
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(x, start, size))(hop * jnp.arange(count))


def _filter(audio: Float[Array, " samples"], filters: Float[Array, "taps filters"]) -> Float[Array, "time filters"]:
    """The first convolution, in full float32, as a matrix product: one input channel suits cuDNN badly.

    A row holds the audio for eight successive outputs and meets eight shifted copies of the filters. That makes the
    product wide enough for a GPU, and the overlapping rows several times smaller than one row for each output.
    """
    outputs = 8
    hop = outputs * _STRIDE
    size = 336  # The samples that eight outputs read, rounded up to a multiple of 16.
    shifted = [jnp.pad(filters, [(shift, size - _TAPS - shift), (0, 0)]) for shift in range(0, hop, _STRIDE)]
    rows = _windows(jnp.pad(audio, (0, size)), len(audio) // hop, hop, size)
    return jnp.dot(rows, jnp.concatenate(shifted, axis=1), precision="highest").reshape(-1, _FILTERS)


def _max_pool(x: Float[Array, "windows time channels"]) -> Float[Array, "windows pooled channels"]:
    windows, time, channels = x.shape
    return x[:, : time - time % _POOL].reshape(windows, -1, _POOL, channels).max(axis=2)
