import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from imported import BATCH, HIDDEN, INPUT, TIME, X, output_of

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


@pytest.mark.parametrize(("time_major", "keep_order"), [(False, False), (True, False), (True, True)])
def test_the_layout_and_the_order_of_outputs(time_major, keep_order):
    model = nnx.RNN(nnx_cell(), reverse=True, keep_order=keep_order, time_major=time_major)
    assert_agrees(model, model(X))
    weights = jax_lstm.from_flax(model)
    lengths = np.array([3, 1, 2, 0, 3, 2])
    real = (np.arange(TIME) < lengths[:, None])[..., None]
    expected = np.where(real, model(X, seq_lengths=lengths, time_major=False), 0)
    assert relative_error(output_of(weights, seq_lengths=lengths, time_major=False), expected) < 1e-5
    y = output_of(weights, X.swapaxes(0, 1), seq_lengths=lengths, time_major=True)
    assert relative_error(y.swapaxes(0, 1), expected) < 1e-5


@pytest.mark.slow
def test_a_layer_above_reversed_outputs_runs_backwards_too():
    model = nnx.Sequential(nnx.RNN(nnx_cell(), reverse=True), nnx.RNN(nnx_cell(width=HIDDEN)))
    assert_agrees(model, model(X))


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.slow
def test_bidirectional_overrides_its_halves(time_major):
    halves = (nnx.RNN(nnx_cell(seed=seed), time_major=not time_major, reverse=True) for seed in range(2))
    model = nnx.Bidirectional(*halves, time_major=time_major)
    assert_agrees(model, model(X))


@pytest.mark.parametrize("cell", ["LSTMCell", pytest.param("GRUCell", marks=pytest.mark.slow)])
def test_bare_parameters_take_activations(cell):
    functions = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jax.nn.elu}
    model = linen_rnn(cell, **functions)
    y, variables = model.init_with_output(KEY, X)
    assert relative_error(output_of(jax_lstm.from_flax(variables, **functions)), y) < 1e-5
    with pytest.raises(TypeError, match="a module has its own"):
        jax_lstm.from_flax(model.bind(variables), **functions)


def loss(y):
    return (y * np.arange(y.size).reshape(y.shape)).mean()


@pytest.mark.slow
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


@pytest.mark.slow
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
def test_linen_variables_that_are_not_read_are_refused(cell, place):
    model = linen_rnn(cell)
    variables = model.init(KEY, X)
    tree = variables
    for key in filter(None, place.split("/")):
        tree = tree.setdefault(key if key != "h" else "hn" if cell == "GRUCell" else "hi", {})
    tree["norm"] = {"scale": jnp.ones(HIDDEN)}
    for source in (variables, model.bind(variables)):
        with pytest.raises(ValueError, match=r"variables \['[\w/]*norm/scale'\].*leave them out"):
            jax_lstm.from_flax(source)


@pytest.mark.parametrize("place", [lambda m: m, lambda m: m.backward_rnn, lambda m: m.forward_rnn.cell])
def test_nnx_variables_that_are_not_read_are_refused(place):
    model = nnx.Bidirectional(nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell()))
    assert_agrees(nnx.state(model), model(X))  # Its random streams are no weights.
    place(model).h0 = nnx.Param(jnp.ones(HIDDEN))
    for source in (model, nnx.state(model), nnx.to_pure_dict(nnx.state(model))):
        with pytest.raises(ValueError, match=r"variables \['[\w/]*h0'\]"):
            jax_lstm.from_flax(source)


class Linear(nnx.Linear):
    pass


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(nnx.LoRALinear, lora_rank=2),
        functools.partial(nnx.Linear, dot_general=lambda *a, **k: 2 * jax.lax.dot_general(*a, **k)),
        functools.partial(nnx.Linear, promote_dtype=lambda arrays, dtype: jax.tree.map(jnp.round, arrays)),
        Linear,
    ],
)
def test_a_replaced_projection_is_refused(make):
    cell = nnx_cell("GRUCell")
    cell.dense_h = make(HIDDEN, 3 * HIDDEN, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"dense_h.*not a plain nnx.Linear"):
        jax_lstm.from_flax(cell)


@pytest.mark.parametrize("cell", CELLS)
def test_a_missing_bias_is_refused(cell):
    for params in (linen_rnn(cell).init(KEY, X)["params"]["cell"], nnx.to_pure_dict(nnx.state(nnx_cell(cell)))):
        biased = [name for name in params if "bias" in params[name]]
        assert biased
        for name in biased:
            with pytest.raises(ValueError, match=rf"lack \['{name}/bias'\]"):
                jax_lstm.from_flax(params | {name: {"kernel": params[name]["kernel"]}})


@pytest.mark.parametrize(("cell", "name"), [("LSTMCell", "ii"), ("GRUCell", "hr")])
def test_a_bias_that_linen_ignores_is_refused(cell, name):
    variables = linen_rnn(cell).init(KEY, X)
    variables["params"]["cell"][name]["bias"] = jnp.ones(HIDDEN)
    for source in (variables, linen_rnn(cell).bind(variables)):
        with pytest.raises(ValueError, match=f"variables.*{name}/bias"):
            jax_lstm.from_flax(source)


@pytest.mark.slow
def test_an_nnx_module_may_go_without_its_bias():
    model = nnx.RNN(nnx_cell("GRUCell"))
    model.cell.dense_i = nnx.Linear(INPUT, 3 * HIDDEN, use_bias=False, rngs=nnx.Rngs(0))
    assert_agrees(model, model(X))


@pytest.mark.parametrize("cell", ["OptimizedLSTMCell", "GRUCell"])
def test_a_bias_that_flax_leaves_out_is_read(cell):
    model = nnx.RNN(nnx_cell(cell))
    for seed, name in enumerate(("dense_i", "dense_h")):
        setattr(model.cell, name, nnx.Linear(*getattr(model.cell, name).kernel.shape, **BIASED, rngs=nnx.Rngs(seed)))
    assert_agrees(model, model(X))


def test_a_subclass_of_the_same_name_is_refused():
    class GRUCell(nnx.GRUCell):
        pass

    class RNN(nnx.RNN):
        pass

    for source in (GRUCell(INPUT, HIDDEN, rngs=nnx.Rngs(0)), RNN(nnx_cell())):
        with pytest.raises(TypeError, match=r"test_flax.* is not flax's own class.*pass its parameters"):
            jax_lstm.from_flax(source)


@pytest.mark.parametrize("cell", ["LSTMCell", pytest.param("GRUCell", marks=pytest.mark.slow)])
def test_a_constant_carry_init(cell):
    carry_init = jax.nn.initializers.constant(np.arange(HIDDEN) / 4)
    model = linen.Bidirectional(linen_rnn(cell), linen_rnn(cell, carry_init=carry_init))
    y, variables = model.init_with_output(KEY, X)
    assert_agrees(model.bind(variables), y)
    with warnings.catch_warnings(action="ignore"):  # NNX would rather take it in initialize_carry.
        model = nnx.RNN(nnx_cell(cell, carry_init=carry_init))
    assert relative_error(nnx.jit(lambda model: output_of(jax_lstm.from_flax(model)))(model), model(X)) < 1e-5


@pytest.mark.parametrize(
    "carry_init",
    [
        jax.nn.initializers.normal(1.0),
        jax.nn.initializers.constant(X[:, 0, :HIDDEN]),
        lambda key, shape, dtype: jnp.full(shape, shape[0] / 8, dtype),
    ],
)
def test_any_other_carry_must_be_passed(carry_init):
    model = linen_rnn("GRUCell", carry_init=carry_init)
    y, variables = model.init_with_output(KEY, X)
    weights = jax_lstm.from_flax(model.bind(variables))
    with pytest.raises(ValueError, match="need initial_carry"):
        output_of(weights)
    carry = model.cell.initialize_carry(KEY, (BATCH, INPUT))
    assert relative_error(output_of(weights, initial_carry=carry[None]), y) < 1e-5


def test_a_traced_carry_must_be_passed():
    variables = linen_rnn().init(KEY, X)

    def run(h):
        model = linen_rnn(carry_init=lambda key, shape, dtype: jnp.broadcast_to(h, shape))
        return output_of(jax_lstm.from_flax(model.bind(variables)))

    with pytest.raises(ValueError, match="need initial_carry"):
        jax.jit(run)(jnp.ones(HIDDEN))


def bidirectional(merge_fn):
    return nnx.Bidirectional(nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell()), merge_fn=merge_fn)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [nnx_cell(), nnx_cell(width=HIDDEN, hidden=3)], "not one stack.*hidden_size=3"),
        (lambda: [nnx.RNN(nnx_cell()), nnx.RNN(nnx_cell(width=HIDDEN), time_major=True)], "one stack.*time_major"),
        (lambda: [nnx_cell(), nnx_cell()], "not one stack.*input_size=5"),
        (lambda: nnx_cell(activation_fn=jax.nn.silu), "activation_fn 'silu'"),
        (lambda: bidirectional(jnp.add), "merge_fn"),
        (lambda: bidirectional(lambda a, b: jnp.concatenate([a, b[:, ::-1]], -1)), "merge_fn"),
        (lambda: bidirectional(lambda a, b: jax.nn.relu(jnp.concatenate([a, b], -1))), "merge_fn"),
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
        jax_lstm.from_flax({"dense_i": {"kernel": w.T}, "dense_h": {"kernel": w.T, "bias": w[:, 0]}})
        assert not {"torch", "keras", "tensorflow", "flax", "onnx", "onnx_ir"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_a_first_call_from_a_thread_that_outlives_the_main_one():
    program = """if True:
        import threading, jax, numpy as np, jax_lstm
        def work():
            threading.main_thread().join()
            w = np.ones((1, 4), np.float32)
            params = {"dense_i": {"kernel": w}, "dense_h": {"kernel": w, "bias": w[0]}}
            print(jax_lstm.from_flax(params, activation_fn=jax.nn.relu).config.activations[0][1].name)
        threading.Thread(target=work).start()
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "relu"
