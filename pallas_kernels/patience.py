"""Bounds the waits of a team that meets in device memory.

Nothing makes the blocks of such a team run at the same time. A thread that has waited too long records
that and never waits again: the kernel ends, and its caller discards the results.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Bool

from pallas_kernels import ptx
from pallas_kernels.assembly import Lanes, Ref, spread
from pallas_kernels.geometry import Geometry
from pallas_kernels.team import Layer, Place

TRIES = 1 << 18  # reads of device memory: a tenth of a second or more
TRIES_PER_STEP = 256  # a team may have to wait for an earlier one to end and make room for its last blocks


def mail(rows: int, words: int) -> dict[str, Array]:
    """Zeroed rows in device memory for the blocks' messages, and a last one that records a stall."""
    return {"mail": jnp.zeros((rows + 1, words), jnp.int32)}


def shared_words(geometry: Geometry) -> dict[str, int]:
    return {"patience": geometry.threads}


def stalled(layer: Layer, results: Mapping[str, Array]) -> Bool[Array, "members batch"] | None:
    """After the launch: whether any thread gave up."""
    if "mail" not in results:
        return None
    return jnp.broadcast_to(results["mail"][-1, 0] != 0, (layer.members, layer.batch))


class Patience:
    """The reads that a thread's next wait may take."""

    def __init__(self, place: Place, refs: Mapping[str, Ref]) -> None:
        self._mail, self._tries, self._thread = refs["mail"], refs["patience"], place.thread
        tries = min(TRIES + TRIES_PER_STEP * place.layer.steps, 2**31 - 1)
        ptx.store_shared(self._tries, self._thread, [spread(tries, jnp.int32)])

    def tries(self) -> Lanes:
        return ptx.load_shared(self._tries, self._thread, dtype=jnp.int32)[0]

    def give_up_if(self, missing: Lanes) -> None:
        """Records a wait that ended with something `missing`, and leaves each later one a single try."""
        gave_up, one = missing != 0, spread(1, jnp.int32)
        ptx.store_shared(self._tries, self._thread, [one], when=gave_up)
        ptx.store(self._mail, self._mail.shape[0] - 1, 0, [one], gave_up)
