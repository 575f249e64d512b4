"""What is measured: a peer on a shape, forward or in training."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarking.other_gpus import emulate
from benchmarking.report import LAX_SCAN, OUR_SCAN, OURS
from benchmarking.shapes import Shape
from benchmarking.user_cells import CELLS
from jax_lstm import Activation, GRUConfig, GRUWeights, LayerWeights, LSTMConfig, LSTMWeights

type Config = LSTMConfig | GRUConfig
type Weights = LSTMWeights | GRUWeights


@dataclasses.dataclass(frozen=True)
class Settings:
    """The command's flags. `dtype` is that of our input and output, and each of `variants` adds a run of ours."""

    peers: tuple[str, ...]
    precision: str
    dtype: str
    lengths: bool
    resets: float
    seconds: float
    mask: bool
    onnx_cell: bool
    as_gpu: str | None

    @property
    def variants(self) -> list[str]:
        asked = {"lengths": self.lengths, "resets": self.resets, "mask": self.mask, "onnx-cell": self.onnx_cell}
        return [name for name, wanted in asked.items() if wanted]

    def on_gpu(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which our calls are traced and lowered."""
        return contextlib.nullcontext() if self.as_gpu is None else emulate(self.as_gpu)


@dataclasses.dataclass(frozen=True)
class Case:
    """One time in the table. cuDNN has no variant and no user's cell, so those are checked against a `reference`."""

    shape: Shape
    train: bool
    settings: Settings
    peer: str
    variant: str | None = None
    is_reference: bool = False

    @property
    def name(self) -> str:
        return f"{self.peer}+{self.variant}" if self.variant else self.peer

    @property
    def is_scan(self) -> bool:
        """Whether it runs the shape's `user_cell`."""
        return self.peer in (OUR_SCAN, LAX_SCAN)

    @property
    def checked(self) -> "Case":
        """The case whose result is checked. That is this one, unless a rounding could flip a spike in it."""
        if not self.is_scan or CELLS[self.shape.user_cell].jumps != "value":
            return self
        shape = dataclasses.replace(self.shape, steps=min(self.shape.steps, 6), batch=min(self.shape.batch, 16))
        return dataclasses.replace(self, shape=shape, settings=dataclasses.replace(self.settings, precision="highest"))

    @property
    def reference(self) -> "Case":
        return dataclasses.replace(self.checked, peer=LAX_SCAN if self.is_scan else "jax-lstm-xla", is_reference=True)

    @property
    def calls(self) -> list["Case"]:
        """All that has to be compiled for it."""
        return [self, self.checked, self.reference] if self.variant or self.is_scan else [self]

    @property
    def precision(self) -> str | None:
        return "highest" if self.is_reference or self.settings.precision == "highest" else None

    @property
    def dtype(self) -> str:
        return self.settings.dtype if self.peer.startswith(OURS) else "float32"

    @property
    def data_shapes(self) -> list[tuple[int, int, int]]:
        """The input's shape, and in training the cotangent's."""
        widths = [self.shape.input, self.shape.directions * self.shape.h]
        return [(self.shape.batch, self.shape.steps, width) for width in widths[: 1 + self.train]]

    @property
    def config(self) -> Config:
        shape, options = self.shape, dict[str, Any]()
        sizes = shape.input, shape.hidden, shape.layers, "bidirectional" if shape.directions == 2 else "forward"
        if self.variant == "onnx-cell":
            functions = Activation("hardsigmoid"), *[Activation("tanh")] * (1 if shape.cell == "gru" else 2)
            options = {"clip": 3.0, "activations": (functions,) * shape.directions}
        if shape.cell == "gru":
            return GRUConfig(*sizes, **options)
        return LSTMConfig(*sizes, peepholes=bool(options), proj_size=shape.projection, **options)

    def weights(self, make: Callable[[tuple[int, ...]], Any]) -> Weights:
        """Weights whose arrays come from `make(array_shape)`."""
        shape = self.shape

        def layer(width: int) -> LayerWeights:
            sizes = {"w": (shape.gates, width), "r": (shape.gates, shape.h), "b": (shape.gates,)}
            if shape.cell == "gru":
                sizes["b_hn"] = (shape.hidden,)
            elif self.config.peepholes:
                sizes["p"] = (3 * shape.hidden,)
            if shape.projection:
                sizes["proj"] = (shape.projection, shape.hidden)
            return LayerWeights(**{name: make((shape.directions, *size)) for name, size in sizes.items()})

        return (GRUWeights if shape.cell == "gru" else LSTMWeights)(tuple(map(layer, shape.widths)), self.config)

    def masks(self) -> dict[str, np.ndarray]:
        """The variant's further arguments."""
        rng, steps, batch = np.random.default_rng(0), self.shape.steps, self.shape.batch
        lengths = rng.integers(1, steps + 1, batch, np.int32)
        match self.variant:
            case "lengths":
                return {"seq_lengths": lengths}
            case "resets":
                return {"resets": rng.random((batch, steps)) < self.settings.resets}
            case "mask":  # A batch is padded to its longest row.
                return {"mask": np.arange(steps) >= (lengths.max() - lengths)[:, None]}
        return {}
