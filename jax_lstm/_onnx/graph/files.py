"""A model and its tensors from the disk, with a plain error for each way in which that fails."""

import gc
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from jax_lstm._onnx.graph.limits import Budget
from jax_lstm._onnx.listing import OnnxSource

_LARGE_FILE = 32 * 2**20
_LFS_POINTER = b"version https://git-lfs"
_IS_LFS = "is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it from the model's hub."
# What a file is if it has these bytes at this offset.
_SIGNATURES = (
    (0, _LFS_POINTER, _IS_LFS),
    (
        0,
        b"PK\x03\x04",
        "is a zip archive, as PyTorch and Keras save, not ONNX. Open it there, and use from_torch or from_keras.",
    ),
    (0, b"\x80", "is a pickle, as older PyTorch saves, not ONNX. Open it there, and use from_torch."),
    (0, b"\x89HDF", "is an HDF5 file, not ONNX. Open it with Keras, and use from_keras."),
    (8, b'{"', "is a safetensors file, not ONNX. Open it with safetensors, and use from_torch."),
    (4, b"TFL3", "is a TensorFlow Lite model, not ONNX. Convert it with tf2onnx."),
    (4, b"ORTM", "is in onnxruntime's own format, not ONNX. Use the .onnx file that it was made from."),
    (0, b"<", "is a web page or XML, not ONNX. Download the raw file."),
)


class ModelFile:
    def __init__(self, source: OnnxSource, budget: Budget) -> None:
        if not isinstance(source, str | os.PathLike | onnx.ModelProto):
            raise TypeError(f"Expected the path of an ONNX file or an onnx.ModelProto, got {type(source).__name__}.")
        self._budget = budget
        self._data_files: set[tuple[int, int]] = set()
        self._arrays: dict[int, np.ndarray] = {}
        self._path = None if isinstance(source, onnx.ModelProto) else Path(source)
        self.name = "The model" if self._path is None else str(self._path)
        proto = source if isinstance(source, onnx.ModelProto) else _parse(Path(source))
        if not proto.HasField("graph") or not proto.opset_import:
            raise _not_onnx(self._path)
        try:
            self.model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise ValueError(f"{self.name} is not a valid ONNX model: {cause}. Export it again.") from error

    def read(self, tensor: ir.TensorProtocol) -> np.ndarray:
        if id(tensor) not in self._arrays:
            if not isinstance(tensor, ir.TensorProtocol):
                raise ValueError(f"{self.name} has {tensor!r:.40} in place of a tensor. Export it again.")
            external = isinstance(tensor, ir.ExternalTensor)
            located = self._locate(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
            try:
                self._arrays[id(tensor)] = array = located.numpy()
            except (ValueError, TypeError, AssertionError) as error:
                raise ValueError(
                    f"The tensor {tensor.name!r} does not hold the {tensor.dtype} data of its shape {tensor.shape}. "
                    "The model is damaged: download or export it again."
                ) from error
            self._budget.stored(0 if external else array.nbytes)
        return self._arrays[id(tensor)]

    def _locate(self, tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        """The tensor at its data file's real path, once that is known to be whole and in the model's folder."""
        kept = f"{self.name} keeps {tensor.name!r} in the external data file {str(tensor.location)!r}"
        if self._path is None:
            raise ValueError(f"{kept}, and a ModelProto has no folder. Pass the model's path instead.")
        path = Path(os.path.realpath(self._path.parent / tensor.location))
        # In a model hub's cache, the model and its data are both links into one folder of blobs.
        inside = path.is_relative_to(self._path.parent.resolve()) or path.parent == self._path.resolve().parent
        if not inside or Path(os.path.normpath(tensor.location)).parts[:1] in [("..",), (os.sep,)]:
            raise ValueError(f"{kept}, which is outside the model's folder. Save the model with its data beside it.")
        if not path.is_file():
            raise FileNotFoundError(f"{kept}, which is missing. Put that file in {self._path.parent.absolute()}.")
        if _head(path).startswith(_LFS_POINTER):
            raise ValueError(f"{kept}, which {_IS_LFS}")
        status = path.stat()
        if status.st_size < (end := (tensor.offset or 0) + tensor.nbytes) or tensor.length not in (None, tensor.nbytes):
            raise ValueError(
                f"{kept}, which is truncated or does not match: it has {status.st_size:,} bytes, and the tensor of "
                f"shape {tensor.shape} ends at {end:,}. Download or export the model again."
            )
        if (identity := (status.st_dev, status.st_ino)) not in self._data_files:
            self._data_files.add(identity)
            self._budget.stored(status.st_size)
        return ir.ExternalTensor(path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name)


def _parse(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise FileNotFoundError(
            f"Expected an ONNX file, but {path} {'is not a file' if path.exists() else 'does not exist'}."
        )
    if path.stat().st_size > _LARGE_FILE:
        gc.collect()  # A graph is full of reference cycles, which keep the last load's copy of the file alive.
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise _not_onnx(path) from error


def _not_onnx(path: Path | None) -> ValueError:
    if path is None:
        return ValueError("The ModelProto has no graph or no opset_import. Pass a whole model.")
    head = _head(path)
    causes = [cause for offset, signature, cause in _SIGNATURES if head.startswith(signature, offset)]
    causes += ["is empty, not an ONNX model. Download or export it again."] * (not head)
    causes += [
        "cannot be read as an ONNX model: it is truncated, nested too deeply or of another format. "
        "Download or export it again."
    ]
    return ValueError(f"{path} {causes[0]}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER))
