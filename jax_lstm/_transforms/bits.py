"""Floats held as integers.

The kernels never write the tape's padding, so it holds whatever the memory did. As integers, it cannot set off
`jax.debug_nans` or `debug_infs` where a gradient's two passes are separate programs. XLA cancels the two casts.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped, UInt

from jax_lstm._transforms.axes import Arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    array: UInt[Array, "..."]
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})


def to_bits(arrays: Arrays) -> PyTree[Bits]:
    def convert(array: Shaped[Array, "..."]) -> Bits:
        return Bits(jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}"), array.dtype)

    return jax.tree.map(convert, arrays)


def from_bits(tree: PyTree[Bits]) -> Arrays:
    def convert(bits: Bits) -> Shaped[Array, "..."]:
        return jax.lax.bitcast_convert_type(bits.array, bits.dtype)

    with jax.debug_nans(False), jax.debug_infs(False):  # To find a real NaN, JAX runs a backward pass op by op.
        return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Bits))
