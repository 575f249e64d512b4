"""Everything besides the arrays that decides a stack's result."""

import dataclasses
from typing import Literal

type Direction = Literal["forward", "reverse", "bidirectional"]
type Rows = tuple[tuple[tuple[float, ...], ...], ...]


@dataclasses.dataclass(frozen=True)
class Activation:
    """One of ONNX's activation functions, by its name in lower case, with its constants resolved."""

    name: str
    alpha: float | None = None
    beta: float | None = None


STANDARD_ACTIVATIONS = (Activation("sigmoid"), Activation("tanh"), Activation("tanh"))


@dataclasses.dataclass(frozen=True)
class LSTMConfig:
    """The static description of a stack of layers.

    Attributes:
        activations: For each direction, the functions of the gates, the candidate and the output.
            `None` is sigmoid, tanh, tanh.
        clip: The limit on the four pre-activations.
        input_forget: Whether the forget gate is one minus the input gate.
        initial_carry: The default `(c, h)`, each `[layers * directions][rows][hidden]`. One row
            serves any batch. `None` is zeros.
    """

    input_size: int
    hidden_size: int
    num_layers: int = 1
    direction: Direction = "forward"
    peepholes: bool = False
    activations: tuple[tuple[Activation, Activation, Activation], ...] | None = None
    clip: float | None = None
    input_forget: bool = False
    initial_carry: tuple[Rows, Rows] | None = dataclasses.field(default=None, repr=False)

    @property
    def reverse(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""
        return {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}[self.direction]

    @property
    def directions(self) -> int:
        return len(self.reverse)
