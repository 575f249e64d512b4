"""Steps a cell through a call's sequences, in the spellings that cost the kernels least."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.recurrent import flip_sequences
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jax_lstm._core.arguments import Precision, is_highest
from jax_lstm._flax.rnn.sequences import Sequences
from jax_lstm._transforms.mesh_types import vary_like

# From a cell, a carry and a slice of the inputs to the next carry and the outputs.
type CallCell = Callable[[Any, Any, Any], tuple[Any, Any]]
# Flax's scan of the cell: from a step, a carry, time-major inputs and `reverse` to the final carry and the outputs.
type Scan = Callable[[CallCell, Any, Any, bool], tuple[Any, Any]]


def run(scan: Scan, call: Sequences, carry: Any, precision: Precision, can_reverse: bool) -> tuple[Any, Any]:
    """The carry to return and the outputs.

    Flax runs backwards by flipping the input. Unless the cell has a variable or a key for each step, `scan`
    `can_reverse` in its place, which spares the copies.
    """
    name = "highest" if is_highest(precision) else "default"
    with contextlib.nullcontext() if precision is None else jax.default_matmul_precision(name):
        carry = _sharded_by_rows(call, vary_like(carry, call.inputs))
        if call.padded_lengths is not None:
            return _run_through_padding(scan, call, carry, call.padded_lengths)
        return _run_with_flags(scan, call, carry, can_reverse)


def _run_with_flags(scan: Scan, call: Sequences, carry: Any, can_reverse: bool) -> tuple[Any, Any]:
    """Our rules. Without `resets`, `mask` and lengths, they are Flax's too."""
    x, real, starts = jax.tree.map(lambda a: jnp.moveaxis(a, call.time_axis, 0), (call.inputs, call.mask, call.resets))
    if real is not None or starts is not None:
        _check_rows(call, carry, "resets or mask")
    if call.seq_lengths is not None and len(x):
        within = _times(call) < call.seq_lengths[None]
        real = within if real is None else real & within
    if starts is not None:
        starts = _starts(starts, real, call.reverse)

    def step(cell: Any, carry: Any, inputs: tuple[Array, Array | None, Array | None]) -> tuple[Any, Any]:
        x, real, start = inputs
        carry = carry if start is None else _where(~start, carry)
        if real is None:
            return cell(carry, x)
        new, y = cell(carry, _where(real, x))
        return _where(real, new, carry), _where(real, y)

    def flip(tree: Any) -> Any:
        return jax.tree.map(lambda a: jnp.flip(a, 0), tree) if call.reverse and not can_reverse else tree

    carry, ys = scan(step, carry, flip((x, real, starts)), call.reverse and can_reverse)
    return carry, jax.tree.map(lambda y: call.in_flax_order(jnp.moveaxis(y, 0, call.time_axis)), flip(ys))


def _starts(
    resets: Bool[Array, " time *batch"], real: Bool[Array, " time *batch"] | None, reverse: bool
) -> Bool[Array, " time *batch"]:
    """The steps before which the carry is zeroed.

    Running backwards, a segment ends at its reset. The carry is zeroed right after that, if a real step is to come.
    """
    resets = resets if real is None else resets & real
    if not reverse:
        return resets
    starts = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])
    return starts if real is None else starts & (jnp.cumsum(real.astype(jnp.int32), 0) > 0)


def _run_through_padding(scan: Scan, call: Sequences, carry: Any, lengths: Int[Array, " *batch"]) -> tuple[Any, Any]:
    """Flax's `seq_lengths`: the cell runs on through the padding, and a length only picks a carry and an order."""

    def flip(sequence: Array) -> Array:
        return flip_sequences(sequence, lengths, len(call.batch_shape), call.time_major)

    x = jnp.moveaxis(flip(call.inputs) if call.reverse else call.inputs, call.time_axis, 0)
    if call.return_carry:
        # Flax indexes the steps with the length less one, so a length of 0 picks the last step.
        last = jnp.clip(jnp.where(lengths < 1, lengths + len(x), lengths) - 1, 0, len(x) - 1)
        carry, ys = _run_and_pick(scan, call, carry, x, last)
    else:
        carry, ys = scan(lambda cell, carry, x: cell(carry, x), carry, x, False)
    ys = jax.tree.map(lambda y: jnp.moveaxis(y, 0, call.time_axis), ys)
    return carry, jax.tree.map(flip, ys) if call.reverse and call.keep_order else ys


def _run_and_pick(
    scan: Scan, call: Sequences, carry: Any, x: Shaped[Array, "time ..."], last: Int[Array, " *batch"]
) -> tuple[Any, Any]:
    """The carry after each row's `last` step, and the outputs of all steps."""
    _check_rows(call, carry, "seq_lengths")

    def step(cell: Any, carry: Any, x: Array) -> tuple[Any, Any]:
        carry, y = cell(carry, x)
        return carry, (carry, y)

    def pick(history: Shaped[Array, "time ..."]) -> Shaped[Array, "..."]:
        index = jnp.expand_dims(last, (0, *range(last.ndim + 1, history.ndim)))
        return jnp.take_along_axis(history, index, 0, mode="promise_in_bounds")[0]

    _, (carries, ys) = scan(step, carry, x, False)
    return jax.tree.map(pick, carries), ys


def _times(call: Sequences) -> Int[Array, " time *batch"]:
    return lax.broadcasted_iota(jnp.int32, (call.inputs.shape[call.time_axis], *call.batch_shape), 0)


def _has_rows(call: Sequences, state: Any) -> bool:
    return jnp.shape(state)[: len(call.batch_shape)] == call.batch_shape


def _check_rows(call: Sequences, carry: Any, argument: str) -> None:
    if not all(_has_rows(call, state) for state in jax.tree.leaves(carry)):
        raise ValueError(
            f"With {argument}, every array of the carry must begin with the batch axes, {call.batch_shape}, "
            f"got {jax.tree.map(jnp.shape, carry)}."
        )


def _sharded_by_rows(call: Sequences, carry: Any) -> Any:
    """Over explicit mesh axes, a scan's carry has to start as it will end: with its rows split as the input's are."""
    sharding, first = jax.typeof(call.inputs).sharding, int(call.time_major)
    if not any(rows := sharding.spec[first : first + len(call.batch_shape)]):
        return carry

    def shard(state: Any) -> Any:
        spec = jax.P(*rows, *jax.typeof(state).sharding.spec[len(rows) :])
        return jax.reshard(state, sharding.update(spec=spec)) if _has_rows(call, state) else state

    return jax.tree.map(shard, carry)


def _where(rows: Bool[Array, " *batch"], tree: Any, other: Any = None) -> Any:
    """`tree` in these rows, and `other` or zeros in the rest."""

    def select(array: Shaped[Array, "..."], otherwise: Array) -> Array:
        return jnp.where(jnp.expand_dims(rows, range(rows.ndim, array.ndim)), array, otherwise)

    return jax.tree.map(select, tree, jax.tree.map(jnp.zeros_like, tree) if other is None else other)
