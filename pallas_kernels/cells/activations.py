"""ONNX's activation functions and their slopes, on one register of each thread."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.cells.cell import Context
from pallas_kernels.ptx import Lanes, splat

SIGMOID_GAIN = 0.5
FLOAT16_MAX = float(np.finfo(np.float16).max)

type Spec = tuple[str, float | None, float | None]
"""A function's name, alpha and beta."""


def sigmoid(gained: Lanes, highest: bool) -> Lanes:
    """The sigmoid of a value that comes times `SIGMOID_GAIN`.

    tanh is one instruction, but only the exponential's form keeps its relative precision near zero.
    """
    return 1.0 / (1.0 + jnp.exp(-2.0 * gained)) if highest else 0.5 * jnp.tanh(gained) + 0.5


class _Function(NamedTuple):
    """Its value from x times `gain`, its slope from x and the value, and its range for x within a limit."""

    value: Callable[[Any], Any]
    slope: Callable[[Any, Any], Any]
    range: Callable[[float], tuple[float, float]]
    gain: float = 1.0


def _everywhere(value: Lanes | float) -> Lanes:
    return splat(value, jnp.float32) if isinstance(value, float) else value


def _function(spec: Spec, highest: bool = False) -> _Function:
    name, a, b = spec[0], float(spec[1] or 0), float(spec[2] or 0)

    def either_side(x: Lanes, threshold: float, above: Any, below: Any) -> Lanes:
        return jnp.where(x <= threshold, _everywhere(below), _everywhere(above))

    def around(middle: float, radius: float) -> tuple[float, float]:
        return middle - abs(radius), middle + abs(radius)

    return {
        "sigmoid": _Function(lambda x: sigmoid(x, highest), lambda _, y: y - y * y, lambda _: (0, 1), SIGMOID_GAIN),
        "tanh": _Function(jnp.tanh, lambda _, y: 1.0 - y * y, lambda _: (-1, 1)),
        "relu": _Function(lambda x: jnp.maximum(x, 0.0), lambda x, _: either_side(x, 0, 1.0, 0.0), lambda m: (0, m)),
        "softsign": _Function(
            lambda x: x / (1.0 + abs(x)), lambda x, _: 1.0 / ((1.0 + abs(x)) * (1.0 + abs(x))), lambda _: (-1, 1)
        ),
        "softplus": _Function(
            lambda x: jnp.maximum(x, 0.0) + jnp.log(1.0 + jnp.exp(-abs(x))),
            lambda x, _: sigmoid(SIGMOID_GAIN * x, highest),
            lambda m: (0, m + 1),
        ),
        "elu": _Function(  # expm1(x) = tanh(x / 2) (exp(x) + 1)
            lambda x: either_side(x, 0, x, a * jnp.tanh(0.5 * x) * (jnp.exp(x) + 1.0)),
            lambda x, _: either_side(x, 0, 1.0, a * jnp.exp(x)),
            lambda m: around(0, max(m, abs(a))),
        ),
        "leakyrelu": _Function(
            lambda x: either_side(x, 0, x, a * x),
            lambda x, _: either_side(-x, 0, a, 1.0),
            lambda m: around(0, m * max(1, abs(a))),
        ),
        "thresholdedrelu": _Function(
            lambda x: either_side(x, a, x, 0.0), lambda x, _: either_side(x, a, 1.0, 0.0), lambda m: (min(a, 0), m)
        ),
        "affine": _Function(lambda x: a * x + b, lambda _, __: a, lambda m: around(b, a * m if a else 0)),
        "scaledtanh": _Function(
            lambda x: a * jnp.tanh(b * x), lambda _, y: a * b - (b / a if a else 0.0) * y * y, lambda _: around(0, a)
        ),
        "hardsigmoid": _Function(
            lambda x: jnp.minimum(jnp.maximum(a * x + b, 0.0), 1.0),
            lambda _, y: either_side(y - y * y, 0, a, 0.0),
            lambda _: (0, 1),
        ),
    }[name]


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function for each direction, or one for all, of a value that is first limited to `clip`."""

    specs: tuple[Spec, ...]
    clip: float | None = None

    @property
    def gain(self) -> float:
        """What its argument comes times."""
        return max(_function(spec).gain for spec in self.specs)

    @property
    def range(self) -> tuple[float, float]:
        """Bounds on its values."""
        lows, highs = zip(*(_function(spec).range(self.clip or math.inf) for spec in self.specs), strict=True)
        return min(lows), max(highs)

    @property
    def bound(self) -> float:
        return max(map(abs, self.range))

    @property
    def saturates(self) -> bool:
        """Whether it is constant wherever float16 overflows."""
        if self.clip is not None:
            return self.clip < FLOAT16_MAX
        rates = ({"sigmoid": 1, "tanh": 1, "hardsigmoid": a, "scaledtanh": b}.get(name) for name, a, b in self.specs)
        return all(abs(rate or 0) * FLOAT16_MAX > 100 for rate in rates)

    def __call__(self, gained: Lanes, context: Context) -> Lanes:
        x = self._clipped(gained)
        return self._by_direction(context, lambda f: f.value(x if f.gain == self.gain else x * (f.gain / self.gain)))

    def with_slope(self, gained: Lanes, context: Context) -> tuple[Lanes, Lanes]:
        """The value, and its derivative by the argument without its gain."""
        x, y = self._clipped(gained) * (1 / self.gain), self(gained, context)
        slope = self._by_direction(context, lambda f: _everywhere(f.slope(x, y)))
        return y, slope if self.clip is None else jnp.where(abs(gained) < self.clip * self.gain, slope, 0.0)

    def _clipped(self, gained: Lanes) -> Lanes:
        if self.clip is None:
            return gained
        return jnp.minimum(jnp.maximum(gained, -self.clip * self.gain), self.clip * self.gain)

    def _by_direction(self, context: Context, compute: Callable[[_Function], Lanes]) -> Lanes:
        first, *others = (compute(_function(spec, context.highest)) for spec in dict.fromkeys(self.specs))
        return jnp.where(context.direction == 0, first, others[0]) if others else first
