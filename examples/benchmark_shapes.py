"""The shapes that the benchmark runs, and the least time that each could take on an H100."""

import dataclasses
import re

import numpy as np

# The H100 SXM's data sheet: memory bandwidth, and dense float16 products, which have TF32's mantissa.
BYTES_PER_SECOND = 3.35e12
OPERATIONS_PER_SECOND = 989e12
# The shortest step measured for a recurrence on that card, at hidden size 32.
SECONDS_PER_STEP = 0.14e-6


@dataclasses.dataclass(frozen=True)
class Shape:
    """A stack and its input. `targets` are the speed-ups over cuDNN that we aim for, forward and in training."""

    name: str
    layers: int
    directions: int
    input: int
    hidden: int
    steps: int
    batch: int
    targets: tuple[float, float] | None = None

    @property
    def widths(self) -> list[int]:
        """Each layer's input width."""
        return [self.input] + [self.directions * self.hidden] * (self.layers - 1)

    def floor_seconds(self, *, train: bool, highest: bool, itemsize: int) -> float:
        """The largest of bytes over bandwidth, operations over peak, and steps times the least latency of a step.

        The bytes are those of the call's arguments and results. A float32-grade product counts as three.
        """
        rows = self.steps * self.batch
        weights = sum(self.directions * 4 * self.hidden * (width + self.hidden) for width in self.widths)
        passes = 2 if train else 1
        traffic = passes * (4 * weights + itemsize * rows * (self.input + self.directions * self.hidden))
        operations = 2 * rows * weights * (3 if train else 1) * (3 if highest else 1)
        latency = passes * self.layers * self.steps * SECONDS_PER_STEP
        return max(traffic / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND, latency)


NAMED = {
    shape.name: shape
    for shape in (
        Shape("pyannote-b1", 4, 2, 60, 128, 589, 1, (9, 6)),
        Shape("pyannote-b32", 4, 2, 60, 128, 589, 32, (10, 6)),
        Shape("pyannote-b256", 4, 2, 60, 128, 589, 256, (8, 5)),
        Shape("vad-b1", 1, 1, 128, 128, 1875, 1, (4.5, 4)),
        Shape("dprnn", 1, 2, 64, 128, 250, 1024, (10, 5)),
        Shape("small-h64", 2, 1, 32, 64, 1024, 16, (1.6, 1.5)),
        Shape("kokoro-b1", 1, 2, 640, 256, 512, 1, (8, 6)),
        Shape("hydrology", 1, 1, 32, 256, 365, 256, (6, 4)),
        Shape("ppo", 1, 1, 512, 128, 128, 64, (3, 2.5)),
        Shape("encodec", 2, 1, 512, 512, 750, 8, (5.5, 5)),
        Shape("wide-h768", 1, 1, 768, 768, 1024, 16, (5, 5)),
        Shape("wide-h1024", 1, 1, 1024, 1024, 256, 64, (2.8, 2.6)),
    )
}


def parse(text: str) -> Shape:
    """A named shape, or `LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH`."""
    if text in NAMED:
        return NAMED[text]
    if not (match := re.fullmatch(r"([1-9]\d*)(bi)?" + r",([1-9]\d*)" * 4, text)):
        raise ValueError(
            f"a shape is LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH, such as 2bi,40,256,500,16, or one of "
            f"{', '.join(NAMED)}; got {text!r}"
        )
    layers, bidirectional, *sizes = match.groups()
    width, hidden, steps, batch = map(int, sizes)
    return Shape(text, int(layers), 2 if bidirectional else 1, width, hidden, steps, batch)


def random_shapes(count: int) -> list[Shape]:
    """The first `count` of a fixed sequence of shapes with log-uniform sizes."""
    rng = np.random.default_rng(0)
    shapes: list[Shape] = []
    while len(shapes) < count:
        sizes = np.exp(rng.uniform(np.log([32, 32, 1, 100]), np.log([1024, 1024, 1024, 2000])))
        hidden, width, batch, steps = (round(size) for size in sizes)
        layers, directions = rng.integers(1, 3, 2)
        if steps * batch * hidden <= 2**27:
            shapes.append(parse(f"{layers}{'bi' * (directions - 1)},{width},{hidden},{steps},{batch}"))
    return shapes
