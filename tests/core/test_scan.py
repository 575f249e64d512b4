"""The semantics of `lstm` and `gru`, on the scan path."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_lstm
from jax_lstm import Activation
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.usefixtures("strict_cpu")

LENGTHS = np.array([6, 0, 3, 1])
RESETS = np.array([[1, 0, 0, 1, 1, 0], [1, 0, 1, 0, 0, 0], [0, 0, 1, 1, 0, 1], [0, 1, 0, 0, 0, 0]], bool)


def lstm(weights, *arguments, **options):
    """The function of the weights' cell."""
    return getattr(jax_lstm, weights.config.cell)(weights, *arguments, implementation="xla", **options)


def triples(*names):
    return [[Activation(*name) if isinstance(name, tuple) else Activation(name) for name in row] for row in names]


def with_gradients(weights, x, carry, cotangents, **options):
    outputs, vjp = jax.vjp(lambda *inputs: lstm(*inputs, **options), weights, x, carry)
    return outputs, vjp(cotangents)


def problem(batch=4, steps=6, time_major=False, **config):
    weights = random_weights(scale=2.0, **config)
    config = weights.config
    axes = (steps, batch) if time_major else (batch, steps)
    cotangents = (
        random_carry(config, batch, seed=3),
        random_array(*axes, config.output_size, seed=4),
    )
    return weights, random_array(*axes, config.input_size), random_carry(config, batch), cotangents


def assert_matches_reference(weights, x, carry, cotangents, **options):
    outputs, gradients = jax.jit(functools.partial(with_gradients, **options))(weights, x, carry, cotangents)
    assert relative_error(outputs, reference_lstm(weights, x, carry, **options)) < 1e-5
    assert relative_error(gradients, reference_gradients(weights, x, cotangents, carry, **options)) < 1e-5


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("cell", [{}, {"proj_size": 3}, {"cell": "gru"}])
def test_the_reference_agrees_with_torch(cell):
    torch = pytest.importorskip("torch")
    weights, x, carry, _ = problem(num_layers=2, direction="bidirectional", **cell)
    kind = torch.nn.GRU if "cell" in cell else functools.partial(torch.nn.LSTM, **cell)
    module = kind(5, 4, num_layers=2, bidirectional=True, batch_first=True)
    for index, layer in enumerate(weights.layers):
        bias_hh = 0 * layer.b if layer.b_hn is None else np.pad(layer.b_hn, ((0, 0), (8, 0)))
        arrays = {"weight_ih": layer.w, "weight_hh": layer.r, "weight_hr": layer.proj}
        arrays |= {"bias_ih": layer.b, "bias_hh": bias_hh}
        for direction, suffix in enumerate([f"l{index}", f"l{index}_reverse"]):
            for name, array in arrays.items():
                if array is not None:
                    getattr(module, f"{name}_{suffix}").data.copy_(torch.tensor(np.asarray(array[direction])))

    def swapped(carry):
        return carry[::-1] if isinstance(carry, tuple) else carry

    lengths = [6, 2, 3, 1]
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, batch_first=True, enforce_sorted=False)
    with torch.no_grad():
        y, final = module(packed, swapped(jax.tree.map(torch.tensor, carry)))
    y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)
    assert relative_error((swapped(final), y), reference_lstm(weights, x, carry, lengths)) < 1e-6


@pytest.mark.parametrize(
    ("direction", "lengths", "resets", "time_major"),
    [
        ("forward", None, None, False),
        ("reverse", LENGTHS, RESETS, False),
        ("bidirectional", LENGTHS, None, False),
        ("bidirectional", None, RESETS, False),
        ("bidirectional", LENGTHS, RESETS.T, True),
    ],
)
def test_values_and_gradients(direction, lengths, resets, time_major):
    inputs = problem(num_layers=2, direction=direction, time_major=time_major)
    assert_matches_reference(*inputs, seq_lengths=lengths, resets=resets, time_major=time_major)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        {"peepholes": True, "clip": 0.7},
        {"peepholes": True, "proj_size": 3},
        {"cell": "gru"},
        {"cell": "gru", "reset_after": False, "clip": 0.7},
        {"cell": "gru", "clip": 0.9, "activations": triples(["hardsigmoid", "relu"], ["sigmoid", "softsign"])},
        {"peepholes": True, "input_forget": True},
        {"activations": triples(["hardsigmoid", "elu", "softsign"], ["sigmoid", ("leakyrelu", 0.3), "softplus"])},
        {"activations": triples([("scaledtanh", 0.8, 0.5), "relu", ("affine", 0.5, 0.1)], ["tanh", "tanh", "tanh"])},
        {"activations": triples(*[["sigmoid", ("thresholdedrelu", 0.2), ("elu", 0.4)]] * 2)},
    ],
)
def test_cell_attributes(cell):
    assert_matches_reference(*problem(direction="bidirectional", **cell), seq_lengths=LENGTHS)


def test_one_step_has_no_loop():
    weights, x, carry, cotangents = problem(steps=1, direction="bidirectional")
    options = {"seq_lengths": np.array([1, 0, 1, 1]), "resets": RESETS[:, :1]}
    assert_matches_reference(weights, x, carry, cotangents, **options)
    text = jax.jit(functools.partial(lstm, **options)).lower(weights, x, carry).as_text()
    assert ("while" in text, text.count("dot_general")) == (False, 3)  # two projections, one recurrent product


def test_the_loop_holds_only_the_recurrent_product():
    weights, x, *_ = problem(direction="bidirectional")
    (layer,) = (eqn for eqn in jax.make_jaxpr(lstm)(weights, x).eqns if eqn.params.get("name") == "scan_layer")
    (loop,) = (eqn for eqn in layer.params["jaxpr"].eqns if eqn.primitive.name == "scan")
    assert str(loop.params["jaxpr"]).count("dot_general") == 1
    assert "transpose" not in str(loop.params["jaxpr"])


def test_padding_reaches_nothing():
    weights, x, carry, (dcarry, dy) = problem(num_layers=2, direction="bidirectional")
    padding = np.arange(6) >= LENGTHS[:, None]
    run = jax.jit(with_gradients)
    clean = run(weights, x, carry, (dcarry, dy), seq_lengths=LENGTHS, resets=RESETS & ~padding)
    x[padding], dy[padding] = np.nan, np.nan
    dirty = run(weights, x, carry, (dcarry, dy), seq_lengths=LENGTHS, resets=RESETS | padding)
    assert relative_error(dirty, clean) == 0
    (final, y), (_, dx, _) = jax.device_get(dirty)
    assert not y[padding].any() and not dx[padding].any()
    np.testing.assert_array_equal(np.array(final)[:, :, 1], np.array(carry)[:, :, 1])


def test_a_nan_stays_in_its_row_and_segment():
    weights, x, carry, cotangents = problem(direction="bidirectional")
    x[0, 3] = np.nan
    (_, y), (_, dx, _) = jax.jit(with_gradients)(weights, x, carry, cotangents, resets=RESETS)
    for array in (y, dx):
        assert np.argwhere(np.isnan(array).any(-1)).tolist() == [[0, 3]]


def test_resets_equal_running_each_segment_alone():
    weights, x, *_ = problem(num_layers=2, direction="bidirectional")
    _, y = lstm(weights, x, resets=np.broadcast_to(np.arange(6) == 2, (4, 6)))
    segments = [reference_lstm(weights, segment)[1] for segment in (x[:, :2], x[:, 2:])]
    assert relative_error(y, np.concatenate(segments, axis=1)) < 1e-5


@pytest.mark.parametrize("lengths", [np.array([100, -5, 3, 1], np.int8), np.array([2**32 - 1, 0, 3, 1], np.uint32)])
def test_traced_lengths_are_clamped(lengths):
    weights, x, *_ = problem(direction="reverse")
    assert relative_error(jax.jit(lstm)(weights, x, None, lengths), reference_lstm(weights, x, None, LENGTHS)) < 1e-5


@pytest.mark.parametrize("rows", [1, 4])
def test_the_config_gives_the_default_carry(rows):
    weights, x, *_ = problem(num_layers=2)
    constant = random_carry(weights.config, rows)
    stateful = dataclasses.replace(weights, config=dataclasses.replace(weights.config, initial_carry=constant))
    assert relative_error(lstm(stateful, x), reference_lstm(weights, x, constant)) < 1e-5
    zeros = tuple(np.zeros((2, 2, 4, 4), np.float32))
    assert relative_error(lstm(stateful, x, zeros), reference_lstm(weights, x)) < 1e-5


@pytest.mark.parametrize("cell", [{"proj_size": 3}, {"cell": "gru"}])
def test_a_carry_of_one_row_serves_every_row_and_can_be_learned(cell):
    weights, x, _, cotangents = problem(**cell)
    carry = random_carry(weights.config, 1)
    outputs, (_, _, dcarry) = jax.jit(with_gradients)(weights, x, carry, cotangents)
    assert relative_error(outputs, reference_lstm(weights, x, carry)) < 1e-5
    each_row = reference_gradients(weights, x, cotangents, carry)[2]
    assert relative_error(dcarry, jax.tree.map(lambda rows: rows.sum(1, keepdims=True), each_row)) < 1e-5


@pytest.mark.parametrize(
    ("cell", "time_major", "given"),
    [({}, False, ()), ({"cell": "gru"}, True, ("initial_carry", "seq_lengths", "resets", "mask"))],
)
def test_export_with_symbolic_batch_and_time(cell, time_major, given):
    config = {"direction": "bidirectional", **cell}
    weights = random_weights(**config, initial_carry=random_carry(random_weights(**config).config, 1))

    def arguments(batch, steps):
        x = random_array(*((steps, batch) if time_major else (batch, steps)), 5)
        carry, lengths = random_carry(weights.config, batch), np.int32(LENGTHS[:batch]).clip(0, steps)
        extras = {"initial_carry": carry, "seq_lengths": lengths, "resets": x[..., 0] > 0.5, "mask": x[..., 1] > -0.5}
        return {"x": x} | {name: extras[name] for name in given}

    axes = "t, b, ..." if time_major else "b, t, ..."
    specs = {"x": axes, "initial_carry": "_, b, _", "seq_lengths": "b", "resets": axes, "mask": axes}
    shapes = jax.export.symbolic_args_specs(arguments(4, 6), {name: specs[name] for name in ("x", *given)})
    run = jax.jit(functools.partial(lstm, weights, time_major=time_major))
    exported = jax.export.export(run, platforms=["cpu", "cuda"])(**shapes)
    for sizes in [(4, 6), (1, 1)]:
        expected = reference_lstm(weights, time_major=time_major, **arguments(*sizes))
        assert relative_error(exported.call(**arguments(*sizes)), expected) < 1e-5


@pytest.mark.parametrize(("batch", "steps"), [(0, 6), (4, 0), (0, 0)])
def test_empty_input(batch, steps):
    weights, x, carry, _ = problem(batch, steps, direction="bidirectional")
    final, y = lstm(weights, x.astype(np.float16), carry, [0] * batch, np.zeros((batch, steps), bool))
    assert (y.shape, y.dtype) == ((batch, steps, 8), np.float16)
    np.testing.assert_array_equal(final, carry)
    np.testing.assert_array_equal(lstm(weights, x)[0], np.zeros((2, 2, batch, 4), np.float32), strict=True)
    assert "empty" in jax_lstm.explain(weights, x)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_input_is_rounded_only_at_the_output(dtype):
    weights, x, *_ = problem(num_layers=2, dtype=dtype)
    carry, y = lstm(weights, x.astype(dtype))
    expected_carry, expected = reference_lstm(weights, x.astype(dtype))
    assert (y.dtype, carry[0].dtype, carry[1].dtype) == (dtype, jnp.float32, jnp.float32)
    assert relative_error(carry, expected_carry) < 1e-5
    assert relative_error(y, expected) < float(jnp.finfo(dtype).eps) / 2


@pytest.mark.parametrize("weights_dtype", [np.float32, np.float64])
def test_float64(weights_dtype):
    with jax.enable_x64():
        weights = random_weights(num_layers=2, direction="bidirectional", dtype=weights_dtype)
        x = random_array(4, 6, 5, dtype=np.float64)
        outputs = jax_lstm.lstm(weights, x, None, LENGTHS, RESETS, implementation="xla")
        assert {leaf.dtype for leaf in jax.tree.leaves(outputs)} == {np.dtype("float64")}
        assert relative_error(outputs, reference_lstm(weights, x, None, LENGTHS, RESETS)) < 1e-14


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_forward_mode_and_second_derivatives(mode):
    weights, x, *_ = problem(direction="bidirectional")

    def loss(run, scale):
        return (run(weights, scale * x, None, LENGTHS, RESETS)[1] ** 2).sum()

    derivative = jax.jacfwd if mode == "forward" else jax.grad
    slope = derivative(functools.partial(loss, lstm))
    derivatives = jax.jit(lambda scale: (slope(scale), derivative(slope)(scale)))(np.float32(1))
    step = 1e-3
    below, at, above = (loss(reference_lstm, np.float64(1 + k * step)) for k in (-1, 0, 1))
    assert relative_error(derivatives, ((above - below) / (2 * step), (above - 2 * at + below) / step**2)) < 1e-4


@pytest.mark.parametrize(
    ("ambient", "precision", "highest"),
    [
        (None, None, False),
        (None, "highest", True),
        (None, jax.lax.Precision.HIGHEST, True),
        ("float32", None, True),
        ("tensorfloat32", "highest", True),
    ],
)
def test_precision_reaches_every_product(ambient, precision, highest):
    weights, x, *_ = problem()
    with jax.default_matmul_precision(ambient):
        text = jax.jit(functools.partial(lstm, precision=precision)).lower(weights, x).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {highest}


@pytest.mark.slow
@pytest.mark.parametrize("given_carry", [False, True])
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(how, given_carry):
    weights, x, carry, cotangents = problem(direction="bidirectional")
    carry = carry if given_carry else None
    axis = AxisType.Auto if how == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("data",), (axis,), devices=jax.devices("cpu")[:2])
    rows, states = P("data"), P(None, "data")
    run = lstm
    if how == "shard_map":
        run = jax.shard_map(lstm, mesh=mesh, in_specs=(P(), rows, states, rows, rows), out_specs=(states, rows))

    def loss(weights, x, carry, lengths, resets):
        outputs = run(weights, x, carry, lengths, resets)
        return sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), outputs, cotangents))), outputs

    specs = (P(), rows, states, rows, rows)
    inputs = jax.device_put((weights, x, carry, LENGTHS, RESETS), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*inputs).compile()
        gradients, outputs = compiled(*inputs)
    assert "all-gather" not in compiled.as_text()
    assert outputs[1].sharding.shard_shape(outputs[1].shape) == (2, 6, 8)
    assert relative_error(outputs, reference_lstm(weights, x, carry, LENGTHS, RESETS)) < 1e-5
    assert relative_error(gradients, reference_gradients(weights, x, cotangents, carry, LENGTHS, RESETS)[:2]) < 1e-5


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("sharded", ["x", "x's time", "x's features", "weights", "carry", "lengths"])
def test_explicit_axes_on_one_argument_alone(sharded, steps):
    weights, x, carry, _ = problem(steps=steps, input_size=6, direction="bidirectional")
    lengths = np.minimum(LENGTHS, steps)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    position, spec = {
        "x": (1, P("data")),
        "x's time": (1, P(None, "data" if steps > 1 else None)),
        "x's features": (1, P(None, None, "data")),
        "weights": (0, P(None, "data")),
        "carry": (2, P(None, "data")),
        "lengths": (3, P("data")),
    }[sharded]
    shardings = tuple(NamedSharding(mesh, spec if index == position else P()) for index in range(4))
    outputs = jax.jit(lstm)(*jax.device_put((weights, x, carry, lengths), shardings))
    assert relative_error(outputs, reference_lstm(weights, x, carry, lengths)) < 1e-5


@pytest.mark.parametrize("cell", [{"proj_size": 3, "peepholes": True}, {"cell": "gru", "reset_after": False}])
def test_gradients_over_explicit_axes_need_no_current_mesh(cell):
    weights, x, _, _ = problem(**cell)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    gradient = jax.jit(jax.grad(lambda weights, x: (lstm(weights, x, mask=~RESETS)[1] ** 2).sum() / 2, (0, 1)))
    actual = gradient(weights, jax.device_put(x, NamedSharding(mesh, P("data"))))
    carry, y = reference_lstm(weights, x, mask=~RESETS)
    expected = reference_gradients(weights, x, (jax.tree.map(np.zeros_like, carry), y), mask=~RESETS)
    assert relative_error(actual, expected[:2]) < 1e-5
