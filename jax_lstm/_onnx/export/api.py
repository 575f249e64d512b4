"""The public functions that write ONNX. They import the writers when called, since onnx is slow to import."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxtyping import ArrayLike

from jax_lstm._core.weights import Weights
from jax_lstm._onnx.listing import OnnxSource

if TYPE_CHECKING:
    import onnx


def save_onnx_model(source: OnnxSource, params: Mapping[str, ArrayLike], destination: str | os.PathLike[str]) -> None:
    """Writes an ONNX model with new values for its parameters, and nothing else changed.

    A failure leaves an existing destination as it was.

    Args:
        source: What `load_onnx_model` read: an ONNX file, or an `onnx.ModelProto`, which is not modified.
        params: Arrays by the names that `load_onnx_model` gives them, or any other float tensor of the file by its
            name. Each is rounded to the file's type. A tensor that is left out keeps its value.
        destination: The new file, which may be the source. What the source keeps as external data goes into a file
            beside it, of the same name with `.data` added.
    """
    from jax_lstm._onnx.export.model import save

    save(source, params, destination)


def to_onnx(weights: Weights, *, state: bool = False, lengths: bool = False) -> "onnx.ModelProto":
    """A stack as a model of ONNX's LSTM or GRU nodes, from `x` to `y` as in `lstm`, for any batch and length.

    Args:
        weights: `LSTMWeights` or `GRUWeights`. ONNX's LSTM has no projection, so `proj_size` is refused.
        state: Whether to add the inputs `initial_c` and `initial_h`, and the outputs `final_c` and `final_h`, each
            `[layers * directions, batch, hidden]`. A GRU has h alone.
        lengths: Whether to add the input `seq_lengths`, an int32 for each row.
    """
    from jax_lstm._onnx.export.stack import stack_model

    return stack_model(weights, state, lengths)
