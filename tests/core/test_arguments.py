"""Bad input gets an error that says what was expected and what came."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_lstm
from reference import random_array, random_carry, random_weights

pytestmark = pytest.mark.usefixtures("strict_cpu")

X = random_array(3, 6, 5)
STATE = random_array(2, 3, 4)


@pytest.fixture
def weights():
    return random_weights(num_layers=2)


@pytest.mark.parametrize("function", [jax_lstm.lstm, jax_lstm.explain])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"rank 3, \[batch, time, 5\], got shape \(6, 5\)"),
        ({"x": X[None], "time_major": True}, ValueError, r"\[time, batch, 5\], got shape \(1, 3, 6, 5\)"),
        ({"x": X[..., :4]}, ValueError, "5 features.*got 4"),
        ({"x": X.astype(np.int32)}, TypeError, "floating-point, got int32"),
        ({"x": X.astype(np.complex64)}, TypeError, "floating-point, got complex64"),
        ({"initial_carry": STATE}, TypeError, r"a pair \(c, h\).*\(2, 3, 4\)"),
        ({"initial_carry": (STATE, None)}, TypeError, r"a pair \(c, h\)"),
        ({"initial_carry": (STATE, STATE[0])}, ValueError, r"= \(2, 3, 4\), got \(2, 3, 4\) and \(3, 4\)"),
        ({"initial_carry": (STATE.astype(np.int32),) * 2}, TypeError, "initial_carry must be floating-point"),
        ({"initial_carry": (STATE, STATE[:, :2])}, ValueError, r"batch or 1.*and \(2, 2, 4\)"),
        ({"initial_carry": ((STATE[0], STATE[1]),) * 2}, TypeError, "Flax's carries.*stack them"),
        ({"initial_carry": [[STATE[0], STATE[1]]] * 2}, TypeError, "Flax's carries.*stack them"),
        ({"initial_carry": [(STATE[0], STATE[1])]}, TypeError, "Flax's carries.*stack them"),
        ({"initial_carry": [((STATE[0], STATE[1]),) * 2] * 2}, TypeError, "Flax's carries.*stack them"),
        ({"mask": np.ones((6, 3), bool)}, ValueError, r"mask must have shape \[batch, time\] = \(3, 6\)"),
        ({"mask": np.full((3, 6), -np.inf)}, ValueError, "mask must hold booleans, or only 0 and 1, got -inf"),
        ({"time_major": "highest"}, TypeError, "time_major must be True or False"),
        ({"seq_lengths": np.ones((3, 6), bool)}, ValueError, "as mask"),
        ({"seq_lengths": [1, 2]}, ValueError, r"\(3,\), got \(2,\)"),
        ({"seq_lengths": [1.0, 2.0, 3.0]}, TypeError, "integers, got float32"),
        ({"seq_lengths": [1, 7, 3]}, ValueError, r"0\.\.6.*got 7 in row 1"),
        ({"seq_lengths": [1, 2, -1]}, ValueError, "got -1 in row 2"),
        ({"seq_lengths": np.array([2**32 + 1, 1, 1])}, ValueError, "got 4294967297 in row 0"),
        ({"resets": np.zeros((6, 3), bool)}, ValueError, r"\[batch, time\] = \(3, 6\), got \(6, 3\)"),
        ({"resets": np.arange(18).reshape(3, 6)}, ValueError, "only 0 and 1, got 2"),
        ({"precision": "float8"}, ValueError, "'highest'.*got 'float8'"),
        ({"implementation": "cudnn"}, ValueError, "'mosaic' or 'xla', got 'cudnn'"),
        ({"weights": {"params": {}}}, TypeError, "Expected LSTMWeights.*, got dict.*to_weights"),
    ],
)
def test_bad_argument(function, weights, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"weights": weights, "x": X} | arguments)


def test_each_function_takes_its_own_cell_and_carry(weights):
    gru_weights = random_weights(cell="gru", num_layers=2)
    with pytest.raises(TypeError, match=r"Expected LSTMWeights, got GRUWeights.*jax_lstm.gru"):
        jax_lstm.lstm(gru_weights, X)
    with pytest.raises(TypeError, match=r"Expected GRUWeights, got LSTMWeights.*jax_lstm.lstm"):
        jax_lstm.gru(weights, X)
    with pytest.raises(TypeError, match="LSTMWeights cannot have a GRUConfig"):
        jax_lstm.lstm(jax_lstm.LSTMWeights(gru_weights.layers, gru_weights.config), X)
    # Stacked, this LSTM's carry would have the right shape.
    with pytest.raises(TypeError, match="must be h alone"):
        jax_lstm.gru(gru_weights, X, (STATE[0], STATE[1]))
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) and \(2, 3, 2\), got \(2, 3, 2\) and \(2, 3, 4\)"):
        jax_lstm.lstm(random_weights(num_layers=2, proj_size=2), X, (STATE[..., :2], STATE))


def test_states_in_lists_that_have_one_meaning():
    weights = random_weights(num_layers=3)
    carry = random_carry(weights.config, 3)
    expected = jax_lstm.lstm(weights, X, carry)[1]
    for convert in (list, np.ndarray.tolist):
        np.testing.assert_array_equal(jax_lstm.lstm(weights, X, tuple(map(convert, carry)))[1], expected)


@pytest.mark.parametrize("name", ["resets", "mask"])
def test_flags_of_any_dtype(weights, name):
    flags = X[..., 0] > 0
    expected = jax_lstm.lstm(weights, X, **{name: flags})[1]
    for dtype in ("float32", "float64", "bfloat16", "int64", "uint8"):
        np.testing.assert_array_equal(jax_lstm.lstm(weights, X, **{name: flags.astype(dtype)})[1], expected)
    layer = jax_lstm.nnx.LSTM.from_weights(weights, precision="highest")
    traced = jax.jit(lambda flags: layer(X, **{name: flags}))(flags.astype("float32"))
    np.testing.assert_allclose(traced, expected, atol=1e-6)


def test_concrete_lengths_are_checked_inside_jit(weights):
    lengths = jax.numpy.array([1, 9, 3])
    with pytest.raises(ValueError, match="got 9 in row 1"):
        jax.jit(lambda x: jax_lstm.lstm(weights, x, seq_lengths=lengths))(X)


def test_weights_that_contradict_their_config(weights):
    with pytest.raises(ValueError, match=r"2 layer\(s\), but got 1"):
        jax_lstm.lstm(dataclasses.replace(weights, layers=weights.layers[:1]), X)
    with pytest.raises(ValueError, match=r"Layer 0 must have .*'w': \(1, 16, 5\).* got .*'w': \(1, 16, 4\)"):
        jax_lstm.lstm(dataclasses.replace(weights, layers=weights.layers[::-1]), X)
    with pytest.raises(ValueError, match=r"got .*'p'"):
        jax_lstm.lstm(dataclasses.replace(random_weights(num_layers=2, peepholes=True), config=weights.config), X)
    with pytest.raises(TypeError, match="w must be floating-point, got int8"):
        jax_lstm.lstm(jax.tree.map(lambda array: np.asarray(array, np.int8), weights), X)


def test_a_constant_state_for_another_batch(weights):
    with pytest.raises(ValueError, match=r"batch of 2, got 3. Pass initial_carry"):
        jax_lstm.lstm(random_weights(num_layers=2, initial_carry=random_carry(weights.config, 2)), X)


def test_float64_is_never_narrowed_silently(weights):
    with pytest.warns(UserWarning, match="x is float64.*jax_enable_x64") as caught:
        jax_lstm.explain(weights, X.astype(np.float64))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="weight is float64"):
        jax_lstm.explain(jax.tree.map(lambda array: np.asarray(array, np.float64), weights), X)
    with jax.enable_x64(), pytest.warns(UserWarning, match="initial_carry is float64"):
        jax_lstm.explain(weights, X, (STATE.astype(np.float64),) * 2)


def test_explain_takes_shapes_for_arrays(weights):
    shapes = jax.eval_shape(lambda: (weights, X, (STATE, STATE), np.array([1, 2, 3])))
    assert jax_lstm.explain(*shapes, implementation="xla").startswith("xla")
    with pytest.raises(ValueError, match="5 features"):
        jax_lstm.explain(weights, jax.ShapeDtypeStruct((10**6, 10**6, 7), np.float32))
