"""What a GPU offers the kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

_KB, _MB = 1 << 10, 1 << 20
PORTABLE_CLUSTER = 8  # blocks, which CUDA guarantees wherever there are clusters
# A cluster lies within one of Hopper's eight GPCs. With more multiprocessors than this, one of them has sixteen.
_FULL_HOPPER = 8 * 15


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
    shared_bytes: int = 227 * _KB
    l2_bytes: int = 50 * _MB
    max_cluster: int = 16
    registers: int = 1 << 16

    @classmethod
    def of(cls, capability: tuple[int, int], multiprocessors: int, partitioned: bool = False) -> "Device":
        """A GPU of a known architecture, or a MIG slice of one if it is `partitioned`."""
        shared_bytes, l2_bytes, max_cluster = ARCHITECTURES[capability]
        if capability == (9, 0) and multiprocessors > _FULL_HOPPER and not partitioned:
            max_cluster = 16
        return cls(multiprocessors, capability, shared_bytes, l2_bytes, min(max_cluster, multiprocessors))

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    def shared_bytes_each(self, blocks: int) -> int:
        """The shared memory for each of some blocks on one multiprocessor. The driver takes a kilobyte of each's."""
        return (self.shared_bytes + _KB) // blocks - _KB


# By compute capability: a block's shared memory, the L2 cache and the largest cluster. Caches differ between the
# chips of one architecture, but they decide only speed.
ARCHITECTURES = {
    (8, 0): (163 * _KB, 40 * _MB, 1),
    (8, 6): (99 * _KB, 6 * _MB, 1),
    (8, 7): (163 * _KB, 4 * _MB, 1),
    (8, 9): (99 * _KB, 48 * _MB, 1),
    (9, 0): (227 * _KB, 50 * _MB, PORTABLE_CLUSTER),
    (10, 0): (227 * _KB, 126 * _MB, PORTABLE_CLUSTER),
    (10, 3): (227 * _KB, 126 * _MB, PORTABLE_CLUSTER),
    (11, 0): (227 * _KB, 32 * _MB, PORTABLE_CLUSTER),
    (12, 0): (99 * _KB, 96 * _MB, PORTABLE_CLUSTER),
    (12, 1): (99 * _KB, 24 * _MB, PORTABLE_CLUSTER),
}


def read(gpus: Sequence[Any]) -> Device | str:
    """The limits of the GPUs that may run a call, or why the kernels cannot. Without any, those of the default."""
    kinds = sorted({gpu.device_kind for gpu in gpus})
    capabilities = {gpu.compute_capability for gpu in gpus}
    if len(capabilities) > 1 or len(kinds) > 1:
        return f"the kernels are planned for one kind of GPU, and this process has {' and '.join(kinds)}"
    if not gpus:
        return Device()
    known = {f"{major}.{minor}": (major, minor) for major, minor in ARCHITECTURES}
    if (capability := capabilities.pop()) not in known:
        return f"the kernels need compute capability {', '.join(known)}, and {kinds[0]} has {capability}"
    return Device.of(known[capability], min(gpu.core_count for gpu in gpus), partitioned="MIG" in kinds[0])
