"""When a recurrence projects its own input. Fitted to whole forward calls on an H200."""

from pallas_kernels.cell import MOST_GATES
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.operands import stored_width

_FEWEST_STEPS = 32  # over which to spread the load of W
_FEWEST_UNITS = 448  # of a step, for each multiprocessor: with far fewer, the projection's own kernel costs less
_MOST_FEATURES = 64  # twice as many lengthen most steps by more than they save
_OTHER_REGISTERS = 88  # that a step of the standard cell needs besides R and W


def keeps_w_in_shared_memory(geometry: RegisterGeometry) -> bool:
    """Sixteen warps have no registers for it."""
    return geometry.warps == 16


def pays(layer: Layer, width: int) -> bool:
    """Whether the longer steps cost less than writing the gates and reading them back."""
    geometry, device, cell, k = layer.geometry, layer.options.device, layer.options.cell, stored_width(width)
    if not (isinstance(geometry, RegisterGeometry) and _is_for_many_sequences(geometry)):
        return False
    if cell.slots < MOST_GATES or cell.operands.step or cell.operands.element:  # fewer gates cost little to store
        return False
    if layer.steps < _FEWEST_STEPS or layer.batch < geometry.sequences or k > min(geometry.hidden, _MOST_FEATURES):
        return False
    units = layer.ensemble * layer.directions * layer.batch * layer.hidden / device.multiprocessors
    if keeps_w_in_shared_memory(geometry):
        w_bytes = 2 * cell.slots * geometry.units * k
        return units >= 2 * _FEWEST_UNITS and w_bytes <= device.shared_bytes // 2
    registers = geometry.weight_registers + k // 2 + _OTHER_REGISTERS + layer.options.cell_registers(backward=False)
    return units >= _FEWEST_UNITS and registers <= min(256, device.registers // geometry.threads)


def _is_for_many_sequences(geometry: RegisterGeometry) -> bool:
    """One block, or a cluster that has other work to hide it behind. Each warp has whole batch tiles of one term."""
    on_chip = geometry.kind == "block" or (geometry.clustered and geometry.warpgroups * geometry.microbatches > 1)
    return on_chip and geometry.terms == geometry.slices == 1 and geometry.thread_sequences == 2
