"""The real launches under each transformation, lowered for Hopper. No GPU is needed."""

import functools
import re

import jax
import pytest
from jax._src.interpreters import mlir
from jax.sharding import AxisType
from problems import mesh_of, outputs, place, problem, row_specs, share, solve, with_gradients
from tracing import empty_redos, no_kernels


def lower(function, argument):
    return jax.jit(function).trace(argument).lower(lowering_platforms=("cuda",)).as_text()


def launches(text):
    """The operand and result types of each kernel launch."""
    return re.findall(r"custom_call @mosaic_gpu.* : (\(.*)", text)


@no_kernels()
def test_inference_holds_no_xla_product_and_no_loop_and_equal_layers_are_lowered_once():
    three, five = (lower(outputs, problem(hidden=64, num_layers=layers)) for layers in (3, 5))
    assert len(launches(three)) == len(launches(five)) > 0
    assert not re.search("dot_general|stablehlo.while", five)


@pytest.mark.slow
@no_kernels()
def test_a_layer_too_large_for_any_team_has_its_gradient_on_the_kernels():
    text = lower(solve, problem(hidden=4300, direction="forward"))
    assert "lstm_step_product" in text and "dot_general" not in text


@no_kernels()
def test_vmap_of_grad_launches_no_more_kernels_than_grad():
    problems, stacked, _ = share([problem(seed, hidden=64) for seed in range(3)])
    alone, mapped = lower(solve, problems[0]), lower(jax.vmap(solve), stacked)
    assert len(launches(alone)) == len(launches(mapped)) > 0
    assert "stablehlo.while" not in mapped


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@no_kernels()
def test_a_sharded_gradient_launches_the_kernels_of_one_shard(manual):
    mesh, specs = mesh_of(AxisType.Explicit), row_specs()
    function = jax.shard_map(outputs, mesh=mesh, in_specs=(specs,), out_specs=specs.cotangents) if manual else outputs
    text = lower(functools.partial(with_gradients, function), place(problem(hidden=64, batch=8), mesh, specs))
    assert sorted(launches(text)) == sorted(launches(lower(solve, problem(hidden=64, batch=4))))
    assert "all_gather" not in text


@pytest.mark.slow
@empty_redos()
def test_with_automatic_axes_the_compiler_lowers_the_kernels_of_one_shard(monkeypatch):
    expected = launches(lower(solve, problem(hidden=64, batch=4)))
    sharded = place(problem(hidden=64, batch=8), mesh_of(AxisType.Auto), row_specs())
    build, shards = mlir.build_mlir_module_helper, []

    def record(*arguments, **options):
        module = build(*arguments, **options)
        shards.extend(launches(str(module)))
        return module

    monkeypatch.setattr(mlir, "build_mlir_module_helper", record)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    # The CPU's compiler partitions the program, and fails only after that, when it looks for the kernels' runtime.
    with pytest.raises(jax.errors.JaxRuntimeError, match="handler registered for mosaic_gpu"):
        jax.jit(solve).trace(sharded).lower(lowering_platforms=("cuda",)).compile()
    assert sorted(shards) == sorted(expected)


@pytest.mark.parametrize("function", [outputs, jax.jit(solve)], ids=["eager", "gradient"])
@no_kernels()
def test_running_the_kernels_on_a_cpu_is_refused_with_a_remedy(function):
    with pytest.raises(ValueError, match=r'no NVIDIA GPU. Pass implementation="xla"'):
        function(jax.device_put(problem(), jax.devices("cpu")[0]))


@pytest.mark.parametrize("hidden", [512, 1024], ids=["on chip", "can stall"])
@no_kernels()
def test_a_redo_follows_each_pass_with_no_branch_of_xlas(hidden):
    text = lower(solve, problem(hidden=hidden, batch=8, steps=3, direction="forward", extras=()))
    assert "lstm_forward_redo" in text and "lstm_backward_redo" in text
    assert not re.search(r"dot_general|stablehlo\.(while|case|if)|callback", text), "the host would wait"
