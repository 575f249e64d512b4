"""How a team whose weights are in registers passes values between its blocks."""

from pallas_kernels.recurrence.registers.exchange.base import Exchange
from pallas_kernels.recurrence.registers.exchange.on_chip import OnChip
from pallas_kernels.recurrence.registers.exchange.wide import Wide

EXCHANGES: dict[str, type[Exchange]] = {"block": OnChip, "cluster": OnChip, "wide": Wide}
