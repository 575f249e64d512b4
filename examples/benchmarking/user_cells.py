"""Cells as people write them for `lax.scan`, with the shapes that they are timed at.

cell = CELLS["elman"]
params, init, xs = cell.problem(cell.shape)
carry, ys = cell.run(jax_lstm.scan, params, init, xs)
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, relu, sigmoid
from jaxtyping import Array, Bool, Float

type Params = dict[str, Array]
type Input = Float[Array, "batch input"]
type Units = Float[Array, "batch hidden"]
type Result = tuple[tuple[Units, ...], Any]
type Step = Callable[..., Result]


class Sizes(NamedTuple):
    inputs: int
    hidden: int
    steps: int
    batch: int


@dataclasses.dataclass(frozen=True)
class UserCell:
    """A step, which takes its parameters, its states, x and then its `extra` inputs.

    Attributes:
        params: From the inputs, the hidden size and the batch, the shape of each parameter.
        rounds: How many products or sums over the units a step has that wait for each other.
        jumps: What a rounding can change by much, if anything: a ReLU's slope, or a spike's value.
    """

    step: Step
    shape: Sizes
    params: Callable[[int, int, int], dict[str, tuple[int, ...]]]
    states: int = 1
    extra: tuple[str, ...] = ()
    rounds: int = 1
    heads: int = 1
    jumps: Literal["slope", "value"] | None = None

    def problem(self, sizes: Sizes, seed: int = 0) -> tuple[dict[str, np.ndarray], tuple, tuple]:
        """Random parameters, first states and inputs."""
        rng, (inputs, hidden, steps, batch) = np.random.default_rng(seed), sizes

        def draw(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, dtype=np.float32)

        extras = {
            "noise": lambda: draw(steps, batch, hidden) / 9,
            "keep": lambda: rng.random((steps, batch, hidden)) < 0.1,
            "done": lambda: rng.random((steps, batch)) < 0.05,
            "dt": lambda: rng.random((steps, batch, 1), np.float32),
        }
        params = {
            name: draw(*shape) * np.float32(0.3 if len(shape) == 1 else 0.6 * shape[-2] ** -0.5)
            for name, shape in self.params(inputs, hidden, batch).items()
        }
        init = tuple(abs(draw(batch, hidden)) / 4 for _ in range(self.states))
        return params, init, (draw(steps, batch, inputs), *(extras[name]() for name in self.extra))

    def run(self, scan: Callable[..., Result], params: Params, init: tuple, xs: tuple, **options: Any) -> Result:
        return scan(lambda carry, inputs: self.step(params, *carry, *inputs), init, xs, **options)


CELLS: dict[str, UserCell] = {}


def _cell(shape: tuple[int, int, int, int], params: Callable[..., Any], **options: Any) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        CELLS[step.__name__] = UserCell(step, Sizes(*shape), params, **options)
        return step

    return register


def _dense(inputs: int, hidden: int, gates: int) -> dict[str, tuple[int, ...]]:
    return {"w": (inputs, gates * hidden), "r": (hidden, gates * hidden), "b": (gates * hidden,)}


@_cell((512, 128, 128, 64), lambda i, h, _: _dense(i, h, 4), states=2)
def plain_lstm(p: Params, c: Units, h: Units, x: Input) -> Result:
    i, f, g, o = jnp.split(x @ p["w"] + h @ p["r"] + p["b"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (c, h), h


@_cell((64, 256, 500, 32), lambda i, h, _: _dense(i, h, 1))
def elman(p: Params, h: Units, x: Input) -> Result:
    h = jnp.tanh(x @ p["w"] + h @ p["r"] + p["b"])
    return (h,), h


@_cell(
    (85, 256, 500, 64), lambda i, h, _: _dense(i, h, 1) | {"tau": (h,), "out": (h, 33)}, extra=("noise",), jumps="slope"
)
def leaky_relu_rnn(p: Params, h: Units, x: Input, noise: Units) -> Result:
    """Its h has no bound, and its readout belongs after the loop."""
    rate = sigmoid(p["tau"])
    h = (1 - rate) * h + rate * relu(x @ p["w"] + h @ p["r"] + p["b"] + noise)
    return (h,), h @ p["out"]


@_cell((128, 128, 128, 64), lambda i, h, _: _dense(i, h, 2) | {"bn": (h,)}, extra=("done",))
def mgu_with_resets(p: Params, h: Units, x: Input, done: Bool[Array, " batch"]) -> Result:
    h = jnp.where(done[:, None], 0, h)
    (xf, xn), (hf, hn) = jnp.split(x @ p["w"] + p["b"], 2, -1), jnp.split(h @ p["r"], 2, -1)
    f = sigmoid(xf + hf)
    h = (1 - f) * jnp.tanh(xn + f * (hn + p["bn"])) + f * h
    return (h,), h


@_cell((512, 256, 200, 32), lambda i, h, _: {"w": (i + h, 4 * h), "b": (4 * h,)}, states=2, extra=("keep", "keep"))
def zoneout_lstm(p: Params, c: Units, h: Units, x: Input, keep_c: Array, keep_h: Array) -> Result:
    """One matrix for x and h. It also returns c at every step."""
    i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ p["w"] + p["b"], 4, -1)
    new_c = sigmoid(f + 1) * c + sigmoid(i) * jnp.tanh(g)
    y = sigmoid(o) * jnp.tanh(new_c)
    return (jnp.where(keep_c, c, new_c), jnp.where(keep_h, h, y)), (y, new_c)


@_cell((768, 768, 1024, 16), lambda i, h, _: _dense(i, h, 4) | {"r": (4, 12, h // 12, h // 12)}, states=4, heads=12)
def slstm(p: Params, c: Units, n: Units, m: Units, h: Units, x: Input) -> Result:
    recurrent = jnp.einsum("bnd,gnde->gbne", h.reshape(len(h), 12, -1), p["r"]).reshape(4, *h.shape)
    i, f, z, o = (a + b for a, b in zip(jnp.split(x @ p["w"] + p["b"], 4, -1), recurrent, strict=True))
    f = m + log_sigmoid(f)
    m = jnp.maximum(i, f)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return (c, n, m, h), h


@_cell((512, 512, 400, 8), lambda i, h, batch: _dense(i, h, 2) | {"drop": (batch, h)}, jumps="slope")
def light_gru(p: Params, h: Units, x: Input) -> Result:
    """`drop` is one mask for all steps."""
    u, z = jnp.split(x @ p["w"] + h @ p["r"] + p["b"], 2, -1)
    h = sigmoid(z) * h + sigmoid(-z) * relu(u) * (p["drop"] > -0.1)
    return (h,), h


@jax.custom_vjp
def spike(v: Units) -> Units:
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + 10 * abs(v)) ** 2,))


@_cell((700, 256, 100, 256), lambda i, h, _: {"w": (i, h), "r": (h, h), "beta": (h,)}, states=2, jumps="value")
def spiking(p: Params, v: Units, s: Units, x: Input) -> Result:
    """A rounding may flip a spike: compare it at "highest", and over few steps."""
    v = sigmoid(p["beta"] + 2) * v + x @ p["w"] + s @ p["r"] - jax.lax.stop_gradient(s)
    s = spike(v - 1)
    return (v, s), s


def _normalize(v: Array) -> Array:
    return (v - v.mean(-1, keepdims=True)) * jax.lax.rsqrt(v.var(-1, keepdims=True) + 1e-5)


@_cell(
    (256, 256, 300, 32),
    lambda i, h, _: _dense(i, h, 4) | {"gx": (4 * h,), "gh": (4 * h,), "gc": (h,), "bc": (h,)},
    states=2,
    rounds=3,
)
def layer_norm_lstm(p: Params, c: Units, h: Units, x: Input) -> Result:
    i, f, g, o = jnp.split(_normalize(x @ p["w"]) * p["gx"] + _normalize(h @ p["r"]) * p["gh"] + p["b"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(_normalize(c) * p["gc"] + p["bc"])
    return (c, h), h


@_cell((256, 512, 64, 64), lambda i, h, _: {"w": (i + h, 3 * h), "scale": (3 * h,), "b": (3 * h,)}, rounds=2)
def layer_norm_gru(p: Params, h: Units, x: Input) -> Result:
    r, n, z = jnp.split(_normalize(jnp.concatenate([x, h], -1) @ p["w"]) * (1 + p["scale"]) + p["b"], 3, -1)
    z = sigmoid(z - 1)
    h = z * jnp.tanh(sigmoid(r) * n) + (1 - z) * h
    return (h,), h


@_cell((128, 128, 250, 32), lambda i, h, _: _dense(i, h, 3) | {"r": (h, 2 * h), "rn": (h, h)}, rounds=2)
def reset_first_gru(p: Params, h: Units, x: Input) -> Result:
    xz, xr, xn = jnp.split(x @ p["w"] + p["b"], 3, -1)
    hz, hr = jnp.split(h @ p["r"], 2, -1)
    z = sigmoid(xz + hz)
    h = (1 - z) * h + z * jnp.tanh(xn + (sigmoid(xr + hr) * h) @ p["rn"])
    return (h,), h


@_cell((128, 128, 1000, 32), lambda i, h, b: _dense(i, h, 4) | {"r": (4, h, h), "drop": (4, b, h)}, states=2, rounds=2)
def dropout_lstm(p: Params, c: Units, h: Units, x: Input) -> Result:
    """Keras's recurrent dropout: a mask for each gate, the same at every step."""
    masked = [(h * (drop > -0.1) * 1.25) @ r for drop, r in zip(p["drop"], p["r"], strict=True)]
    i, f, g, o = (a + b for a, b in zip(jnp.split(x @ p["w"] + p["b"], 4, -1), masked, strict=True))
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (c, h), h


@_cell(
    (32, 64, 256, 32),
    lambda i, h, _: {"w": (i + h, 2 * h), "b": (2 * h,), "heads": (2 * h, 4 * h)},
    extra=("dt",),
    rounds=2,
)
def closed_form(p: Params, h: Units, x: Input, dt: Float[Array, "batch 1"]) -> Result:
    """A continuous-time cell. Its first product is wider than h."""
    hidden = 1.7159 * jnp.tanh(0.666 * (jnp.concatenate([x, h], -1) @ p["w"] + p["b"]))
    first, second, rate, shift = jnp.split(hidden @ p["heads"], 4, -1)
    t = sigmoid(rate * dt + shift)
    h = (1 - t) * jnp.tanh(first) + t * jnp.tanh(second)
    return (h,), h
