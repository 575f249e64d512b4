"""Flax's `seq_lengths`: the cell runs on through the padding, and a length only picks a carry and an order."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jax_lstm._core import packing
from jax_lstm._core.weights import Carry

# One of our layers, forward in time: from an input and our lengths, if any, to the final states and the outputs.
type Layer = Callable[[Array, Array | None], tuple[Carry, Array]]


def run(
    layer: Layer,
    x: Float[Array, "batch time input"],
    lengths: Int[Array, " batch"],
    batch_axis: int,
    *,
    reverse: bool,
    keep_order: bool,
    return_carry: bool,
) -> tuple[Carry, Float[Array, "batch time output"]]:
    """The states at each row's length, or none without `return_carry`, and the outputs of every step."""
    steps = x.shape[1 - batch_axis]

    def flip(sequence: Array) -> Array:
        """Reverses each row's real steps, and apart from them its padding. Twice is the identity."""
        times = jnp.expand_dims(jnp.arange(steps, dtype=jnp.int32), batch_axis)
        return packing.unpack(sequence, (jnp.expand_dims(lengths, 1 - batch_axis) - 1 - times) % steps, batch_axis)

    x = flip(x) if reverse else x
    final, y = layer(x, None)
    states: Carry = ()
    if return_carry:
        # Flax indexes the steps with the length less one, so a length of 0 picks the last step.
        last = jnp.clip(jnp.where(lengths < 1, lengths + steps, lengths) - 1, 0, steps - 1)
        h = packing.unpack(y, jnp.expand_dims(last, 1 - batch_axis), batch_axis).squeeze(1 - batch_axis)
        states = (_c_after(layer, x, last), h) if len(final) > 1 else (h,)
    return states, flip(y) if reverse and keep_order else y


def _c_after(
    layer: Layer, x: Float[Array, "batch time input"], step: Int[Array, " batch"]
) -> Float[Array, "batch hidden"]:
    """An LSTM's c is in no output, so it takes a second pass. Under `jit`, that is dropped if nothing reads c."""
    (c, _), _ = layer(x, step + 1)
    return c
