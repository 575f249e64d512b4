"""The sequences of a call to an `RNN`, in Flax's layout: any number of batch axes, before or after time."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences
from jaxtyping import Array, Bool, Int, Shaped

from jax_lstm._core import arguments


def options(rnn: Any, **given: bool | None) -> dict[str, Any]:
    """The call's options, with the module's own in place of `None`."""
    return {name: getattr(rnn, name) if value is None else value for name, value in given.items()}


@dataclasses.dataclass(frozen=True)
class Sequences:
    inputs: Shaped[Array, "..."]
    seq_lengths: Int[Array, " *batch"] | None
    resets: Bool[Array, "*batch time"] | None
    mask: Bool[Array, "*batch time"] | None
    batch_shape: tuple[int, ...]
    time_major: bool
    reverse: bool
    keep_order: bool

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else len(self.batch_shape)

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of what the cell reads at one step."""
        return self.inputs.shape[: self.time_axis] + self.inputs.shape[self.time_axis + 1 :]

    def in_flax_order(self, y: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        """From outputs that are aligned with the input: running backwards, Flax gives the last step's first."""
        if not self.reverse or self.keep_order:
            return y
        return flip_sequences(y, self.seq_lengths, len(self.batch_shape), self.time_major)


def as_sequences(
    inputs: Any,
    feature_axes: int,
    seq_lengths: Any,
    resets: Any,
    mask: Any,
    *,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
) -> Sequences:
    inputs = jnp.asarray(inputs)
    if inputs.ndim <= feature_axes:
        raise ValueError(f"inputs must have a time axis and {feature_axes} of features, got shape {inputs.shape}.")
    shape = inputs.shape[: inputs.ndim - feature_axes]
    steps, batch_shape = (shape[0], shape[1:]) if time_major else (shape[-1], shape[:-1])
    if seq_lengths is not None:
        # Flax too takes a length beyond the input, as that of a sequence that was cut short.
        seq_lengths = arguments.clamped_lengths(jnp.asarray(seq_lengths), steps)
        seq_lengths = broadcast("seq_lengths", seq_lengths, batch_shape)
    resets = arguments.as_flags("resets", resets, shape, time_major)
    mask = arguments.as_flags("mask", mask, shape, time_major)
    return Sequences(inputs, seq_lengths, resets, mask, batch_shape, time_major, reverse, keep_order)


def broadcast(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} must have the shape {shape}, or broadcast to it, got {array.shape}.")
    return jnp.broadcast_to(array, shape)
