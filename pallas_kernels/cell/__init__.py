"""A cell is a step in plain JAX. This folder reads it, derives its slopes, and runs both on a thread's registers."""

from pallas_kernels.cell.description import MOST_GATES, MOST_STATES, Cell, Gate, Operands, Rounds, Total
from pallas_kernels.cell.instructions import OPERATIONS
from pallas_kernels.cell.slopes import derivative

__all__ = ["MOST_GATES", "MOST_STATES", "OPERATIONS", "Cell", "Gate", "Operands", "Rounds", "Total", "derivative"]
