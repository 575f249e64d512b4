"""`jax.export` of calls that would run on the kernels."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from machines import HOPPER, made_up_machine  # noqa: F401
from problems import answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack
from stand_in import stand_in  # noqa: F401

import jax_lstm
from reference import relative_error

CLOSE = 1e-5


def symbolic(p, batch, steps):
    """The problem's arrays as shapes, with these sizes."""
    sequence, state = f"{batch}, {steps}, ...", f"_, {batch}, _"
    return jax.export.symbolic_args_specs(p, type(p)(None, sequence, state, str(batch), sequence, (state, sequence)))


@pytest.mark.parametrize(
    ("batch", "steps"), [("b", "t"), *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [("b", 7), (3, "t")])]
)
def test_symbolic_sizes_take_the_scan_and_say_so(machine, batch, steps):
    machine(HOPPER)
    shapes = symbolic(p := problem(batch=3, steps=7), batch, steps)
    assert "symbolic" in jax_lstm.explain(*shapes[:5])
    with pytest.raises(ValueError, match=r'"mosaic" cannot run this call.*symbolic'):
        jax.export.export(jax.jit(outputs))(shapes)
    with pytest.warns(UserWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(functools.partial(outputs, implementation=None)))(shapes)
    assert relative_error(exported.call(p), answer(p)[0]) < CLOSE


def mapped_shapes(stacked, in_axes):
    return jax.export.symbolic_args_specs(
        stacked, type(stacked)(*("n, ..." if axis == 0 else None for axis in in_axes))
    )


def test_a_mapped_axis_of_symbolic_size_takes_the_scan_too(machine):
    machine(HOPPER)
    problems, stacked, in_axes = share([problem(seed, direction="forward") for seed in range(2)], "weights")

    def export(implementation):
        mapped = jax.vmap(functools.partial(outputs, implementation=implementation), (in_axes,))
        return jax.export.export(jax.jit(mapped))(mapped_shapes(stacked, in_axes))

    with pytest.warns(UserWarning, match="symbolic"):
        assert relative_error(export(None).call(stacked), stack([answer(p)[0] for p in problems])) < CLOSE
    with pytest.raises(ValueError, match=r'"mosaic" cannot run this call.*symbolic'):
        export("mosaic")


@pytest.mark.slow
def test_a_symbolic_number_of_gradients_is_a_loop_of_launches(kernels):
    problems, stacked, in_axes = share([problem(seed) for seed in range(2)], "weights")
    exported = jax.export.export(jax.jit(jax.vmap(solve, (in_axes,))))(mapped_shapes(stacked, in_axes))
    assert relative_error(exported.call(stacked), stack([answer(p) for p in problems])) < CLOSE
    assert kernels.traced[-1] == ("backward", 1, 4)


def test_the_real_kernels_are_exported_with_no_gpu():
    p = problem(extras=())
    run = jax.jit(lambda x: outputs(p._replace(x=x))[1])
    exported = jax.export.export(run, platforms=["cuda"])(jax.ShapeDtypeStruct(p.x.shape, np.float32))
    assert "mosaic_gpu" in jax.export.deserialize(exported.serialize()).mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_a_sharded_call_is_exported_with_no_callback(manual):
    mesh, specs = mesh_of(AxisType.Explicit), row_specs()
    function = jax.shard_map(outputs, mesh=mesh, in_specs=(specs,), out_specs=specs.cotangents) if manual else outputs
    module = jax.export.export(jax.jit(function), platforms=["cuda"])(place(problem(), mesh, specs)).mlir_module()
    assert "mosaic_gpu" in module
    assert "CustomSPMDPartitioning" not in module
