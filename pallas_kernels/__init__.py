"""Mosaic GPU kernels for recurrent layers: arrays in, arrays out. Not public. docs/kernels.md is the guide."""

from pallas_kernels import device, single_step
from pallas_kernels.backward_pass import backward
from pallas_kernels.cell import Cell, Gate, Operands
from pallas_kernels.device import Device
from pallas_kernels.forward_pass import Forward, Saved, forward
from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import Handover, Neighbours
from pallas_kernels.layer import Arguments, Options, Weights
from pallas_kernels.plan import plan, refusal

__all__ = [
    "Arguments",
    "Cell",
    "Device",
    "Forward",
    "Gate",
    "Geometry",
    "Handover",
    "Neighbours",
    "Operands",
    "Options",
    "Saved",
    "Weights",
    "backward",
    "device",
    "forward",
    "plan",
    "refusal",
    "single_step",
]
