"""Other libraries' cells and loops, unedited, under `fuse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compare import check_fused, error
from flax import linen as nn
from flax import nnx
from stand_in import stand_in  # noqa: F401

import jax_lstm
from reference import random_array

X = random_array(3, 6, 5).astype(np.float32)


@pytest.mark.parametrize(
    "model",
    [
        nn.RNN(nn.MGUCell(8), return_carry=True),
        nn.Bidirectional(nn.RNN(nn.SimpleCell(8, residual=True)), nn.RNN(nn.GRUCell(7))),
    ],
    ids=["mgu", "bidirectional"],
)
def test_linen_cells(kernels, model):
    def apply(variables, x):
        return model.apply(variables, x, seq_lengths=np.array([6, 2, 4]))

    check_fused(kernels, apply, jax.jit(model.init)(jax.random.key(0), X), X, widen=False)


class WithResets(nn.Module):
    @nn.compact
    def __call__(self, carry, inputs):
        x, done = inputs
        cell = nn.OptimizedLSTMCell(8)
        fresh = cell.initialize_carry(jax.random.key(0), x.shape)
        return cell(jax.tree.map(lambda zeros, state: jnp.where(done[:, None], zeros, state), fresh, carry), x)


def test_an_nn_scan_with_resets_under_remat(kernels):
    model = nn.scan(nn.remat(WithResets), variable_broadcast="params", split_rngs={"params": False}, in_axes=1)()
    arguments = (X[:, :4, :2].reshape(3, 8),) * 2, (X, X[..., 0] > 0.5)
    check_fused(kernels, model.apply, jax.jit(model.init)(jax.random.key(0), *arguments), *arguments)


def test_an_nnx_cell(kernels):
    graph, state = nnx.split(nnx.RNN(nnx.SimpleCell(5, 8, rngs=nnx.Rngs(0)), rngs=False))
    params, rest = nnx.split_state(state, nnx.Param, ...)

    def apply(params, x):
        return nnx.merge(graph, params, rest, copy=True)(x, initial_carry=jnp.zeros((3, 8), x.dtype))

    check_fused(kernels, apply, params, X, widen=False)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_equinox_cells_under_vmap(kernels, name):
    cell = getattr(pytest.importorskip("equinox").nn, name)(5, 8, key=jax.random.key(0))

    def one_sequence(cell, x):
        zeros = jnp.zeros(8, x.dtype)
        return jax.lax.scan(lambda h, x: (cell(x, h),) * 2, (zeros, zeros) if name == "LSTMCell" else zeros, x)

    check_fused(kernels, jax.vmap(one_sequence, (None, 0)), cell, X)
    assert {rows for *_, rows in kernels.traced} == {3}


def haiku_core(name):
    """A function, and its arguments."""
    hk = pytest.importorskip("haiku")

    def unroll(x):
        core = getattr(hk, name)(8)
        state = jax.tree.map(lambda zeros: zeros.astype(x.dtype), core.initial_state(len(x)))
        return hk.dynamic_unroll(core, x, state, time_major=False)

    model = hk.without_apply_rng(hk.transform(unroll))
    return model.apply, jax.jit(model.init)(jax.random.key(0), X), X


@pytest.mark.parametrize("name", ["LSTM", "VanillaRNN", "GRU"])
def test_haiku_cores(kernels, name):
    check_fused(kernels, *haiku_core(name))


@pytest.mark.gpu
def test_haikus_gru_on_a_gpu():
    function, *arguments = haiku_core("GRU")
    with jax.default_matmul_precision("highest"):
        assert error(jax_lstm.fuse(function, "mosaic"), function, *arguments) < 1e-5
