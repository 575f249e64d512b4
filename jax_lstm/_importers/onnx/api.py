"""The public functions that read ONNX files. They import the reader when called, since onnx is slow to import."""

from jax_lstm._importers.onnx.listing import OnnxSource, OnnxStack
from jax_lstm._weights import LSTMWeights


def load_onnx(path_or_model_proto: OnnxSource, node: str | None = None) -> LSTMWeights:
    """Reads a stack of LSTM layers from an ONNX model, without running the model.

    Args:
        path_or_model_proto: An ONNX file, with its external data in its folder, or an `onnx.ModelProto`.
        node: The name of the stack's first node, from `list_onnx`. `None` takes the only stack.
    """
    from jax_lstm._importers.onnx import stacks

    return stacks.load(path_or_model_proto, node)


def list_onnx(path_or_model_proto: OnnxSource) -> list[OnnxStack]:
    """Describes every stack of LSTM layers in an ONNX model, in the model's order. Without one, it is empty."""
    from jax_lstm._importers.onnx import stacks

    return stacks.describe_all(path_or_model_proto)
