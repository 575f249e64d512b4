"""Integer arithmetic inside a kernel."""

from typing import Any

import jax.numpy as jnp
from jax import lax


def divide(value: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod` of a value that is not negative, which needs no correction for the sign."""
    if not isinstance(divisor, int):  # without a sign, it takes half the instructions
        quotient = lax.div(value.astype(jnp.uint32), divisor.astype(jnp.uint32)).astype(jnp.int32)
        return quotient, value - quotient * divisor
    if divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1), value & (divisor - 1)
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))


def divide_up(value: Any, divisor: Any) -> Any:
    """The quotient of a value that is not negative, rounded up."""
    return -(-value // divisor) if isinstance(value, int) else divide(value + (divisor - 1), divisor)[0]
