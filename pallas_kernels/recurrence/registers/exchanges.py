"""The exchange of each kind of team."""

from pallas_kernels.recurrence.registers.exchange import Exchange
from pallas_kernels.recurrence.registers.on_chip import OnChip
from pallas_kernels.recurrence.registers.wide import Wide

EXCHANGES: dict[str, type[Exchange]] = {"block": OnChip, "cluster": OnChip, "wide": Wide}
