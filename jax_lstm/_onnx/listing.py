"""What the public functions take and return. Nothing here needs the onnx package."""

import dataclasses
import os
from typing import TYPE_CHECKING

from jax_lstm._core.config import Direction

if TYPE_CHECKING:
    import onnx

type OnnxSource = str | os.PathLike[str] | onnx.ModelProto


@dataclasses.dataclass(frozen=True)
class OnnxStack:
    """A stack of LSTM or GRU nodes in an ONNX model.

    Attributes:
        node: The name of its first node, which `load_onnx` takes.
        location: The branches, loop bodies and functions that hold it. Empty in the main graph.
        runtime_inputs: What the model computes for it besides `x`, and a caller must pass to get the
            same result: `"initial_carry"`, `"seq_lengths"`, both or neither.
        boundary: If it reads another such node's output, why it is not part of that one's stack.
        seq_lengths: The lengths to pass, if the file fixes them.
    """

    node: str
    input_size: int
    hidden_size: int
    num_layers: int
    direction: Direction
    location: str
    runtime_inputs: tuple[str, ...]
    boundary: str
    seq_lengths: tuple[int, ...] | None = None

    def __str__(self) -> str:
        parts = [f"{self.num_layers} {self.direction} layer(s), input {self.input_size}, hidden {self.hidden_size}"]
        parts += [f"in {self.location}"] * bool(self.location)
        parts += [f"given {' and '.join(self.runtime_inputs)} at run time"] * bool(self.runtime_inputs)
        parts += [f"with seq_lengths={list(self.seq_lengths)}"] if self.seq_lengths else []
        parts += [self.boundary] * bool(self.boundary)
        return f"{self.node!r}: {'; '.join(parts)}"
