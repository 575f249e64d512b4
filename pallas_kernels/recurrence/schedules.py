"""The forward and the backward schedule of each class of geometry."""

from pallas_kernels.geometry import BulkGeometry, Geometry, RegisterGeometry
from pallas_kernels.recurrence.registers.backward import RegisterBackward
from pallas_kernels.recurrence.registers.forward import RegisterForward
from pallas_kernels.recurrence.schedule import BackwardSchedule, ForwardSchedule
from pallas_kernels.recurrence.shared.backward import BulkBackward
from pallas_kernels.recurrence.shared.forward import BulkForward

SCHEDULES: dict[type[Geometry], tuple[type[ForwardSchedule], type[BackwardSchedule]]] = {
    RegisterGeometry: (RegisterForward, RegisterBackward),
    BulkGeometry: (BulkForward, BulkBackward),
}
