"""Checks a call's arguments and brings them to the form that the layers take."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jax_lstm._core.config import Config
from jax_lstm._core.weights import Carry

type Precision = str | lax.Precision | None
type Implementation = Literal["mosaic", "xla"] | None
type Lengths = Int[ArrayLike, " batch"] | Sequence[int]
# Booleans, or 0 and 1 in any dtype.
type Flags = Shaped[ArrayLike, "batch time"]

# A warning points at the first frame outside these.
LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__) + os.sep)
# The values of `jax.default_matmul_precision` that TF32-grade products satisfy.
_AT_MOST_TF32 = {None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32"}
_AT_MOST_TF32 |= {"BF16_BF16_BF16", "BF16_BF16_F32", "F16_F16_F16", "F16_F16_F32"}


def is_highest(precision: Precision) -> bool:
    """Whether products must be float32-grade."""
    if precision is None:
        return needs_float32(jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]
    try:
        return lax.Precision(precision) == lax.Precision.HIGHEST
    except (ValueError, TypeError):
        raise ValueError(
            f"precision must be None, 'default', 'highest' or a lax.Precision, got {precision!r}."
        ) from None


def needs_float32(algorithm: object) -> bool:
    """Whether TF32-grade products fall short of a value of `jax.default_matmul_precision`."""
    return algorithm not in _AT_MOST_TF32


def check_path(precision: Precision, implementation: Implementation) -> None:
    is_highest(precision)
    if implementation not in (None, "mosaic", "xla"):
        raise ValueError(f"implementation must be None, 'mosaic' or 'xla', got {implementation!r}.")


def as_floats(name: str, value: Any, dtype: DTypeLike | None = None) -> Array:
    """`value` as a JAX array, of `dtype` if given, with a warning where that narrows float64."""
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating-point, got {array.dtype}. Convert it with .astype('float32').")
    if dtype is not None:
        array = array.astype(dtype)
    if getattr(value, "dtype", None) == np.float64 and array.dtype != np.float64:
        remedy = "use float64 throughout" if jax.enable_x64.value else "turn on jax_enable_x64"
        warnings.warn(
            f"{name} is float64 and is narrowed to {array.dtype}. Convert it yourself, or {remedy}.",
            skip_file_prefixes=LIBRARIES,
        )
    return array


def is_time_major(time_major: bool | None, config: Config) -> bool:
    """The layout that a call or a module asks for, or else the config's."""
    if not isinstance(time_major, int | np.bool | None) or time_major not in (None, False, True):
        raise TypeError(f"time_major must be True or False, and static under jax.jit, got {time_major!r}.")
    return config.time_major if time_major is None else bool(time_major)


def check_required(config: Config, **given: bool) -> None:
    """Raises if an argument that the config requires is not given."""
    if missing := [name for name in config.required_inputs if not given.get(name, True)]:
        raise ValueError(
            f"These weights need {' and '.join(missing)}: their source model computes or fixes values that weights "
            "cannot hold, so a default would give another result. Pass the model's own values. For an ONNX file, "
            "list_onnx shows fixed lengths, and load_onnx_model runs the whole model."
        )


def as_input(x: ArrayLike, time_major: bool, features: int | None) -> Float[Array, "batch time input"]:
    """The input sequences. `features=None` accepts any width."""
    x = as_floats("x", x)
    expected = f"[{'time, batch' if time_major else 'batch, time'}, {features or 'features'}]"
    if x.ndim != 3:
        remedy = (
            "Add an axis of size 1 for one sequence or one step." if x.ndim < 3 else "Merge or vmap the batch axes."
        )
        raise ValueError(f"x must have rank 3, {expected}, got shape {x.shape}. {remedy}")
    if features not in (None, x.shape[-1]):
        raise ValueError(f"x must have {features} features, {expected}, got {x.shape[-1]} in shape {x.shape}.")
    return x


def state_shapes(config: Config, batch: int) -> list[tuple[int, int, int]]:
    return [(config.num_layers * config.directions, batch, size) for size in config.state_sizes]


def default_carry(config: Config, batch: int, dtype: DTypeLike) -> Carry:
    """The config's constant initial state for a batch, or zeros."""
    shapes = state_shapes(config, batch)
    if config.initial_carry is None or batch == 0:
        return tuple(jnp.zeros(shape, dtype) for shape in shapes)
    states = [np.asarray(state, dtype) for state in config.to_states(config.initial_carry)]
    for rows in (state.shape[1] for state in states):
        if rows not in (1, batch):
            raise ValueError(
                f"The model's own initial state has {rows} different rows, so it needs a batch of {rows}, "
                f"got {batch}. Pass initial_carry to run another batch size."
            )
    return tuple(map(jnp.broadcast_to, states, shapes))


def as_carry(carry: Any, config: Config, batch: int, dtype: DTypeLike) -> Carry | None:
    """The initial carry as a tuple of states, or `None` for zeros. A state of one row serves every row."""
    if carry is None:
        return None if config.initial_carry is None else default_carry(config, batch, dtype)
    shapes = state_shapes(config, batch)
    form = "a pair (c, h), each" if len(shapes) > 1 else "h alone,"
    sizes = " and ".join(map(str, dict.fromkeys(shapes)))
    expected = f"initial_carry must be {form} [layers * directions, batch or 1, its width] = {sizes}"

    def refuse(remedy: str = "") -> TypeError:
        return TypeError(f"{expected}, got {jax.tree.map(np.shape, carry)} in a {type(carry).__name__}.{remedy}")

    if len(shapes) > 1 and not isinstance(carry, tuple | list):
        raise refuse()
    given = config.to_states(carry)
    if any(_may_be_a_carry(state, len(shapes)) for state in given):
        raise refuse(
            " If these are Flax's carries, one for each layer and direction, stack them: "
            "jax.tree.map(lambda *states: jnp.stack(states), *carries)."
        )
    if len(given) != len(shapes) or any(state is None or isinstance(state, Mapping) for state in given):
        raise refuse()
    states = [as_floats("initial_carry", state, dtype) for state in given]
    if any(state.shape not in (shape, (shape[0], 1, shape[2])) for state, shape in zip(states, shapes, strict=True)):
        raise ValueError(f"{expected}, got {' and '.join(str(state.shape) for state in states)}.")
    return tuple(map(jnp.broadcast_to, states, shapes))


def _may_be_a_carry(state: Any, states: int) -> bool:
    """Whether what stands for one state is a sequence of arrays that could mean something else than their stack."""
    if not isinstance(state, tuple | list) or not any(np.ndim(leaf) for leaf in jax.tree.leaves(state)):
        return False
    # A pair in c's place may be one layer's (c, h), and any sequence in a lone h's place an LSTM's carry.
    return states in (1, len(state))


def _on_host(value: Any) -> np.ndarray | None:
    """The values, unless they are traced or partly on another host."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return None
    return np.asarray(value)


def as_lengths(seq_lengths: Lengths, batch: int, steps: int) -> Int[Array, " batch"]:
    """The lengths as int32 in `0..steps`: concrete ones are checked, traced ones clamped."""
    lengths = jnp.asarray(seq_lengths)
    if lengths.shape != (batch,):
        remedy = " Pass flags for each step as mask." if lengths.ndim == 2 else ""
        raise ValueError(f"seq_lengths must have shape [batch] = ({batch},), got {lengths.shape}.{remedy}")
    if (values := _on_host(seq_lengths)) is None or jax.export.is_symbolic_dim(steps):
        return clamped_lengths(lengths, steps)
    _check_integers(lengths)
    if (outside := np.flatnonzero((values < 0) | (values > steps))).size:
        raise ValueError(
            f"seq_lengths must be in 0..{steps}, the input's time steps, got {values[outside[0]]} in row {outside[0]}."
        )
    return lengths.astype(jnp.int32)


def clamped_lengths(lengths: Int[Array, " *batch"], steps: int) -> Int[Array, " *batch"]:
    _check_integers(lengths)
    if lengths.size == 0:
        return lengths.astype(jnp.int32)
    # A wide or unsigned value must not wrap around in int32.
    widest = min(jnp.iinfo(jnp.int32).max, jnp.iinfo(lengths.dtype).max)
    return jnp.minimum(jnp.clip(lengths, 0, widest).astype(jnp.int32), steps)


def _check_integers(lengths: Array) -> None:
    # An empty list becomes an array of floats.
    if lengths.size != 0 and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"seq_lengths must be integers, got {lengths.dtype}.")


def as_flags(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], time_major: bool
) -> Bool[Array, "batch time"] | None:
    """`resets` or `mask`: a boolean for each step of each row, from 0 and 1 in any dtype. Concrete ones are checked."""
    if value is None:
        return None
    flags = jnp.asarray(value)
    if flags.shape != shape:
        axes = "[time, batch]" if time_major else "[batch, time]"
        raise ValueError(f"{name} must have shape {axes} = {shape}, got {flags.shape}.")
    if flags.dtype != jnp.bool and (values := _on_host(value)) is not None:
        others = values[(values != 0) & (values != 1)]
        if others.size:
            raise ValueError(f"{name} must hold booleans, or only 0 and 1, got {others[0]}. Compare them first.")
    return flags.astype(jnp.bool)
