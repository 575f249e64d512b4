"""A call of a stack of layers, from its arguments to its result, for the functions and modules of every cell."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_lstm._core import arguments, dispatch, packing
from jax_lstm._core.arguments import Flags, Implementation, Lengths, Precision
from jax_lstm._core.regularizers import NO_REGULARIZERS, Regularizers
from jax_lstm._core.weights import Carry, Weights, check_weights, state_dtype


@dataclasses.dataclass(frozen=True)
class Call:
    """A call whose arguments are checked and whose path is chosen. An empty input has no path."""

    weights: Weights
    x: Float[Array, "batch time input"]
    carry: Carry | None
    seq_lengths: Int[Array, " batch"] | None
    resets: Bool[Array, "batch time"] | None
    mask: Bool[Array, "batch time"] | None
    batch_axis: int
    choice: dispatch.Choice | None
    regularizers: Regularizers

    def run(
        self, between_layers: Callable[[Array], Array] | None = None, out_dtype: DTypeLike | None = None
    ) -> tuple[Any, Float[Array, "batch time output"]]:
        """The final carry, as users see it, and the output, in the input's dtype unless another is given."""
        config, y = self.weights.config, self.x
        dtype, out_dtype = state_dtype(y.dtype), y.dtype if out_dtype is None else out_dtype
        if self.choice is None:
            carry = self.carry or arguments.default_carry(config, y.shape[self.batch_axis], dtype)
            return config.to_carry(carry), jnp.repeat(y[..., :1], config.output_size, axis=-1).astype(out_dtype)

        seq_lengths, resets, positions = self.seq_lengths, self.resets, None
        if self.mask is not None:
            y, seq_lengths, resets, positions = packing.pack(y, self.mask, seq_lengths, resets, self.batch_axis)
        carries, layers, handover, choice = [], self.weights.layers, None, self.choice
        if between_layers and isinstance(choice, dispatch.Kernels):
            choice = dataclasses.replace(choice, wavefront=None)
        for start in range(0, len(layers), choice.layers_at_once):
            stop = min(start + choice.layers_at_once, len(layers))
            sets = slice(start * config.directions, stop * config.directions)
            y = between_layers(y) if start and between_layers else y
            with jax.named_scope(choice.scope):
                carry, y, handover = dispatch.run_layers(
                    choice,
                    layers[start:stop],
                    config,
                    y,
                    None if self.carry is None else tuple(state[sets] for state in self.carry),
                    seq_lengths,
                    resets,
                    out_dtype=out_dtype if stop == len(layers) else dtype,
                    handed=handover,
                    next_layer=layers[stop] if stop < len(layers) and not between_layers else None,
                    regularizers=self.regularizers,
                )
            carries.append(carry)
        if positions is not None:
            y = packing.unpack(y, positions, self.batch_axis)
        if not config.keep_order:
            y = packing.last_step_first(y, self.seq_lengths, self.batch_axis)
        return config.to_carry([jnp.concatenate(states) for states in zip(*carries, strict=True)]), y


def prepare(
    weights: Weights,
    x: Float[ArrayLike, "batch time input"],
    initial_carry: Any,
    seq_lengths: Lengths | None,
    resets: Flags | None,
    time_major: bool | None,
    precision: Precision,
    implementation: Implementation,
    mask: Flags | None,
    regularizers: Regularizers = NO_REGULARIZERS,
) -> Call:
    """Checks the arguments of `lstm` or `gru` and chooses the path."""
    check_weights(weights)
    arguments.check_path(precision, implementation)
    highest = arguments.is_highest(precision)
    config = weights.config
    time_major = arguments.is_time_major(time_major, config)
    # A mask can say all that lengths do.
    has_lengths = seq_lengths is not None or mask is not None
    arguments.check_required(config, initial_carry=initial_carry is not None, seq_lengths=has_lengths)
    weights = jax.tree.map(lambda array: arguments.as_floats("A weight", array), weights)
    weights_dtype = state_dtype(*(array.dtype for array in jax.tree.leaves(weights)))
    weights = jax.tree.map(lambda array: array.astype(weights_dtype), weights)
    x = arguments.as_input(x, time_major, config.input_size)
    batch, steps = (x.shape[1], x.shape[0]) if time_major else x.shape[:2]
    carry = arguments.as_carry(initial_carry, config, batch, state_dtype(x.dtype))
    lengths = None if seq_lengths is None else arguments.as_lengths(seq_lengths, batch, steps)
    starts = arguments.as_flags("resets", resets, x.shape[:2], time_major)
    real = arguments.as_flags("mask", mask, x.shape[:2], time_major)
    choice = None
    if 0 not in (batch, steps):
        choice = dispatch.choose(
            config,
            x,
            time_major=time_major,
            highest=highest,
            implementation=implementation,
            weights_dtype=weights_dtype,
            regularizers=regularizers,
        )
    return Call(weights, x, carry, lengths, starts, real, 1 if time_major else 0, choice, regularizers)
