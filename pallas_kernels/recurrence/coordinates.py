"""Where a thread stands in its warp, block and team."""

from typing import Any

from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import block_in_cluster, cluster_index
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import WARP, Lanes


class Coordinates:
    """A thread's indices. Its team serves one `part` of the batch, with one set of weights.

    A block that takes the turns of others gives the `index` in the grid that they would have. If only some of the
    team's sequences are to run, `chosen` has a bit for each.
    """

    def __init__(
        self,
        layer: Layer,
        first_team: Int[Array, ""] | None = None,
        index: Int[Array, ""] | None = None,
        chosen: Lanes | None = None,
        one: Any = 1,
    ) -> None:
        geometry = layer.geometry
        self.layer, self.chosen, self._given = layer, chosen, (first_team, index, chosen)
        self.team_in_launch, self.block = divide(
            one * (cluster_index() if index is None else index), 1 if geometry.clustered else geometry.blocks
        )
        if geometry.clustered:
            self.block = one * block_in_cluster()
        self.team = self.team_in_launch if first_team is None else first_team + self.team_in_launch
        self.weight_set, self.part = divide(self.team, geometry.teams(layer.batch))
        self.member, self.direction = divide(self.weight_set, layer.directions)

        self.thread = one * ptx.thread_index()
        self.warp, self.lane = divide(self.thread, WARP)
        self.row, self.pair = divide(self.lane, 4)  # in an `mma`: the thread's row, and its pair of columns

    def again(self) -> "Coordinates":
        """The same, for use after the loop: addresses computed from these take no registers during it."""
        return Coordinates(self.layer.again(), *self._given, ptx.opaque_one())
