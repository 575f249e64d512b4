"""A step that does not fit stays a `lax.scan`, and the user learns which line is why."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import B, H, T, arrays, on_kernels
from jax import lax
from machines import HOPPER, TURING, made_up_machine  # noqa: F401

import jax_lstm
from benchmarking.user_cells import CELLS, Sizes

pytestmark = pytest.mark.filterwarnings("error:jax_lstm runs")


@jax.custom_vjp
def clip_norm(h):
    return h


clip_norm.defvjp(lambda h: (h, None), lambda _, g: (g / jnp.maximum(1, jnp.linalg.norm(g)),))


@jax.custom_vjp
def clip(h):
    return h


clip.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -1, 1),))


@jax.custom_jvp
def no_derivative(h):
    return h


@no_derivative.defjvp
def _(primals, tangents):
    raise RuntimeError


# Each changes the new h, on a line of its own.
MISFITS = [
    ("`reduce_sum`.*combines several rows", lambda a, h: h - h.sum()),
    ("`reduce_max`.*combines several units", lambda a, h: h - h.max(-1, keepdims=True)),
    ("`reduce_sum`.*combines several units", lambda a, h: h - h.mean(0)),
    ("`cumsum`.*combines several units", lambda a, h: jnp.cumsum(h, 1)),
    ("`reduce_sum`.*9 pieces", lambda a, h: h - jnp.tile(h, 9).sum(1, keepdims=True)),
    ("`clip`.*not linear", lambda a, h: h - clip(h.sum(1, keepdims=True))),
    ("`dot_general`.*combines the rows", lambda a, h: a.c[:, :B] @ h),
    ("roll.*different arrays|roll.*moves", lambda a, h: h + jnp.roll(h, 1, 0)),
    ("flip.*moves", lambda a, h: h + jnp.flip(h, 0)),
    ("`slice`.*moves", lambda a, h: h * h[:1]),
    ("`concatenate`.*different arrays", lambda a, h: jnp.concatenate([h[:, :2], jnp.sin(h[:, 2:])], 1)),
    ("`erf_inv`.*is applied to a state", lambda a, h: lax.erf_inv(h / 2)),
    ("`cond`.*jnp.where", lambda a, h: lax.cond(a.done[0, 0], jnp.sin, jnp.cos, h)),
    ("`clip_norm`.*combines several units", lambda a, h: clip_norm(h)),
    ("`no_derivative`.*RuntimeError", lambda a, h: no_derivative(h)),
    ("int8", lambda a, h: (h * 9).astype(jnp.int8).astype(h.dtype)),
    ("side effect", lambda a, h: [jax.debug.callback(lambda _: None, h), h][1]),
]


def run(scan, change, a):
    return scan(lambda h, x: (change(a, jnp.tanh(x @ a.w[0] + h @ a.r[0]) + h),) * 2, a.h, a.x)


@pytest.mark.parametrize(("reason", "change"), MISFITS)
def test_a_refusal_names_the_operation_and_the_line(reason, change):
    with pytest.raises(ValueError, match=reason) as raised:
        jax.eval_shape(functools.partial(run, on_kernels, change), arrays())
    assert f"{__file__}:{inspect.getsourcelines(change)[1]} " in str(raised.value)
    assert "The kernels" in str(raised.value)


STEPS = [
    ("matrix that changes", lambda a, h, x: jnp.tanh(h @ (a.r[0] * x[0, 0]))),
    ("matrix that changes", lambda a, h, x: jnp.tanh(h @ a.r[0] + h @ (h.T @ h))),
    ("rows", lambda a, h, x: jnp.tanh(h @ a.r[0] + a.c[:, :B] @ h)),
    ("no recurrent product", lambda a, h, x: h * jnp.tanh(x @ a.w[0])),
    ("conv_general_dilated", lambda a, h, x: lax.conv(h[:, None], a.b[None, :1, :3], (1,), "SAME")[:, 0]),
]


@pytest.mark.parametrize(("reason", "step"), STEPS)
def test_products_that_do_not_fit(reason, step):
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(lambda a: on_kernels(lambda h, x: (step(a, h, x), None), a.h, a.x), arrays())


def test_fuse_belongs_inside_grad():
    gradient = jax.grad(lambda h: run(lax.scan, lambda a, h: h, arrays()._replace(h=h))[0].sum())
    with pytest.raises(ValueError, match=re.escape("grad(fuse(loss))")):
        jax.eval_shape(jax_lstm.fuse(gradient, "mosaic"), arrays().h)


def test_a_ninth_state_is_refused():
    def function(a):
        return on_kernels(lambda hs, x: ((jnp.tanh(hs[0] @ a.r[0] + hs[-1]), *hs[:-1]), None), (a.h,) * 9, a.x)

    with pytest.raises(ValueError, match="state beyond the first 8"):
        jax.eval_shape(function, arrays())


def test_several_rounds_whose_weights_outgrow_the_registers_are_refused():
    cell = CELLS["reset_first_gru"]
    with pytest.raises(ValueError, match=r"do not hold 3 matrices of 2048 by 2048.*user_cells\.py:\d+"):
        jax.eval_shape(functools.partial(cell.run, on_kernels), *cell.problem(Sizes(5, 2048, 4, 3)))


def test_on_a_gpu_it_warns_once_and_gives_the_scans_result(machine):
    machine(HOPPER)
    change, a = MISFITS[0][1], arrays()
    with pytest.warns(UserWarning, match=f"reduce_sum` at {re.escape(__file__)}") as caught:
        actual = jax.jit(functools.partial(run, jax_lstm.scan, change))(a)
        jax.eval_shape(jax_lstm.fuse(functools.partial(run, lax.scan, change)), a)
    assert [each.filename for each in caught] == [__file__]
    np.testing.assert_array_equal(actual[1], jax.jit(functools.partial(run, lax.scan, change))(a)[1])


def test_a_loop_with_no_product_is_left_alone(machine):
    def total(x):
        return lax.scan(lambda total, x: (total + x, None), x[0], x)[0]

    machine(HOPPER)
    assert jax_lstm.fuse(total)(np.ones(T, np.float32)) == T + 1
    with pytest.raises(ValueError, match=r"no lax\.scan that multiplies"):
        jax_lstm.fuse(total, "mosaic")(np.ones(T, np.float32))


def test_float64_an_old_gpu_and_symbolic_sizes_are_refused(machine):
    function, a = functools.partial(run, on_kernels, lambda a, h: h), arrays()
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        jax.eval_shape(function, a._replace(h=np.zeros((B, H))))
    with pytest.raises(ValueError, match="symbolic"):
        jax.eval_shape(function, a._replace(x=jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 3, 4"), "f")))
    machine(TURING)
    with pytest.raises(ValueError, match="Tesla T4"):
        jax.eval_shape(function, a)


def test_bad_arguments_get_the_errors_of_lax_scan():
    with pytest.raises(TypeError, match="carry"):
        on_kernels(lambda h, x: (h[0], None), arrays().h, arrays().x)
    with pytest.raises(ValueError, match="implementation must be"):
        jax_lstm.scan(lambda h, x: (h, x), 0, np.ones(3), implementation="gpu")
    with pytest.raises(TypeError, match="takes a function"):
        jax_lstm.fuse({})
