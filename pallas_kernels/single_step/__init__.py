"""A layer that takes one step, as an acting agent calls it.

With one step there is no recurrence. One launch makes the operands, and the next multiplies `[x h]` by `[W R]` on the
tiles of `matmul/` and runs the cell on the sums, so the gates never reach device memory. A redo follows, as
it does any pass.
"""

from pallas_kernels.single_step.forward import forward, pays

__all__ = ["forward", "pays"]
