"""The normalizations, at inference. Their statistics are taken in float32 or wider."""

from typing import Literal

import jax.numpy as jnp
from jax import lax

from jax_lstm._onnx.operators.registry import Namespace, Statistic, Tensor, along, operator, widened

# One element in this many is read for a first estimate of a mean.
_PILOT_STRIDE = 64


def _moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mean = jnp.mean(x, axes, keepdims=True)
    return mean, jnp.mean(jnp.square(x - mean), axes, keepdims=True)


def _moments_in_one_pass(x: Tensor) -> tuple[Tensor, Tensor]:
    """Over all axes but the first and the last, for tensors so large that reading them is the cost.

    The mean of every n-th element is within sqrt(n) deviations of the true one. Moments about it therefore lose no
    more than a factor of n when they are subtracted, however far from zero the data is.
    """
    axes = tuple(range(1, x.ndim - 1))
    pilot = lax.stop_gradient(jnp.mean(lax.slice_in_dim(x, 0, None, _PILOT_STRIDE, axis=1), axes, keepdims=True))
    mean, square = (jnp.mean(moment, axes, keepdims=True) for moment in (x - pilot, jnp.square(x - pilot)))
    return pilot + mean, jnp.maximum(square - jnp.square(mean), 0)


@operator("InstanceNormalization", on_host=False)
def _instance_norm(xp: Namespace, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = jnp.moveaxis(widened(x), 1, -1)  # As the convolutions around it compute.
    mean, variance = _moments_in_one_pass(y)
    return jnp.moveaxis((y - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias, -1, 1).astype(x.dtype)


@operator("BatchNormalization", on_host=False)
def _batch_norm(
    xp: Namespace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Statistic,
    variance: Statistic,
    *,
    outputs: Literal[1],  # Before opset 14, further outputs are what asks for training.
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor:
    mean, variance = (lax.stop_gradient(widened(statistic)) for statistic in (mean, variance))
    mean, gain, bias = (along(vector, 1, x.ndim) for vector in (mean, scale * lax.rsqrt(variance + epsilon), bias))
    return ((widened(x) - mean) * gain + bias).astype(x.dtype)


@operator("LayerNormalization", on_host=False, outputs=3)
def layer_norm(
    xp: Namespace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = _moments(widened(x), tuple(range(axis % x.ndim, x.ndim)))
    gain = lax.rsqrt(variance + epsilon)
    y = (widened(x) - mean) * gain * scale
    return (y if bias is None else y + bias).astype(x.dtype), mean.astype(jnp.float32), gain.astype(jnp.float32)


@operator("GroupNormalization", on_host=False)
def _group_norm(
    xp: Namespace,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    """Before opset 21 there is a scale and a bias for each group, and from then on for each channel."""
    groups = widened(x).reshape(len(x), num_groups, -1)
    mean, variance = _moments(groups, (2,))
    y = ((groups - mean) * lax.rsqrt(variance + epsilon)).reshape(len(x), len(scale), -1)
    return (y * scale[:, None] + bias[:, None]).reshape(x.shape).astype(x.dtype)


# The second name is onnxruntime's.
@operator("RMSNormalization", "SimplifiedLayerNormalization", on_host=False)
def rms_norm(
    xp: Namespace, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor:
    square = jnp.mean(jnp.square(widened(x)), tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return (widened(x) * lax.rsqrt(square + epsilon) * scale).astype(scale.dtype)


@operator("LpNormalization", on_host=False)
def _lp_norm(xp: Namespace, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = jnp.sum(jnp.abs(widened(x)) ** p, axis, keepdims=True)
    return (x / jnp.where(total == 0, 1, total) ** (1 / p)).astype(x.dtype)
