"""pyannote's segmentation-3.0, on the overlapping windows of a recording.

`load_onnx_model` runs the file as it is on a batch of windows. Here each sample is in ten windows, so the file's first
convolution is replaced by an operator of our own, which filters the audio once for all of them.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir
from flax import nnx
from jaxtyping import Array, Float

import jax_lstm
from _flax_lstm import FlaxLSTM
from _model_files import read_model

WINDOW = 160_000  # Samples that the model sees at once: 10 s.
HOP = 16_000  # Samples from one window to the next: 1 s.
FRAMES = 589  # Outputs for each window.
FRAME_HOP = 270  # Samples from one output to the next.
FRAME_SIZE = 991  # Samples that SincNet reads for one output.

# Which of a window's three speakers talk in each of the seven classes.
CLASS_SPEAKERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)

_TAPS, _STRIDE, _FILTERS = 251, 10, 80  # The first convolution.
assert HOP % _STRIDE == 0, "windows can share the first convolution only if they start on its grid"


class Segmentation(nnx.Module):
    """The whole model. It takes a stretch of audio and scores every window in it, `HOP` samples apart."""

    def __init__(self, path: Path, *, flax_lstm: bool = False):
        model = read_model(path, "pyannote's segmentation-3.0", inputs=1, first_kernel=(_FILTERS, 1, _TAPS))
        nodes = list(model.graph.all_nodes())
        norm = next(node for node in nodes if node.op_type == "InstanceNormalization")
        # An export may have the first convolution in both branches of an If.
        for conv in nodes:
            if conv.op_type == "Conv" and tuple(conv.attributes.get_ints("strides", ())) == (_STRIDE,):
                inputs, conv.op_type = [*norm.inputs, conv.inputs[1]], "FilterWindows"
                conv.resize_inputs(len(inputs))
                for index, value in enumerate(inputs):
                    conv.replace_input_with(index, value)
        operators = {"FilterWindows": partial(_filter_windows, epsilon=norm.attributes.get_float("epsilon", 1e-5))}

        if flax_lstm:
            for layer, node in enumerate(node for node in nodes if node.op_type.endswith("LSTM")):
                node.domain, node.op_type, node.attributes["layer"] = "", "FlaxLSTM", onnx_ir.AttrInt64("layer", layer)
            operators["FlaxLSTM"] = partial(_flax_layer, jax_lstm.load_onnx(path))

        self.input_name = model.graph.inputs[0].name
        onnx_ir.external_data.load_to_model(model)
        self.apply, params = jax_lstm.load_onnx_model(onnx_ir.to_proto(model), operators=operators)
        self.params = nnx.Param(params)

    def __call__(self, audio: Float[Array, " samples"]) -> Float[Array, "windows frames 7"]:
        """Returns each class's log-probability."""
        [scores] = self.apply(self.params.get_value(), {self.input_name: audio[None, None]}).values()
        return scores


def _filter_windows(
    audio: Float[Array, "1 1 samples"],
    scale: Float[Array, "1"],
    bias: Float[Array, "1"],
    kernel: Float[Array, "filters 1 taps"],
    epsilon: float,
    **attributes: object,
) -> Float[Array, "windows filters time"]:
    """Normalizes each window and filters it. Both are linear, so each window's gain and offset can come last."""
    audio, filters = jnp.asarray(audio[0, 0], jnp.float32), kernel[:, 0].T.astype(jnp.float32)
    count = (len(audio) - WINDOW) // HOP + 1
    # Both moments come from one pass. Taking them about the first sample keeps their difference accurate.
    windows = _windows(audio[:, None], count, HOP, WINDOW)
    first = windows[:, :1]
    mean = (windows - first).mean(axis=1, keepdims=True)
    variance = jnp.square(windows - first).mean(axis=1, keepdims=True) - jnp.square(mean)
    gain = scale * jax.lax.rsqrt(jnp.maximum(variance, 0) + epsilon)
    bands = _windows(_filter(audio, filters), count, HOP // _STRIDE, (WINDOW - _TAPS) // _STRIDE + 1)
    return (gain * bands + (bias - gain * (first + mean)) * filters.sum(axis=0)).mT.astype(kernel.dtype)


def _flax_layer(
    weights: jax_lstm.LSTMWeights,
    x: Float[Array, "time batch input"],
    *inputs: object,
    layer: int,
    **attributes: object,
) -> Float[Array, "time 2 batch hidden"]:
    """One layer on Flax's own cells, as ONNX's operator returns it. The model reads neither final state."""
    y = FlaxLSTM(jax_lstm.LSTMWeights(weights.layers[layer : layer + 1], weights.config))(x.swapaxes(0, 1))
    return y.reshape(*y.shape[:2], 2, -1).transpose(1, 2, 0, 3).astype(x.dtype)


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
