"""Every private name of JAX and Flax that this package uses. Flax is imported only when one of its names is needed."""

from typing import Any

from jax._src.config import _check_vma as check_vma
from jax._src.config import persistent_cache_min_compile_time_secs
from jax._src.core import NamedAxisEffect, remove_explicit_mesh_axis_names

__all__ = [
    "NamedAxisEffect",
    "check_vma",
    "in_filter",
    "linen_has_interceptors",
    "persistent_cache_min_compile_time_secs",
    "remove_explicit_mesh_axis_names",
]


def in_filter(collections: Any, name: str) -> bool:
    """Whether one of linen's filters of variable collections selects this one."""
    from flax.core.scope import in_filter

    return in_filter(collections, name)


def linen_has_interceptors() -> bool:
    """Whether a call is inside `flax.linen.intercept_methods`."""
    from flax.linen.module import _global_interceptor_stack

    return bool(_global_interceptor_stack)
