"""Flax's LSTM and GRU cells as one of our layers."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_lstm._core.activations import Activation
from jax_lstm._core.call import prepare
from jax_lstm._core.config import Config
from jax_lstm._core.weights import Carry, Weights, make_weights, state_dtype
from jax_lstm._flax.rnn import padded
from jax_lstm._flax.rnn.sequences import Sequences, broadcast
from jax_lstm._importers.arrays import config_of, join_directions, one_direction


class Projection(NamedTuple):
    kernel: Float[Array, "features gates"]
    bias: Float[Array, " gates"] | None = None


# What a cell reads: the projections of its input and then as many of its h, each in our order of gates.
type Params = Sequence[Projection]

_FLAX = os.path.dirname(flax.__file__) + os.sep
# Known by identity, not by value as in the importers: a user's function with the same values may have another gradient.
_ACTIVATIONS = (
    (jax.nn.sigmoid, Activation("sigmoid")),
    (jax.lax.logistic, Activation("sigmoid")),
    (jnp.tanh, Activation("tanh")),
    (jax.lax.tanh, Activation("tanh")),
    (jax.nn.hard_sigmoid, Activation("hardsigmoid", 1 / 6, 0.5)),
    (jax.nn.relu, Activation("relu")),
    (jax.nn.leaky_relu, Activation("leakyrelu")),
    (jax.nn.elu, Activation("elu")),
    (jax.nn.soft_sign, Activation("softsign")),
    (jax.nn.softplus, Activation("softplus")),
    (jax.nn.identity, Activation("affine")),
)


def _activation(function: Any) -> Activation | None:
    return next((activation for known, activation in _ACTIVATIONS if function is known), None)


def is_flaxs(owner: Any, name: str) -> bool:
    """Whether a class's or an object's method is the one that Flax wrote for it, with no wrapper but Flax's."""
    method = getattr(owner, name)
    if getattr(method, "__self__", owner) is not owner:
        return False
    while hasattr(method, "__code__") and method.__code__.co_filename.startswith(_FLAX):
        if not hasattr(method, "__wrapped__"):
            cls = owner if isinstance(owner, type) else type(owner)
            return method.__code__.co_qualname == f"{cls.__name__}.{name}"
        method = method.__wrapped__
    return False


def refusal(cell: Any, classes: tuple[type, ...], inputs: Any) -> str | None:
    """Why our layers may not compute what this cell does, as far as linen's and NNX's cells are alike."""
    if type(cell) not in classes:
        return f"the cell is a {type(cell).__name__}, not Flax's own LSTMCell, OptimizedLSTMCell or GRUCell"
    if not is_flaxs(type(cell), "__call__"):
        return f"{type(cell).__name__}.__call__ has been replaced"
    for name in ("gate_fn", "activation_fn"):
        if _activation(function := getattr(cell, name)) is None:
            label = getattr(function, "__name__", type(function).__name__)
            return f"the cell's {name}, {label}, is not one of the functions of jax.nn that the kernels have"
    dtypes = cell.dtype, cell.param_dtype, jnp.result_type(inputs)
    if any(dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return "the cell computes with complex numbers"
    return None


def run(rnn: Any, params: Params, dtype: DTypeLike | None, call: Sequences, carry: Any, fresh: bool) -> tuple[Any, Any]:
    """The carry, if the call returns it, and the outputs, with the shapes and dtypes that Flax gives them.

    Args:
        dtype: What the cell casts its input and its parameters to, if anything.
        fresh: Whether the carry is from the cell's `initialize_carry`.
    """
    cell, batch_shape = rnn.cell, call.batch_shape
    gates_dtype = dtype or jnp.result_type(call.inputs, *jax.tree.leaves(params))
    weights = _as_weights(params, jnp.dtype(gates_dtype))
    gate, inner = _activation(cell.gate_fn), _activation(cell.activation_fn)
    runs_on = call.padded_lengths is not None
    config = dataclasses.replace(
        weights.config,
        direction="reverse" if call.reverse and not runs_on else "forward",
        activations=[(gate, inner, inner)[: len(weights.config.standard_activations)]],
    )
    states = _as_states(carry, config, batch_shape)
    out_dtype = jnp.result_type(gates_dtype, *states)
    x = call.inputs.astype(gates_dtype)
    if out_dtype == jnp.float64:  # Our layers take the dtype of their states from their input.
        x = x.astype(out_dtype)

    def merge(array: Array | None, axis: int) -> Any:
        """Makes one axis of the batch axes, which begin at `axis`."""
        if array is None:
            return None
        return array.reshape(*array.shape[:axis], math.prod(batch_shape), *array.shape[axis + len(batch_shape) :])

    def split(array: Array, axis: int) -> Array:
        return array.reshape(*array.shape[:axis], *batch_shape, *array.shape[axis + 1 :])

    # Our layers are faster from a carry that is known to be zero.
    zeros = fresh and cell.carry_init in (None, jax.nn.initializers.zeros) and is_flaxs(cell, "initialize_carry")
    initial = None if zeros else config.to_carry([merge(s, 0)[None].astype(state_dtype(x.dtype)) for s in states])
    axis = 1 if call.time_major else 0

    def layer(x: Array, lengths: Array | None) -> tuple[Carry, Array]:
        final, y = prepare(
            dataclasses.replace(weights, config=config),
            x,
            initial,
            lengths,
            merge(call.resets, axis),
            bool(call.time_major),
            rnn.precision,
            rnn.implementation,
            merge(call.mask, axis),
        ).run(out_dtype=out_dtype)
        return tuple(state[0].astype(out_dtype) for state in config.to_states(final)), y

    if runs_on:
        options = {"reverse": call.reverse, "keep_order": call.keep_order, "return_carry": call.return_carry}
        final, y = padded.run(layer, merge(x, axis), merge(call.padded_lengths, 0), axis, **options)
        y = split(y, axis)
    else:
        final, y = layer(merge(x, axis), merge(call.seq_lengths, 0))
        y = call.in_flax_order(split(y, axis))
    return config.to_carry([split(state, 0) for state in final]) if call.return_carry else None, y


@functools.partial(jax.jit, static_argnames="dtype")
def _as_weights(params: Params, dtype: DTypeLike) -> Weights:
    def side_by_side(projections: Params) -> tuple[Array, Array]:
        kernels, biases = zip(*projections, strict=True)
        zeros = jnp.zeros_like(next((bias for bias in biases if bias is not None), kernels[0].sum(0)))
        return jnp.concatenate(kernels, axis=-1).T, jnp.concatenate([zeros if b is None else b for b in biases])

    params, half = jax.tree.map(lambda array: array.astype(dtype).astype(state_dtype(dtype)), params), len(params) // 2
    (w, input_bias), (r, recurrent_bias) = side_by_side(params[:half]), side_by_side(params[half:])
    layer = join_directions([one_direction("the cell", w, r, input_bias, recurrent_bias)])
    return make_weights([layer], config_of(layer))


def _as_states(carry: Any, config: Config, batch_shape: tuple[int, ...]) -> list[Array]:
    names, shape = config.state_names, (*batch_shape, config.hidden_size)
    structure: Any = jax.tree.structure(tuple(carry) if isinstance(carry, list) else carry)
    if structure != jax.tree.structure(config.to_carry(names)):
        raise TypeError(
            f"initial_carry must be this cell's {' and '.join(names)}, as from its initialize_carry, "
            f"got {jax.tree.map(jnp.shape, carry)}."
        )
    return [broadcast("The carry", jnp.asarray(state), shape) for state in config.to_states(carry)]
