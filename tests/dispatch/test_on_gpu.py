"""The real kernels under JAX's transformations."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from problems import CELLS, answer, outputs, place, problem, row_specs, share, solve, stack, with_gradients

from jax_lstm._core.refusals import warn_once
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


def test_debug_nans_ignores_what_freed_memory_held_and_finds_a_real_nan():
    p = sized(hidden=50, batch=16, extras=("lengths",))
    p = p._replace(x=np.nan_to_num(p.x))
    solve(p)
    jax.block_until_ready([jnp.full(2**n, -1, jnp.int32) for n in range(8, 20) for _ in range(8)])
    with jax.debug_nans(True):
        assert relative_error(solve(p), answer(p)) < TF32
        with pytest.raises(FloatingPointError):
            jax.jit(outputs)(p._replace(x=p.x * np.nan))


def test_disable_jit():
    p = sized()
    with jax.disable_jit():
        assert relative_error(solve(p), answer(p)) < TF32


def test_second_derivatives_take_the_scan():
    p = sized(extras=())

    def penalty(implementation):
        gradient = jax.grad(lambda x: jnp.sum(outputs(p._replace(x=x), implementation=implementation)[1] ** 2))
        return jax.jit(jax.grad(lambda x: jnp.sum(gradient(x) ** 2)))(p.x)

    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="second derivatives"):
        assert relative_error(penalty(None), penalty("xla")) < 2 * TF32


def test_an_exported_call_runs():
    p = sized()
    exported = jax.export.export(jax.jit(lambda x: outputs(p._replace(x=x))))(p.x)
    assert "mosaic_gpu" in exported.mlir_module()
    assert relative_error(jax.export.deserialize(exported.serialize()).call(p.x), answer(p)[0]) < TF32


def test_an_exported_call_runs_in_a_process_without_this_package(tmp_path):
    p = sized()
    exported = jax.export.export(jax.jit(lambda: outputs(p)[1]))()
    assert "mosaic_gpu" in exported.mlir_module()
    program = (
        "import sys, jax.experimental.mosaic.gpu, jax.numpy as jnp;"
        "jnp.save(sys.argv[1], jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call())"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MOSAIC_GPU")}
    command = [sys.executable, "-c", program, tmp_path / "y.npy"]
    subprocess.run(command, input=exported.serialize(), env=environment, check=True)
    assert relative_error(np.load(tmp_path / "y.npy"), answer(p)[0][1]) < TF32


def test_the_tapes_casts_cost_no_copy():
    compiled = jax.jit(solve).lower(sized()).compile().as_text()
    assert not re.search(r"= u(16|32)\[\d+,\d+,\d+.* bitcast-convert\(", compiled)


def test_a_layer_that_is_handed_over_is_never_float32():
    p = sized(num_layers=3, batch=7)
    compiled = jax.jit(solve).lower(p).compile()
    assert not re.search(r"= f(16|32)\[(1,)?(7,12|84),128\]\S* (convert|multiply)\(", compiled.as_text())
    assert relative_error(compiled(p), answer(p)) < TF32


@pytest.mark.parametrize(("precision", "tolerance"), [(None, TF32), ("highest", 1e-5)])
@pytest.mark.parametrize("cell", [*CELLS.values(), {"proj_size": 24}], ids=[*CELLS, "projected"])
def test_the_other_cells(cell, precision, tolerance):
    p = sized(num_layers=2, **cell)
    assert relative_error(jax.jit(functools.partial(solve, precision=precision))(p), answer(p)) < tolerance
