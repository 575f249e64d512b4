"""Steps with sums over the units, further products and other widths, as people spell them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import B, F, H, T, arrays, cells_of, check_fused, error, in_float64, on_kernels, with_gradients
from interpreter import interpret
from jax import lax
from jax.sharding import AxisType
from machines import HOPPER, made_up_machine  # noqa: F401
from problems import mesh_of
from stand_in import forget_layers, stand_in  # noqa: F401

import jax_lstm
from benchmarking.user_cells import CELLS, Sizes
from pallas_kernels.rounds.steps import backward_sweep, forward_sweep
from reference import random_weights, relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def layer_norm(v, axis=-1):
    return (v - v.mean(axis, keepdims=True)) / jnp.sqrt(v.var(axis, keepdims=True) + 1e-3)


def rms_norm(v):
    return v * lax.rsqrt(jnp.mean(v**2, -1, keepdims=True) + 1e-3)


def matrix(a, rows, columns):
    """Of any size, from the weights."""
    return jnp.resize(jnp.concatenate([a.r.ravel(), a.w.ravel()[1:]]), (rows, columns))


def rms_of_the_gates(a, h, x):
    z, n = jnp.split(rms_norm(x @ jnp.hstack(a.w[:2]) + h @ jnp.hstack(a.r[:2])) * a.b[:2].ravel(), 2, 1)
    return h + jax.nn.sigmoid(z) * (jnp.tanh(n) - h)


def a_norm_for_each_gate(a, h, x):
    z, n = layer_norm(x @ a.w[:2] + h @ a.r[:2])
    return h + jax.nn.sigmoid(z) * (jnp.tanh(n) - h)


def a_norm_for_each_head(a, h, x):
    z = jnp.einsum("bnd,nde->bne", h.reshape(len(h), 2, -1), a.r[:2, :3, :3]) + (x @ a.w[0]).reshape(len(h), 2, -1)
    return jnp.tanh(rms_norm(z)).reshape(h.shape)


def a_norm_of_the_state_first(a, h, x):
    return h / 2 + jnp.tanh(jax.nn.standardize(h, epsilon=1e-2) @ a.r[0] + x @ a.w[0])


def a_length_and_a_sample_variance(a, h, x):
    z = jnp.tanh(h @ a.r[0] + x @ a.w[0])
    return z / jnp.linalg.norm(z, axis=1, keepdims=True) * z.std(1, ddof=1)[:, None] + z.sum(1, keepdims=True) / 9


def a_wider_layer_with_a_norm(a, h, x):
    return jnp.tanh(jnp.tanh(layer_norm(jnp.hstack([x, h]) @ matrix(a, F + H, 14))) @ matrix(a, 14, H))


def a_narrower_layer(a, h, x):
    return jnp.tanh(x @ a.w[0] + jnp.sin(h @ matrix(a, H, 4)) @ matrix(a, 4, H) + h)


def three_products_in_a_row(a, h, x):
    u = jnp.tanh(h @ a.r[0] + x @ a.w[0])
    return jnp.tanh(jnp.hstack([jnp.tanh(u @ a.r[1]), h]) @ jnp.vstack(a.r[2:]))


def one_gate_for_the_row(a, h, x):
    keep = jax.nn.sigmoid(jnp.tanh(h) @ a.b[0] + x[:, 0])[:, None]
    return keep * h + (1 - keep) * jnp.tanh(h @ a.r[0] + x @ a.w[0])


def stacked_masks(a, h, x):
    z, n = jnp.einsum("gbh,ghk->gbk", h * (jnp.stack([a.c, a.noise[0]]) > 0), a.r[:2]) + x @ a.w[:2]
    return h + jax.nn.sigmoid(z) * (jnp.tanh(n) - h)


def six_gates(a, h, x):
    return sum(jnp.sin(each) for each in jnp.split(jnp.hstack([h, x]) @ matrix(a, H + F, 6 * H), 6, 1)) / 4


# With the rounds that each must take.
STEPS = {
    rms_of_the_gates: 2,
    a_norm_for_each_gate: 2,
    a_norm_for_each_head: 2,
    a_norm_of_the_state_first: 2,
    a_length_and_a_sample_variance: 2,
    a_wider_layer_with_a_norm: 3,
    a_narrower_layer: 2,
    three_products_in_a_row: 3,
    one_gate_for_the_row: 1,
    stacked_masks: 1,
    six_gates: 1,
}


def loop(step, scan=lax.scan, reverse=False):
    return lambda a: scan(lambda h, x: (step(a, h, x),) * 2, a.h, a.x, reverse=reverse)


def projected_lstm(a, scan=lax.scan):
    """Its states differ in width, and one is a number for each row."""

    def step(carry, inputs):
        (c, h, level), (x, done) = carry, inputs
        gates = x @ jnp.hstack(a.w) + jnp.where(done[:, None], 0, h) @ matrix(a, 4, 4 * H) + level
        i, f, g, o = jnp.split(gates, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = (jax.nn.sigmoid(o) * jnp.tanh(layer_norm(c))) @ matrix(a, H, 4)
        return (c, h, level / 2 + h.mean(1, keepdims=True)), (h, c.mean(1))

    return scan(step, (a.c, a.h[:, :4], a.h[:, 5:]), (a.x, a.done))


@pytest.fixture
def interpreted(monkeypatch):
    """The error of a fused function on the interpreted kernels."""

    def run(function, *arguments, precision="highest"):
        with jax.default_matmul_precision(precision):
            actual = interpret(functools.partial(with_gradients, jax_lstm.fuse(function, "mosaic")), *arguments)
        return relative_error(actual, in_float64(function, *arguments))

    monkeypatch.setattr(jax, "device_count", lambda: 1)
    forget_layers()
    yield run
    forget_layers()


@pytest.mark.parametrize("step", STEPS)
def test_the_rounds_of_both_passes(step):
    (cell,) = cells_of(loop(step), arrays())
    assert len(forward_sweep(cell, H, False).rounds) == len(backward_sweep(cell, H).rounds) == STEPS[step]


@pytest.mark.parametrize("name", [name for name, cell in CELLS.items() if cell.rounds > 1])
def test_a_variance_takes_no_round_of_its_own(name):
    (cell,) = cells_of(functools.partial(CELLS[name].run, lax.scan), *CELLS[name].problem(Sizes(5, 8, 4, 3)))
    assert len(backward_sweep(cell, 8).rounds) <= CELLS[name].rounds


@pytest.mark.parametrize("step", [step if n % 3 == 0 else slow(step) for n, step in enumerate(STEPS)])
def test_on_the_scan_that_stands_in_for_the_kernels(kernels, step):
    check_fused(kernels, loop(step, reverse=STEPS[step] == 2), arrays())


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [*map(loop, STEPS), projected_lstm], ids=[*(each.__name__ for each in STEPS), "lstm"]
)
def test_in_the_interpreter(interpreted, function):
    assert interpreted(function, arrays()) < 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("error:jax_lstm runs")
def test_a_batch_of_many_waves_is_left_to_the_scan_unless_the_kernels_are_asked_for(machine):
    machine(HOPPER)
    cell, weights = CELLS["reset_first_gru"], random_weights(8, 512, cell="gru", reset_after=False)
    for batch, implementation, line in [(64, None, "mosaic"), (8192, None, "xla"), (8192, "mosaic", "mosaic")]:
        problem, x = cell.problem(Sizes(8, 512, 4, batch)), np.zeros((batch, 4, 8), np.float32)
        assert jax_lstm.explain(cell.run, jax_lstm.scan, *problem, implementation=implementation).startswith(line)
        assert jax_lstm.explain(weights, x, implementation=implementation).startswith(line)


def hard_rows(kind, hidden=37, mean=4096):
    """A LayerNorm over inputs with a large mean, or over a row of zeros. The sums of the first are exact."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-8, 9, (T, B, hidden)) + mean * (kind == "mean"))
    r, h = rng.standard_normal((hidden, hidden), "f") / 6, rng.standard_normal((B, hidden), "f")
    if kind == "zeros":
        x[:, 1] = h[1] = 0

    def function(r, h, x):
        def step(h, x):
            z = h @ r
            return (jnp.tanh(layer_norm(x + z if kind == "zeros" else x + (z - lax.stop_gradient(z))) + z) / 9,) * 2

        return lax.scan(step, h, x)

    return function, r, h, x


@pytest.mark.parametrize(("kind", "tolerance"), [("mean", 2e-4), slow("zeros", 1e-5)])
def test_a_norm_of_hard_rows(interpreted, kind, tolerance):
    """float32 rounds that mean by 2.4e-4, of a deviation of 5. A difference of squares would be wrong by 4%."""
    assert interpreted(*hard_rows(kind)) < tolerance


@pytest.mark.slow
def test_a_large_mean_costs_no_more_than_float32s_own_rounding(interpreted):
    assert interpreted(*hard_rows("mean", mean=1000)) < 1e-5
    function, *arguments = hard_rows("mean")
    assert interpreted(function, *arguments) < 2 * error(function, function, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-18, 1e15])
def test_vectors_of_any_size(interpreted, size):
    def step(a, h, x):
        return jnp.tanh((size * jnp.tanh(h @ a.r[0] + x @ a.w[0])) @ (a.r[1] / size))

    assert interpreted(loop(step), arrays(), precision="default") < 3e-3


class NormedCell(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, h, x):
        h = jnp.tanh(nn.RMSNorm()(nn.Dense(8)(h)) + nn.LayerNorm()(nn.Dense(8)(jnp.hstack([h, x]))))
        return h, h

    def initialize_carry(self, key, shape):
        return jnp.ones((shape[0], 8))


def test_flaxs_norms_in_the_drop_in(kernels):
    ours, theirs, x = jax_lstm.linen.RNN(NormedCell(), implementation="mosaic"), nn.RNN(NormedCell()), arrays().x
    variables = jax.jit(theirs.init)(jax.random.key(0), x)
    assert error(ours.apply, theirs.apply, variables, x, widen=False) < 1e-5
    assert ("backward", 1, T) in kernels.traced


@pytest.mark.slow
def test_an_ensemble_and_second_derivatives(kernels, machine):
    def curvature(scan, a):
        def loss(r):
            members = jax.vmap(lambda r: loop(a_wider_layer_with_a_norm, scan)(a._replace(r=r))[0])(
                jnp.stack([r, r / 2])
            )
            return jnp.sin(members).sum()

        return jax.jvp(jax.grad(loss), (a.r,), (a.r,))

    machine(HOPPER)
    with pytest.warns(UserWarning, match="second derivatives"):
        actual = jax.jit(functools.partial(curvature, jax_lstm.scan))(arrays())
    assert relative_error(actual, jax.jit(functools.partial(curvature, lax.scan))(arrays())) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_sharded_batch(kernels, axis_type):
    a, mesh = arrays(batch=4), mesh_of(axis_type)
    expected, (axis,) = jax.jit(functools.partial(with_gradients, loop(rms_of_the_gates)))(a), mesh.axis_names
    with jax.set_mesh(mesh):
        a = a._replace(h=jax.device_put(a.h, jax.P(axis)), x=jax.device_put(a.x, jax.P(None, axis)))
        actual = jax.jit(functools.partial(with_gradients, loop(rms_of_the_gates, on_kernels)))(a)
    assert relative_error(actual, expected) < 1e-5
    assert ("backward", 1, 2) in kernels.traced


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "tolerance"),
    [
        ((loop(a_wider_layer_with_a_norm), arrays()), 1e-5),
        ((loop(a_norm_for_each_head), arrays()), 1e-5),
        ((projected_lstm, arrays()), 1e-5),
        (hard_rows("mean"), 2e-4),
        (hard_rows("zeros"), 1e-5),
    ],
    ids=["wider", "heads", "projected", "large mean", "zeros"],
)
def test_on_a_gpu(problem, tolerance):
    with jax.default_matmul_precision("highest"):
        assert error(jax_lstm.fuse(problem[0], "mosaic"), *problem) < tolerance
