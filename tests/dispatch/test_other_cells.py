"""The GRU and ONNX's LSTM reach the kernels, under every transformation."""

import functools

import jax
import pytest
from interpreter import interpret
from jax.sharding import AxisType
from problems import CELLS, answer, mesh_of, outputs, place, problem, row_specs, share, solve, stack, with_gradients
from stand_in import forget_layers, stand_in  # noqa: F401
from tracing import empty_redos

from jax_lstm._transforms import passes
from reference import relative_error

CLOSE = 1e-5
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "cell",
    [
        CELLS["gru"],
        slow(CELLS["onnx"]),
        slow({"proj_size": 2}),
        slow(CELLS["onnx"] | {"proj_size": 2}),
        CELLS["gru"] | {"reset_after": False},
    ],
    ids=["gru", "onnx", "projected", "projected-onnx", "reset-first"],
)
@empty_redos()
def test_the_public_function_on_the_real_kernels(monkeypatch, cell):
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    p = problem(steps=3, **cell)
    try:
        assert relative_error(interpret(functools.partial(solve, precision="highest"), p), answer(p)) < CLOSE
    finally:
        forget_layers()


@pytest.mark.parametrize("cell", ["gru", slow("onnx")])
def test_an_ensemble(kernels, cell):
    problems, stacked, in_axes = share([problem(seed, **CELLS[cell]) for seed in range(2)], "x", "lengths")
    assert relative_error(jax.jit(jax.vmap(solve, (in_axes,)))(stacked), stack([answer(p) for p in problems])) < CLOSE
    assert kernels.traced[-1] == ("backward", 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
def test_grad_of_vmap_over_shared_weights(kernels, cell):
    problems, stacked, in_axes = share([problem(seed, **CELLS[cell]) for seed in range(2)], "weights")
    result = jax.jit(functools.partial(with_gradients, jax.vmap(outputs, (in_axes,))))(stacked)
    values, (dweights, *others) = stack([answer(p) for p in problems])
    assert relative_error(result, (values, (jax.tree.map(lambda each: each.sum(0), dweights), *others))) < CLOSE
    assert (kernels.traced[-1], kernels.parts) == (("backward", 1, 8), 1)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("cell", CELLS)
def test_a_sharded_batch(kernels, cell, axis_type):
    p = problem(**CELLS[cell])
    assert relative_error(jax.jit(solve)(place(p, mesh_of(axis_type), row_specs())), answer(p)) < CLOSE
    assert ("backward", 1, 2) in kernels.traced
