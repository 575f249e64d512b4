"""Integer arithmetic inside a kernel."""

from typing import Any

import jax.numpy as jnp
from jax import lax


def divide(value: Any, divisor: int) -> tuple[Any, Any]:
    """`divmod` of a value that is not negative, which needs no correction for the sign."""
    if divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))
