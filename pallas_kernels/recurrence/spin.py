"""Bounds the waits of a team that meets in device memory.

Nothing makes the blocks of such a team run at the same time. A thread that has waited too long records
that and never waits again: the kernel ends, and the pass is redone.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_kernels import ptx
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.coordinates import Coordinates

TRIES = 1 << 18  # reads of device memory: a tenth of a second or more
TRIES_PER_STEP = 256  # a team may have to wait for an earlier one to end and make room for its last blocks
_MOST_STEPS = 1 << 22  # that count, so that the tries fit 32 bits


type Report = Int[Array, "rows words"]
"""A matrix whose last row starts with a word that is not zero if any thread gave up."""


def workspace(teams: int, rows: int, words: int) -> Report:
    """Zeroed rows for each team, and a last one that records a stall."""
    return jnp.zeros((teams * rows + 1, words), jnp.int32)


def stalled(report: Report | Ref) -> Bool[Array, ""]:
    return report[report.shape[0] - 1, 0] != 0


class SpinBudget:
    """The reads that a thread's next wait may take. `budgets` is a word of shared memory for each thread."""

    def __init__(self, coords: Coordinates, workspace: Ref, budgets: Ref) -> None:
        self._workspace, self._budgets, self._thread = workspace, budgets, coords.thread
        tries = TRIES + TRIES_PER_STEP * jnp.minimum(coords.layer.steps, _MOST_STEPS)
        ptx.store_shared(budgets, self._thread, [splat(tries, jnp.int32)])

    def tries(self) -> Lanes:
        return ptx.load_shared(self._budgets, self._thread, dtype=jnp.int32)[0]

    def give_up_if(self, missing: Lanes) -> None:
        """Records a wait that ended with something `missing`, and leaves each later one a single try."""
        gave_up, one = missing != 0, splat(1, jnp.int32)
        ptx.store_shared(self._budgets, self._thread, [one], when=gave_up)
        ptx.store(self._workspace, self._workspace.shape[0] - 1, 0, [one], gave_up)
