"""Everything besides the arrays that decides a stack's result."""

import abc
import dataclasses
import json
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from jax_lstm._core.activations import STANDARD_ACTIVATIONS, Activation

type Direction = Literal["forward", "reverse", "bidirectional"]
type Rows = tuple[tuple[tuple[float, ...], ...], ...]
type Config = LSTMConfig | GRUConfig

_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_REQUIRABLE = ("initial_carry", "seq_lengths")


@dataclasses.dataclass(frozen=True)
class StackConfig(abc.ABC):
    """What the configs of all cells share.

    Attributes:
        time_major: Whether time is the first axis, unless a call or a module says otherwise.
        keep_order: Whether the output is aligned with the input. If not, the direction `"reverse"` gives each row's
            last step first. As in Flax, the other directions ignore it.
        required_inputs: The arguments without which a call is refused, of `"initial_carry"` and `"seq_lengths"`:
            the source model computes them, so no default would give its result.
    """

    input_size: int
    hidden_size: int
    num_layers: int = 1
    direction: Direction = "forward"
    _: dataclasses.KW_ONLY
    time_major: bool = False
    keep_order: bool = True
    required_inputs: tuple[str, ...] = ()

    # The cell's name, its gates' count, its states in the carry's order, and what `activations=None` stands for.
    cell: ClassVar[str]
    gates: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]]
    standard_activations: ClassVar[tuple[Activation, ...]]

    if TYPE_CHECKING:
        # Fields of every subclass, which decides their place among its positional arguments.
        @property
        def activations(self) -> tuple[tuple[Activation, ...], ...] | None: ...
        @property
        def clip(self) -> float | None: ...
        @property
        def initial_carry(self) -> Any: ...

    def __post_init__(self) -> None:
        self._check_sizes("input_size", "hidden_size", "num_layers")
        if self.direction not in _REVERSE:
            raise ValueError(f"direction must be one of {list(_REVERSE)}, got {self.direction!r}.")
        self._check_flags("time_major", "keep_order")
        self._store("keep_order", self.keep_order or self.direction != "reverse")
        if any(name not in _REQUIRABLE for name in self.required_inputs):
            raise ValueError(f"required_inputs must be some of {_REQUIRABLE}, got {self.required_inputs!r}.")
        self._store("required_inputs", tuple(name for name in _REQUIRABLE if name in self.required_inputs))
        if self.clip is not None:
            if not self.clip > 0:
                raise ValueError(f"clip must be positive, or None for no limit, got {self.clip!r}.")
            self._store("clip", float(self.clip))
        self._store("activations", self._canonical_activations())
        self._store("initial_carry", self._canonical_carry())

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_sizes(self, *names: str) -> None:
        for name in names:
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}.")
            self._store(name, int(size))

    def _check_flags(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}.")
            self._store(name, bool(getattr(self, name)))

    def _canonical_activations(self) -> tuple[tuple[Activation, ...], ...] | None:
        if self.activations is None:
            return None
        given = tuple(tuple(functions) for functions in self.activations)
        count = len(self.standard_activations)
        if [list(map(type, functions)) for functions in given] != [[Activation] * count] * self.directions:
            raise ValueError(
                f"activations must hold {count} Activations for each of {self.directions} direction(s), "
                f"got {self.activations!r}."
            )
        return None if set(given) == {self.standard_activations} else given

    def _canonical_carry(self) -> Any:
        if self.initial_carry is None:
            return None
        states = [np.asarray(state, np.float64) for state in self.to_states(self.initial_carry)]
        shapes = [state.shape for state in states]
        sets = self.num_layers * self.directions
        if [shape[:1] + shape[2:] for shape in shapes] != [(sets, size) for size in self.state_sizes]:
            sizes = zip(self.state_names, self.state_sizes, strict=True)
            expected = " and ".join(f"{name} as [{sets}][rows][{size}]" for name, size in sizes)
            raise ValueError(f"initial_carry must be {expected}, got {shapes}.")
        if not any(state.any() for state in states):
            return None
        return self.to_carry([tuple(tuple(map(tuple, rows)) for rows in state.tolist()) for state in states])

    @property
    def reverse(self) -> tuple[bool, ...]:
        """For each direction, whether it runs from the last step to the first."""
        return _REVERSE[self.direction]

    @property
    def directions(self) -> int:
        return len(self.reverse)

    @property
    @abc.abstractmethod
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each state. The last is h's, which is also one direction's share of the output."""

    @property
    @abc.abstractmethod
    def extra_shapes(self) -> dict[str, tuple[int, ...]]:
        """One direction's shape of each array that a layer has besides `w`, `r` and `b`."""

    @property
    def output_size(self) -> int:
        """The width of a layer's output."""
        return self.directions * self.state_sizes[-1]

    def to_states(self, carry: Any) -> tuple[Any, ...]:
        """A carry as a tuple of states, with h last."""
        return tuple(carry) if len(self.state_names) > 1 else (carry,)

    def to_carry(self, states: Sequence[Any]) -> Any:
        """A carry as users see it: a single state stands alone."""
        return tuple(states) if len(self.state_names) > 1 else states[0]

    def to_json(self) -> str:
        """The JSON text that `from_json` reads."""
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what `to_json` wrote."""
        try:
            fields = {**json.loads(text)}
            if fields.get("activations") is not None:
                fields["activations"] = [[Activation(**f) for f in functions] for functions in fields["activations"]]
            return cls(**fields)
        except (TypeError, json.JSONDecodeError) as error:
            raise ValueError(
                f"Expected the text that {cls.__name__}.to_json returns, got {text!r:.80}: {error}"
            ) from error


@dataclasses.dataclass(frozen=True)
class LSTMConfig(StackConfig):
    """The static description of a stack of LSTM layers. Two configs of the same stack are equal.

    Attributes:
        activations: For each direction, the functions of the gates, the candidate and the output.
            `None` is sigmoid, tanh, tanh.
        clip: The limit on the four pre-activations.
        input_forget: Whether the forget gate is one minus the input gate.
        initial_carry: The default `(c, h)`, each `[layers * directions][rows][its width]`. One row
            serves any batch. `None` is zeros.
        proj_size: The width that h is projected to at every step, as in PyTorch. `None` or 0 is no projection.
    """

    peepholes: bool = False
    activations: tuple[tuple[Activation, Activation, Activation], ...] | None = None
    clip: float | None = None
    input_forget: bool = False
    initial_carry: tuple[Rows, Rows] | None = dataclasses.field(default=None, repr=False)
    proj_size: int | None = None

    cell = "lstm"
    gates = 4
    state_names = ("c", "h")
    standard_activations = STANDARD_ACTIVATIONS

    def __post_init__(self) -> None:
        self._check_flags("peepholes", "input_forget")
        if self.proj_size in (None, 0):
            self._store("proj_size", None)
        else:
            self._check_sizes("proj_size")
        super().__post_init__()

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.hidden_size, self.proj_size or self.hidden_size

    @property
    def extra_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"p": (3 * self.hidden_size,)} if self.peepholes else {}
        return shapes | ({"proj": (self.proj_size, self.hidden_size)} if self.proj_size else {})


@dataclasses.dataclass(frozen=True)
class GRUConfig(StackConfig):
    """The static description of a stack of GRU layers. Two configs of the same stack are equal.

    Attributes:
        reset_after: Whether the reset gate scales the candidate's recurrent product, as in PyTorch and Flax,
            rather than the h that goes into it. It is ONNX's `linear_before_reset`.
        activations: For each direction, the functions of the gates and the candidate. `None` is sigmoid, tanh.
        clip: The limit on the three pre-activations.
        initial_carry: The default h, `[layers * directions][rows][hidden]`. One row serves any batch.
            `None` is zeros.
    """

    reset_after: bool = True
    activations: tuple[tuple[Activation, Activation], ...] | None = None
    clip: float | None = None
    initial_carry: Rows | None = dataclasses.field(default=None, repr=False)

    cell = "gru"
    gates = 3
    state_names = ("h",)
    standard_activations = STANDARD_ACTIVATIONS[:2]

    def __post_init__(self) -> None:
        self._check_flags("reset_after")
        super().__post_init__()

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    @property
    def extra_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"b_hn": (self.hidden_size,)}
