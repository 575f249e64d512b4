"""Cells that are neither an LSTM nor a GRU. They are smooth, since a rounding may cross a kink."""

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus

from pallas_kernels import Cell, Gate, Operands, Rounds, Total


def elman(gates, states, operands):
    return [jnp.tanh(gates[0])]


def leaky(gates, states, operands):
    """Its h has no bound."""
    (rate,), (noise,) = map(sigmoid, operands.unit), operands.element
    return [(1 - rate) * states[0] + rate * 2 * softplus(gates[0] / 2) + noise]


def timed(gates, states, operands):
    """What it keeps of h depends on an interval of time, and is a second output."""
    (mask,), (interval,) = operands.row, operands.step
    kept = jnp.exp(-(1 + interval**2) * sigmoid(gates[1]))
    return [kept * states[0] + (1 - kept) * jnp.tanh(gates[0]) * mask, kept]


@jax.custom_vjp
def squash_cotangent(value):
    return value


squash_cotangent.defvjp(lambda value: (value, None), lambda _, cotangent: (jnp.tanh(cotangent),))


def squashed(gates, states, operands):
    """Its derivative is not linear in the cotangents."""
    forget = sigmoid(gates[1])
    c = squash_cotangent(forget * states[0] + (1 - forget) * jnp.tanh(gates[2]))
    return [c, sigmoid(gates[0]) * jnp.tanh(c)]


def normalized(gates, states, operands):
    """Exponential gates with a normalizer, a stabilizer and a trace, and two operands of most kinds."""
    (i, f, z, o), (c, n, m, trace, _) = gates, states
    (peephole, _), (mask,), (interval, gain), (noise,) = operands
    f = f - softplus(f) + m
    m = jnp.logaddexp(f, i)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(z + gain * noise), f * n + i
    trace = trace + sigmoid(interval) * (mask * c - trace)
    return [c, n, m, trace, sigmoid(o + peephole * trace) * c / (1 + n * n), i * o]


STEPS = {
    "elman": Cell(elman, (Gate(),), states=1),
    "leaky": Cell(leaky, (Gate(),), states=1, operands=Operands(1, 0, 0, 1)),
    "timed": Cell(timed, (Gate(recurrent=False), Gate()), states=1, operands=Operands(0, 1, 1, 0), outputs=(0, 1)),
    "squashed": Cell(squashed, (Gate(), Gate(input=False), Gate()), states=2),
    "normalized": Cell(normalized, (Gate(),) * 4, states=5, operands=Operands(2, 1, 2, 1), outputs=(4, 0, 5)),
}


def normed(gates, states, operands):
    """A LayerNorm of three gates, the last of which leaves out some units, and then an RMSNorm of a state."""
    (*raw, mean, spread, squares), (c, h) = gates, states
    (gain,), (mask,), (interval,), (noise,) = operands
    i, f, o = ((gate - mean) * jax.lax.rsqrt(spread / 100 + 1e-3) for gate in raw)
    c = sigmoid(f + interval) * c + jnp.tanh((i + 0.5) * gain + noise)  # the gain has a slope in the padding too
    return [c, sigmoid(o) * jnp.tanh(c * jax.lax.rsqrt(squares / 50 + 0.1)), h * mask, *raw, c * c]


def deep(gates, states, operands):
    """Two gates with a vector each, beside a sum. Then gates that add products from both rounds."""
    (a, b, candidate, update, from_x, total), (h,) = gates, states
    new = h + sigmoid(update) * (jnp.tanh(candidate + from_x) - h)
    return [new, h, jnp.sin(h), jnp.tanh(a) * h, softplus(b + jnp.tanh(total / 9))]


IN_ROUNDS = {
    "normed": Cell(
        normed,
        (Gate(),) * 3,
        states=2,
        operands=Operands(1, 1, 1, 1),
        outputs=(1, 0),
        rounds=Rounds(((0, 2), (1, 2), (2, 2)), (Total((3, 4, 5), (0, 0, 9), spread=True), Total((6,), (0,)))),
    ),
    "deep": Cell(
        deep,
        (Gate(), Gate(input=False), Gate(), Gate(), Gate(recurrent=False)),
        states=1,
        rounds=Rounds(((0, 1), (1, 2), (2, 3), (2, 4), (3, 4), (3, 1)), (Total((2,), (2,)),)),
    ),
}
