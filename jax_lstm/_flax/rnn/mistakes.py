"""Says what is wrong with an `RNN`'s input or carry, where its cell would only fail on some shape inside."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_lstm._flax.rnn.sequences import Sequences


@contextlib.contextmanager
def explained(
    cell: Any, call: Sequences, carry: Any, first_carry: Callable[[], Any], features: Callable[[], int | None]
) -> Iterator[None]:
    """Only a call that has failed is looked at, so whatever Flax accepts still runs."""
    try:
        yield
    except Exception as error:  # the cell is the user's code
        mistake = None
        with contextlib.suppress(Exception):  # and need not have an `initialize_carry`
            mistake = _wrong_width(call, features()) or _wrong_carry(cell, carry, jax.eval_shape(first_carry))
        if mistake is None:
            raise
        raise mistake from error


def _wrong_width(call: Sequences, features: int | None) -> Exception | None:
    shape = call.inputs.shape
    if features in (None, shape[-1]):
        return None
    return ValueError(f"inputs must have this cell's {features} features, got {shape[-1]} in shape {shape}.")


def _wrong_carry(cell: Any, carry: Any, like: Any) -> Exception | None:
    if len(set(map(jax.tree.structure, (carry, like)))) > 1:
        given, wanted = (jax.tree.map(jnp.shape, each) for each in (carry, like))
        states = "c and h" if "LSTM" in type(cell).__name__ and len(jax.tree.leaves(like)) == 2 else "states"
        return TypeError(f"initial_carry must be this cell's {states}, of the shapes {wanted}, got {given}.")
    for state, other in zip(jax.tree.leaves(carry), jax.tree.leaves(like), strict=True):
        if jnp.shape(state) != other.shape:
            return ValueError(f"A state of initial_carry must have the shape {other.shape}, got {jnp.shape(state)}.")
    return None
