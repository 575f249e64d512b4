"""What goes into a model and what comes out: names, shapes and types."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._onnx.graph.nodes import Node, Value, upstream
from jax_lstm._onnx.operators.registry import Tensor, cast
from jax_lstm._onnx.operators.rounding import with_float64
from jax_lstm._onnx.runtime.frame import is_traced

# A JAX array up to this size is fetched, if it is not traced, so that it can decide a shape.
_LARGEST_FETCHED = 16
# Their int64 results are positions and sizes.
_COUNTING = ("ArgMax", "ArgMin", "Shape", "Size", "NonZero", "Multinomial")


def check_names(what: str, given: object, needed: Collection[str], allowed: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict with the keys {_some(needed)}, got a {type(given).__name__}.")
    missing, extra = [name for name in needed if name not in given], [name for name in given if name not in allowed]
    problems = [f"lacks {_some(missing)}"] * bool(missing) + [f"has the extra {_some(extra)}"] * bool(extra)
    if problems:
        raise ValueError(f"{what} {' and '.join(problems)}. The model takes {_some(needed)}.")


def check_key(key: object, node: Node, other_outputs: Callable[[], list[str]]) -> None:
    if key is None:
        alternative = f" Or load it with outputs={names}, which do not sample." if (names := other_outputs()) else ""
        raise ValueError(
            f"In the model, {node} samples: call apply(params, inputs, key=jax.random.key(0)).{alternative}"
        )
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), got {key!r:.80}.") from error


def parameter_type(stored: np.ndarray) -> jax.ShapeDtypeStruct | np.ndarray:
    """What `as_parameter` needs of a stored tensor."""
    return stored.copy() if stored.dtype == np.float64 else jax.ShapeDtypeStruct(stored.shape, stored.dtype)


def as_parameter(name: str, given: Any, stored: jax.ShapeDtypeStruct | np.ndarray) -> Tensor:
    if np.shape(given) != stored.shape:
        raise ValueError(f"params[{name!r}] must have the shape {stored.shape}, got {np.shape(given)}.")
    given = given if isinstance(given, jax.Array) else np.asarray(given)
    if not isinstance(stored, np.ndarray) or given.dtype != np.float32:
        return cast(jnp, given, stored.dtype)
    # `jit` narrows float64 arguments. A number that is still the file's gets back the digits that this took.
    with np.errstate(all="ignore"):
        narrow = stored.astype(np.float32)
        lost = np.where(np.isfinite(narrow), stored - narrow, 0)
    return with_float64(lambda xs: xs[0].astype(np.float64) + jnp.where(xs[0] == narrow, xs[1], 0), [given, lost])


def as_input(value: Value, given: Any) -> Tensor:
    """An input in the file's type. One that is not traced stays known."""
    leaves = jax.tree.leaves(given)
    x = jnp.asarray(given) if any(map(is_traced, leaves)) else given
    if not isinstance(x, jax.Array) or (not is_traced(x) and x.size <= _LARGEST_FETCHED and x.is_fully_addressable):
        x = np.asarray(x)
    declared = value.declared
    if declared is not None and declared.shape is not None:
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in declared.shape.dims]
        if len(sizes) != x.ndim or any(size not in (None, actual) for size, actual in zip(sizes, x.shape, strict=True)):
            expected = ", ".join(str(getattr(size, "value", size) or "?") for size in declared.shape.dims)
            raise ValueError(f"The input {value.name!r} must have the shape [{expected}], got {list(x.shape)}.")
    if declared is None or not declared.dtype:
        return x
    dtype = declared.dtype.numpy()
    is_number = isinstance(given, int) and _kind(dtype) is jnp.floating
    if _kind(x.dtype) is not _kind(dtype) and not is_number:
        raise TypeError(f"The input {value.name!r} must be {dtype}, got {x.dtype}. Convert it with .astype.")
    if isinstance(x, np.ndarray) and _kind(dtype) is jnp.integer and (x.astype(dtype) != x).any():
        raise ValueError(f"The input {value.name!r} must be {dtype}, and has values outside that type's range.")
    return cast(np if isinstance(x, np.ndarray) else jnp, x, dtype)


def as_output(value: Value | None, x: Tensor) -> Any:
    """An output in JAX's default width, unless that could change an integer."""
    if isinstance(x, list):
        return [as_output(None, tensor) for run in x for tensor in run]
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if narrow != x.dtype and _kind(x.dtype) is jnp.integer:
        fits = (x.astype(narrow) == x).all() if isinstance(x, np.ndarray) else _holds_positions(value)
        narrow = narrow if fits else x.dtype
    return cast(jnp, x, narrow)


def _holds_positions(value: Value | None) -> bool:
    def counts(value: Value | None) -> bool:
        node = value.producer if value else None
        return node is not None and (node.op in _COUNTING or (node.op == "TopK" and value is node.outputs[-1]))

    moved = [source for node in upstream([value], Node.moved_inputs) for source in node.moved_inputs()]
    return all(counts(v) or bool(v and v.producer and v.producer.moved_inputs()) for v in [value, *moved])


def _kind(dtype: np.dtype) -> object:
    return next((kind for kind in (jnp.floating, jnp.integer, jnp.bool) if jnp.issubdtype(dtype, kind)), None)


def _some(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:8]))
    return f"{shown} and {len(names) - 8} more" if len(names) > 8 else shown or "nothing"
