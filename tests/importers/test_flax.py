import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from imported import HIDDEN, INPUT, X, output_of

import jax_lstm
from reference import relative_error

CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell"]
# Flax's zero biases would hide a wrong order.
BIASED = {"bias_init": jax.nn.initializers.normal(1.0)}
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def highest():
    with jax.default_matmul_precision("highest"):
        yield


def assert_agrees(source, expected):
    assert relative_error(output_of(jax_lstm.from_flax(source)), expected) < 1e-5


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


def test_a_stack_of_bidirectional_grus():
    model = linen.Sequential([linen.Bidirectional(linen_rnn("GRUCell"), linen_rnn("GRUCell")) for _ in range(2)])
    y, variables = model.init_with_output(KEY, X)
    assert_agrees(model.bind(variables), y)
    assert_agrees(list(variables["params"].values()), y)


@pytest.mark.parametrize("cell", ["LSTMCell", "GRUCell"])
def test_modules_keep_their_activations(cell):
    options = {"cell": cell, "gate_fn": jax.nn.hard_sigmoid, "activation_fn": jax.nn.elu}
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


def loss(y):
    return (y * np.arange(y.size).reshape(y.shape)).mean()


@pytest.mark.parametrize("cell", CELLS)
def test_linen_gradients_through_the_import(cell):
    model = linen_rnn(cell, gate_fn=jax.nn.hard_sigmoid)
    variables = model.init(KEY, X)
    expected = jax.jit(jax.value_and_grad(lambda v: loss(model.apply(v, X))))(variables)
    actual = jax.jit(jax.value_and_grad(lambda v: loss(output_of(jax_lstm.from_flax(model.bind(v))))))(variables)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("cell", CELLS)
def test_nnx_gradients_through_the_import(cell):
    model = nnx.RNN(nnx_cell(cell))
    expected = nnx.jit(nnx.value_and_grad(lambda m: loss(m(X))))(model)
    actual = nnx.jit(nnx.value_and_grad(lambda m: loss(output_of(jax_lstm.from_flax(m)))))(model)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("cell", ["LSTMCell", "GRUCell"])
def test_traced_and_concrete_parameters_give_the_same_weights(cell):
    rnns = (linen_rnn(cell, activation_fn=jax.nn.relu, carry_init=lambda _, *a: jnp.zeros(*a)) for _ in range(2))
    model = linen.Bidirectional(*rnns)
    variables = jax.tree.map(lambda a: a.astype(jnp.bfloat16), model.init(KEY, X))
    expected = jax_lstm.from_flax(model.bind(variables))

    def convert(variables):
        return jax_lstm.from_flax(model.bind(variables))

    def partly_traced(forward):
        return convert({"params": variables["params"] | {"forward_rnn": forward}})

    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = [
            jax.jit(convert)(variables),
            jax.jit(lambda: convert(variables))(),
            jax.jit(partly_traced)(variables["params"]["forward_rnn"]),
            jax.tree.map(lambda a: a[0], jax.vmap(convert)(jax.tree.map(lambda a: a[None], variables))),
        ]
    with jax.set_mesh(mesh):
        whole = jax.device_put(variables, jax.P())
        results.append(jax.jit(jax.shard_map(convert, in_specs=jax.P(), out_specs=jax.P()))(whole))
        split = jax.tree.map(lambda a: jax.device_put(a, jax.P(None, "model") if a.ndim == 2 else jax.P()), variables)
        results.append(jax.jit(convert)(split))
    for weights in results:
        assert weights.config == expected.config
        assert weights.layers[0].b.dtype == jnp.float32
        assert relative_error(weights, expected) == 0


def test_an_activation_with_a_traced_parameter_is_refused():
    params = linen_rnn().init(KEY, X)
    with pytest.raises(ValueError, match="activation_fn"):
        jax.jit(lambda a: jax_lstm.from_flax(linen_rnn(activation_fn=lambda x: a * x).bind(params)))(1.0)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("place", ["", "params", "params/cell", "params/cell/h", "batch_stats/cell"])
def test_linen_variables_that_are_not_read_are_named(cell, place):
    model = linen_rnn(cell)
    variables = model.init(KEY, X)
    expected = jax_lstm.from_flax(variables)
    tree = variables
    for key in filter(None, place.split("/")):
        tree = tree.setdefault(key if key != "h" else "hn" if cell == "GRUCell" else "hi", {})
    tree["norm"] = {"scale": jnp.ones(HIDDEN)}
    for source in (variables, model.bind(variables)):
        with pytest.warns(UserWarning, match=r"variables \['[\w/]*norm/scale'\] are not imported") as caught:
            assert relative_error(jax_lstm.from_flax(source), expected) == 0
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("place", [lambda m: m, lambda m: m.backward_rnn, lambda m: m.forward_rnn.cell])
def test_nnx_variables_that_are_not_read_are_named(place):
    model = nnx.Bidirectional(nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell()))
    assert_agrees(nnx.state(model), model(X))  # Its random streams are no cause for a warning.
    place(model).h0 = nnx.Param(jnp.ones(HIDDEN))
    for source in (model, nnx.state(model), nnx.to_pure_dict(nnx.state(model))):
        with pytest.warns(UserWarning, match=r"variables \['[\w/]*h0'\]"):
            jax_lstm.from_flax(source)


def test_an_adapter_is_named():
    cell = nnx_cell("GRUCell")
    cell.dense_h = nnx.LoRALinear(HIDDEN, 3 * HIDDEN, lora_rank=2, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="dense_h is a LoRALinear"), pytest.warns(match="dense_h/lora/lora_a"):
        jax_lstm.from_flax(cell)


@pytest.mark.parametrize("cell", ["OptimizedLSTMCell", "GRUCell"])
def test_a_bias_that_flax_leaves_out_is_read(cell):
    model = nnx.RNN(nnx_cell(cell))
    for seed, name in enumerate(("dense_i", "dense_h")):
        setattr(model.cell, name, nnx.Linear(*getattr(model.cell, name).kernel.shape, **BIASED, rngs=nnx.Rngs(seed)))
    assert_agrees(model, model(X))


def test_a_class_with_flaxs_name_is_pointed_out():
    class GRUCell(nnx.GRUCell):
        pass

    with pytest.warns(UserWarning, match="test_flax.*GRUCell is read as flax's own"):
        jax_lstm.from_flax(GRUCell(INPUT, HIDDEN, rngs=nnx.Rngs(0)))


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
        (lambda: nnx_cell(activation_fn=lambda x: 1.002 * jnp.tanh(x)), "activation_fn '<lambda>'"),
        (lambda: [nnx_cell(), nnx_cell("GRUCell", HIDDEN)], "not one stack.*cell='gru'"),
        (lambda: nnx.Bidirectional(nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell("GRUCell"))), "same shapes"),
        (lambda: nnx.SimpleCell(INPUT, HIDDEN, rngs=nnx.Rngs(0)), "got SimpleCell"),
        (lambda: nnx.state(nnx.SimpleCell(INPUT, HIDDEN, rngs=nnx.Rngs(0))), "A plain RNN"),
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
