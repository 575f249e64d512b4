"""A projected LSTM, folded into a plain one for the kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, PartitionSpec
from problems import Problem, answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack, with_gradients
from stand_in import stand_in  # noqa: F401

from reference import relative_error

CLOSE = 1e-5
projected = functools.partial(problem, hidden=5, proj_size=3, batch=6)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"extras": (), "direction": "forward"},
        slow({"time_major": True, "num_layers": 2}),
        slow({"extras": ("carry",), "time_major": True}),
        slow({"extras": ("carry", "resets"), "direction": "reverse"}),
        slow({"extras": ("carry", "resets"), "steps": 1, "batch": 2}),
    ],
    ids=str,
)
def test_values_and_gradients(kernels, options):
    p, time_major = projected(**options), options.get("time_major", False)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.jit(functools.partial(solve, time_major=time_major))(p)
    assert relative_error(result, answer(p, time_major)) < CLOSE
    assert kernels.traced[-1][0] == "backward"


def test_a_narrow_input_keeps_its_dtype_and_the_initial_h_its_precision(kernels):
    p = projected(direction="forward")
    p = p._replace(x=jnp.asarray(p.x, jnp.bfloat16))
    carry, y = outputs(p)
    assert y.dtype == jnp.bfloat16
    assert relative_error(carry, answer(p)[0][0]) < CLOSE


@pytest.mark.slow
def test_an_ensemble(kernels):
    problems, stacked, _ = share([projected(seed) for seed in range(2)])
    assert relative_error(jax.jit(jax.vmap(solve))(stacked), stack([answer(p) for p in problems])) < CLOSE
    assert kernels.traced[-1] == ("backward", 2, 6)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["explicit", "auto", "only x", "shard_map"])
def test_a_sharded_batch(kernels, how):
    p, specs, function = projected(), row_specs(), outputs
    mesh = mesh_of(AxisType.Auto if how == "auto" else AxisType.Explicit)
    if how == "only x":
        specs = Problem(*[PartitionSpec()] * 5, specs.cotangents)._replace(x=specs.x)
    if how == "shard_map":
        function = jax.shard_map(outputs, mesh=mesh, in_specs=(specs,), out_specs=specs.cotangents)
    result = jax.jit(functools.partial(with_gradients, function))(place(p, mesh, specs))
    assert relative_error(result, answer(p)) < CLOSE
    assert ("backward", 1, 3) in kernels.traced
