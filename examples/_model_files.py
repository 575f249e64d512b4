"""Finding an ONNX model, and reading the weights of the layers around its LSTM."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import onnx_ir
from flax import nnx
from google.protobuf.message import DecodeError

_LAYER_OPERATORS = {"Conv", "InstanceNormalization", "MatMul", "Add"}


def find_model(source: str) -> Path:
    """Returns the local file for a path, or for `hf://OWNER/REPOSITORY/FILE`, which is downloaded once and cached."""
    if not source.startswith("hf://"):
        return Path(source)
    match source.removeprefix("hf://").split("/", 2):
        case [owner, repository, file]:
            return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", file))
    raise ValueError(f"Expected a hub model as hf://OWNER/REPOSITORY/FILE, got {source}.")


def load_parameters(parameters: Sequence[nnx.Param], path: Path, model_name: str) -> None:
    """Fills `parameters` with the file's weights outside its LSTM, in the order in which its graph first uses them.

    The order is the same in every export of a model, while the names are not.
    """
    try:
        graph = onnx_ir.load(path, format="protobuf").graph
    except DecodeError as error:
        raise ValueError(f"{path} is not a whole ONNX file. Download {model_name} again.") from error
    arrays: dict[onnx_ir.Value, np.ndarray] = {}
    for node in graph.all_nodes():
        if node.op_type in _LAYER_OPERATORS:
            for value in filter(None, node.inputs):
                if (tensor := onnx_ir.convenience.get_const_tensor(value)) is not None:
                    # A convolution's kernel is [out, in, taps] in ONNX and [taps, in, out] in Flax.
                    arrays[value] = tensor.numpy().T if node.op_type == "Conv" else tensor.numpy()
    if [array.shape for array in arrays.values()] != [parameter.shape for parameter in parameters]:
        raise ValueError(f"The layers in {path} are not those of {model_name}. Give that model, unquantized.")
    for parameter, array in zip(parameters, arrays.values(), strict=True):
        parameter[...] = jnp.asarray(array, jnp.float32)
