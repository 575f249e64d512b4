"""Everything besides the arrays that decides a stack's result."""

import dataclasses
import json
import numbers
from typing import Literal, Self

import numpy as np

from jax_lstm._activations import STANDARD_ACTIVATIONS, Activation

type Direction = Literal["forward", "reverse", "bidirectional"]
type Rows = tuple[tuple[tuple[float, ...], ...], ...]

_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclasses.dataclass(frozen=True)
class LSTMConfig:
    """The static description of a stack of layers. Two configs of the same stack are equal.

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

    def __post_init__(self) -> None:
        def store(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("input_size", "hidden_size", "num_layers"):
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}.")
            store(name, int(size))
        if self.direction not in _REVERSE:
            raise ValueError(f"direction must be one of {list(_REVERSE)}, got {self.direction!r}.")
        for name in ("peepholes", "input_forget"):
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
            store(name, bool(getattr(self, name)))
        if self.clip is not None:
            if not self.clip > 0:
                raise ValueError(f"clip must be positive, or None for no limit, got {self.clip!r}.")
            store("clip", float(self.clip))
        store("activations", self._canonical_activations())
        store("initial_carry", self._canonical_carry())

    def _canonical_activations(self) -> tuple[tuple[Activation, ...], ...] | None:
        if self.activations is None:
            return None
        triples = tuple(tuple(triple) for triple in self.activations)
        if [[type(function) for function in triple] for triple in triples] != [[Activation] * 3] * self.directions:
            raise ValueError(
                f"activations must hold three Activations for each of {self.directions} direction(s), "
                f"got {self.activations!r}."
            )
        return None if set(triples) == {STANDARD_ACTIVATIONS} else triples

    def _canonical_carry(self) -> tuple[Rows, ...] | None:
        if self.initial_carry is None:
            return None
        states = [np.asarray(state, np.float64) for state in self.initial_carry]
        shapes = [state.shape for state in states]
        sets = self.num_layers * self.directions
        if [shape[:1] + shape[2:] for shape in shapes] != [(sets, self.hidden_size)] * 2:
            raise ValueError(f"initial_carry must be (c, h), each [{sets}][rows][{self.hidden_size}], got {shapes}.")
        if not any(state.any() for state in states):
            return None
        return tuple(tuple(tuple(map(tuple, rows)) for rows in state.tolist()) for state in states)

    @property
    def reverse(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""
        return _REVERSE[self.direction]

    @property
    def directions(self) -> int:
        return len(self.reverse)

    def to_json(self) -> str:
        """The JSON text that `from_json` reads."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what `to_json` wrote."""
        try:
            fields = {**json.loads(text)}
            if fields.get("activations") is not None:
                fields["activations"] = [[Activation(**f) for f in triple] for triple in fields["activations"]]
            return cls(**fields)
        except (TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"Expected the text that LSTMConfig.to_json returns, got {text!r:.80}: {error}") from error
