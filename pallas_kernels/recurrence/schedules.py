"""The forward and the backward schedule of each class of geometry, and what launches them."""

from collections.abc import Callable
from typing import Any

from pallas_kernels.geometry import BulkGeometry, CutGeometry, Geometry, RegisterGeometry, StepwiseGeometry
from pallas_kernels.recurrence.launch import launch
from pallas_kernels.recurrence.registers.backward import RegisterBackward
from pallas_kernels.recurrence.registers.forward import RegisterForward
from pallas_kernels.recurrence.schedule import BackwardSchedule, ForwardSchedule
from pallas_kernels.recurrence.shared.backward import BulkBackward
from pallas_kernels.recurrence.shared.cuts import CutBackward
from pallas_kernels.recurrence.shared.forward import BulkForward
from pallas_kernels.recurrence.stepwise.backward import StepwiseBackward
from pallas_kernels.recurrence.stepwise.forward import StepwiseForward
from pallas_kernels.recurrence.stepwise.launch import launch_steps

SCHEDULES: dict[type[Geometry], tuple[type[ForwardSchedule], type[BackwardSchedule], Callable[..., Any]]] = {
    RegisterGeometry: (RegisterForward, RegisterBackward, launch),
    BulkGeometry: (BulkForward, BulkBackward, launch),
    CutGeometry: (BulkForward, CutBackward, launch),
    StepwiseGeometry: (StepwiseForward, StepwiseBackward, launch_steps),
}
