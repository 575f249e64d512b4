"""The shapes that the benchmark runs, and the least time that each could take on an H100."""

import dataclasses
import re

import numpy as np

from benchmarking.user_cells import CELLS

SYNTAX = "[gru:]LAYERS[bi],INPUT,HIDDEN[pPROJECTION],STEPS,BATCH"
CELL_SYNTAX = "CELL[:INPUT,HIDDEN,STEPS,BATCH]"
# The H100 SXM's data sheet: memory bandwidth, and dense float16 products, which have TF32's mantissa.
BYTES_PER_SECOND = 3.35e12
OPERATIONS_PER_SECOND = 989e12
# The shortest step measured for a recurrence on that card, at hidden size 32.
SECONDS_PER_STEP = 0.14e-6

NAMED = {
    "pyannote-b1": "4bi,60,128,589,1",
    "pyannote-b32": "4bi,60,128,589,32",
    "pyannote-b256": "4bi,60,128,589,256",
    "vad-b1": "1,128,128,1875,1",
    "dprnn": "1bi,64,128,250,1024",
    "small-h64": "2,32,64,1024,16",
    "kokoro-b1": "1bi,640,256,512,1",
    "hydrology": "1,32,256,365,256",
    "ppo": "1,512,128,128,64",
    "encodec": "2,512,512,750,8",
    "wide-h768": "1,768,768,1024,16",
    "wide-h1024": "1,1024,1024,256,64",
    "ge2e": "3,40,768,160,640",
    "basecall-h1024": "5,1024,1024,400,256",
    "legged-rl": "1,235,512,24,4096",
    "awd-h1150": "3,400,1150,70,80",
    "wide-h2048": "1,2048,2048,128,32",
    "gru-ppo": "gru:1,128,128,128,64",
    "gru-denoise": "gru:2,256,256,1000,1",
    "gru-crnn": "gru:2bi,128,128,250,32",
    "gru-dual": "gru:1bi,64,128,250,1024",
    "gru-vocoder": "gru:1,512,512,1100,32",
    "gru-h1024": "gru:1,1024,1024,256,64",
    "lstmp-small": "2bi,80,256p128,500,16",
    "lstmp-speaker": "3,40,768p256,160,64",
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """A stack and its input. With the name of a `user_cell`, the stack is the LSTM of that cell's sizes."""

    name: str
    layers: int
    directions: int
    input: int
    hidden: int
    steps: int
    batch: int
    cell: str = "lstm"
    projection: int | None = None
    user_cell: str = ""

    @property
    def h(self) -> int:
        """The width of one direction's output."""
        return self.projection or self.hidden

    @property
    def gates(self) -> int:
        return (3 if self.cell == "gru" else 4) * self.hidden

    @property
    def widths(self) -> list[int]:
        """Each layer's input width."""
        return [self.input] + [self.directions * self.h] * (self.layers - 1)

    def floor_seconds(self, *, train: bool, highest: bool, itemsize: int) -> float:
        """The largest of bytes over bandwidth, operations over peak, and steps times the least latency of a step.

        The bytes are those of the call's arguments and results. A float32-grade product counts as three.
        """
        rows, projection = self.steps * self.batch, (self.projection or 0) * self.hidden
        weights = sum(self.directions * (self.gates * (width + self.h) + projection) for width in self.widths)
        passes = 2 if train else 1
        traffic = passes * (4 * weights + itemsize * rows * (self.input + self.directions * self.h))
        operations = 2 * rows * weights * (3 if train else 1) * (3 if highest else 1)
        latency = passes * self.layers * self.steps * SECONDS_PER_STEP
        return max(traffic / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND, latency)


def parse(text: str) -> Shape:
    """A name, or sizes in `SYNTAX`. `gru:` or `lstm:` in front of a name gives its sizes that cell."""
    if text.partition(":")[0] in CELLS:
        return _parse_user_cell(text)
    cell, _, sizes = text.rpartition(":")
    own_cell, _, sizes = NAMED.get(sizes, sizes).rpartition(":")
    cell, size = cell or own_cell or "lstm", r"([1-9]\d*)"
    match = re.fullmatch(f"{size}(bi)?,{size},{size}(?:p{size})?,{size},{size}", sizes)
    if not match or cell not in ("lstm", "gru"):
        raise ValueError(
            "a shape is LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH, such as 2bi,40,256,500,16, with gru: in front for a GRU "
            f"or 256p128 for a projection, or one of {', '.join([*NAMED, *CELLS])}; got {text!r}"
        )
    layers, width, hidden, steps, batch = map(int, match.group(1, 3, 4, 6, 7))
    projection = int(match[5]) if match[5] else None
    if projection and (cell == "gru" or projection >= hidden):
        raise ValueError(f"cuDNN projects only an LSTM, to fewer than its hidden units; got {text!r}")
    return Shape(text, layers, 2 if match[2] else 1, width, hidden, steps, batch, cell, projection)


def _parse_user_cell(text: str) -> Shape:
    """`CELL_SYNTAX`, where the name of a shape with one layer and direction may stand for the sizes."""
    name, colon, sizes = text.partition(":")
    if sizes in NAMED:
        sizes = NAMED[sizes].removeprefix("gru:").removeprefix("1,")
    if colon and not re.fullmatch(",".join([r"[1-9]\d*"] * 4), sizes):
        raise ValueError(f"a cell is {CELL_SYNTAX}, or CELL:NAME with a shape of one layer and direction; got {text!r}")
    width, hidden, steps, batch = map(int, sizes.split(",")) if colon else CELLS[name].shape
    if hidden % CELLS[name].heads:
        raise ValueError(f"the hidden size must be a multiple of the cell's {CELLS[name].heads} heads; got {text!r}")
    return Shape(text, 1, 1, width, hidden, steps, batch, user_cell=name)


def random_shapes(count: int, *, large: bool = False) -> list[Shape]:
    """The first `count` of a fixed sequence of LSTMs and GRUs of up to four layers, with log-uniform sizes.

    The `large` ones have one direction.
    """
    rng = np.random.default_rng(int(large))
    least, most = ([128, 16, 1, 20], [2048, 2048, 4096, 1000]) if large else ([16, 16, 1, 20], [3000, 1024, 1024, 2000])
    shapes: list[Shape] = []
    while len(shapes) < count:
        hidden, width, batch, steps = (round(size) for size in np.exp(rng.uniform(np.log(least), np.log(most))))
        cell, layers, both = rng.choice(["", "gru:"]), rng.integers(1, 5), not large and rng.random() < 1 / 3
        if steps * batch * hidden <= 2**27:
            shapes.append(parse(f"{cell}{layers}{'bi' * both},{width},{hidden},{steps},{batch}"))
    return shapes
