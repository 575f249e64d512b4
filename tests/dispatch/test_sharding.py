"""Sharded calls on two CPU devices, with stand-ins for the kernels: each shard is run where it lies."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from problems import Problem, answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack, with_gradients
from stand_in import stand_in  # noqa: F401

from reference import reference_lstm, relative_error

CLOSE = 1e-5
both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])


def run(function, argument):
    """The result, and the kinds of communication that computed it."""
    compiled = jax.jit(function).lower(argument).compile()
    kinds = re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text())
    return compiled(argument), set(kinds)


@both_axis_types
@pytest.mark.parametrize("time_major", [False, True])
def test_a_sharded_batch_only_sums_the_weights_gradients(kernels, axis_type, time_major):
    p = problem(time_major=time_major)
    sharded = place(p, mesh_of(axis_type), row_specs(time_major))
    result, communication = run(functools.partial(solve, time_major=time_major), sharded)
    assert relative_error(result, answer(p, time_major)) < CLOSE
    assert communication == {"all-reduce"}
    assert {("forward with saving", 1, 2), ("backward", 1, 2)} <= set(kernels.traced)
    assert result[0][1].sharding.is_equivalent_to(sharded.x.sharding, 3)


@both_axis_types
def test_inference_needs_no_communication(kernels, axis_type):
    p, mesh = problem(), mesh_of(axis_type)
    only_x = Problem(*[PartitionSpec()] * 6)._replace(x=PartitionSpec("data"))
    with jax.set_mesh(mesh):
        result, communication = run(outputs, place(p, mesh, only_x))
    assert relative_error(result, answer(p)[0]) < CLOSE
    assert communication == set()
    assert kernels.traced[-1] == ("forward", 1, 2)


@both_axis_types
def test_an_eager_call(kernels, axis_type):
    p = problem()
    assert relative_error(outputs(place(p, mesh_of(axis_type), row_specs())), answer(p)[0]) < CLOSE
    assert kernels.traced[-1] == ("forward", 1, 2)


@pytest.mark.parametrize("check_vma", [False, True])
def test_shard_map(kernels, check_vma):
    p, mesh, specs = problem(), mesh_of(AxisType.Explicit), row_specs()
    mapped = jax.shard_map(outputs, mesh=mesh, in_specs=(specs,), out_specs=specs.cotangents, check_vma=check_vma)
    result, communication = run(functools.partial(with_gradients, mapped), place(p, mesh, specs))
    assert relative_error(result, answer(p)) < CLOSE
    assert communication == {"all-reduce"}
    assert kernels.traced[-1] == ("backward", 1, 2)


@pytest.mark.slow
@both_axis_types
@pytest.mark.parametrize(("shared", "launch"), [((), (2, 4)), (("x", "lengths"), (2, 4)), (("weights",), (1, 8))])
def test_a_sharded_vmap_axis(kernels, axis_type, shared, launch):
    problems, stacked, in_axes = share([problem(seed) for seed in range(4)], *shared)
    specs = Problem(*(PartitionSpec() if axis is None else PartitionSpec("data") for axis in in_axes))
    result, communication = run(jax.vmap(solve, (in_axes,)), place(stacked, mesh_of(axis_type), specs))
    assert relative_error(result, stack([answer(p) for p in problems])) < CLOSE
    assert communication == set()
    assert ("backward", *launch) in kernels.traced


@both_axis_types
def test_vmap_over_a_sharded_batch(kernels, axis_type):
    problems, stacked, in_axes = share([problem(seed, time_major=True) for seed in range(3)], "weights")
    specs = jax.tree.map(lambda spec: PartitionSpec(None, *spec), row_specs(True))._replace(weights=PartitionSpec())
    mapped = jax.vmap(functools.partial(outputs, time_major=True), (in_axes,))
    result, communication = run(mapped, place(stacked, mesh_of(axis_type), specs))
    assert relative_error(result, stack([answer(p, True)[0] for p in problems])) < CLOSE
    assert communication == set()
    assert kernels.traced[-1] == ("forward", 1, 6)


@pytest.mark.slow
@both_axis_types
def test_sharded_weights_and_time_are_gathered(kernels, axis_type):
    p = problem(steps=6)
    specs = Problem(*[PartitionSpec()] * 6)._replace(weights=PartitionSpec(None, "data"), x=PartitionSpec(None, "data"))
    result, _ = run(solve, place(p, mesh_of(axis_type), specs))
    assert relative_error(result, answer(p)) < CLOSE


def test_a_batch_that_does_not_divide(kernels):
    p, sharding = problem(batch=5), NamedSharding(mesh_of(AxisType.Auto), PartitionSpec("data"))
    result, _ = run(lambda p: outputs(p._replace(x=jax.lax.with_sharding_constraint(p.x, sharding))), p)
    assert relative_error(result, answer(p)[0]) < CLOSE


@pytest.mark.slow
@both_axis_types
def test_a_mask_under_vmap_over_a_sharded_batch(kernels, axis_type):
    p, masks = problem(), np.random.default_rng(0).random((2, 4, 5)) < 0.7
    sharded = place((p, masks), mesh_of(axis_type), (row_specs(), PartitionSpec(None, "data")))
    result, _ = run(lambda pair: jax.vmap(lambda mask: outputs(pair[0], mask=mask))(pair[1]), sharded)
    assert relative_error(result, stack([reference_lstm(*p[:5], mask=mask) for mask in masks])) < CLOSE
    assert kernels.traced[-1] == ("forward", 1, 4)
