"""The LSTM's Mosaic GPU kernels for Hopper: arrays in, arrays out. Not public."""

from pallas_kernels.backward import Backward, backward
from pallas_kernels.forward import Forward, Saved, forward
from pallas_kernels.geometry import Device, Geometry, Options
from pallas_kernels.gradients import Gradients
from pallas_kernels.plan import may_stall, plan, refusal

__all__ = [
    "Backward",
    "Device",
    "Forward",
    "Geometry",
    "Gradients",
    "Options",
    "Saved",
    "backward",
    "forward",
    "may_stall",
    "plan",
    "refusal",
]
