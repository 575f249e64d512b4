"""Cases of one step, on the kernel whose epilogue is the cell."""

import dataclasses

from layers import Case

from pallas_kernels import single_step
from pallas_kernels.geometry import StepwiseGeometry

# A card, the terms and a tile's rows, for each kind of tiles.
TILES = [("H100", 1, 128), ("H100", 1, 256), ("H100", 2, 64), ("L4", 1, 128), ("L4", 2, 64)]


@dataclasses.dataclass(frozen=True)
class SingleStep(Case):
    """The kernel has no team, so `geometry` gives only the terms."""

    tile_rows: int | None = None

    @classmethod
    def of(cls, terms=1, **keywords):
        return cls(StepwiseGeometry(1, terms), steps=1, **keywords)

    def __str__(self):
        chip = "sm{}{}".format(*self.device.capability)
        return f"{self.cell}-{chip}-{self.geometry.terms}-{self.tile_rows}-i{self.width}h{self.hidden}b{self.batch}"

    def infer(self, *members):
        arguments, _, static = self._arguments(members)
        keywords = {"options": static["options"], "out_dtype": self.dtype, "tile_rows": self.tile_rows}
        return (single_step.forward(arguments, **keywords),)
