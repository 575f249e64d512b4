"""A float64 LSTM and GRU that share no code and no method with the product, and random problems for them.

It masks nothing: it cuts the rows into segments and runs each from its own first step to its own last.
Values come from NumPy, and gradients from PyTorch's autograd over the same code.
"""

import contextlib
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm import GRUConfig, GRUWeights, LayerWeights, LSTMConfig, LSTMWeights


def random_weights(input_size=5, hidden_size=4, *, cell="lstm", seed=0, scale=1.0, dtype=np.float32, **config):
    """Weights uniform in +-scale / sqrt(hidden). Further keywords are `LSTMConfig`'s, or with "gru" `GRUConfig`'s."""
    config = {"lstm": LSTMConfig, "gru": GRUConfig}[cell](input_size, hidden_size, **config)
    rng = np.random.default_rng(seed)

    def draw(*shape):
        values = rng.uniform(-1, 1, (config.directions, *shape)) * scale / np.sqrt(hidden_size)
        return jnp.asarray(values.astype(dtype))

    def extras():
        if cell == "gru":
            return {"b_hn": draw(hidden_size)}
        return {
            "p": draw(3 * hidden_size) if config.peepholes else None,
            "proj": draw(h, hidden_size) if config.proj_size else None,
        }

    h, gates = _widths(config)[-1], (3 if cell == "gru" else 4) * hidden_size
    widths = [input_size] + [config.directions * h] * (config.num_layers - 1)
    layers = tuple(LayerWeights(draw(gates, n), draw(gates, h), draw(gates), **extras()) for n in widths)
    return (GRUWeights if cell == "gru" else LSTMWeights)(layers, config)


def random_array(*shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def random_carry(config, batch, *, seed=2, dtype=np.float32):
    """`(c, h)`, or a GRU's h."""
    widths = _widths(config)
    states = random_array(2, config.num_layers * config.directions, batch, max(widths), seed=seed, dtype=dtype) / 2
    return _carry_of(config, [state[..., :width] for state, width in zip(states, widths, strict=False)])


def relative_error(actual, expected):
    """The largest relative L2 error among the arrays of two pytrees. NaN if any has one."""
    errors = []
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = _float64(a), _float64(e)
        assert a.shape == e.shape, f"{a.shape} != {e.shape}"
        errors.append(np.linalg.norm(a - e) / (np.linalg.norm(e) or 1.0))
    return float(np.max(errors))


def reference_lstm(weights, x, initial_carry=None, seq_lengths=None, resets=None, time_major=False, mask=None):
    """What `jax_lstm.lstm`, or for a GRU's weights `jax_lstm.gru`, must return: `(carry, y)` in float64 NumPy."""
    arrays = jax.tree.map(_float64, (weights, x, _carry(weights.config, x, initial_carry, time_major)))
    with np.errstate(all="ignore"):
        return _stack(np, *arrays, seq_lengths, resets, time_major, mask)


reference_gru = reference_lstm


def reference_gradients(
    weights, x, cotangents, initial_carry=None, seq_lengths=None, resets=None, time_major=False, mask=None
):
    """The float64 gradients `(weights, x, carry)` for `cotangents = (dcarry, dy)`."""
    import torch

    inputs = (weights, x, _carry(weights.config, x, initial_carry, time_major))
    inputs = jax.tree.map(lambda array: torch.tensor(_float64(array), requires_grad=True), inputs)
    outputs = _stack(torch, *inputs, seq_lengths, resets, time_major, mask)
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(cotangents), strict=True)
    sum((output * torch.tensor(_float64(cotangent))).sum() for output, cotangent in pairs).backward()
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy(), inputs)


@contextlib.contextmanager
def rounding_to_tf32():
    """Inside, the reference rounds the operands of every product as TF32 does, in its gradients too."""
    import torch

    def rounded(array):
        fractions, exponents = np.frexp(np.asarray(array))
        return np.ldexp(np.round(fractions * 2048) / 2048, exponents)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, left, right):
            context.operands = rounded(left.detach()), rounded(right.detach())
            return torch.tensor(context.operands[0] @ context.operands[1].T)

        @staticmethod
        def backward(context, cotangent):
            (left, right), cotangent = context.operands, rounded(cotangent)
            return torch.tensor(cotangent @ right), torch.tensor(cotangent.T @ left)

    def product(left, right):
        return Product.apply(left, right) if torch.is_tensor(left) else rounded(left) @ rounded(right).T

    with mock.patch.dict(globals(), _product=product):
        yield


def _product(left, right):
    return left @ right.T


def _float64(array):
    return np.asarray(array).astype(np.float64)


def _widths(config):
    if isinstance(config, GRUConfig):
        return [config.hidden_size]
    return [config.hidden_size, config.proj_size or config.hidden_size]


def _carry_of(config, states):
    return states[0] if isinstance(config, GRUConfig) else tuple(states)


def _states_of(config, carry):
    return [carry] if isinstance(config, GRUConfig) else list(carry)


def _carry(config, x, carry, time_major):
    axes = config.num_layers * config.directions, x.shape[1 if time_major else 0]
    if carry is None:
        carry = config.initial_carry or _carry_of(config, [0.0, 0.0])
    states = zip(_states_of(config, carry), _widths(config), strict=True)
    return _carry_of(config, [np.broadcast_to(state, (*axes, width)) for state, width in states])


def _stack(xp, weights, x, carry, seq_lengths, resets, time_major, mask):
    config = weights.config
    resets = np.zeros(x.shape[:2], bool) if resets is None else np.asarray(resets)
    mask = np.ones(x.shape[:2], bool) if mask is None else np.asarray(mask)
    if time_major:
        x, resets, mask = x.swapaxes(0, 1), resets.T, mask.T
    batch, steps = resets.shape
    lengths = np.full(batch, steps) if seq_lengths is None else np.asarray(seq_lengths)
    real = [np.flatnonzero(row[:length]) for row, length in zip(mask, lengths, strict=True)]
    finals = []
    for layer in weights.layers:
        outputs = []
        for direction in range(config.directions):
            initial = [state[len(finals)] for state in _states_of(config, carry)]
            own = jax.tree.map(lambda array, direction=direction: array[direction], layer)
            final, y = _direction(xp, config, own, direction, x, initial, real, resets)
            finals.append(final)
            outputs.append(y)
        x = xp.concatenate(outputs, axis=-1)
    carry = _carry_of(config, [xp.stack(states) for states in zip(*finals, strict=True)])
    return carry, x.swapaxes(0, 1) if time_major else x


def _direction(xp, config, layer, direction, x, initial, real, resets):
    batch, steps = resets.shape
    reverse = config.direction == "reverse" or direction == 1
    segments = []  # (row, times in running order, the row of the initial carry or `batch` for zeros, is the last)
    for row, times in enumerate(real):
        edges = sorted({0, len(times), *np.flatnonzero(resets[row, times])})
        spans = [times[a:b] for a, b in itertools.pairwise(edges)]
        spans = [span[::-1] for span in spans[::-1]] if reverse else spans
        for index, span in enumerate(spans):
            inherits = index == 0 and (reverse or not resets[row, times[0]])
            segments.append((row, span, row if inherits else batch, index == len(spans) - 1))
    segments.sort(key=lambda segment: -len(segment[1]))

    # Every state ever computed is appended to these, after the initial ones and a row of zeros.
    history = [[xp.concatenate([state, xp.zeros((1, state.shape[1]), dtype=xp.float64)]) for state in initial]]
    count, output_at, final_at = batch + 1, np.full((batch, steps), batch), np.arange(batch)
    starts = np.array([segment[2] for segment in segments], int)
    states = [state[starts] for state in history[0]]
    cell = _gru_cell if isinstance(config, GRUConfig) else _lstm_cell
    for step in range(len(segments[0][1]) if segments else 0):
        running = [segment for segment in segments if step < len(segment[1])]
        rows, times = np.array([(row, span[step]) for row, span, _, _ in running]).T
        states = cell(xp, config, layer, direction, x[rows, times], *(state[: len(rows)] for state in states))
        history.append(states)
        output_at[rows, times] = count + np.arange(len(rows))
        last = np.array([segment[3] for segment in running])
        final_at[rows[last]] = output_at[rows, times][last]
        count += len(rows)
    history = [xp.concatenate(states) for states in zip(*history, strict=True)]
    return [states[final_at] for states in history], history[-1][output_at]


def _functions(xp, config, direction):
    def activate(role, v):
        if config.activations is None:
            return _activation(xp, ("sigmoid", "tanh", "tanh")[role], v, None, None)
        function = config.activations[direction][role]
        return _activation(xp, function.name, v, function.alpha, function.beta)

    def limit(v):
        return v if config.clip is None else xp.clip(v, -config.clip, config.clip)

    return activate, limit


def _lstm_cell(xp, config, layer, direction, x, c, h):
    activate, limit = _functions(xp, config, direction)
    z = _product(x, layer.w) + _product(h, layer.r) + layer.b
    zi, zf, zg, zo = z.reshape(len(z), 4, -1).swapaxes(0, 1)
    pi, pf, po = (0, 0, 0) if layer.p is None else layer.p.reshape(3, -1)
    i = activate(0, limit(zi + pi * c))
    f = 1 - i if config.input_forget else activate(0, limit(zf + pf * c))
    c = f * c + i * activate(1, limit(zg))
    h = activate(0, limit(zo + po * c)) * activate(2, c)
    return c, h if layer.proj is None else _product(h, layer.proj)


def _gru_cell(xp, config, layer, direction, x, h):
    activate, limit = _functions(xp, config, direction)
    xr, xz, xn = (_product(x, layer.w) + layer.b).reshape(len(x), 3, -1).swapaxes(0, 1)
    rr, rz, rn = layer.r.reshape(3, -1, config.hidden_size)
    r, z = activate(0, limit(xr + _product(h, rr))), activate(0, limit(xz + _product(h, rz)))
    bias = layer.b_hn
    n = activate(1, limit(xn + (r * (_product(h, rn) + bias) if config.reset_after else _product(r * h, rn) + bias)))
    return (n + z * (h - n),)


def _activation(xp, name, v, alpha, beta):
    return {
        "sigmoid": lambda: 1 / (1 + xp.exp(-xp.clip(v, -700, 700))),
        "tanh": lambda: xp.tanh(v),
        "relu": lambda: v * (v > 0),
        "softsign": lambda: v / (1 + abs(v)),
        "softplus": lambda: xp.log1p(xp.exp(v)),
        "elu": lambda: xp.where(v > 0, v, alpha * xp.expm1(v)),
        "leakyrelu": lambda: xp.where(v >= 0, v, alpha * v),
        "thresholdedrelu": lambda: v * (v > alpha),
        "affine": lambda: alpha * v + beta,
        "scaledtanh": lambda: alpha * xp.tanh(beta * v),
        "hardsigmoid": lambda: xp.clip(alpha * v + beta, 0, 1),
    }[name]()
