"""How a block deals out its registers and its shared memory, and what a message looks like."""

import dataclasses
import functools
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels.geometry import FRAGMENT, GROUP, SpecializedGeometry
from pallas_kernels.layer import Options

MULTIPLIER, PRODUCER = 2, 3  # their warpgroups
LINE = 32  # the words of a cache line, and of an 8x8 matrix of float16
PIECE = 4 * LINE  # the words of eight rows of a fragment of weights, and of the sums of 16 rows and a batch tile
COUNTERS = 4 * LINE  # the words in which a microbatch's signals are counted: a line for each of its four warps
FEWEST_REGISTERS = 24
_REGISTERS, _MOST_REGISTERS = 512, 256  # of one thread in each warpgroup together, and of any one
_MULTIPLIER_OTHERS = 26  # the assembler gives no operand of `wgmma` the first 24 registers, or the last two
_STAGE_WORDS = 2048
_FEWEST_STAGES = 3  # with fewer, the ring does not hide the L2 cache's latency
_OTHER_WORDS = 1792  # of shared memory: the barriers, the budgets of the waits, and each array's alignment


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those of one pass. Each block sends a *message* for each microbatch: 8x8 matrices, and backward their scales.

    Going backward, as many blocks as the cell has slots pool their units, and each multiplies one cut of the messages.
    """

    geometry: SpecializedGeometry
    options: Options
    backward: bool

    @property
    def cuts(self) -> int:
        return self.options.cell.slots if self.backward else 1

    @property
    def messages(self) -> int:
        """Those that a block multiplies."""
        return self.geometry.blocks // self.cuts

    @property
    def message_matrices(self) -> int:
        """Those for each batch tile: one for each group, and backward for each of its slots."""
        return self.geometry.groups * self.cuts

    @property
    def message_words(self) -> int:
        return self.operand_words + self.backward * LINE

    @property
    def operand_words(self) -> int:
        """Those of a message, before its scales."""
        return self.message_matrices * self.geometry.tiles * LINE

    @property
    def accumulators(self) -> int:
        """The eights of rows of the block's weights, of which a `wgmma` has eight."""
        return self.geometry.groups * (self.cuts if self.backward else len(self.options.cell.recurrent_gates))

    @property
    def sums_words(self) -> int:
        """Those of a microbatch."""
        return self.accumulators // 2 * self.geometry.tiles * PIECE

    @property
    def cell_registers(self) -> int:
        """Fitted to what the assembler needs."""
        groups, further = self.geometry.groups, self.geometry.own_microbatches - 1
        extra = self.options.cell_registers(self.backward)
        needed = 56 + groups * (16 + extra) + further * (groups * (3 + extra) + 4) + 16 * self.backward
        return min(_MOST_REGISTERS, pl.cdiv(needed, 8) * 8)

    @property
    def multiplier_registers(self) -> int:
        running = self.geometry.cell_warpgroups
        return min(
            _MOST_REGISTERS, _REGISTERS - running * self.cell_registers - (PRODUCER - running) * FEWEST_REGISTERS
        )

    @property
    def register_fragments(self) -> int:
        """The last of the contraction, whose weights are in registers. Sums with scales take two more sets."""
        sums = self.geometry.tiles * (5 + 8 * self.backward)
        most = (self.multiplier_registers - _MULTIPLIER_OTHERS - sums) // 8
        return min(self.geometry.hidden // FRAGMENT, most)

    @property
    def shared_fragments(self) -> int:
        return self.geometry.hidden // FRAGMENT - self.register_fragments

    @property
    def weight_words(self) -> int:
        """In shared memory, with their inverse scales. A product reads past them if they do not fill its rows."""
        return (self.shared_fragments * PIECE + GROUP) * self.accumulators + (8 - self.accumulators) * PIECE

    @property
    def stage_messages(self) -> int:
        return max(1, min(self.messages, _STAGE_WORDS // self.operand_words))

    @property
    def loads(self) -> int:
        """The stages that a microbatch passes through the ring."""
        return pl.cdiv(self.messages, self.stage_messages)

    @functools.cached_property
    def stages(self) -> int:
        """Those of the ring. Each microbatch starts at the first, so the laps are made as even as they can be."""
        table = (8 + self.options.cell.operands.unit) * 4 * GROUP
        others = self.weight_words + (not self.backward) * self.sums_words + table + _OTHER_WORDS
        most = (self.options.device.shared_bytes // 4 - others) // (self.stage_messages * self.message_words)
        return pl.cdiv(self.loads, pl.cdiv(self.loads, most)) if most > 0 else 0

    @property
    def fits(self) -> bool:
        return self.register_fragments > 0 and self.stages >= min(self.loads, _FEWEST_STAGES)

    def place(self, turn: Any, load: int) -> tuple[int, Any]:
        """The stage of one of a turn's loads, and the parity of that use of it. A turn is one microbatch's step."""
        lap, stage = divmod(load, self.stages)
        laps = pl.cdiv(self.loads - stage, self.stages)
        return stage, (turn + lap) & 1 if laps % 2 else lap & 1
