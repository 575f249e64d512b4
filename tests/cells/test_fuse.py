"""`scan`, `fuse` and `explain` among JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import B, F, H, T, arrays, check_fused, error, launches_of, on_kernels, with_gradients
from flax import linen as nn
from jax import lax
from jax.sharding import AxisType
from machines import CPU, HOPPER, made_up_machine  # noqa: F401
from stand_in import stand_in  # noqa: F401

import jax_lstm
from reference import random_weights, relative_error

pytestmark = pytest.mark.filterwarnings("error:jax_lstm runs")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def rnn(a, scan=lax.scan, precision=None):
    def step(h, xs):
        z = xs[0] @ a.w[0] + jnp.dot(h * jnp.where(xs[1], 0.5, 1)[:, None], a.r[0], precision=precision)
        return (jax.nn.softplus(z + a.b[0]) * jnp.tanh(a.b[1]),) * 2

    return scan(step, a.h, (a.x, a.done))


def in_a_scan(a):
    return lax.scan(lambda h, r: rnn(a._replace(h=h, r=r[None])), a.h, a.r[:2])


def in_a_recurrent_step(a):
    def step(h, x):
        return (jnp.tanh(h @ a.r[1] + rnn(a._replace(x=a.x * x))[0] @ a.r[2]),) * 2

    return lax.scan(step, a.c, a.x)


def in_a_cond(a):
    return lax.cond(a.done.any(), rnn, lambda a: (a.h, a.noise), a)


@pytest.mark.parametrize(
    "function",
    [jax.jit(jax.checkpoint(in_a_cond)), slow(in_a_scan), slow(in_a_recurrent_step)],
    ids=lambda f: f.__name__,
)
def test_fuse_finds_nested_loops(kernels, function):
    check_fused(kernels, function, arrays())
    lines = jax_lstm.explain(jax_lstm.fuse(function, "mosaic"), arrays()).splitlines()
    assert [line[:6] for line in lines] == ["mosaic"] * (2 if function is in_a_recurrent_step else 1)


def test_fuse_finds_a_loop_in_a_while_and_a_custom_jvp(kernels):
    custom = jax.custom_jvp(lambda a: rnn(a))
    custom.defjvp(functools.partial(jax.jvp, rnn))

    def function(a):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, custom(a._replace(h=c[1]))[0]), (0, a.h))

    assert relative_error(jax.jit(jax_lstm.fuse(function, "mosaic"))(arrays()), jax.jit(function)(arrays())) < 1e-5
    assert kernels.traced


@pytest.mark.parametrize(("field", "call"), [("x", (1, 2 * B)), slow("r", (2, B))])
def test_vmap_over_inputs_and_weights(kernels, field, call):
    def mapped(scan, a):
        both = jnp.stack([getattr(a, field), -getattr(a, field)])
        return jax.vmap(lambda each: rnn(a._replace(**{field: each}), scan))(both)

    assert error(*(functools.partial(mapped, scan) for scan in (on_kernels, lax.scan)), arrays()) < 1e-5
    assert ("backward", *call) in kernels.traced


@pytest.mark.slow
def test_second_derivatives_keep_the_steps_rules(kernels, machine):
    def second(scan, a):
        def first(r):
            return jax.grad(lambda r: rnn(a._replace(r=r), scan)[1].sum())(r).var()

        return jax.grad(first)(a.r)

    machine(HOPPER)
    with pytest.warns(UserWarning, match="second derivatives"):
        actual = jax.jit(functools.partial(second, jax_lstm.scan))(arrays())
    assert relative_error(actual, jax.jit(functools.partial(second, lax.scan))(arrays())) < 1e-5


@pytest.mark.parametrize("kind", ["explicit", slow("auto"), slow("shard_map"), slow("fused shard_map")])
def test_a_sharded_batch(kernels, kind):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    a, rows, steps = arrays(batch=4), jax.P("data"), jax.P(None, "data")
    specs = type(a)(*[jax.P()] * 3, rows, rows, *[steps] * 4)
    function = jax_lstm.fuse(rnn, "mosaic")
    if kind.endswith("shard_map"):
        sharded = functools.partial(jax.shard_map, in_specs=(specs,), out_specs=(rows, steps))
        function = sharded(function) if kind == "shard_map" else jax_lstm.fuse(sharded(rnn), "mosaic")
    expected = jax.jit(functools.partial(with_gradients, rnn))(a)
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(with_gradients, function))(jax.device_put(a, specs))
    assert relative_error(actual, expected) < 1e-5
    assert ("backward", 1, 2) in kernels.traced


@pytest.mark.parametrize("function", [rnn, jax.jit(rnn)], ids=["plain", "jitted"])
def test_a_repeated_call_outside_jit_compiles_nothing(kernels, caplog, function):
    jax_lstm.fuse(function, "mosaic")(arrays())
    with jax.log_compiles():
        jax_lstm.fuse(function, "mosaic")(arrays()._replace(b=arrays().b + 1))
    assert kernels.traced and not [each for each in caplog.messages if "Compiling" in each]


def test_fuse_passes_on_what_is_no_array(kernels):
    fused = jax_lstm.fuse(lambda a, name, *, train: {"name": name, "h": train and rnn(a)[0], "none": None}, "mosaic")
    result = fused(arrays(), "first", train=True)
    assert (result["name"], result["h"].shape, result["none"]) == ("first", (B, H), None)


def test_precision_is_that_of_the_steps_products():
    def is_highest(**options):
        return launches_of(functools.partial(rnn, **options), arrays())[0][0].options.highest

    assert is_highest(precision="highest") and is_highest(precision=lax.DotAlgorithmPreset.F32_F32_F32)
    assert not is_highest() and not is_highest(precision="high")
    with jax.default_matmul_precision("float32"):
        assert is_highest()


def test_the_kernels_read_x_as_it_lay_before_flax_transposed_it():
    model, x = nn.RNN(nn.SimpleCell(H)), np.ones((B, T, F), np.float32)
    ((launch, arguments),) = launches_of(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert not launch.options.time_major and arguments.x.shape == x.shape
    assert launches_of(rnn, arrays())[0][0].options.time_major


def test_the_choice_follows_the_device_the_length_and_the_request(machine):
    def path(steps=T, **options):
        a = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays())
        a = a._replace(x=jax.ShapeDtypeStruct((steps, B, F), "f"), done=jax.ShapeDtypeStruct((steps, B), bool))
        lines = jax_lstm.explain(rnn, a, functools.partial(jax_lstm.scan, **options))
        assert lines.partition(" [")[0] == jax_lstm.explain(jax_lstm.fuse(rnn, **options), a).partition(" [")[0]
        return lines

    machine(CPU)
    assert "not run on a GPU" in path()
    machine(HOPPER)
    assert path().startswith("mosaic") and "2 steps or fewer" in path(2) and "asks for it" in path(implementation="xla")
    assert path(1, implementation="mosaic").startswith("mosaic") and "empty" in path(0, implementation="mosaic")


def test_explain_has_a_line_for_each_layer_and_loop(machine):
    machine(HOPPER)
    weights = random_weights(F, H, num_layers=2)

    def model(a):
        y = jax.jit(jax_lstm.lstm)(weights, a.x)[1].sum() + jax_lstm.lstm(weights, a.x, implementation="xla")[1].sum()
        y += lax.scan(lambda h, _: (jax.nn.softmax(h @ a.r[0]), None), a.h, length=T)[0].sum()
        return y + rnn(a)[1].sum() + lax.scan(lambda total, x: (total + x, None), a.x[0], a.x)[0].sum()

    def paths(function):
        lines = jax_lstm.explain(function, arrays()).splitlines()
        assert all(__file__ in line for line in lines), lines
        return [line.partition(":")[0] for line in lines], lines

    plain, lines = paths(model)
    assert plain == ["mosaic"] * 2 + ["xla"] * 4 and "combines several units" in lines[4] and "would fit" in lines[5]
    with pytest.warns(UserWarning, match="combines several units"):
        assert paths(jax_lstm.fuse(model))[0] == [*plain[:5], "mosaic"]
    assert paths(jax.grad(jax_lstm.fuse(lambda a: rnn(a)[1].sum()), allow_int=True))[0] == ["mosaic"]
    assert "no recurrent layer" in jax_lstm.explain(jnp.sin, 1.0)
