"""One layer on the kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jax_lstm._core.refusals import SYMBOLIC, leave_kernels
from jax_lstm._transforms.axes import Groups
from jax_lstm._transforms.bits import to_bits
from jax_lstm._transforms.derivatives import differentiable
from jax_lstm._transforms.early_vmap import with_early_vmap
from jax_lstm._transforms.fallback import scan_forward
from jax_lstm._transforms.launch import Handover, Inputs, Launch, Outputs
from jax_lstm._transforms.sharding import align
from jax_lstm._transforms.vmap import fold
from pallas_kernels import Arguments


@functools.partial(jax.jit, static_argnames="launch")
def fused_layer(
    arguments: Arguments,
    handed: Handover = None,
    next_w: Float[Array, "directions rows output"] | None = None,
    *,
    launch: Launch,
) -> tuple[Outputs, Handover]:
    """Runs a layer on the kernels, which hands its output over if it knows the next layer's W.

    Being jitted, layers of the same shapes are traced and lowered once.
    """
    weights, carry, operands, next_w = jax.tree.map(lambda array: array.astype(jnp.float32), (*arguments[1:4], next_w))
    return _mappable(
        launch, Inputs(arguments._replace(weights=weights, carry=carry, operands=operands), handed, to_bits(next_w))
    )


def _mappable(launch: Launch, inputs: Inputs) -> tuple[Outputs, Handover]:
    """Under `grad` of `vmap`, calls that share their weights are one batch, with one sum for the weights' gradient."""

    def with_groups(groups: Groups, inputs: Inputs) -> tuple[Outputs, Handover]:
        one_call = dataclasses.replace(groups, own=groups.rows)
        return _mappable(dataclasses.replace(launch, groups=one_call), inputs)

    def rule(size: int, mapped: PyTree[bool], inputs: Inputs) -> tuple[Outputs, Handover]:
        if jax.export.is_symbolic_dim(size):  # so is the next layer's, which then reads no handover
            leave_kernels(launch.portable, SYMBOLIC)
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, mapped)
            one = jax.tree.map(lambda array, has_axis: array[0] if has_axis else array, inputs, mapped)
            unread = jax.tree.map(
                lambda like: jnp.zeros((size, *like.shape), like.dtype), jax.eval_shape(layer, one)[1]
            )
            return jax.vmap(functools.partial(scan_forward, launch), (axes.arguments,))(inputs.arguments), unread
        return fold(
            with_groups, launch.groups, launch.input_axes, (launch.output_axes, launch.row_axis), size, mapped, inputs
        )

    layer = functools.partial(differentiable, launch)
    return with_early_vmap(layer, rule, align(launch.input_axes, launch.groups, inputs))
