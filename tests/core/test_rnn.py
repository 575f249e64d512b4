"""`linen.RNN` and `nnx.RNN`, against Flax's own."""

import functools
import warnings

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from machines import HOPPER, made_up_machine  # noqa: F401
from stand_in import stand_in  # noqa: F401

import jax_lstm
from libraries import INITS, KEY, NNX, Linen, both, run, with_gradients
from reference import random_array, reference_lstm, relative_error

X = random_array(4, 6, 5)
CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell"]


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e, strict=True)


@both
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 0)) for n in range(12)])
def test_random_options_give_flaxs_values_and_gradients(cpu, library, seed):
    rng = np.random.default_rng([seed, library is NNX])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kind, batch = CELLS[seed % 3], pick((), (3,), (3,), (2, 3))
    cell = library.cell(
        kind,
        gate_fn=pick(nn.sigmoid, nn.hard_sigmoid),
        activation_fn=pick(nn.tanh, nn.relu, nn.elu, nn.soft_sign, nn.leaky_relu, nn.softplus),
        carry_init=pick(nn.initializers.zeros, nn.initializers.normal(1.0)),
    )
    layout = {name: pick(False, True) for name in ("time_major", "reverse", "keep_order")}
    fields, arguments = pick((layout, {}), ({"reverse": True}, layout))
    theirs, ours = library.flax.RNN(cell, **fields), library.ours.RNN(cell, precision="highest", **fields)
    x = random_array(*batch, 6, 5, seed=seed)
    # Flax finds each row's last carry only with one batch axis.
    if len(batch) == 1 and pick(False, True, True):
        arguments = arguments | {"seq_lengths": rng.integers(0, 7, batch)}
    if layout["time_major"]:
        x = np.moveaxis(x, -2, 0)
    c, h = random_array(2, *batch, 4)
    carry = pick(None, h if kind == "GRUCell" else (c, h))
    inputs = library.init(theirs, x), x, carry
    actual, expected = (with_gradients(library, module, *inputs, **arguments) for module in (ours, theirs))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "GRUCell")) for kind in CELLS])
def test_linen_makes_flaxs_variables_inside_a_model(cpu, kind):
    boxed = nn.with_partitioning(INITS["kernel_init"], (None, "model"))

    class Model(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self, x):
            shared = self.rnn(Linen.cell(kind, hidden=5, kernel_init=boxed))
            return nn.Dense(2)(self.rnn(Linen.cell(kind, parent=None))(shared(shared(x))))

    (y, variables), (expected_y, expected) = (
        jax.jit(Model(rnn).init_with_output)(KEY, X) for rnn in (jax_lstm.linen.RNN, nn.RNN)
    )
    assert_same_bits(variables, expected)
    assert relative_error(y, expected_y) < 1e-5


def test_nnx_has_flaxs_state_after_a_call(cpu):
    states = []
    for rnn in (jax_lstm.nnx.RNN, nnx.RNN):
        layer, rngs = rnn(NNX.cell("LSTMCell"), rngs=nnx.Rngs(1)), nnx.Rngs(2)
        nnx.jit(lambda layer, rngs: (layer(X), layer(X, rngs=rngs)))(layer, rngs)
        states.append((nnx.state(layer), nnx.state(rngs)))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), *states))


@both
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "param_dtype", "tolerance"),
    [
        ("float32", "bfloat16", "float32", 2e-2),
        pytest.param("float32", "bfloat16", "bfloat16", 2e-2, marks=pytest.mark.slow),
        pytest.param("bfloat16", None, "float32", 1e-5, marks=pytest.mark.slow),
        pytest.param("float16", None, "float16", 3e-3, marks=pytest.mark.slow),
        pytest.param("int32", None, "float32", 1e-5, marks=pytest.mark.slow),
        pytest.param("float32", None, "float64", 1e-12, marks=pytest.mark.slow),
    ],
)
def test_dtypes_are_flaxs(cpu, library, x_dtype, dtype, param_dtype, tolerance):
    with jax.enable_x64(param_dtype == "float64"):
        cell, x = library.cell("GRUCell", dtype=dtype, param_dtype=param_dtype), X.astype(x_dtype)
        theirs, ours = (rnn(cell, return_carry=True) for rnn in (library.flax.RNN, library.ours.RNN))
        params = library.init(ours, x)
        actual, expected = (run(library, module, params, x) for module in (ours, theirs))
    assert [array.dtype for array in actual] == [array.dtype for array in expected]
    assert relative_error(actual, expected) < tolerance


@both
@pytest.mark.parametrize("reverse", [False, True])
def test_resets_mask_and_lengths_with_several_batch_axes(cpu, library, reverse):
    cell = library.cell("OptimizedLSTMCell")
    module = library.ours.RNN(cell, return_carry=True, reverse=reverse, keep_order=True, time_major=reverse)
    params = library.init(module, X)
    weights = jax_lstm.from_flax(params)
    config = jax_lstm.LSTMConfig(5, 4, direction="reverse" if reverse else "forward")
    carry, lengths, resets, mask = random_array(2, 1, 4, 4), np.array([9, 0, 4, 6]), X[..., 0] > 0.3, X[..., 1] > -0.5
    (c, h), y = reference_lstm(
        jax_lstm.LSTMWeights(weights.layers, config), X, tuple(carry), lengths.clip(0, 6), resets, mask=mask
    )

    def laid_out(array):
        return np.moveaxis(array.reshape(2, 2, *array.shape[1:]), 2, 0 if reverse else 2)

    arguments = {"seq_lengths": lengths.reshape(2, 2), "resets": laid_out(resets), "mask": laid_out(mask)}
    x = laid_out(np.where(mask[..., None], X, np.nan))
    actual = run(library, module, params, x, initial_carry=tuple(carry.reshape(2, 2, 2, 4)), **arguments)
    assert relative_error(actual, (c.reshape(2, 2, 4), h.reshape(2, 2, 4), laid_out(y))) < 1e-5


class Normalized(nn.GRUCell):
    def __call__(self, carry, inputs):
        return (jax.nn.standardize(jax.nn.softmax(super().__call__(carry, inputs)[0])),) * 2


@pytest.mark.parametrize(
    ("cell", "options", "reason"),
    [
        (nn.ConvLSTMCell(4, (2,)), {"reverse": True}, "conv_general_dilated"),
        (Linen.cell(Normalized), {"time_major": True}, "combines several units"),
        (Linen.cell("GRUCell"), {"variable_axes": {"params": 0}, "variable_broadcast": False}, "matrix that changes"),
    ],
    ids=["convolution", "softmax", "parameters for each step"],
)
def test_a_cell_that_does_not_fit_runs_as_in_flax(machine, cell, options, reason):
    arguments = {"seq_lengths": np.array([6, 2, 3, 1]), "return_carry": True}
    x = X.swapaxes(0, 1) if "time_major" in options else X[..., None] if cell.num_feature_axes == 2 else X
    theirs = nn.RNN(cell, **options)
    params = Linen.init(theirs, x)

    def ours(implementation):
        return jax_lstm.linen.RNN(cell, implementation=implementation, **options)

    machine(HOPPER)
    with warnings.catch_warnings(action="error", category=UserWarning):
        actual = run(Linen, ours("xla"), params, x, **arguments)
    assert relative_error(actual, run(Linen, theirs, params, x, **arguments)) < 1e-6
    with pytest.raises(ValueError, match=f"cannot run this call.*{reason}"):
        ours("mosaic").apply(params, x)
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            jax.eval_shape(ours(None).apply, params, x)
    assert sum(warning.category is UserWarning for warning in caught) == 1


def test_an_interceptor_still_sees_the_cell(cpu):
    def doubling(method, args, kwargs, context):
        return 2 * method(*args, **kwargs) if isinstance(context.module, nn.Dense) else method(*args, **kwargs)

    cell = Linen.cell("GRUCell")
    variables = Linen.init(nn.RNN(cell), X)
    with nn.intercept_methods(doubling):
        assert_same_bits(*(run(Linen, rnn(cell), variables, X) for rnn in (jax_lstm.linen.RNN, nn.RNN)))


def two_layers(library, rnn, kind):
    layers = [library.flax.Bidirectional(*(rnn(library.cell(kind, width)) for _ in range(2))) for width in (5, 8)]
    return nn.Sequential(layers) if library is Linen else nnx.Sequential(*layers)


@pytest.mark.slow
@both
@pytest.mark.parametrize("kind", CELLS)
def test_a_checkpoint_and_adamw_move_here_and_back(cpu, tmp_path, library, kind):
    optimizer = optax.adamw(1e-2, mask=lambda params: jax.tree.map(lambda array: array.ndim > 1, params))
    models = {name: two_layers(library, getattr(library, name).RNN, kind) for name in ("flax", "ours")}

    def start(name):
        params = library.init(models[name], X)
        return params, optimizer.init(params)

    @functools.partial(jax.jit, static_argnums=0)
    def step(name, params, state):
        gradients = jax.grad(lambda params: ((library.apply(models[name], params, X) - 0.3) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    fresh = {name: start(name) for name in models}
    moved = stayed = fresh["flax"]
    with ocp.StandardCheckpointer() as checkpointer:
        for name, following in [("flax", "ours"), ("ours", "flax")]:
            moved, stayed = step(name, *moved), step("flax", *stayed)
            checkpointer.save(tmp_path / name, moved)
            checkpointer.wait_until_finished()
            moved = checkpointer.restore(tmp_path / name, fresh[following])
    assert relative_error(step("flax", *moved), step("flax", *stayed)) < 1e-5
    assert relative_error(moved[0], fresh["flax"][0]) > 1e-2


@pytest.mark.slow
@both
def test_inside_bidirectional_and_a_scan_over_chunks(cpu, library):
    theirs, ours = (
        library.flax.Bidirectional(rnn(library.cell("GRUCell")), rnn(library.cell("LSTMCell")), return_carry=True)
        for rnn in (library.flax.RNN, library.ours.RNN)
    )
    params, (c, h) = library.init(theirs, X), random_array(2, 4, 4)

    def chunked(module):
        chunks = X.reshape(4, 2, 3, 5).swapaxes(0, 1)
        return jax.lax.scan(lambda carry, x: library.apply(module, params, x, initial_carry=carry), (h, (c, h)), chunks)

    assert relative_error(chunked(ours), chunked(theirs)) < 1e-5


@pytest.mark.slow
@both
@pytest.mark.parametrize("implementation", ["xla", "mosaic"])
def test_explicit_axes_on_the_batch_and_on_the_kernels(kernels, library, implementation):
    module = library.ours.RNN(library.cell("GRUCell"), implementation=implementation)
    variables, x = library.init(library.flax.RNN(module.cell), X), X.reshape(2, 2, 6, 5)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    lengths = {"seq_lengths": np.array([[6, 2], [0, 3]]), "reverse": True, "keep_order": True}
    expected = [run(library, library.flax.RNN(module.cell), variables, x, **arguments) for arguments in ({}, lengths)]
    with jax.set_mesh(mesh):
        variables = jax.tree.map(lambda a: jax.device_put(a, jax.P(*[None] * (a.ndim - 1), "data")), variables)
        x = jax.device_put(x, jax.P("data"))
        y, (h, backward) = (run(library, module, variables, x, **a) for a in ({}, lengths | {"return_carry": True}))
    assert [array.sharding.shard_shape(array.shape)[:2] for array in (y, h, backward)] == [(1, 2)] * 3
    assert relative_error([y, backward], expected) < 1e-5


@both
def test_bad_input(cpu, library):
    module = library.ours.RNN(library.cell("LSTMCell"))
    call = functools.partial(library.apply, module, library.init(module, X))
    state = np.zeros((4, 4), np.float32)
    for x, arguments, error, message in [
        (X[0, 0], {}, ValueError, "a time axis"),
        (X[..., :3], {}, ValueError, "5 features.*got 3"),
        (X, {"initial_carry": state}, TypeError, "this cell's c and h"),
        (X, {"initial_carry": ((state, state),) * 2}, TypeError, "this cell's c and h"),
        (X, {"initial_carry": (state[:2], state)}, ValueError, r"shape \(4, 4\).*got \(2, 4\)"),
        (X, {"seq_lengths": np.ones(3, int)}, ValueError, r"seq_lengths must have the shape \(4,\)"),
        (X, {"seq_lengths": [1, 2.5, 3, 4], "reverse": True}, ValueError, "whole numbers, got 2.5"),
        (X, {"resets": np.ones((6, 4), bool)}, ValueError, "resets must have shape"),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(functools.partial(call, x, **arguments))
    with pytest.raises(ValueError, match="implementation must be"):
        library.ours.RNN(library.cell("GRUCell"), implementation="cudnn")


@pytest.mark.gpu
@both
@pytest.mark.parametrize("kind", ["OptimizedLSTMCell", "GRUCell"])
def test_on_the_kernels(library, kind):
    cell, lengths = library.cell(kind, hidden=16), np.array([6, 2, 3, 1])
    theirs = library.flax.RNN(cell, reverse=library is NNX)
    ours = library.ours.RNN(cell, reverse=library is NNX, precision="highest", implementation="mosaic")
    inputs = library.init(theirs, X), X, None
    with jax.default_matmul_precision("highest"):
        expected = with_gradients(library, theirs, *inputs, seq_lengths=lengths)
    assert relative_error(with_gradients(library, ours, *inputs, seq_lengths=lengths), expected) < 1e-5
