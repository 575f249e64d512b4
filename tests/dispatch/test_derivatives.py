"""Forward mode and second derivatives, which a call on the kernels hands to the scan or refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from machines import HOPPER, made_up_machine  # noqa: F401
from problems import answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack, with_gradients
from stand_in import stand_in  # noqa: F401

from jax_lstm._transforms import passes
from reference import relative_error

pytestmark = pytest.mark.filterwarnings("error:jax_lstm runs")
CLOSE = 1e-5
chosen = functools.partial(outputs, implementation=None)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def on_kernels(kernels, machine, monkeypatch):
    """`implementation=None` chooses the stand-in, and runs it on the CPU."""
    machine(HOPPER)
    monkeypatch.setattr(passes, "by_platform", lambda _launch, kernels, _elsewhere: kernels())
    return kernels


def difference(function, p, direction, step=1e-6):
    """The float64 derivative of `function(p)` as the weights, the input and the carry move towards `direction`'s."""

    def moved(by):
        arrays = jax.tree.map(lambda a, b: np.float64(a) + by * np.float64(b), p[:3], moving(direction))
        return function(type(p)(*arrays, *p[3:]))

    return jax.tree.map(lambda a, b: (a - b) / (2 * step), moved(step), moved(-step))


def moving(p):
    return jax.tree.map(np.nan_to_num, p[:3])


def jvp(function, direction, p):
    return jax.jvp(lambda *arrays: function(type(p)(*arrays, *p[3:])), p[:3], moving(direction))[1]


def test_forward_mode(on_kernels):
    p, direction = problem(), problem(7)
    with pytest.warns(UserWarning, match="lax.scan.*forward-mode"):
        tangents = jax.jit(functools.partial(jvp, chosen, direction))(p)
    assert relative_error(tangents, difference(lambda p: answer(p)[0], p, direction)) < CLOSE
    assert on_kernels.traced


@pytest.mark.parametrize("outer", ["reverse", slow("forward"), slow("sharded"), slow("checkpoint")])
def test_a_hessian_times_a_vector(on_kernels, outer):
    p, direction = problem(direction="forward"), problem(7, direction="forward")

    def gradients(p):
        return with_gradients(jax.checkpoint(chosen) if outer == "checkpoint" else chosen, p)[1]

    def reverse(p):
        return with_gradients(lambda moved: gradients(moved._replace(cotangents=p.cotangents)), towards(p))[1]

    def towards(p):
        return p._replace(cotangents=jax.tree.map(lambda a, b: jnp.zeros_like(a) + b, p[:3], moving(direction)))

    function = functools.partial(jvp, gradients, direction) if outer == "forward" else reverse
    mesh = mesh_of(AxisType.Explicit) if outer == "sharded" else None
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match="lax.scan.*second derivatives"):
        product = jax.jit(function)(place(p, mesh, row_specs()) if mesh else p)
    assert relative_error(product, difference(lambda p: answer(p)[1], p, direction)) < CLOSE


@pytest.mark.slow
@pytest.mark.parametrize("shared", [("weights",), ("x", "lengths")], ids=["rows", "ensemble"])
def test_forward_mode_of_a_mapped_gradient(on_kernels, shared):
    (problems, stacked, in_axes), (directions, direction, _) = (
        share([problem(seed + n, time_major=True) for n in range(2)], *shared) for seed in (0, 7)
    )
    mapped = jax.vmap(functools.partial(solve, implementation=None, time_major=True), (in_axes,))
    with pytest.warns(UserWarning, match="second derivatives"):
        tangents = jax.jit(functools.partial(jvp, mapped, direction))(stacked)
    expected = [difference(lambda p: answer(p, True), *each) for each in zip(problems, directions, strict=True)]
    assert relative_error(tangents, stack(expected)) < CLOSE


def loss(p, implementation):
    return lambda x: jnp.sum(outputs(p._replace(x=x), implementation=implementation)[1] ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "derivative",
    [
        jax.hessian,
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.jacfwd(jax.vmap(f)),
    ],
    ids=["hessian", "forward-forward", "reverse-forward", "forward-vmap"],
)
def test_other_orders_of_differentiation(on_kernels, derivative, request):
    p = problem(batch=2, steps=3, direction="forward", extras=())
    x = np.stack([p.x, 2 * p.x]) if "vmap" in request.node.name else p.x
    with pytest.warns(UserWarning, match="reverse mode only"):
        actual = jax.jit(derivative(loss(p, None)))(x)
    assert relative_error(actual, jax.jit(derivative(loss(p, "xla")))(x)) < CLOSE


@pytest.mark.parametrize(
    "transform",
    [
        jax.checkpoint,
        lambda f: lambda x: jax.lax.map(f, x[None])[0],
        lambda f: lambda x: jax.vmap(jax.jit(f))(x[None])[0],
    ],
    ids=["checkpoint", "scan", "vmap"],
)
def test_a_first_gradient_stays_on_the_kernels(on_kernels, transform):
    p = problem(direction="forward", extras=())
    assert "jax_lstm_tangent" not in str(jax.make_jaxpr(jax.grad(transform(loss(p, None))))(p.x))
    assert on_kernels.traced[-1] == ("backward", 1, 4)


def test_mosaic_refuses_forward_mode(kernels):
    p = problem(extras=())
    with pytest.raises(TypeError, match=r'forward-mode ones\. Pass implementation="xla" or None'):
        jax.jvp(loss(p, "mosaic"), (p.x,), (p.x,))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_mosaic_refuses_second_derivatives(kernels, outer):
    p = problem(extras=())
    with pytest.raises(NotImplementedError, match=r'second derivatives\. Pass implementation="xla" or None'):
        jax.eval_shape(outer(jax.grad(loss(p, "mosaic"))), p.x)
