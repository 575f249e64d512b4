"""Mosaic GPU kernels for recurrent layers: arrays in, arrays out. Not public. docs/kernels.md is the guide."""

from pallas_kernels import cells, device, single_step
from pallas_kernels.device import Device
from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import Handover
from pallas_kernels.layer import Options, Weights
from pallas_kernels.plan import plan, refusal
from pallas_kernels.recurrence.backward import Backward, backward
from pallas_kernels.recurrence.forward import Forward, Saved, forward

__all__ = [
    "Backward",
    "Device",
    "Forward",
    "Geometry",
    "Handover",
    "Options",
    "Saved",
    "Weights",
    "backward",
    "cells",
    "device",
    "forward",
    "plan",
    "refusal",
    "single_step",
]
