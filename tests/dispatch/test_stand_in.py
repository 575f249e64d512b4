"""The stand-in and the real kernels, in the interpreter, give the passes the same results."""

import jax
import jax.numpy as jnp
import pytest
from interpreter import interpret
from problems import problem, stack
from stand_in import StandIn
from tracing import empty_redos

from jax_lstm._core import dispatch
from jax_lstm._transforms import Launch, passes
from jax_lstm._transforms.launch import Inputs
from pallas_kernels import Arguments, Weights
from reference import relative_error


@pytest.mark.parametrize(
    ("time_major", "dtype", "extras"),
    [
        (True, jnp.float32, ("carry", "lengths", "resets")),
        pytest.param(False, jnp.bfloat16, (), marks=pytest.mark.slow),
    ],
)
@empty_redos()
def test_the_stand_in_keeps_the_kernels_contract(cpu, monkeypatch, time_major, dtype, extras):
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    p = stack([problem(seed, steps=3, time_major=time_major, extras=extras) for seed in range(2)])
    config, (layer,), (dcarry, dy) = p.weights.config, p.weights.layers, p.cotangents
    weights = Weights(layer.w, layer.r, (layer.b,))
    arguments = Arguments(p.x.astype(dtype), weights, p.carry, lengths=p.lengths, resets=p.resets)
    options = {"time_major": time_major, "highest": False, "implementation": "mosaic", "weights_dtype": jnp.float32}
    launch = Launch(dispatch.choose(config, jnp.zeros((4, 4, 2)), **options).options, dtype, portable=False)

    def both_passes(forward, backward):
        outputs, _, tape = forward(launch, True, Inputs(arguments))
        for array in jax.tree.leaves(tape):
            assert (array.shape[0], array.shape[1 + launch.row_axis]) == (2, 4), "it is mapped and sharded as x is"
        return outputs, backward(launch, arguments, tape, (dcarry, (dy.astype(dtype),)), 2)

    real = interpret(lambda: both_passes(passes._forward_kernels, passes._backward_kernels))
    stand_in = jax.jit(lambda: both_passes(StandIn().forward, StandIn().backward))()
    types = [jax.tree.map(lambda array: (array.shape, array.dtype), each) for each in (real, stand_in)]
    assert types[0] == types[1]
    assert relative_error(real, stand_in) < (2e-3 if dtype == jnp.float32 else 1e-2)
