"""Every private name of JAX and Flax that this package uses. Flax is imported only when one of its names is needed."""

from collections.abc import Callable
from typing import Any

from jax._src.config import _check_vma as check_vma
from jax._src.core import NamedAxisEffect, remove_explicit_mesh_axis_names

__all__ = [
    "NamedAxisEffect",
    "check_vma",
    "lift_to_linen",
    "remove_explicit_mesh_axis_names",
]


def lift_to_linen(
    run: Callable[[Callable[[], Any]], Any], function: Callable[[Any], Any], module: Any, read: Callable[[Any], Any]
) -> Any:
    """`function(module)` on the variables as `read` gives them, as a pure call that `run` gets and may trace."""
    from flax.core.lift import pack
    from flax.linen.transforms import lift_transform

    def transform(on_scopes: Callable[[Any], Any]) -> Any:
        def inner(make_scopes: Any, variables_of: Any, variables: Any, rngs: Any) -> Any:
            def call() -> tuple[Any, Any]:
                scopes = make_scopes(read(variables), rngs)
                return on_scopes(scopes), variables_of(scopes)

            return run(call)

        return pack(inner, (True,), (True,), (True,))

    return lift_transform(transform, function)(module)
