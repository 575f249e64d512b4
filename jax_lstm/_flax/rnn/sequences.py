"""The sequences of a call to an `RNN`, in Flax's layout: any number of batch axes, before or after time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.recurrent import flip_sequences
from jaxtyping import Array, Bool, Int, Shaped

from jax_lstm._core import arguments


def options(rnn: Any, **given: bool | None) -> dict[str, Any]:
    """The call's options, with the module's own in place of `None`."""
    return {name: getattr(rnn, name) if value is None else value for name, value in given.items()}


@dataclasses.dataclass(frozen=True)
class Sequences:
    """A call's lengths are in one of two fields, or in neither if they change nothing.

    Attributes:
        seq_lengths: Lengths by our rules, in `0..steps`, as beside `resets` or `mask`.
        padded_lengths: Lengths by Flax's rules, of any value.
    """

    inputs: Shaped[Array, "..."]
    seq_lengths: Int[Array, " *batch"] | None
    padded_lengths: Int[Array, " *batch"] | None
    resets: Bool[Array, "*batch time"] | None
    mask: Bool[Array, "*batch time"] | None
    batch_shape: tuple[int, ...]
    time_major: bool
    reverse: bool
    keep_order: bool
    return_carry: bool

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
    return_carry: bool,
) -> Sequences:
    inputs = jnp.asarray(inputs)
    if inputs.ndim <= feature_axes:
        raise ValueError(f"inputs must have a time axis and {feature_axes} of features, got shape {inputs.shape}.")
    shape = inputs.shape[: inputs.ndim - feature_axes]
    steps, batch_shape = (shape[0], shape[1:]) if time_major else (shape[-1], shape[:-1])
    resets = arguments.as_flags("resets", resets, shape, time_major)
    mask = arguments.as_flags("mask", mask, shape, time_major)
    ours = padded = None
    if seq_lengths is not None:
        if resets is not None or mask is not None or steps == 0:
            ours = _broadcast("seq_lengths", arguments.clamped_lengths(_as_integers(seq_lengths), steps), batch_shape)
        else:
            padded = _padded_lengths(seq_lengths, batch_shape, reverse, return_carry)
    return Sequences(inputs, ours, padded, resets, mask, batch_shape, time_major, reverse, keep_order, return_carry)


def _padded_lengths(
    seq_lengths: Any, batch_shape: tuple[int, ...], reverse: bool, return_carry: bool
) -> Int[Array, " *batch"] | None:
    """Going forward, Flax reads the lengths only for the carry, and pairs a vector with the first batch axis."""
    are_read = reverse or return_carry
    lengths = _as_integers(seq_lengths).astype(jnp.int32) if are_read else jnp.asarray(seq_lengths)
    if not reverse and lengths.shape == batch_shape[:1]:
        lengths = jnp.expand_dims(lengths, range(1, len(batch_shape)))
    lengths = _broadcast("seq_lengths", lengths, batch_shape)
    return lengths if are_read else None


def _as_integers(seq_lengths: Any) -> Int[Array, " *batch"]:
    """Lengths are often floats, as the sums of a mask. Traced ones cannot be checked, and are rounded."""
    lengths = jnp.asarray(seq_lengths)
    if jnp.issubdtype(lengths.dtype, jnp.integer):
        return lengths
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(seq_lengths))
    values = np.zeros(0) if traced else np.asarray(seq_lengths, float)
    if (fractions := values[values != np.round(values)]).size:
        raise ValueError(f"seq_lengths must be whole numbers, got {fractions[0]}. Round them.")
    return jnp.round(lengths.astype(float)).astype(jnp.int32)


def _broadcast(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} must have the shape {shape}, or broadcast to it, got {array.shape}.")
    return jnp.broadcast_to(array, shape)
