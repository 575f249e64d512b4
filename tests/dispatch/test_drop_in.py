"""`linen.RNN` and `nnx.RNN` give Flax's result in its corners too, on the kernels' path."""

import dataclasses
import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from interpreter import interpret
from schedules import DEVICE
from stand_in import stand_in  # noqa: F401

from jax_lstm._transforms import passes
from libraries import NNX, Linen, both, run, with_gradients
from pallas_kernels import device, forward_pass
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.plan import candidates
from reference import random_array, relative_error

X = random_array(5, 6, 5)
LENGTHS = np.array([6, 2, 0, 1, 4])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def modules(library, cell, **options):
    """Ours on the kernels or an error, and Flax's."""
    return library.ours.RNN(cell, implementation="mosaic", **options), library.flax.RNN(cell, **options)


def assert_is_flaxs(library, cell, x=X, params=None, **arguments):
    ours, theirs = modules(library, cell)
    params = params or library.init(theirs, x)
    assert relative_error(*(run(library, module, params, x, **arguments) for module in (ours, theirs))) < 1e-5


@pytest.mark.parametrize(
    ("library", "kind", "layout"),
    [
        (Linen, "OptimizedLSTMCell", {"reverse": True, "keep_order": True}),
        slow(NNX, "GRUCell", {"reverse": True, "time_major": True}),
        slow(NNX, "LSTMCell", {"time_major": True}),
    ],
)
def test_values_and_gradients_past_the_lengths(kernels, library, kind, layout):
    ours, theirs = modules(library, library.cell(kind), **layout)
    x, (c, h) = X.swapaxes(0, 1) if "time_major" in layout else X, random_array(2, 5, 4)
    inputs = library.init(theirs, x), x, h if kind == "GRUCell" else (c, h)
    actual, expected = (with_gradients(library, module, *inputs, seq_lengths=LENGTHS) for module in (ours, theirs))
    assert relative_error(actual, expected) < 1e-5
    assert "backward" in [name for name, *_ in kernels.traced]


@pytest.mark.slow
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_outside_the_input(kernels, reverse):
    lengths = np.array([9, -2, -7, 7, 12])
    assert_is_flaxs(Linen, Linen.cell("LSTMCell"), seq_lengths=lengths, reverse=reverse, return_carry=True)


@pytest.mark.slow
def test_a_vector_of_lengths_belongs_to_the_first_batch_axis(kernels):
    x = random_array(2, 2, 6, 5)
    assert_is_flaxs(Linen, Linen.cell("GRUCell"), x, seq_lengths=np.array([2, 5]), return_carry=True)


def test_float_lengths(kernels):
    assert_is_flaxs(Linen, Linen.cell("GRUCell"), seq_lengths=LENGTHS + 0.5)  # Flax does not read these.
    ours, theirs = modules(Linen, Linen.cell("GRUCell"), reverse=True, return_carry=True)
    variables = Linen.init(theirs, X)
    actual = jax.jit(ours.apply)(variables, X, seq_lengths=LENGTHS.astype(np.float32))
    assert relative_error(actual, run(Linen, theirs, variables, X, seq_lengths=LENGTHS)) < 1e-5


def test_resets_of_floats(kernels):
    ours, theirs = modules(Linen, Linen.cell("GRUCell"))
    variables, resets = Linen.init(theirs, X), np.broadcast_to(np.float32([0, 0, 1, 0, 0, 0]), (5, 6))
    expected = np.concatenate([run(Linen, theirs, variables, x) for x in np.split(X, [2], axis=1)], axis=1)
    assert relative_error(jax.jit(ours.apply)(variables, X, resets=resets), expected) < 1e-5


@pytest.mark.slow
def test_nan_in_the_padding_goes_where_it_does_in_flax_and_nowhere_with_a_mask(kernels):
    ours, theirs = modules(Linen, Linen.cell("GRUCell"))
    real = np.arange(6) < LENGTHS[:, None]
    variables, x = Linen.init(theirs, X), np.where(real[..., None], X, np.nan)
    actual, expected = (run(Linen, module, variables, x, seq_lengths=LENGTHS) for module in (ours, theirs))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert np.isfinite(actual[real]).all()
    gradients = jax.jit(jax.grad(lambda variables: ours.apply(variables, x, mask=real).sum()))(variables)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(gradients))


@pytest.mark.slow
@pytest.mark.parametrize("read", ["y", "h"])
def test_a_gradient_that_does_not_read_c_launches_the_kernels_of_one_pass(cpu, read):
    ours, theirs = modules(Linen, Linen.cell("OptimizedLSTMCell", hidden=16), return_carry=True)

    def launches(**arguments):
        @jax.jit
        def loss(variables):
            (_, h), y = ours.apply(variables, X, **arguments)
            return {"y": y, "h": h}[read].sum()

        traced = jax.jit(jax.value_and_grad(loss)).trace(Linen.init(theirs, X))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return len(re.findall("custom_call @mosaic_gpu", text)), len(re.findall("call @fused_layer", text))

    assert launches(seq_lengths=LENGTHS) == launches() > (0, 0)


@pytest.mark.parametrize("kind", ["GRUCell", slow("OptimizedLSTMCell")])
def test_linens_cells_read_only_their_own_variables(kernels, kind):
    cell = Linen.cell(kind)
    variables = Linen.init(nn.RNN(cell), X)
    projections = variables["params"]["cell"]
    for seed, projection in enumerate(projections.values()):
        projection |= {"bias": random_array(4, seed=seed), "scale": np.ones(4)}
    projections["other"] = {"kernel": np.ones((5, 4))}
    assert_is_flaxs(Linen, cell, params=variables)


def test_a_missing_bias_gets_flaxs_error(kernels):
    ours, theirs = modules(Linen, Linen.cell("GRUCell"))
    variables = Linen.init(theirs, X)
    del variables["params"]["cell"]["hn"]["bias"]
    with pytest.raises(Exception, match='Could not find parameter named "bias"'):
        ours.apply(variables, X)


@pytest.mark.slow
def test_nnxs_projections_may_gain_or_lose_a_bias(kernels):
    cell = NNX.cell("GRUCell")
    cell.dense_i = nnx.Linear(5, 12, use_bias=False, rngs=nnx.Rngs(1))
    cell.dense_h = nnx.Linear(4, 12, bias_init=nn.initializers.ones, rngs=nnx.Rngs(2))
    assert_is_flaxs(NNX, cell)


@both
def test_a_classs_own_initialize_carry(kernels, monkeypatch, library):
    original = library.flax.GRUCell.initialize_carry
    replaced = functools.wraps(original)(lambda *arguments: original(*arguments) + 1)
    monkeypatch.setattr(library.flax.GRUCell, "initialize_carry", replaced)
    assert_is_flaxs(library, library.cell("GRUCell"))


def test_a_cells_own_initialize_carry_with_a_learned_state(kernels):
    cell = NNX.cell("GRUCell")
    cell.start = nnx.Param(jnp.ones(4))
    cell.initialize_carry = lambda shape, rngs: jnp.broadcast_to(cell.start[...], (*shape[:-1], 4))
    assert_is_flaxs(NNX, cell)


@both
@pytest.mark.parametrize("part", ["cell", "projection"])
def test_a_replaced_call_counts(kernels, monkeypatch, library, part):
    cls = library.flax.GRUCell if part == "cell" else nn.Dense if library is Linen else nnx.Linear
    original = cls.__call__
    doubled = functools.wraps(original)(lambda self, *arguments: original(self, *arguments[:-1], 2 * arguments[-1]))
    monkeypatch.setattr(cls, "__call__", doubled)
    assert_is_flaxs(library, library.cell("GRUCell"))


def with_lora():
    cell = NNX.cell("GRUCell")
    cell.dense_i = nnx.LoRALinear(5, 12, lora_rank=2, b_initializer=nn.initializers.ones, rngs=nnx.Rngs(1))
    return cell


@pytest.mark.parametrize(
    ("library", "make_cell"),
    [
        (Linen, lambda: nn.MGUCell(4)),
        slow(Linen, lambda: nn.SimpleCell(4, residual=True)),
        slow(Linen, lambda: Linen.cell("GRUCell", activation_fn=nn.gelu)),
        (NNX, with_lora),
    ],
    ids=["mgu", "simple", "gelu", "lora"],
)
def test_any_cell_that_fits(kernels, library, make_cell):
    assert_is_flaxs(library, make_cell(), seq_lengths=LENGTHS, reverse=True, return_carry=True)
    assert kernels.traced


@pytest.mark.slow
def test_the_carry_at_the_lengths_keeps_the_fused_projection_and_two_microbatches(cpu, monkeypatch):
    """In the interpreter, on a card so small that this batch fills it."""
    geometry = RegisterGeometry("cluster", 2, 1, microbatches=2)
    monkeypatch.setattr(device, "read", lambda gpus: dataclasses.replace(DEVICE, multiprocessors=2))
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    monkeypatch.setattr(jax, "device_count", lambda: 1)

    def plan(hidden, batch, sets, options, task):
        assert geometry in candidates(hidden, options, task)
        return geometry

    monkeypatch.setattr(forward_pass, "plan", plan)
    ours, theirs = modules(Linen, Linen.cell("OptimizedLSTMCell", hidden=64), return_carry=True)
    x, lengths = random_array(16, 32, 5), np.arange(16) * 2
    variables = jax.tree.map(lambda array: array / 3, Linen.init(theirs, x))
    call = functools.partial(ours.apply, seq_lengths=lengths)
    assert "lstm_projection" not in str(jax.make_jaxpr(call)(variables, x))
    assert relative_error(interpret(call, variables, x), run(Linen, theirs, variables, x, seq_lengths=lengths)) < 2e-3
