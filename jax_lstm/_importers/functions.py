"""Tells what the Python functions in another library's layer compute, by calling them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jax_lstm._core.activations import Activation
from jax_lstm._importers.arrays import as_numpy

# The functions of Keras and of jax.nn that ONNX has too, with their constants there.
_KNOWN = (
    *map(Activation, ("sigmoid", "tanh", "relu", "softsign", "softplus", "elu", "affine", "leakyrelu")),
    Activation("leakyrelu", 0.2),
    Activation("hardsigmoid", 0.2, 0.5),  # Keras 2
    Activation("hardsigmoid", 1 / 6, 0.5),  # Keras 3 and JAX
)
# The far points tell relu from its capped relatives, and the near ones from those with a threshold.
_POINTS = np.array([-1e4, -30, -2.75, -1, -0.25, -1 / 128, 0, 1 / 128, 0.25, 1, 2.75, 30, 1e4], np.float32)
_TRIAL_BATCHES = (1, 64)


def identify(
    name: str, function: Any, apply: Callable[[np.ndarray], Any] | None = None, rounded: bool = False
) -> Activation:
    """Finds an activation by its values: a name does not say which version's function it is, or whose.

    Args:
        apply: Evaluates `function` on float32 points, if it does not take JAX's arrays.
        rounded: Whether `apply` computes in 16 bits.
    """
    if isinstance(function, Activation):
        return function
    if function is jax.nn.sigmoid or function is jnp.tanh:  # Flax's defaults, known without a compilation
        return Activation(function.__name__)
    rtol, atol = (5e-3, 1e-4) if rounded else (1e-5, 1e-6)

    def find() -> Activation | None:
        points = jnp.asarray(_POINTS)
        values = as_numpy(name, function(points) if apply is None else apply(_POINTS))
        candidates = _KNOWN if values.shape == points.shape else ()
        return next((known for known in candidates if np.allclose(values, known(points), rtol, atol)), None)

    if activation := _outside_any_trace(find):
        return activation
    raise ValueError(
        f"The {name} {getattr(function, '__name__', function)!r} cannot be represented. Use sigmoid, hard_sigmoid, "
        "tanh, relu, leaky_relu, elu, softsign, softplus or none, or keep this layer in its own library."
    )


def concatenates(merge_fn: Callable[..., Any]) -> bool:
    """Whether it joins two outputs along their features."""
    halves = np.arange(-12, 12, dtype=np.float32).reshape(2, 2, 2, 3)
    merged = _outside_any_trace(lambda: np.asarray(merge_fn(*jnp.asarray(halves))))
    return merged is not None and np.array_equal(merged, np.concatenate(halves, axis=-1))


def constant_states(draw: Callable[[PRNGKeyArray, int], Any]) -> list[Float[np.ndarray, "1 hidden"]] | None:
    """The states that `draw(key, batch)` gives every row, or `None` if they depend on anything."""

    def find() -> list[np.ndarray] | None:
        try:
            carries = [jax.tree.leaves(draw(jax.random.key(batch), batch)) for batch in _TRIAL_BATCHES]
        except (ValueError, TypeError):  # It is made for one batch size.
            return None
        states = [np.concatenate(parts).astype(np.float64) for parts in zip(*carries, strict=True)]
        is_constant = all(len(state) == sum(_TRIAL_BATCHES) and (state == state[0]).all() for state in states)
        return [state[:1] for state in states] if is_constant else None

    return _outside_any_trace(find)


def _outside_any_trace[T](compute: Callable[[], T]) -> T | None:
    """The result of `compute` on concrete arrays, or `None` if it uses a tracer.

    `jax.ensure_compile_time_eval` would leave neither `vmap` nor `shard_map`'s mesh.
    """
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        try:
            return compute()
        except (jax.errors.UnexpectedTracerError, jax.errors.TracerArrayConversionError):
            return None
