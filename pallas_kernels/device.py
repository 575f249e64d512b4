"""What a GPU offers the kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Device:
    """Every limit that the plan and the tiles go by. The default is an H100 SXM.

    Attributes:
        shared_bytes: The most shared memory that a block may have, which leaves none for a second one.
        max_cluster: The blocks of the largest cluster that is sure to launch. One without clusters.
        registers: Those of a multiprocessor.
    """

    multiprocessors: int = 132
    capability: tuple[int, int] = (9, 0)
    shared_bytes: int = 227 << 10
    l2_bytes: int = 50 << 20
    max_cluster: int = 16
    registers: int = 1 << 16

    def shared_bytes_each(self, blocks: int) -> int:
        """What is left for each of some blocks on one multiprocessor, after the driver's, barriers and alignment."""
        return (self.shared_bytes + (1 << 10)) // blocks - (3 << 10)
