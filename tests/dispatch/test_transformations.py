"""Gradients and JAX's transformations around the kernels, with stand-ins for the kernels themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import answer, outputs, problem, share, solve, stack, with_gradients
from stand_in import StandIn, stand_in  # noqa: F401

from reference import relative_error

CLOSE = 1e-5


@pytest.mark.parametrize(
    ("direction", "time_major", "extras"),
    [
        ("forward", False, ()),
        ("bidirectional", False, ("carry", "lengths", "resets")),
        ("bidirectional", True, ("carry", "lengths", "resets")),
        ("bidirectional", True, ("carry",)),
        ("bidirectional", False, ("resets",)),
        ("reverse", False, ("lengths",)),
    ],
)
def test_gradients(kernels, direction, time_major, extras):
    p = problem(batch=6, direction=direction, time_major=time_major, extras=extras)
    result = jax.jit(functools.partial(solve, time_major=time_major))(p)
    assert relative_error(result, answer(p, time_major)) < CLOSE
    assert ("backward", 1, 6) in kernels.traced


def test_inference_saves_nothing_and_equal_layers_are_traced_once(kernels):
    p = problem(num_layers=4)
    assert relative_error(outputs(p), answer(p)[0]) < CLOSE
    assert kernels.traced == [("forward", 1, 4)] * 2  # the first layer has another input width


def test_equal_layers_are_differentiated_once(kernels):
    jax.make_jaxpr(solve)(problem(num_layers=5))
    assert kernels.traced.count(("backward", 1, 4)) == 2


def test_gradients_have_their_arguments_dtypes(kernels):
    p = problem(extras=())
    half = functools.partial(jax.tree.map, lambda array: jnp.asarray(array, jnp.bfloat16))
    p = p._replace(weights=half(p.weights), x=half(p.x), cotangents=(p.cotangents[0], half(p.cotangents[1])))
    (carry, y), gradients = result = jax.jit(solve)(p)
    assert {array.dtype for array in jax.tree.leaves((y, gradients))} == {jnp.dtype(jnp.bfloat16)}
    assert carry[0].dtype == jnp.float32
    assert relative_error(result, answer(p)) < 2**-7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "time_major", "launch"),
    [
        (("weights",), False, (1, 12)),
        (("weights", "carry"), True, (1, 12)),
        (("weights", "x", "carry", "lengths", "resets"), False, (1, 12)),
        (("x", "lengths"), False, (3, 4)),
        ((), True, (3, 4)),
    ],
)
def test_vmap_of_grad_is_one_launch(kernels, shared, time_major, launch):
    problems, stacked, in_axes = share([problem(seed, time_major=time_major) for seed in range(3)], *shared)
    result = jax.jit(jax.vmap(functools.partial(solve, time_major=time_major), (in_axes,)))(stacked)
    assert relative_error(result, stack([answer(p, time_major) for p in problems])) < CLOSE
    assert kernels.traced[-1] == ("backward", *launch)


def test_grad_of_vmap_sums_the_shared_weights_gradients(kernels):
    problems, stacked, in_axes = share([problem(seed) for seed in range(3)], "weights")
    result = jax.jit(functools.partial(with_gradients, jax.vmap(outputs, (in_axes,))))(stacked)
    values, (dweights, dx, dcarry) = stack([answer(p) for p in problems])
    assert relative_error(result, (values, (jax.tree.map(lambda each: each.sum(0), dweights), dx, dcarry))) < CLOSE
    assert kernels.traced[-1] == ("backward", 1, 12)
    assert kernels.parts == 1, "the mapped calls' weight gradients are one product"


@pytest.mark.parametrize("weights_outside", [True, False])
def test_nested_vmaps_over_weights_and_inputs(kernels, weights_outside):
    members, inputs = [problem(seed).weights for seed in range(2)], [problem(seed) for seed in range(3)]

    def run(weights, p):
        return outputs(p._replace(weights=weights))

    if weights_outside:
        nested = jax.vmap(jax.vmap(run, (None, 0)), (0, None))
    else:
        nested = jax.vmap(jax.vmap(run, (0, None)), (None, 0), out_axes=1)
    expected = stack([stack([answer(p._replace(weights=weights))[0] for p in inputs]) for weights in members])
    assert relative_error(jax.jit(nested)(stack(members), stack(inputs)), expected) < CLOSE
    assert kernels.traced[-1] == ("forward", 2, 12)


def test_vmap_over_nothing(kernels):
    p = problem()
    (c, _), y = jax.vmap(lambda x: outputs(p._replace(x=x)))(np.zeros((0, *p.x.shape), np.float32))
    assert (c.shape, y.shape) == ((0, 2, 4, 3), (0, 4, 5, 6))
    assert all(rows > 0 for _, _, rows in kernels.traced)


def test_jacrev(kernels):
    p = problem(extras=("carry",))
    jacobian = jax.jit(jax.jacrev(lambda x: outputs(p._replace(x=x))[1]))(p.x)
    carry, dy = p.cotangents
    dx = answer(p._replace(cotangents=(jax.tree.map(np.zeros_like, carry), dy)))[1][1]
    assert relative_error(np.tensordot(dy, jacobian, 3), dx) < CLOSE


def test_checkpoint_keeps_only_the_inputs(kernels):
    p = problem()
    rematerialized = functools.partial(with_gradients, jax.checkpoint(outputs))
    assert relative_error(jax.jit(rematerialized)(p), answer(p)) < CLOSE
    _, pull_back = jax.eval_shape(lambda x: jax.vjp(jax.checkpoint(lambda x: outputs(p._replace(x=x))), x), p.x)
    assert max(residual.ndim for residual in jax.tree.leaves(pull_back)) == 3


def test_chunks_inside_a_scan_equal_one_long_call(kernels):
    p = problem(steps=12, direction="forward", time_major=True, extras=("carry", "resets"))

    def in_chunks(p):
        def chunk(carry, inputs):
            return outputs(p._replace(carry=carry, x=inputs[0], resets=inputs[1]), time_major=True)

        carry, y = jax.lax.scan(chunk, p.carry, (p.x.reshape(3, 4, 4, -1), p.resets.reshape(3, 4, 4)))
        return carry, y.reshape(12, 4, -1)

    assert relative_error(jax.jit(functools.partial(with_gradients, in_chunks))(p), answer(p, True)) < CLOSE
