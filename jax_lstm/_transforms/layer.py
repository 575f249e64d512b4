"""One layer on the kernels."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jax_lstm._core.refusals import SYMBOLIC, leave_kernels
from jax_lstm._core.weights import LayerWeights
from jax_lstm._transforms.axes import Groups
from jax_lstm._transforms.derivatives import differentiable
from jax_lstm._transforms.early_vmap import with_early_vmap
from jax_lstm._transforms.fallback import scan_forward
from jax_lstm._transforms.launch import Inputs, Launch, Outputs, States
from jax_lstm._transforms.sharding import align
from jax_lstm._transforms.vmap import fold
from pallas_kernels import Weights


@functools.partial(jax.jit, static_argnames="launch")
def fused_layer(
    layer: LayerWeights,
    x: Float[Array, "_ _ input"],
    carry: States | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    *,
    launch: Launch,
) -> Outputs:
    """Run a layer on the kernels. Being jitted, layers of the same shapes are traced and lowered once."""
    weights = Weights(layer.w, layer.r, layer.b, layer.p if layer.b_hn is None else layer.b_hn)
    weights, carry = jax.tree.map(lambda array: array.astype(jnp.float32), (weights, carry))
    return _mappable(launch, Inputs(x, weights, carry, seq_lengths, resets))


def _mappable(launch: Launch, inputs: Inputs) -> Outputs:
    """Under `grad` of `vmap`, calls that share their weights are one batch, with one sum for the weights' gradient."""

    def with_groups(groups: Groups, inputs: Inputs) -> Outputs:
        one_call = dataclasses.replace(groups, own=groups.rows)
        return _mappable(dataclasses.replace(launch, groups=one_call), inputs)

    def rule(size: int, mapped: PyTree[bool], inputs: Inputs) -> Outputs:
        if jax.export.is_symbolic_dim(size):
            leave_kernels(launch.portable, SYMBOLIC)
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, mapped)
            return jax.vmap(functools.partial(scan_forward, launch), (axes,))(inputs)
        return fold(with_groups, launch.groups, launch.input_axes, launch.output_axes, size, mapped, inputs)

    layer = functools.partial(differentiable, launch)
    return with_early_vmap(layer, rule, align(launch.input_axes, launch.groups, inputs))
