"""A layer of a stack writes the next one's operand, so that no pass has to convert it.

Between the two, y is still float32, for derivatives and for the scan. The first layer widens what its kernel wrote,
the second narrows it again, and XLA cancels the two.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.geometry import FRAGMENT
from pallas_kernels.layer import Options


class Handover(NamedTuple):
    """Whether a layer's input comes straight from a layer that `gives` it, and whether its output goes to one."""

    takes: bool = False
    gives: bool = False

    @staticmethod
    def is_possible(hidden: int, options: Options, has_carry: bool) -> bool:
        """It needs an h with a fixed scale, in rows of whole fragments. Two terms would take as much room as y."""
        fixed = options.cell.states > 1 or not has_carry
        return fixed and options.terms == 1 and len(options.reverse) * hidden % FRAGMENT == 0


NO_HANDOVER = Handover()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HandedOver:
    """`values` that are exact in float16 once they have their `scale`."""

    values: Float[Array, "ensemble _ _ features"]
    scale: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, term: Float[Array, "ensemble _ _ features"], scale: float) -> "HandedOver":
        return cls(term.astype(jnp.float32) * (1 / scale), scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def term(self) -> Float[Array, "ensemble _ _ features"]:
        return (self.values * self.scale).astype(jnp.float16)
