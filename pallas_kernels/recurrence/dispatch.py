"""The forward and the backward schedule of each class of geometry, and what launches them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels.geometry import (
    BulkGeometry,
    CutGeometry,
    Geometry,
    RegisterGeometry,
    SpecializedGeometry,
    StepwiseGeometry,
)
from pallas_kernels.recurrence.bulk.backward import BulkBackward
from pallas_kernels.recurrence.bulk.cuts import CutBackward
from pallas_kernels.recurrence.bulk.forward import BulkForward
from pallas_kernels.recurrence.launch import launch
from pallas_kernels.recurrence.registers.backward import RegisterBackward
from pallas_kernels.recurrence.registers.forward import RegisterForward
from pallas_kernels.recurrence.schedule import BackwardSchedule, ForwardSchedule
from pallas_kernels.recurrence.specialized.backward import SpecializedBackward
from pallas_kernels.recurrence.specialized.forward import SpecializedForward
from pallas_kernels.recurrence.stepwise.backward import StepwiseBackward
from pallas_kernels.recurrence.stepwise.forward import StepwiseForward
from pallas_kernels.recurrence.stepwise.launch import launch_steps


class Runner(NamedTuple):
    forward: type[ForwardSchedule]
    backward: type[BackwardSchedule]
    launch: Callable[..., Any]


RUNNERS: dict[type[Geometry], Runner] = {
    RegisterGeometry: Runner(RegisterForward, RegisterBackward, launch),
    BulkGeometry: Runner(BulkForward, BulkBackward, launch),
    CutGeometry: Runner(BulkForward, CutBackward, launch),
    SpecializedGeometry: Runner(SpecializedForward, SpecializedBackward, launch),
    StepwiseGeometry: Runner(StepwiseForward, StepwiseBackward, launch_steps),
}
