"""Any other cell, which runs in Flax's own loop."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from jax_lstm._core import arguments, dispatch
from jax_lstm._flax.rnn.sequences import Sequences

# From a cell, a carry and a step's input to the next carry and the output.
type CellCall = Callable[[Any, Any, Array], tuple[Any, Any]]
# Flax's loop: from a step, a carry and time-major inputs to the final carry and the outputs.
type Loop = Callable[[CellCall, Any, Array], tuple[Any, Any]]


def left_to_flax(rnn: Any, reason: str, inputs: Any) -> contextlib.AbstractContextManager[Any]:
    """Raises or warns as the module's `implementation` demands. The context applies its `precision`."""
    dispatch.refuse(reason, inputs, rnn.implementation)
    if rnn.precision is not None and arguments.is_highest(rnn.precision):
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def run_with_flags(loop: Loop, call: Sequences, carry: Any) -> tuple[Any, Any]:
    """The final carry and the outputs with `resets` or `mask`, which Flax's `RNN` does not have."""
    batch_shape = call.batch_shape
    if any(jnp.shape(state)[: len(batch_shape)] != batch_shape for state in jax.tree.leaves(carry)):
        raise ValueError(
            f"With resets or mask, every array of the carry must begin with the batch axes, {batch_shape}, "
            f"got {jax.tree.map(jnp.shape, carry)}."
        )
    x, real, resets = jax.tree.map(lambda a: jnp.moveaxis(a, call.time_axis, 0), (call.inputs, call.mask, call.resets))
    shape = x.shape[0], *batch_shape
    real = jnp.ones(shape, bool) if real is None else real
    resets = jnp.zeros(shape, bool) if resets is None else resets
    if call.seq_lengths is not None:
        real &= jax.lax.broadcasted_iota(jnp.int32, shape, 0) < call.seq_lengths[None]
    # Flax's loop takes one array, so the flags travel as two more features.
    steps = jnp.concatenate([x.reshape(*shape, -1), jnp.stack([real, resets], -1).astype(x.dtype)], -1)

    def step(cell: Any, carried: tuple[Any, Array], features: Array) -> tuple[Any, Any]:
        # Running backwards, a segment ends at its reset, and the next real step starts another.
        carry, ended = carried
        real, reset = features[..., -2] != 0, features[..., -1] != 0
        start = ended if call.reverse else reset
        new, y = cell(_where(~start, carry), _where(real, features[..., :-2].reshape(call.step_shape)))
        return (_where(real, new, carry), jnp.where(real, reset, ended)), _where(real, y)

    def flip(sequence: Array) -> Array:
        return jnp.flip(sequence, 0) if call.reverse else sequence

    (carry, _), ys = loop(step, (carry, jnp.zeros_like(real[0])), flip(steps))
    return carry, jax.tree.map(lambda y: call.in_flax_order(jnp.moveaxis(flip(y), 0, call.time_axis)), ys)


def _where(rows: Bool[Array, " *batch"], tree: Any, other: Any = None) -> Any:
    """`tree` in these rows, and `other` or zeros in the rest."""

    def select(array: Shaped[Array, "..."], otherwise: Array) -> Array:
        return jnp.where(jnp.expand_dims(rows, range(rows.ndim, array.ndim)), array, otherwise)

    return jax.tree.map(select, tree, jax.tree.map(jnp.zeros_like, tree) if other is None else other)
