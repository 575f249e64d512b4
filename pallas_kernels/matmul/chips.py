"""Each GPU's tiles."""

from typing import Any

from pallas_kernels.device import Device
from pallas_kernels.matmul.mma import MmaTiles
from pallas_kernels.matmul.tiles import Tiles
from pallas_kernels.matmul.wgmma import WgmmaTiles


def tiles_for(device: Device, *fields: Any, **named: Any) -> Tiles:
    """The other arguments are those of `Tiles`."""
    return (WgmmaTiles if device.has_wgmma else MmaTiles)(device, *fields, **named)
