"""The real kernels under JAX's transformations."""

import functools

import jax
import pytest
from jax.sharding import AxisType
from problems import answer, outputs, place, problem, row_specs, share, solve, stack, with_gradients

from reference import relative_error

pytestmark = pytest.mark.gpu
TF32 = 2e-3
sized = functools.partial(problem, hidden=64, steps=12)


def test_vmap_of_grad_over_an_ensemble():
    problems, stacked, in_axes = share([sized(seed) for seed in range(3)])
    assert relative_error(jax.jit(jax.vmap(solve, (in_axes,)))(stacked), stack([answer(p) for p in problems])) < TF32


@pytest.mark.parametrize("time_major", [False, True])
def test_shared_weights_get_one_gradient_for_each_call_or_one_for_all(time_major):
    problems, stacked, in_axes = share([sized(seed, time_major=time_major) for seed in range(3)], "weights")
    values, (dweights, *others) = expected = stack([answer(p, time_major) for p in problems])
    each, call = (functools.partial(function, time_major=time_major) for function in (solve, outputs))
    assert relative_error(jax.jit(jax.vmap(each, (in_axes,)))(stacked), expected) < TF32
    summed = jax.jit(functools.partial(with_gradients, jax.vmap(call, (in_axes,))))(stacked)
    assert relative_error(summed, (values, (jax.tree.map(lambda each: each.sum(0), dweights), *others))) < TF32


def test_checkpoint_inside_shard_map():
    p, specs = sized(), row_specs()
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Explicit,))
    mapped = jax.shard_map(jax.checkpoint(outputs), mesh=mesh, in_specs=(specs,), out_specs=specs.cotangents)
    assert relative_error(jax.jit(functools.partial(with_gradients, mapped))(place(p, mesh, specs)), answer(p)) < TF32


def test_a_call_follows_its_data():
    p, function = sized(), jax.jit(functools.partial(solve, implementation=None))
    compiled = function.lower(p).compile()
    assert "mosaic_gpu" in compiled.as_text()
    assert relative_error(compiled(p), answer(p)) < TF32
    assert relative_error(function(jax.device_put(p, jax.devices("cpu")[0])), answer(p)) < 1e-5
