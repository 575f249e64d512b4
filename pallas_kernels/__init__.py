"""Mosaic GPU kernels for recurrent layers: arrays in, arrays out. Not public. docs/kernels.md is the guide."""

from pallas_kernels import device, single_step
from pallas_kernels.cell import Cell, Gate, Operands, Rounds, Total
from pallas_kernels.device import Device
from pallas_kernels.families import Saved, backward, forward, pays, plan, refusal
from pallas_kernels.forward_pass import Forward
from pallas_kernels.geometry import Geometry
from pallas_kernels.handover import Handover, Neighbours
from pallas_kernels.layer import Arguments, Options, Weights
from pallas_kernels.wavefront.plan import Wavefront, plan_stack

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
    "Rounds",
    "Saved",
    "Total",
    "Wavefront",
    "Weights",
    "backward",
    "device",
    "forward",
    "pays",
    "plan",
    "plan_stack",
    "refusal",
    "single_step",
]
