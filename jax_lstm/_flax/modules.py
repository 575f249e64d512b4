"""What the linen and the NNX modules share: making their parameters and preparing a call. Imports no NNX."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._core.config import Config, StackConfig
from jax_lstm._core.weights import LayerWeights, layer_shapes, state_dtype

type LayerParams = Mapping[str, Array]

KERNEL_INIT = jax.nn.initializers.lecun_normal()
RECURRENT_KERNEL_INIT = jax.nn.initializers.orthogonal()
BIAS_INIT = jax.nn.initializers.zeros
# A warning points at the first frame outside these. A dataclass's generated `__init__` lies in "<string>".
_LIBRARIES = (*arguments.LIBRARIES, os.path.dirname(flax.__file__) + os.sep, "<string")


def layer_name(index: int) -> str:
    """A layer's key in a checkpoint."""
    return f"layer_{index}"


def check_options(
    precision: Precision,
    implementation: Implementation,
    dropout_rate: float,
    num_layers: int,
    dtype: DTypeLike | None,
    param_dtype: DTypeLike | None,
    **rates: float,
) -> None:
    arguments.check_path(precision, implementation)
    for name, rate in {"dropout_rate": dropout_rate, **rates}.items():
        if not 0 <= rate <= 1:
            raise ValueError(f"{name} must be between 0 and 1, got {rate!r}.")
    if dropout_rate and num_layers == 1:
        warnings.warn(
            f"dropout_rate={dropout_rate} does nothing: it acts between layers, and this module has one. "
            "Use recurrent_dropout_rate, or apply Flax's Dropout to the input or the output.",
            skip_file_prefixes=_LIBRARIES,
        )
    for name, value in (("dtype", dtype), ("param_dtype", param_dtype)):
        if value is not None and not jnp.issubdtype(value, jnp.floating):
            raise TypeError(f"{name} must be floating-point, got {jnp.dtype(value)}.")


def check_forget_bias(forget_bias: float, has_weights: bool) -> None:
    if not math.isfinite(forget_bias):
        raise ValueError(f"forget_bias must be finite, got {forget_bias!r}.")
    if forget_bias and has_weights:
        raise ValueError(
            "forget_bias is added to fresh biases, and this module is given its weights. "
            "To shift their forget gates, add to the second quarter of each layer's b."
        )


def check_no_zoneout(zoneout_rate: float) -> None:
    """For `to_weights`."""
    if zoneout_rate:
        raise ValueError(
            f"With zoneout_rate={zoneout_rate}, each state keeps that share of its old value after training too, and "
            "weights cannot say so. Keep running the module, or set zoneout_rate to 0 if you want only its arrays."
        )


def plain_config(
    kind: type[Config], input_size: int, hidden_size: int, num_layers: int, bidirectional: bool, **fields: Any
) -> Config:
    return kind(input_size, hidden_size, num_layers, "bidirectional" if bidirectional else "forward", **fields)


def with_layout(config: Config, time_major: bool | None) -> Config:
    """The config with a module's own layout, if it has one."""
    time_major = arguments.is_time_major(time_major, config)
    return config if time_major == config.time_major else dataclasses.replace(config, time_major=time_major)


def sizes(config: Config) -> tuple[int, int, bool]:
    """The hidden size, `num_layers` and `bidirectional`, as both modules' constructors take them."""
    return config.hidden_size, config.num_layers, config.directions == 2


def check_config(config: Config, kind: type[Config]) -> None:
    if not isinstance(config, kind):
        remedy = f"Pass weights.config or {kind.__name__}.from_json(text)."
        if isinstance(config, StackConfig):
            remedy = f"Use the module {config.cell.upper()}."
        raise TypeError(f"Expected {kind.__name__}, got {type(config).__name__}. {remedy}")


def fresh_params(
    key: PRNGKeyArray,
    config: Config,
    index: int,
    initializers: tuple[Initializer, Initializer, Initializer],
    param_dtype: DTypeLike | None,
    forget_bias: float,
) -> LayerParams:
    """A layer's parameters from the initializers of `w`, `r` and `b`, which also serve `proj` and `b_hn`.

    As in linen's cells, each gate is drawn alone, as `[input, hidden]`: that sets the fans and what is orthogonal.
    """
    dtype = jnp.float32 if param_dtype is None else param_dtype
    shapes = layer_shapes(config, index)

    def draw(key: PRNGKeyArray, shape: tuple[int, ...], initializer: Initializer, gates: int) -> Array:
        # Drawn in at least float32, since the orthogonal initializer has no 16-bit form.
        keys = jax.random.split(key, gates * config.directions)
        blocks = [initializer(key, (*shape[2:], shape[1] // gates), state_dtype(dtype)) for key in keys]
        if not isinstance(blocks[0], jax.Array | np.ndarray):
            raise TypeError(
                f"An initializer must return a plain array, got {type(blocks[0]).__name__}. "
                "Leave out with_partitioning: the kernels need a layer's whole weights on each device."
            )
        return jnp.moveaxis(jnp.stack(blocks), -1, 1).reshape(shape).astype(dtype)

    kernel_init, recurrent_kernel_init, bias_init = initializers
    # The order numbers the random keys.
    sources = {
        "w": (kernel_init, config.gates),
        "r": (recurrent_kernel_init, config.gates),
        "b": (bias_init, config.gates),
        "p": (jax.nn.initializers.zeros, 1),
        "proj": (kernel_init, 1),
        "b_hn": (bias_init, 1),
    }
    params = {
        name: draw(jax.random.fold_in(key, position), shapes[name], *source)
        for position, (name, source) in enumerate(sources.items())
        if name in shapes
    }
    if forget_bias:
        params["b"] = params["b"].at[:, config.hidden_size : 2 * config.hidden_size].add(float(forget_bias))
    return params


def packed_params(layer: LayerWeights, precision: Precision, param_dtype: DTypeLike | None) -> LayerParams:
    """A layer's parameters from existing weights: the init hook. float64 stays so unless `param_dtype` is given."""
    arrays = {name: array for name, array in vars(layer).items() if array is not None}
    if param_dtype is None:
        arrays = {name: arguments.as_floats("A weight", array) for name, array in arrays.items()}
        param_dtype = state_dtype(*(array.dtype for array in arrays.values()))
    dtype = jnp.dtype(param_dtype)
    return _pack(arrays, dtype, to_tf32=dtype == jnp.float32 and not arguments.is_highest(precision))


@functools.partial(jax.jit, static_argnames=("dtype", "to_tf32"))
def _pack(arrays: LayerParams, dtype: DTypeLike, to_tf32: bool) -> LayerParams:
    # Copies, so that a training step that donates the parameters leaves the caller's weights alive.
    params = {name: jnp.array(array, dtype, copy=True) for name, array in arrays.items()}
    if to_tf32:
        params |= {name: lax.reduce_precision(params[name], exponent_bits=8, mantissa_bits=10) for name in "wr"}
    return params


def module_input(x: ArrayLike, dtype: DTypeLike | None, time_major: bool) -> Float[Array, "batch time input"]:
    """The input in the module's `dtype`. Narrowing that was asked for gets no warning."""
    if dtype is not None and jnp.issubdtype((array := jnp.asarray(x)).dtype, jnp.floating):
        x = array.astype(dtype)
    return arguments.as_input(x, time_major, features=None)


def initial_carry(config: Config, input_shape: Sequence[int], dtype: DTypeLike | None) -> Any:
    """The default carry for an input of this shape, or for one step of it, as Flax's cells are given."""
    if len(input_shape) not in (2, 3):
        raise ValueError(f"input_shape must be the input's shape or (batch, features), got {input_shape}.")
    arguments.check_required(config, initial_carry=False)
    batch = input_shape[-2] if config.time_major else input_shape[0]
    return config.to_carry(arguments.default_carry(config, batch, state_dtype(dtype or jnp.float32)))
