"""One layer on the kernels, with its gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jax_lstm import _passes
from jax_lstm._batching import align, fold
from jax_lstm._early_vmap import with_early_vmap
from jax_lstm._passes import Inputs, Launch, Outputs, Tape
from jax_lstm._weights import Carry, LayerWeights

type Residuals = tuple[Inputs, Float[Array, "_ _ output"], Tape]


@functools.partial(jax.jit, static_argnames="launch")
def fused_layer(
    layer: LayerWeights,
    x: Float[Array, "_ _ input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    *,
    launch: Launch,
) -> Outputs:
    """Run a layer on the kernels. Being jitted, layers of the same shapes are traced and lowered once."""
    w, r, b, carry = jax.tree.map(lambda array: array.astype(jnp.float32), (layer.w, layer.r, layer.b, carry))
    return _mappable(launch, Inputs(x, w, r, b, carry, seq_lengths, resets))


def _mappable(launch: Launch, inputs: Inputs) -> Outputs:
    """Under `grad` of `vmap`, calls that share their weights are one batch, with one sum for the weights' gradient."""
    layer = functools.partial(_layer, launch)

    def rule(size: int, mapped: PyTree[bool], inputs: Inputs) -> Outputs:
        if mapped.w or mapped.r or mapped.b or size == 0:
            return jax.vmap(layer, (jax.tree.map(lambda has_axis: 0 if has_axis else None, mapped),))(inputs)
        wider = functools.partial(_mappable, dataclasses.replace(launch, batch_axes=launch.batch_axes + 1))
        return fold(wider, launch.input_axes, launch.output_axes, size, mapped, inputs)

    return with_early_vmap(layer, rule, align(launch.input_axes, launch.batch_axes, inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(launch: Launch, inputs: Inputs) -> Outputs:
    return _passes.forward(launch, inputs, save=False)[0]


def _layer_forward(launch: Launch, inputs: Inputs) -> tuple[Outputs, Residuals]:
    outputs, tape = _passes.forward(launch, inputs, save=True)
    return outputs, (inputs, outputs[1], tape)


def _layer_backward(launch: Launch, residuals: Residuals, cotangents: Outputs) -> tuple[Inputs]:
    return (_passes.backward(launch, *residuals, cotangents),)


_layer.defvjp(_layer_forward, _layer_backward)
