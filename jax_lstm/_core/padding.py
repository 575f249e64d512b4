"""A wavefront's layers, for a hidden size that its stages cannot hand over.

They are filled up with copies of their last unit, which nothing reads. Units of zeros would turn an infinite input
into NaN, and with some activations hide a tiny h from the check for a redo.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jax_lstm._transforms import Launch, align, fused_layer
from jax_lstm._transforms.launch import Outputs
from pallas_kernels import Arguments, Weights


@functools.partial(jax.jit, static_argnames=("units", "launch"))
def padded_layers(arguments: Arguments, *, units: int, launch: Launch) -> Outputs:
    """`fused_layer`, run with so many `units` in each layer."""
    arguments = align(launch.argument_axes, launch.groups, arguments)
    hidden = arguments.weights.r.shape[2]

    def with_copies(array: Array, axis: int) -> Array:
        blocks = array.reshape(*array.shape[:axis], -1, hidden, *array.shape[axis + 1 :])
        last = jax.lax.stop_gradient(jax.lax.slice_in_dim(blocks, hidden - 1, hidden, axis=axis + 1))
        blocks = jnp.concatenate([blocks, jnp.repeat(last, units - hidden, axis + 1)], axis + 1)
        return jax.lax.collapse(blocks, axis, axis + 2)

    def unread(matrix: Array) -> Array:
        return jnp.pad(matrix, ((0, 0), (0, 0), (0, units - hidden)))

    first, *above = (each.weights for each in arguments.layers)
    layers = Weights(first.w, unread(first.r), first.b, tuple(Weights(unread(w), unread(r), b) for w, r, b, _ in above))
    weights, operands = jax.tree.map(functools.partial(with_copies, axis=1), (layers, arguments.operands))
    carry = jax.tree.map(functools.partial(with_copies, axis=2), arguments.carry)
    outputs, _ = fused_layer(arguments._replace(weights=weights, carry=carry, operands=operands), launch=launch)
    return jax.tree.map(lambda array: array[..., :hidden], outputs)
