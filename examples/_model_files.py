"""Finding an ONNX model, and checking that it is the one that an example is written for."""

from pathlib import Path

import huggingface_hub
import onnx_ir
from google.protobuf.message import DecodeError


def find_model(source: str) -> Path:
    """Returns the local file for a path, or for `hf://OWNER/REPOSITORY/FILE`, which is downloaded once and cached."""
    if not source.startswith("hf://"):
        return Path(source)
    match source.removeprefix("hf://").split("/", 2):
        case [owner, repository, file]:
            return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", file))
    raise ValueError(f"Expected a hub model as hf://OWNER/REPOSITORY/FILE, got {source}.")


def read_model(path: Path, model_name: str, inputs: int, first_kernel: tuple[int, ...]) -> onnx_ir.Model:
    """Opens a file, which must have so many inputs and a first convolution of that shape. Names vary by export."""
    try:
        model = onnx_ir.load(path, format="protobuf")
    except DecodeError as error:
        raise ValueError(f"{path} is not a whole ONNX file. Download {model_name} again.") from error
    kernel = next((node.inputs[1] for node in model.graph.all_nodes() if node.op_type == "Conv"), None)
    tensor = kernel and onnx_ir.convenience.get_const_tensor(kernel)
    ranks = [len(value.shape or ()) for value in model.graph.inputs if value.const_value is None]
    if tensor is None or tuple(tensor.shape) != first_kernel or len(ranks) != inputs or not all(ranks):
        raise ValueError(f"The layers in {path} are not those of {model_name}. Give that model.")
    return model
