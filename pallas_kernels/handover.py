"""An inner layer of a stack writes the next one's operand, so that no pass has to convert it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.geometry import FRAGMENT
from pallas_kernels.layer import Options


class Handover(NamedTuple):
    """An output as float16 with a scale for each step. A sequence that was `redone` also has it in `float32`."""

    term: Float[Array, "ensemble _ _ output"]
    inv_scale: Float[Array, "ensemble _ _ 1"]
    float32: Float[Array, "ensemble _ _ output"]
    redone: Int[Array, "ensemble _ _ 1"]

    @staticmethod
    def is_possible(hidden: int, options: Options) -> bool:
        """It needs rows of whole fragments. Two terms would take as much room as the output itself."""
        return not options.cell.rounds and options.terms == 1 and len(options.reverse) * hidden % FRAGMENT == 0

    @property
    def values(self) -> Float[Array, "ensemble _ _ output"]:
        """For derivatives and for the scan. XLA drops them where the next layer's kernels are the only reader."""
        return jnp.where(self.redone != 0, self.float32, self.term.astype(jnp.float32) * self.inv_scale)


class Neighbours(NamedTuple):
    """What the layer below `handed` over, and the W of the layer above, if the output is to be handed to it.

    A large W may make up for units that are tiny beside the others. Both layers are then redone.
    """

    handed: Handover | None = None
    next_w: Float[Array, "ensemble directions rows output"] | None = None


ALONE = Neighbours()
