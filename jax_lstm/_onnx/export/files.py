"""A model with all its data in memory, and back on the disk in one step."""

import dataclasses
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from jax_lstm._onnx.graph.files import ModelFile
from jax_lstm._onnx.graph.limits import Budget
from jax_lstm._onnx.listing import OnnxSource

# A runtime may map a data file and compute on its tensors where they lie, which wants a cache line's alignment.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Copy:
    """A copy of a model, free to change, whose tensors all hold their data.

    Attributes:
        external: The tensors that the source keeps in data files.
        source: The source's path, if it has one.
        data_files: The real paths of its data files.
    """

    proto: onnx.ModelProto
    external: list[onnx.TensorProto]
    source: Path | None
    data_files: set[Path]

    @classmethod
    def of(cls, source: OnnxSource) -> Self:
        file, proto = ModelFile(source, Budget()), onnx.ModelProto()
        if isinstance(source, onnx.ModelProto):
            proto.CopyFrom(source)
        else:
            proto.ParseFromString(Path(source).read_bytes())
        external = [tensor for tensor in _tensors(proto) if tensor.data_location == onnx.TensorProto.EXTERNAL]
        # The file caches arrays by their tensors' identity, so these must all stay alive.
        stored: list[Any] = [ir.serde.deserialize_tensor(tensor) for tensor in external]
        for tensor, located in zip(external, stored, strict=True):
            tensor.raw_data = ir.Tensor(file.read(located), located.dtype).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        if isinstance(source, onnx.ModelProto):
            return cls(proto, external, None, set())
        path = Path(source)
        return cls(proto, external, path, {(path.parent / located.location).resolve() for located in stored})

    def write(self, destination: Path) -> None:
        """Writes beside the destination and then renames, so that a failure changes nothing."""
        data = self._data_path(destination)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=destination.parent) as folder:
            new_model, new_data, old_data = (Path(folder, name) for name in ("model", "data", "old"))
            if self.external:
                with new_data.open("wb") as file:
                    self._move_out(file, data.name)
                    _finish(file, data)
            with new_model.open("wb") as file:
                file.write(self.proto.SerializeToString())
                _finish(file, destination)
            try:
                if self.external:
                    if data.is_file():
                        os.replace(data, old_data)
                    os.replace(new_data, data)
                os.replace(new_model, destination)
            except BaseException:
                if os.path.lexists(old_data):
                    os.replace(old_data, data)
                elif self.external and not new_data.exists():
                    data.unlink()
                raise

    def _data_path(self, destination: Path) -> Path:
        """Where external data goes. A source that is not itself replaced must stay whole."""
        if destination.resolve() in self.data_files:
            raise ValueError(f"The destination {destination} holds the source's external data. Choose another name.")
        kept = set()
        if self.source is not None and _entry(self.source) != _entry(destination):
            kept = {self.source.resolve(), *self.data_files}
        names = (f"{destination.name}{f'.{number}' * (number > 1)}.data" for number in itertools.count(1))
        return next(path for path in map(destination.with_name, names) if path.resolve() not in kept)

    def _move_out(self, file: BinaryIO, location: str) -> None:
        for tensor in self.external:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            onnx.external_data_helper.set_external_data(tensor, location, file.tell(), file.write(tensor.raw_data))
            tensor.ClearField("raw_data")


def _entry(path: Path) -> Path:
    """What a rename to this path replaces: a link itself, and not its target."""
    return path.parent.resolve() / path.name


def _finish(file: BinaryIO, replaced: Path) -> None:
    """Puts a file's bytes on the disk, with the permissions of the one that it is to replace."""
    file.flush()
    os.fsync(file.fileno())
    if replaced.is_file():
        shutil.copymode(replaced, file.name)


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, in graphs, subgraphs, functions and attributes alike."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)
