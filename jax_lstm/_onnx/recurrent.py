"""ONNX's LSTM and GRU operators: their attributes and layouts in terms of ours. Nothing here needs the onnx package."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jax_lstm._core import arguments
from jax_lstm._core.activations import Activation
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._core.config import Config, GRUConfig, LSTMConfig
from jax_lstm._core.functions import gru, lstm
from jax_lstm._core.weights import LayerWeights, make_weights, state_dtype

type Arrays = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Cell:
    """One of the two operators.

    Attributes:
        inputs: The names of its inputs, in order.
        gates: Where our gates are among its own.
        flag: The attribute that only it has, and the config's field for that.
    """

    config: type[Config]
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    gates: tuple[int, ...]
    flag: tuple[str, str]

    @property
    def states(self) -> tuple[str, ...]:
        """The initial states, in our carry's order. The final ones follow Y in the opposite order."""
        return tuple(f"initial_{name}" for name in self.config.state_names)


_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h")
# ONNX's gates are i, o, f, c and z, r, h.
OPERATORS = {
    "lstm": Cell(LSTMConfig, lstm, (*_INPUTS, "initial_c", "P"), (0, 2, 3, 1), ("input_forget", "input_forget")),
    "gru": Cell(GRUConfig, gru, _INPUTS, (1, 0, 2), ("linear_before_reset", "reset_after")),
}
WEIGHTS = ("W", "R", "B", "P")
ATTRIBUTES = ("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "layout")
# Where our peepholes (i, f, o) are among ONNX's (i, o, f).
_PEEPHOLES = (0, 2, 1)
# The specification gives their constants no defaults, and onnxruntime takes 0.
_ZERO_BY_DEFAULT = ("affine", "scaledtanh")


def onnx_lstm(
    X: Float[ArrayLike, "time batch input"],
    W: Float[ArrayLike, "directions gates input"],
    R: Float[ArrayLike, "directions gates hidden"],
    B: Float[ArrayLike, "directions biases"] | None = None,
    sequence_lens: Int[ArrayLike, " batch"] | None = None,
    initial_h: Float[ArrayLike, "directions batch hidden"] | None = None,
    initial_c: Float[ArrayLike, "directions batch hidden"] | None = None,
    P: Float[ArrayLike, "directions peepholes"] | None = None,
    precision: Precision = None,
    implementation: Implementation = None,
    **attributes: Any,
) -> tuple[
    Float[Array, "time directions batch hidden"],
    Float[Array, "directions batch hidden"],
    Float[Array, "directions batch hidden"],
]:
    """Computes ONNX's LSTM operator, with its inputs, attributes, gate order and layouts.

    With `layout=1`, `X` is `[batch, time, input]`, `Y` is `[batch, time, directions, hidden]` and the
    states are `[batch, directions, hidden]`. A row of length 0 gets zero states, as in onnxruntime.
    `precision` and `implementation` are those of `lstm`.

    Returns:
        `(Y, Y_h, Y_c)`, in `X`'s dtype.
    """
    inputs = X, W, R, B, sequence_lens, initial_h, initial_c, P
    return run_node(OPERATORS["lstm"], inputs, attributes, precision, implementation)


def onnx_gru(
    X: Float[ArrayLike, "time batch input"],
    W: Float[ArrayLike, "directions gates input"],
    R: Float[ArrayLike, "directions gates hidden"],
    B: Float[ArrayLike, "directions biases"] | None = None,
    sequence_lens: Int[ArrayLike, " batch"] | None = None,
    initial_h: Float[ArrayLike, "directions batch hidden"] | None = None,
    precision: Precision = None,
    implementation: Implementation = None,
    **attributes: Any,
) -> tuple[Float[Array, "time directions batch hidden"], Float[Array, "directions batch hidden"]]:
    """Computes ONNX's GRU operator, by the rules of `onnx_lstm`.

    ONNX's default is `linear_before_reset=0`, which takes the scan path. PyTorch and Keras export 1.

    Returns:
        `(Y, Y_h)`, in `X`'s dtype.
    """
    return run_node(OPERATORS["gru"], (X, W, R, B, sequence_lens, initial_h), attributes, precision, implementation)


def run_node(
    cell: Cell, inputs: Sequence[Any], attributes: Arrays, precision: Precision, implementation: Implementation
) -> Any:
    arrays = {name: array for name, array in zip(cell.inputs, inputs, strict=False) if array is not None}
    config = operator_config(cell, {name: np.shape(arrays[name]) for name in WEIGHTS if name in arrays}, attributes)
    batch_major = is_batch_major(attributes)
    y, [states] = run_stack(config, [(arrays, batch_major)], inputs[0], batch_major, precision, implementation)
    return as_output(config, y, batch_major, batch_major), *states


def run_stack(
    config: Config,
    nodes: Sequence[tuple[Arrays, bool]],
    x: ArrayLike,
    batch_major: bool,
    precision: Precision,
    implementation: Implementation,
) -> tuple[Array, list[list[Array]]]:
    """Runs nodes as one stack, given the first one's config, and each one's inputs and whether it is batch-major.

    Returns:
        The last one's output in our form and `x`'s layout, and each one's final states as ONNX has them.
    """
    cell, config = OPERATORS[config.cell], dataclasses.replace(config, num_layers=len(nodes))
    x = arguments.as_input(x, not batch_major, config.input_size)
    shape = (config.directions, x.shape[0 if batch_major else 1], config.hidden_size)

    def initial(name: str, arrays: Arrays, swapped: bool) -> Array:
        if name not in arrays:
            return jnp.zeros(shape, x.dtype)
        state, expected = arguments.as_floats(name, arrays[name]), (shape[1], *shape[::2]) if swapped else shape
        if state.shape != expected:
            raise ValueError(f"{name} must have the shape {expected} with layout={int(swapped)}, got {state.shape}.")
        return state.swapaxes(0, 1) if swapped else state

    carry = None
    if any(name in arrays for name in cell.states for arrays, _ in nodes):
        carry = config.to_carry([jnp.concatenate([initial(name, *node) for node in nodes]) for name in cell.states])
    layers = [
        operator_layer(cell, {name: arguments.as_floats(name, arrays[name]) for name in WEIGHTS if name in arrays})
        for arrays, _ in nodes
    ]
    lengths = nodes[0][0].get("sequence_lens")
    carry, y = cell.function(
        make_weights(layers, config), x, carry, lengths, None, not batch_major, precision, implementation
    )
    if lengths is not None:
        carry = jax.tree.map(lambda state: jnp.where(jnp.asarray(lengths)[None, :, None] > 0, state, 0), carry)
    parts = [jnp.split(state.astype(y.dtype), len(nodes)) for state in config.to_states(carry)[::-1]]
    return y, [
        [part[i].swapaxes(0, 1) if swapped else part[i] for part in parts] for i, (_, swapped) in enumerate(nodes)
    ]


def as_output(config: Config, y: Array, is_batch_major: bool, wanted_batch_major: bool) -> Array:
    """Our output as ONNX's Y."""
    y = y.reshape(*y.shape[:2], config.directions, config.hidden_size)
    y = y if is_batch_major == wanted_batch_major else y.swapaxes(0, 1)
    return y if wanted_batch_major else y.swapaxes(1, 2)


def operator_config(cell: Cell, shapes: Mapping[str, tuple[int, ...]], attributes: Arrays) -> Config:
    """The config of a node from its attributes and the shapes of W, R and, where it has them, B and P."""
    for name in ("W", "R"):
        if len(shapes.get(name, ())) != 3:
            raise ValueError(
                f"{name} must be [directions, {len(cell.gates)} * hidden, features], got the shape {shapes.get(name)}."
            )
    config = attributes_config(cell, attributes, shapes["W"][2], shapes["R"][2])
    d, hidden = config.directions, config.hidden_size
    gates = config.gates * hidden
    expected = {"W": (d, gates, config.input_size), "R": (d, gates, hidden), "B": (d, 2 * gates), "P": (d, 3 * hidden)}
    for name, shape in shapes.items():
        if shape != expected[name]:
            raise ValueError(
                f"{name} has the shape {shape}, but hidden_size={hidden} and direction={config.direction!r} "
                f"need {expected[name]}. Correct the attributes or the weights."
            )
    return dataclasses.replace(config, peepholes="P" in shapes) if isinstance(config, LSTMConfig) else config


def attributes_config(cell: Cell, attributes: Arrays, input_size: int = 1, hidden_size: int = 1) -> Config:
    """The config as far as the attributes decide it."""
    flag, field = cell.flag
    if unknown := sorted(attributes.keys() - {*ATTRIBUTES, flag}):
        raise ValueError(
            f"ONNX's {cell.config.cell.upper()} has no attribute {unknown}: "
            f"expected some of {', '.join(sorted([*ATTRIBUTES, flag]))}."
        )
    attributes = {name: value for name, value in attributes.items() if value is not None}
    config = cell.config(
        input_size=input_size,
        hidden_size=attributes.get("hidden_size", hidden_size),
        direction=_text(attributes.get("direction", "forward")),
        clip=attributes.get("clip"),
        **{field: attributes.get(flag, False)},
    )
    functions = read_activations(attributes, len(config.standard_activations), config.directions)
    return dataclasses.replace(config, activations=functions)


def operator_layer(cell: Cell, arrays: Arrays) -> LayerWeights:
    """Our layer from ONNX's W, R, B and P. NumPy's arrays stay NumPy's, and JAX's stay JAX's."""
    xp = np if isinstance(arrays["W"], np.ndarray) else jnp

    def reorder(array: Any, order: Sequence[int] = cell.gates) -> Any:
        blocks = xp.split(array, len(order), axis=1)
        return xp.concatenate([blocks[index] for index in order], axis=1)

    w, r = reorder(arrays["W"]), reorder(arrays["R"])
    biases = arrays["B"] if "B" in arrays else xp.zeros((len(w), 2 * w.shape[1]), w.dtype)
    b, recurrent_b = map(reorder, xp.split(biases.astype(state_dtype(biases.dtype)), 2, axis=1))
    if cell.config is LSTMConfig:
        return LayerWeights(w, r, b + recurrent_b, reorder(arrays["P"], _PEEPHOLES) if "P" in arrays else None)
    summed, b_hn = xp.split(recurrent_b, [2 * r.shape[2]], axis=1)
    return LayerWeights(w, r, b + xp.concatenate([summed, xp.zeros_like(b_hn)], axis=1), b_hn=b_hn)


def is_batch_major(attributes: Mapping[str, Any]) -> bool:
    if (layout := attributes.get("layout")) not in (None, 0, 1):
        raise ValueError(f"layout must be 0 (time first) or 1 (batch first), got {layout!r}.")
    return layout == 1


def read_activations(attributes: Arrays, count: int, directions: int) -> Any:
    """`count` functions for each direction. Each takes the next alpha and beta only if it has such a constant."""
    names = attributes.get("activations", ())
    if not len(names):
        return None
    if isinstance(names, str | bytes) or len(names) != count * directions:
        raise ValueError(
            f"activations must name {count} functions for each of {directions} direction(s), got {names!r}."
        )
    constants = {constant: iter(attributes.get(f"activation_{constant}", ())) for constant in ("alpha", "beta")}
    functions = []
    for name in names:
        default = Activation(_text(name))
        taken = {key: next(values, None) for key, values in constants.items() if getattr(default, key) is not None}
        if None in taken.values() and default.name == "thresholdedrelu":
            raise ValueError(
                f"{_text(name)} has no activation_alpha, and runtimes disagree on its default: the specification has "
                "1 and onnxruntime 0. Set activation_alpha to the one that the model means."
            )
        if default.name in _ZERO_BY_DEFAULT:
            taken = {key: 0.0 if given is None else given for key, given in taken.items()}
        functions.append(Activation(default.name, **taken))
    return tuple(itertools.batched(functions, count))


def _text(value: Any) -> Any:
    """onnx.helper gives string attributes as bytes."""
    return value.decode() if isinstance(value, bytes) else value
