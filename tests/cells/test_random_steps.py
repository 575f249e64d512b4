"""Seeded steps, drawn from the operations and spellings that docs/cells.md lists."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import B, F, H, arrays, error, on_kernels
from jax import lax, nn
from stand_in import stand_in  # noqa: F401

from benchmarking.user_cells import spike

ACTIVATIONS = "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid silu"
UNARY = [
    *(getattr(nn, name) for name in f"{ACTIVATIONS} soft_sign softplus sparse_plus squareplus".split()),
    *(jnp.abs, jnp.arctan, jnp.cos, jnp.negative, jnp.sin, jnp.square, jnp.tanh, lax.erf, lax.stop_gradient),
    functools.partial(nn.gelu, approximate=False),
    jax.checkpoint(jnp.sin),
    lambda u: jnp.exp(-u * u),
    lambda u: jnp.log1p(u**2) + jnp.sqrt(1 + u**2) ** -1.5,
    lambda u: jnp.clip(u, -0.4, 0.7),
    lambda u: u + lax.stop_gradient(jnp.round(u) - u),
    lambda u: u * (u > 0.1).astype(jnp.int32),
    lambda u: spike(u - 0.123),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.logaddexp),
    lambda u, v: jnp.maximum(u, v - 0.321),
    lambda u, v: u / (2 + jnp.sin(v)),
    lambda u, v: jnp.where((u > 0.234) & jnp.logical_not(v < -0.345), u, v),
]
ROUNDS = [
    lambda a, u: u - u.mean(-1, keepdims=True),
    lambda a, u: u * lax.rsqrt(u.var(-1, keepdims=True) + 0.1),
    lambda a, u: u * lax.rsqrt(jnp.square(jnp.hstack([u, a.c[:, :2]])).mean(-1, keepdims=True) + 0.1),
    lambda a, u: jnp.tanh(u @ a.r[2]),
    lambda a, u: jnp.tanh(u @ jnp.hstack(a.r)[:, :9]) @ jnp.vstack(a.r)[:9] / 2,
]
MISFITS = [
    lambda a, u: u - u.mean(0),
    lambda a, u: u + u.max(0),
    lambda a, u: u + jnp.roll(u, 1, 1),
    lambda a, u: u + u[::-1],
    lambda a, u: u * u[:, :1],
    lambda a, u: u + u.T.reshape(u.shape),
    lambda a, u: u + u[:, np.array([1, 0, 2, 3, 4, 5])],
    lambda a, u: u.at[:, 0].set(0.0),
    lambda a, u: nn.softmax(u),
    lambda a, u: jnp.sort(u),
    lambda a, u: lax.lgamma(2 + u * u),
]


def dense(a, x, v, n):
    return jnp.split(x @ jnp.hstack(a.w[:n]) + v @ jnp.hstack(a.r[:n]) + a.b[:n].ravel(), n, axis=1)


def concatenated(a, x, v, n):
    z = jnp.hstack([v, x]) @ jnp.hstack(jnp.hstack([a.r, a.w])[:n])
    return [z[:, gate * H : (gate + 1) * H] for gate in range(n)]


def matrix_first(a, x, v, n):
    return [(a.r[gate] @ v.T + a.w[gate].T @ x.T).T + a.b[gate] for gate in range(n)]


def interleaved(a, x, v, n):
    z = (v @ a.r[:n].reshape(H, -1) - x @ a.w[:n].reshape(F, -1)).reshape(B, H, n)
    return jnp.unstack(z, axis=2)


def mapped(a, x, v, n):
    return list(jax.vmap(lambda x, v: jnp.einsum("gij,j->gi", a.r[:n], v) + x @ a.w[:n], out_axes=1)(x, v))


def heads(a, x, v, n):
    blocks = a.r[:n, :, : H // 2].reshape(n, 2, H // 2, H // 2)
    return list(jnp.einsum("bnd,gnde->gbne", v.reshape(B, 2, -1), blocks).reshape(n, B, H) + x @ a.w[:n])


def random_scan(seed, scan, a, misfit=False, rounds=False):
    def step(states, xs):
        rng, (x, noise, dt, done) = random.Random(seed), xs
        operands = [a.b[0], nn.sigmoid(a.b[1]), a.c, noise, dt[:, None], x @ a.w[3], dt[:, None] * a.b[2], 0.7]

        def mix(value, others):
            return rng.choice(BINARY)(rng.choice(UNARY)(value), rng.choice(others))

        if rng.random() < 0.3:
            states = [jnp.where(done[:, None], 0, state) for state in states]
        vector = states[-1] if rng.random() < 0.5 else jnp.tanh(mix(states[-1], [*states, *operands]))
        products = rng.choice([dense, concatenated, matrix_first, interleaved, mapped, heads])
        values, new = list(products(a, x, vector, rng.randint(1, 4))), []
        total = functools.reduce(jnp.add, (mix(gate, [*states, *operands]) for gate in values))
        for state in states:
            total = jnp.tanh(mix(total, [*values, *operands]) / 2 + total / 3 + state / 2)
            if rounds:
                total = rng.choice(ROUNDS)(a, total)
            if misfit and state is states[-1]:
                total = MISFITS[seed % len(MISFITS)](a, total)
            new.append(jnp.where(done[:, None], state, total) if rng.random() < 0.2 else total)
        outputs = [*new, *states, *values, total @ a.r[3], mix(total, values), vector.sum(), dt]
        return new, rng.sample(outputs, rng.randint(0, 3))

    rng = random.Random(-seed - 1)
    init = [a.h, a.c, a.h * a.c, a.h - a.c][: rng.randint(1, 4)]
    return scan(step, init, (a.x, a.noise, a.dt, a.done), reverse=rng.random() < 0.3)


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_random_step_is_fused_and_right(kernels, seed, rounds):
    fused, plain = (functools.partial(random_scan, seed, scan, rounds=rounds) for scan in (on_kernels, lax.scan))
    assert error(fused, plain, arrays()) < 1e-5
    assert ("backward", 1, B) in kernels.traced


@pytest.mark.parametrize("seed", range(len(MISFITS)))
def test_one_operation_that_does_not_fit_is_refused(seed):
    with pytest.raises(ValueError, match=r"test_random_steps\.py:\d+"):
        jax.eval_shape(functools.partial(random_scan, seed, on_kernels, misfit=True), arrays())
