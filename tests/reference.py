"""A float64 LSTM that shares no code and no method with the product, and random problems for it.

It masks nothing: it cuts the rows into segments and runs each from its own first step to its own last.
Values come from NumPy, and gradients from PyTorch's autograd over the same code.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm import LayerWeights, LSTMConfig, LSTMWeights


def random_weights(input_size=5, hidden_size=4, *, seed=0, scale=1.0, dtype=np.float32, **config):
    """Weights uniform in +-scale / sqrt(hidden). Further keywords are `LSTMConfig`'s."""
    config = LSTMConfig(input_size, hidden_size, **config)
    rng = np.random.default_rng(seed)

    def draw(*shape):
        values = rng.uniform(-1, 1, (config.directions, *shape)) * scale / np.sqrt(hidden_size)
        return jnp.asarray(values.astype(dtype))

    widths = [input_size] + [config.directions * hidden_size] * (config.num_layers - 1)
    gates = 4 * hidden_size
    layers = [
        LayerWeights(
            draw(gates, n), draw(gates, hidden_size), draw(gates), draw(3 * hidden_size) if config.peepholes else None
        )
        for n in widths
    ]
    return LSTMWeights(tuple(layers), config)


def random_array(*shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def random_carry(config, batch, *, seed=2, dtype=np.float32):
    shape = (config.num_layers * config.directions, batch, config.hidden_size)
    return tuple(random_array(2, *shape, seed=seed, dtype=dtype) / 2)


def relative_error(actual, expected):
    """The largest relative L2 error among the arrays of two pytrees. NaN if any has one."""
    errors = []
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = _float64(a), _float64(e)
        assert a.shape == e.shape, f"{a.shape} != {e.shape}"
        errors.append(np.linalg.norm(a - e) / (np.linalg.norm(e) or 1.0))
    return float(np.max(errors))


def reference_lstm(weights, x, initial_carry=None, seq_lengths=None, resets=None, time_major=False):
    """What `jax_lstm.lstm` must return: `((c, h), y)` as float64 NumPy arrays."""
    arrays = jax.tree.map(_float64, (weights, x, _carry(weights.config, x, initial_carry, time_major)))
    with np.errstate(all="ignore"):
        return _stack(np, *arrays, seq_lengths, resets, time_major)


def reference_gradients(weights, x, cotangents, initial_carry=None, seq_lengths=None, resets=None, time_major=False):
    """The float64 gradients `(weights, x, (c, h))` for `cotangents = ((dc, dh), dy)`."""
    import torch

    inputs = (weights, x, _carry(weights.config, x, initial_carry, time_major))
    inputs = jax.tree.map(lambda array: torch.tensor(_float64(array), requires_grad=True), inputs)
    outputs = _stack(torch, *inputs, seq_lengths, resets, time_major)
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(cotangents), strict=True)
    sum((output * torch.tensor(_float64(cotangent))).sum() for output, cotangent in pairs).backward()
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy(), inputs)


def _float64(array):
    return np.asarray(array).astype(np.float64)


def _carry(config, x, carry, time_major):
    shape = (config.num_layers * config.directions, x.shape[1 if time_major else 0], config.hidden_size)
    if carry is None:
        carry = config.initial_carry or (0.0, 0.0)
    return tuple(np.broadcast_to(state, shape) for state in carry)


def _stack(xp, weights, x, carry, seq_lengths, resets, time_major):
    config = weights.config
    resets = np.zeros(x.shape[:2], bool) if resets is None else np.asarray(resets)
    if time_major:
        x, resets = x.swapaxes(0, 1), resets.T
    batch, steps = resets.shape
    lengths = np.full(batch, steps) if seq_lengths is None else np.asarray(seq_lengths)
    finals = []
    for layer in weights.layers:
        outputs = []
        for direction in range(config.directions):
            c, h = (state[len(finals)] for state in carry)
            final, y = _direction(xp, config, layer, direction, x, c, h, lengths, resets)
            finals.append(final)
            outputs.append(y)
        x = xp.concatenate(outputs, axis=-1)
    return tuple(xp.stack(states) for states in zip(*finals, strict=True)), x.swapaxes(0, 1) if time_major else x


def _direction(xp, config, layer, direction, x, c0, h0, lengths, resets):
    batch, steps = resets.shape
    reverse = config.direction == "reverse" or direction == 1
    segments = []  # (row, times in running order, the row of the initial carry or `batch` for zeros, is the last)
    for row, length in enumerate(lengths):
        edges = sorted({0, int(length), *np.flatnonzero(resets[row, :length])})
        spans = [range(a, b) for a, b in itertools.pairwise(edges)]
        spans = [span[::-1] for span in spans[::-1]] if reverse else spans
        for index, span in enumerate(spans):
            inherits = index == 0 and (reverse or not resets[row, 0])
            segments.append((row, span, row if inherits else batch, index == len(spans) - 1))
    segments.sort(key=lambda segment: -len(segment[1]))

    # Every state ever computed is appended to these, after the initial ones and a row of zeros.
    zero = xp.zeros((1, config.hidden_size), dtype=xp.float64)
    cs, hs = [xp.concatenate([c0, zero])], [xp.concatenate([h0, zero])]
    count, output_at, final_at = batch + 1, np.full((batch, steps), batch), np.arange(batch)
    starts = np.array([segment[2] for segment in segments], int)
    c, h = cs[0][starts], hs[0][starts]
    for step in range(len(segments[0][1]) if segments else 0):
        running = [segment for segment in segments if step < len(segment[1])]
        rows, times = np.array([(row, span[step]) for row, span, _, _ in running]).T
        c, h = _cell(xp, config, layer, direction, x[rows, times], c[: len(rows)], h[: len(rows)])
        cs.append(c)
        hs.append(h)
        output_at[rows, times] = count + np.arange(len(rows))
        last = np.array([segment[3] for segment in running])
        final_at[rows[last]] = output_at[rows, times][last]
        count += len(rows)
    cs, hs = xp.concatenate(cs), xp.concatenate(hs)
    return (cs[final_at], hs[final_at]), hs[output_at]


def _cell(xp, config, layer, direction, x, c, h):
    def activate(role, v):
        if config.activations is None:
            return _activation(xp, ("sigmoid", "tanh", "tanh")[role], v, None, None)
        function = config.activations[direction][role]
        return _activation(xp, function.name, v, function.alpha, function.beta)

    def limit(v):
        return v if config.clip is None else xp.clip(v, -config.clip, config.clip)

    z = x @ layer.w[direction].T + h @ layer.r[direction].T + layer.b[direction]
    zi, zf, zg, zo = z.reshape(len(z), 4, -1).swapaxes(0, 1)
    pi, pf, po = (0, 0, 0) if layer.p is None else layer.p[direction].reshape(3, -1)
    i = activate(0, limit(zi + pi * c))
    f = 1 - i if config.input_forget else activate(0, limit(zf + pf * c))
    c = f * c + i * activate(1, limit(zg))
    return c, activate(0, limit(zo + po * c)) * activate(2, c)


def _activation(xp, name, v, alpha, beta):
    return {
        "sigmoid": lambda: (1 + xp.tanh(v / 2)) / 2,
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
