"""A stack of layers as a plain function."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_lstm import _arguments, _dispatch
from jax_lstm._arguments import Implementation, Lengths, Precision
from jax_lstm._weights import Carry, LSTMWeights, check_weights, state_dtype


def lstm(
    weights: LSTMWeights,
    x: Float[ArrayLike, "batch time input"],
    initial_carry: Carry | None = None,
    seq_lengths: Lengths | None = None,
    resets: Bool[ArrayLike, "batch time"] | None = None,
    time_major: bool = False,
    precision: Precision = None,
    implementation: Implementation = None,
) -> tuple[Carry, Float[Array, "batch time output"]]:
    """Runs a stack of LSTM layers over a batch of sequences.

    Args:
        weights: From `load_onnx`, `from_torch`, `from_keras`, `from_flax` or a module's `to_weights`.
        x: `[batch, time, features]`, or `[time, batch, features]` with `time_major`.
        initial_carry: `(c, h)`, each `[layers * directions, batch, hidden]`. The default is the
            config's initial state, or zeros.
        seq_lengths: Each row's number of real steps. Later outputs are zero, and what `x` holds there
            reaches no value and no gradient.
        resets: Booleans shaped like `x`'s first two axes. True starts a new segment, from a zero state.
        time_major: Whether time is the first axis of `x`, `resets` and the output.
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.

    Returns:
        The final carry `(c, h)`, and the output `[batch, time, directions * hidden]` in `x`'s dtype.
    """
    return prepare(weights, x, initial_carry, seq_lengths, resets, time_major, precision, implementation).run()


def explain(
    weights: LSTMWeights,
    x: Float[ArrayLike, "batch time input"] | jax.ShapeDtypeStruct,
    initial_carry: Carry | None = None,
    seq_lengths: Lengths | None = None,
    resets: Bool[ArrayLike, "batch time"] | None = None,
    time_major: bool = False,
    precision: Precision = None,
    implementation: Implementation = None,
) -> str:
    """Says which path `lstm` would take with these arguments, and why, without running it.

    It raises what `lstm` would raise. A `jax.ShapeDtypeStruct` may stand for any array.
    """
    arguments = weights, x, initial_carry, seq_lengths, resets, time_major, precision, implementation
    leaves, tree = jax.tree.flatten(arguments)
    abstract = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    choices = []

    def choose(tracers: dict[int, Array]) -> None:
        arrays = jax.tree.unflatten(tree, (tracers.get(index, leaf) for index, leaf in enumerate(leaves)))
        choices.append(prepare(*arrays).choice)

    jax.eval_shape(choose, abstract)
    return "nothing to run: the input is empty" if choices[0] is None else str(choices[0])


@dataclasses.dataclass(frozen=True)
class Call:
    """A call whose arguments are checked and whose path is chosen. An empty input has no path."""

    weights: LSTMWeights
    x: Float[Array, "batch time input"]
    carry: Carry | None
    seq_lengths: Int[Array, " batch"] | None
    resets: Bool[Array, "batch time"] | None
    batch: int
    choice: _dispatch.Choice | None

    def run(
        self, between_layers: Callable[[Array], Array] = lambda y: y
    ) -> tuple[Carry, Float[Array, "batch time output"]]:
        config, y = self.weights.config, self.x
        dtype = state_dtype(y.dtype)
        if self.choice is None:
            empty = jnp.repeat(y[..., :1], config.directions * config.hidden_size, axis=-1)
            return self.carry or _arguments.default_carry(config, self.batch, dtype), empty

        carries = []
        for index, layer in enumerate(self.weights.layers):
            states = slice(index * config.directions, (index + 1) * config.directions)
            carry, y = _dispatch.run_layer(
                self.choice,
                layer,
                config,
                between_layers(y) if index else y,
                None if self.carry is None else (self.carry[0][states], self.carry[1][states]),
                self.seq_lengths,
                self.resets,
                out_dtype=self.x.dtype if index == config.num_layers - 1 else dtype,
            )
            carries.append(carry)
        c, h = (jnp.concatenate(states) for states in zip(*carries, strict=True))
        return (c, h), y


def prepare(
    weights: LSTMWeights,
    x: Float[ArrayLike, "batch time input"],
    initial_carry: Carry | None,
    seq_lengths: Lengths | None,
    resets: Bool[ArrayLike, "batch time"] | None,
    time_major: bool,
    precision: Precision,
    implementation: Implementation,
) -> Call:
    """Checks `lstm`'s arguments and chooses the path."""
    check_weights(weights)
    _arguments.check_implementation(implementation)
    highest = _arguments.is_highest(precision)
    config = weights.config
    weights = jax.tree.map(lambda array: _arguments.as_floats("A weight", array), weights)
    weights_dtype = state_dtype(*(array.dtype for array in jax.tree.leaves(weights)))
    weights = jax.tree.map(lambda array: array.astype(weights_dtype), weights)
    x = _arguments.as_input(x, time_major, config.input_size)
    batch, steps = (x.shape[1], x.shape[0]) if time_major else x.shape[:2]
    carry = _arguments.as_carry(initial_carry, config, batch, state_dtype(x.dtype))
    lengths = None if seq_lengths is None else _arguments.as_lengths(seq_lengths, batch, steps)
    starts = None if resets is None else _arguments.as_resets(resets, x.shape[:2], time_major)
    choice = None
    if batch and steps:
        choice = _dispatch.choose(
            config,
            x,
            time_major=time_major,
            highest=highest,
            implementation=implementation,
            weights_dtype=weights_dtype,
        )
    return Call(weights, x, carry, lengths, starts, batch, choice)
