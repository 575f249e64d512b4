import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from onnx_builder import HIDDEN, INPUT, X, output_of

import jax_lstm
from reference import relative_error

CELLS = ["LSTMCell", "OptimizedLSTMCell"]
# Flax's zero biases would hide a wrong order.
BIASED = {"bias_init": jax.nn.initializers.normal(1.0)}
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def highest():
    with jax.default_matmul_precision("highest"):
        yield


def assert_agrees(source, expected):
    assert relative_error(output_of(jax_lstm.from_flax(source), time_major=False), expected) < 1e-5


def linen_rnn(cell="LSTMCell", **options):
    return linen.RNN(getattr(linen, cell)(HIDDEN, **BIASED, **options))


def nnx_cell(cell="LSTMCell", width=INPUT, seed=0, hidden=HIDDEN, **options):
    return getattr(nnx, cell)(width, hidden, **BIASED, **options, rngs=nnx.Rngs(seed))


@pytest.mark.parametrize("cell", CELLS)
def test_linen(cell):
    model = linen_rnn(cell, kernel_init=linen.with_partitioning(jax.nn.initializers.normal(0.5), (None, None)))
    y, variables = model.init_with_output(KEY, X)
    for source in (variables, variables["params"]["cell"], model.bind(variables), model.bind(variables).cell):
        assert_agrees(source, y)


@pytest.mark.parametrize("cell", CELLS)
def test_nnx(cell):
    model = nnx.RNN(nnx_cell(cell))
    y = model(X)
    for source in (model, model.cell, nnx.state(model, nnx.Param), nnx.to_pure_dict(nnx.state(model.cell))):
        assert_agrees(source, y)


def test_linen_bidirectional():
    model = linen.Bidirectional(linen_rnn(), linen_rnn("OptimizedLSTMCell"))
    y, variables = model.init_with_output(KEY, X)
    assert_agrees(variables, y)
    assert_agrees(model.bind(variables), y)


def test_nnx_stack_of_bidirectional_layers():
    layers = [
        nnx.Bidirectional(nnx.RNN(nnx_cell(width=width)), nnx.RNN(nnx_cell("OptimizedLSTMCell", width, seed=1)))
        for width in (INPUT, 2 * HIDDEN)
    ]
    y = layers[1](layers[0](X))
    for source in (layers, nnx.Sequential(*layers), [nnx.state(layer) for layer in layers]):
        assert_agrees(source, y)


def test_modules_keep_their_activations():
    options = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jax.nn.elu}
    model = nnx.RNN(nnx_cell(**options))
    assert_agrees(model, model(X))
    y, variables = linen_rnn(**options).init_with_output(KEY, X)
    assert_agrees(linen_rnn(**options).bind(variables), y)


def test_reverse():
    model = nnx.RNN(nnx_cell(), reverse=True, keep_order=True)
    assert_agrees(model, model(X))
    model = nnx.RNN(nnx_cell(), reverse=True)
    with pytest.warns(UserWarning, match="last step first"):
        assert_agrees(model, model(X)[:, ::-1])


def test_an_initial_state_is_not_dropped_silently():
    cell = linen.LSTMCell(HIDDEN, carry_init=jax.nn.initializers.ones)
    with pytest.warns(UserWarning, match="carry_init"):
        jax_lstm.from_flax(cell.bind(cell.init(KEY, cell.initialize_carry(KEY, X[0].shape), X[0])))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [nnx_cell(), nnx_cell(width=HIDDEN, hidden=3)], "not one stack.*hidden_size=3"),
        (lambda: [nnx_cell(), nnx_cell()], "not one stack.*input_size=5"),
        (lambda: nnx_cell(activation_fn=jax.nn.silu), "activation_fn 'silu'"),
        (lambda: nnx.Bidirectional(nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell()), merge_fn=jnp.add), "merge_fn"),
        (lambda: nnx_cell("GRUCell"), "got GRUCell"),
        (lambda: nnx.state(nnx_cell("GRUCell")), "A GRU"),
        (lambda: {"a": nnx.state(nnx_cell()), "b": nnx.state(nnx_cell())}, r"several cells, at \['a', 'b'\]"),
        (lambda: {"params": {}}, "no LSTM cell"),
        (linen_rnn, r"module\.bind"),
    ],
)
def test_refusals(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax_lstm.from_flax(source())


def test_no_importer_loads_its_framework():
    program = """if True:
        import sys, numpy as np, jax_lstm
        w = np.ones((4, 1), np.float32)
        jax_lstm.from_torch({"weight_ih": w, "weight_hh": w})
        jax_lstm.from_flax({"dense_i": {"kernel": w.T}, "dense_h": {"kernel": w.T}})
        assert not {"torch", "keras", "tensorflow", "flax", "onnx", "onnx_ir"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
