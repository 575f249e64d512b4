"""Ways to write a step: each is fused, is right, and becomes the cell that it should."""

import jax
import jax.numpy as jnp
import pytest
from compare import B, F, H, T, arrays, cells_of, check_fused
from jax import lax
from jax.nn import sigmoid
from stand_in import stand_in  # noqa: F401

import jax_lstm
from pallas_kernels import Gate

BOTH, INPUT, RECURRENT = Gate(), Gate(recurrent=False), Gate(input=False)
SPELLINGS = []


def spelling(gates=(BOTH,), states=1, operands=(0, 0, 0, 0), quick=False, **options):
    def register(function):
        marks = () if quick else pytest.mark.slow
        SPELLINGS.append(pytest.param(function, (gates, states, operands), options, id=function.__name__, marks=marks))
        return function

    return register


def loop(a, step, **options):
    return lax.scan(lambda h, x: (step(h, x),) * 2, a.h, a.x, **options)


def elman(a, h, x):
    return jnp.tanh(x @ a.w[0] + h @ a.r[0] + a.b[0])


@spelling()
def one_sequence_with_the_matrix_first(a):
    return lax.scan(lambda h, x: (jnp.tanh(a.r[0] @ h - a.w[0].T @ x - a.b[0]),) * 2, a.h[0], a.x[:, 0], reverse=True)


@spelling(quick=True)
def batch_axes_anywhere(a):
    def one(h, x):
        return lax.scan(lambda h, x: (jnp.tanh(a.r[0] @ h + x @ a.w[0]),) * 2, h, x)

    return jax.vmap(jax.vmap(one, (1, 2), 1))(jnp.stack([a.h.T, a.c.T]), jnp.stack([a.x.mT, -a.x.mT]))


@spelling((BOTH, BOTH))
def interleaved_gates(a):
    def step(h, x):
        z = x @ jnp.hstack(a.w[:2]) + h @ jnp.hstack(a.r[:2])
        return sigmoid(z[:, ::2]) * jnp.tanh(z.reshape(B, H, 2)[..., 1])

    return loop(a, step)


@spelling((BOTH, BOTH))
def gates_by_einsum_and_constant_indices(a):
    def step(h, x):
        z = jnp.einsum("bi,gih->bgh", x, a.w[:2]) + jnp.einsum("bk,ghk->bgh", h, a.r[:2])
        return sigmoid(jnp.take(z, 0, axis=1)) * jnp.tanh(lax.dynamic_index_in_dim(z, 1, 1, keepdims=False))

    return loop(a, step)


@spelling((BOTH, BOTH))
def gates_as_a_batch_of_products(a):
    def step(h, x):
        z = jnp.matmul(jnp.broadcast_to(h, (2, B, H)), a.r[:2]) + x @ a.w[:2]
        return sigmoid(z[0]) * jnp.tanh(z[1])

    return loop(a, step)


@spelling((BOTH, BOTH), states=2, quick=True)
def a_packed_carry(a):
    def step(both, x):
        c, h = jnp.split(both, 2, axis=1)
        f, g = jnp.split(jnp.hstack([x[:, :2], h, x[:, 2:]]) @ jnp.hstack(jnp.hstack([a.w, a.r])[:2]), 2, axis=1)
        c = sigmoid(f) * c + g
        return jnp.hstack([c, jnp.tanh(c)]), (both, f)

    return lax.scan(step, jnp.hstack([a.c, a.h]), a.x)


@spelling()
def two_inputs_and_two_recurrent_products(a):
    def step(h, xs):
        return (jnp.tanh(xs[0] @ a.w[0] + h @ a.r[0] - (h @ a.r[1] - xs[1] @ a.r[2])),) * 2

    return lax.scan(step, a.h, (a.x, a.noise))


@spelling(operands=(0, 0, 0, 1))
def a_projected_input(a):
    return lax.scan(lambda h, u: (jnp.tanh(u + h @ a.r[0]),) * 2, a.h, a.noise)


@spelling()
def no_input(a):
    return lax.scan(lambda h, _: (jnp.tanh(h @ a.r[0] + 0.5), None), a.h, length=T)


@spelling(states=2, operands=(1, 0, 1, 0), quick=True)
def a_rate_network(a):
    def step(h, xs):
        h = h + xs[1][:, None] * sigmoid(a.b[1]) * (-h + jnp.tanh(h) @ a.r[0] + xs[0] @ a.w[0] + a.b[0])
        return h, jnp.tanh(h)

    return lax.scan(step, a.h, (a.x, a.dt))


@spelling(states=2, operands=(0, 1, 1, 1))
def a_vector_of_operands_in_reverse(a):
    def step(h, xs):
        x, done = xs
        return (jnp.tanh((h * (1 - done[:, None]) * a.c + x @ a.w[1]) @ a.r[0] + x @ a.w[0]), h)

    return lax.scan(step, a.h, (a.x, a.done), reverse=True)


@spelling(quick=True)
def resets_in_reverse(a):
    def step(h, xs):
        return (elman(a, jnp.where(~xs[1][:, None], h, 0), xs[0]),) * 2

    return lax.scan(step, a.h, (a.x, a.done), reverse=True)


@spelling(states=2, operands=(0, 0, 1, 0))
def resets_before_a_vector_that_is_not_zero_at_zero(a):
    def step(h, xs):
        return (elman(a, sigmoid(jnp.where(xs[1][:, None], 0, h)), xs[0]),) * 2

    return lax.scan(step, a.h, (a.x, a.done))


@spelling((BOTH, BOTH))
def a_sum_of_stacked_gates(a):
    return loop(a, lambda h, x: jnp.tanh(h @ a.r[:2] + x @ a.w[:2]).mean(0))


@spelling()
def the_exact_gelu(a):
    return loop(a, lambda h, x: lax.erf(jax.nn.gelu(elman(a, h, x), approximate=False)))


@spelling(states=2, operands=(0, 1, 1, 0))
def resets_to_a_learned_state(a):
    return lax.scan(lambda h, xs: (elman(a, jnp.where(xs[1][:, None], a.c, h), xs[0]),) * 2, a.h, (a.x, a.done))


@spelling(states=2, operands=(0, 0, 1, 0))
def a_mask_that_repeats_the_last_output(a):
    def step(carry, xs):
        h, y = (jnp.where(xs[1][:, None], old, elman(a, carry[0], xs[0])) for old in carry)
        return (h, y), y

    return lax.scan(step, (a.h, a.c), (a.x, a.done))


@spelling(operands=(0, 0, 1, 1), widen=False, quick=True)
def a_counter_a_key_and_a_total(a):
    def step(carry, x):
        t, key, h, total, _ = carry
        key, draw = jax.random.split(key)
        new = elman(a, h, x) * jax.random.bernoulli(draw, 0.8, h.shape)
        h = jnp.where((t < jnp.array([2, 5, 3]))[:, None], new, h)
        return (t + 1, key, h, total + (h**2).sum(), h @ a.r[1]), t

    (t, key, *rest), ts = lax.scan(step, (0, jax.random.key(0), a.h, 0.0, a.c), a.x)
    return t, jax.random.key_data(key) % 1000, rest, ts


@spelling(operands=(0, 0, 0, 1), widen=False)
def keys_that_vmap_would_change(a):
    def step(h, xs):
        return (elman(a, h, xs[0]) + jax.random.normal(xs[1], h.shape),) * 2

    return lax.scan(step, a.h, (a.x, jax.random.split(jax.random.key(0, impl="rbg"), T)))


@spelling()
def a_fori_loop(a):
    def step(t, carry):
        h = elman(a, carry[0], a.x[t])
        return h, carry[1].at[t].set(h)

    return lax.fori_loop(0, T, step, (a.h, a.noise))


@spelling()
def two_layers_in_one_step(a):
    def step(carry, x):
        h = elman(a, carry[0], x)
        c = jnp.tanh(jnp.hstack([h, carry[1]]) @ jnp.vstack(a.r[1:3]))
        return (h, c), jax.nn.softmax(c + h)

    return lax.scan(step, (a.h, a.c), a.x)


@spelling()
def a_linear_layer_and_a_filter_before_another(a):
    def step(carry, x):
        mean = (0.5 * carry[0] + x @ a.w[1][:, :F]).reshape(-1).reshape(x.shape)
        h = mean @ a.w[0] + carry[1] @ a.r[0]
        c = jnp.tanh(h @ a.r[2] + carry[2] @ a.r[1])
        return (mean, h, c), c

    return lax.scan(step, (a.x[0], a.h, a.c), a.x)


@spelling()
def a_readout_in_the_gates_matrix(a):
    def step(h, x):
        z = jnp.hstack([x, h]) @ jnp.hstack(jnp.hstack([a.w, a.r])[:2])[:, : H + 2]
        return jnp.tanh(z[:, :H]), z[:, H:]

    return lax.scan(step, a.h, a.x)


@spelling(states=2, operands=(0, 1, 0, 0))
def dropout_on_x_and_h_together(a):
    return loop(
        a, lambda h, x: jnp.tanh((jnp.hstack([x, h]) * jnp.hstack([a.x[0], a.c])) @ jnp.vstack([a.w[0], a.r[0]]))
    )


@spelling()
def an_ensemble(a):
    def one(w, r, b):
        return loop(a, lambda h, x: jnp.tanh(jnp.hstack([x, h]) @ jnp.vstack([w, r]) + b))

    return jax.vmap(one)(a.w, a.r, a.b)


@spelling()
def an_ensemble_with_its_own_inputs(a):
    def one(w, r, x):
        return lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ r),) * 2, a.h, x)

    return jax.vmap(one)(a.w[:2], a.r[:2], jnp.stack([a.x, -a.x]))


@spelling((BOTH, RECURRENT, INPUT))
def a_product_that_is_scaled(a):
    return loop(a, lambda h, x: elman(a, h, x) * jnp.tanh(0.5 * (h @ a.r[1]) + x @ a.w[1]))


@spelling(states=3, operands=(1, 0, 0, 0))
def a_boolean_state_and_an_elementwise_einsum(a):
    def step(carry, x):
        v = jnp.einsum("bh,h->bh", carry[0], a.b[0]) + carry[1].astype(x.dtype) @ a.r[0] + x @ a.w[0]
        return (v, v > 0), v

    return lax.scan(step, (a.h, a.c > 0), a.x)


@jax.custom_vjp
def clip_gradients(c, h):
    return c, h


clip_gradients.defvjp(lambda *both: (both, None), lambda _, both: tuple(jnp.clip(each, -0.3, 0.3) for each in both))


@jax.custom_jvp
def straight_through(x, scale):
    return jnp.round(x * scale) / scale


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@spelling(states=2, operands=(1, 0, 0, 0), quick=True)
def derivative_rules(a):
    def step(carry, x):
        c, h = clip_gradients(carry[0] + straight_through(carry[1], 3 + a.b[1]), elman(a, carry[1], x))
        return (c, h), h

    return lax.scan(step, (a.c, a.h), a.x)


@spelling(operands=(0, 0, 0, 1))
def a_rule_that_clips_each_steps_gradient_of_a_bias(a):
    return loop(a, lambda h, x: elman(a, h, x) * clip_gradients(a.b[1], a.b[2])[0])


@spelling()
def a_rule_that_clips_each_calls_gradient(a):
    def step(h, x):
        h = elman(a, h, x)
        return (clip_gradients(h, h)[0] + clip_gradients(h, h)[0]) / 2

    return loop(a, step)


@pytest.mark.parametrize(("function", "expected", "options"), SPELLINGS)
def test_a_spelling(kernels, function, expected, options):
    check_fused(kernels, function, arrays(), **options)
    for cell in cells_of(function, arrays()):
        assert (sorted(cell.gates), cell.states, cell.operands) == (sorted(expected[0]), *expected[1:])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_narrow_floats(kernels, dtype):
    def function(a):
        def step(h, x):
            return (jnp.tanh(x.astype(dtype) @ a.w[0].astype(dtype) + h.astype(dtype) @ a.r[0].astype(dtype)),) * 2

        return lax.scan(step, a.h.astype(dtype), a.x)

    check_fused(kernels, function, arrays(), tolerance=4 * float(jnp.finfo(dtype).eps))
    assert [cell.states for cell in cells_of(function, arrays())] == [1]


def test_regular_parts_of_arrays_need_no_gather():
    jaxpr = jax.make_jaxpr(jax_lstm.fuse(interleaved_gates, "mosaic"))(arrays())
    assert "gather" not in {equation.primitive.name for equation in jaxpr.eqns}
