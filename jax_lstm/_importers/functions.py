"""Tells what the Python functions in another library's layer compute, by calling them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


def identify(
    name: str, function: Any, apply: Callable[[np.ndarray], Any] | None = None, rounded: bool = False
) -> Activation:
    """Finds an activation by its values: a name does not say which version's function it is, or whose.

    Args:
        apply: Evaluates `function` on float32 points, if it does not take JAX's arrays.
        rounded: Whether `apply` computes in 16 bits.
    """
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
    halves = np.arange(6, dtype=np.float32).reshape(2, 1, 1, 3)
    merged = _outside_any_trace(lambda: np.asarray(merge_fn(*jnp.asarray(halves))))
    return merged is not None and np.array_equal(merged, np.concatenate(halves, axis=-1))


def draws_zeros(initializer: Callable[..., Any]) -> bool:
    if initializer is jax.nn.initializers.zeros:  # Known without a compilation
        return True
    return bool(_outside_any_trace(lambda: not np.asarray(initializer(jax.random.key(0), (1, 8), jnp.float32)).any()))


def _outside_any_trace[T](compute: Callable[[], T]) -> T | None:
    """The result of `compute` on concrete arrays, or `None` if it uses a tracer.

    The current trace and mesh belong to a thread. `jax.ensure_compile_time_eval` leaves neither `vmap` nor `shard_map`.
    """
    on_our_device = jax.default_device(jax.default_device.value)(compute)
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(on_our_device).result()
        except (jax.errors.UnexpectedTracerError, jax.errors.TracerArrayConversionError):
            return None
