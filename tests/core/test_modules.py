"""The linen and the NNX module."""

import dataclasses
import functools
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jax_lstm
from jax_lstm import Activation, GRUConfig, LSTMConfig
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

pytestmark = pytest.mark.usefixtures("strict_cpu")

X = random_array(4, 6, 5)
STACK = LSTMConfig(5, 4, num_layers=2, direction="bidirectional")
UNUSUAL = {
    "direction": "reverse",
    "peepholes": True,
    "clip": 0.8,
    "input_forget": True,
    "activations": [[Activation("hardsigmoid"), Activation("elu", 0.5), Activation("softsign")]],
    "initial_carry": tuple(random_array(2, 1, 1, 4)),
}
CHECKPOINT = Path(__file__).with_name("checkpoint")
NO_RANDOM_NUMBERS = {"kernel_init": nn.zeros, "recurrent_kernel_init": nn.zeros}  # They are slow to compile.


class Linen:
    """Gives the two modules one interface."""

    def __init__(self, source, **options):
        self.module = construct(jax_lstm.linen, source, **options)
        self.params = self.module.init(jax.random.key(0), X)["params"]

    def apply(self, params, x, **arguments):
        return self.module.apply({"params": params}, x, rngs={"dropout": jax.random.key(1)}, **arguments)

    def weights(self):
        return self.module.to_weights({"params": self.params})

    def initialize_carry(self, shape):
        return self.module.initialize_carry(jax.random.key(0), shape)


class NNX:
    def __init__(self, source, **options):
        self.module = construct(jax_lstm.nnx, source, rngs=nnx.Rngs(0), **options)
        self.params = nnx.to_pure_dict(nnx.state(self.module, nnx.Param))
        self.weights, self.initialize_carry = self.module.to_weights, self.module.initialize_carry

    def apply(self, params, x, **arguments):
        graph, _, rest = nnx.split(self.module, nnx.Param, ...)
        return nnx.merge(graph, params, rest, copy=True)(x, **arguments)


def construct(modules, source, **options):
    config = getattr(source, "config", source)
    cls = modules.GRU if isinstance(config, GRUConfig) else modules.LSTM
    constructor = cls.from_config if source is config else cls.from_weights
    return constructor(source, **{"implementation": "xla"} | options)


both = pytest.mark.parametrize("make", [Linen, NNX])


@both
@pytest.mark.parametrize("cell", [{}, {"cell": "gru"}, pytest.param({"proj_size": 3}, marks=pytest.mark.slow)])
def test_every_argument_reaches_the_layers(make, cell):
    weights = random_weights(num_layers=2, direction="bidirectional", **cell)
    model = make(weights, precision="highest", time_major=True, return_carry=True)
    arguments = {
        "initial_carry": random_carry(weights.config, 6),
        "seq_lengths": np.array([4, 0, 2, 1, 3, 4]),
        "resets": X[..., 0] > 0.5,
        "mask": X[..., 1] > -0.5,
    }
    outputs, vjp = jax.vjp(jax.jit(functools.partial(model.apply, **arguments)), model.params, X)
    assert relative_error(outputs, reference_lstm(weights, X, time_major=True, **arguments)) < 1e-5
    dweights, dx, _ = reference_gradients(weights, X, outputs, time_major=True, **arguments)
    dparams = {f"layer_{n}": vars(layer) for n, layer in enumerate(dweights.layers)}
    assert relative_error(vjp(outputs), (dparams, dx)) < 1e-5
    y = jax.eval_shape(functools.partial(model.apply, return_carry=False, **arguments), model.params, X)
    assert y.shape == outputs[1].shape


@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        ("LSTM", {"proj_size": 0}, {"r": (2, 16, 4), "b": (2, 16)}),
        ("LSTM", {"proj_size": 3}, {"r": (2, 16, 3), "b": (2, 16), "proj": (2, 3, 4)}),
        ("GRU", {}, {"r": (2, 12, 4), "b": (2, 12), "b_hn": (2, 4)}),
    ],
)
def test_fresh_modules_have_the_same_parameter_tree(name, options, shapes):
    options = options | {"num_layers": 2, "bidirectional": True}
    linen = jax.eval_shape(getattr(jax_lstm.linen, name)(features=4, **options).init, jax.random.key(0), X)
    layer = nnx.eval_shape(lambda: getattr(jax_lstm.nnx, name)(5, 4, rngs=nnx.Rngs(0), **options))
    _, rows, h = shapes["r"]
    expected = {f"layer_{n}": shapes | {"w": (2, rows, width)} for n, width in enumerate([5, 2 * h])}
    assert jax.tree.map(np.shape, linen) == {"params": expected}
    assert jax.tree.map(np.shape, nnx.to_pure_dict(nnx.state(layer))) == expected


@both
def test_the_init_hook_rounds_to_tf32(make):
    cases = {
        0x3F800FFF: 0x3F800000,  # below half
        0x3F801001: 0x3F802000,  # above half
        0x3F801000: 0x3F800000,  # a tie, to the even below
        0xBF803000: 0xBF804000,  # a tie, to the even above
        0x3FFFFFFF: 0x40000000,  # into the exponent
        0xFF800000: 0xFF800000,  # infinity
        0x7FFFFFFF: 0x7FFFFFFF,  # NaNs that adding or masking bits would destroy
        0x7FC00001: 0x7FC00001,
    }
    given, rounded = (np.array(list(bits), np.uint32) for bits in (cases.keys(), cases.values()))
    weights = jax.tree.map(lambda array: np.resize(given, array.shape).view(np.float32), random_weights(peepholes=True))
    with jax.default_matmul_precision("highest"):
        ambient = make(weights)
    for model, matrices in [(make(weights), rounded), (make(weights, precision="highest"), given), (ambient, given)]:
        for name, array in model.params["layer_0"].items():
            expected = np.resize(matrices if name in "wr" else given, array.shape)
            np.testing.assert_array_equal(np.asarray(array).view(np.uint32), expected)


@both
def test_updates_below_tf32_spacing_accumulate(make):
    model = make(random_weights())
    params = model.params
    for _ in range(50):
        params = optax.apply_updates(params, jax.tree.map(lambda array: jnp.full_like(array, 1e-6), params))
    start = model.weights()
    moved = jax.tree.map(lambda array: np.asarray(array, np.float64) + 5e-5, start)
    change = model.apply(params, X) - model.apply(model.params, X)
    assert relative_error(change, reference_lstm(moved, X)[1] - reference_lstm(start, X)[1]) < 5e-2


@both
def test_donating_the_parameters_spares_the_weights(make):
    weights = random_weights()
    for array in jax.tree.leaves(make(weights, precision="highest").params):
        array.delete()
    assert relative_error(weights, random_weights()) == 0


@both
def test_initializers_draw_each_gate_as_flax_does(make):
    def counting(key, shape, dtype):
        return jnp.arange(np.prod(shape), dtype=dtype).reshape(shape) + 0.1

    layer = make(STACK, kernel_init=counting, bias_init=counting).weights().layers[0]
    np.testing.assert_array_equal(layer.w, np.tile(counting(None, (5, 4), np.float32).T, (2, 4, 1)))
    np.testing.assert_array_equal(layer.b, np.tile(counting(None, (4,), np.float32), (2, 4)))
    gates = np.concatenate([layer.r for layer in make(STACK).weights().layers]).reshape(16, 4, 4)
    np.testing.assert_allclose(gates @ gates.mT, np.broadcast_to(np.eye(4), gates.shape), atol=1e-5)
    assert len(np.unique(gates, axis=0)) == 16


@both
def test_dtype_and_param_dtype(make):
    model = make(STACK, param_dtype=jnp.bfloat16, dtype=jnp.float16)
    assert {array.dtype for array in jax.tree.leaves(model.params)} == {jnp.dtype(jnp.bfloat16)}
    carry, y = model.apply(model.params, X, return_carry=True)
    assert (y.dtype, carry[0].dtype, model.initialize_carry(X.shape)[0].dtype) == (jnp.float16, *[jnp.float32] * 2)
    assert relative_error(carry, reference_lstm(model.weights(), X.astype(np.float16))[0]) < 1e-5


@both
def test_float64_weights_keep_every_bit(make):
    with jax.enable_x64():
        weights = random_weights(dtype=np.float64)
        model = make(weights)
        assert relative_error(model.apply(model.params, X.astype(np.float64)), reference_lstm(weights, X)[1]) < 1e-14
        assert model.initialize_carry((4, 5))[0].dtype == np.float32


@both
def test_initialize_carry(make):
    model = make(random_weights(**UNUSUAL), time_major=True)
    expected = np.broadcast_to(UNUSUAL["initial_carry"], (2, 1, 6, 4))
    np.testing.assert_array_equal(model.initialize_carry((9, 6, 5)), expected)
    np.testing.assert_array_equal(model.initialize_carry((6, 5)), expected)
    np.testing.assert_array_equal(make(STACK).initialize_carry((3, 9, 5)), np.zeros((2, 4, 3, 4)))
    np.testing.assert_array_equal(make(random_weights(cell="gru")).initialize_carry((3, 5)), np.zeros((1, 3, 4)))
    assert jax.tree.map(np.shape, make(random_weights(proj_size=2)).initialize_carry((3, 5))) == ((1, 3, 4), (1, 3, 2))
    with pytest.raises(ValueError, match="input_shape must be"):
        model.initialize_carry((5,))


@both
def test_dropout_lies_between_layers_only(make):
    # The second layer is made to pass its input through, so that the mask can be read from the output.
    linear = [[Activation("hardsigmoid"), Activation("affine"), Activation("affine")]]
    first = random_weights(num_layers=2, activations=linear)
    w = np.zeros((1, 16, 4), np.float32)
    w[0, 8:12] = np.eye(4)
    copy = jax_lstm.LayerWeights(w, 0 * w, np.repeat(np.float32([[9, -9, 0, 9]]), 4, axis=1))
    model = make(dataclasses.replace(first, layers=(first.layers[0], copy)), dropout_rate=0.25)
    x = random_array(64, 6, 5)
    expected = reference_lstm(model.weights(), x)[1]
    assert relative_error(model.apply(model.params, x, deterministic=True), expected) < 1e-5
    y = np.asarray(model.apply(model.params, x, deterministic=False))
    assert 0.2 < np.mean(y == 0) < 0.3
    assert relative_error(y, np.where(y == 0, 0, expected / 0.75)) < 1e-5


@both
def test_dropout_on_one_layer_is_pointed_out(make):
    with pytest.warns(UserWarning, match="dropout_rate=0.5 does nothing") as caught:
        make(random_weights(), dropout_rate=0.5)
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.slow
def test_linen_works_where_nnx_does_not_import():
    program = """if True:
        import sys
        sys.modules["flax.nnx"] = None
        import flax.linen as nn, jax, jax_lstm, numpy as np
        key, x, ones = jax.random.key(0), np.ones((8, 1, 2), np.float32), nn.initializers.ones
        model = jax_lstm.linen.GRU(4, 2, dropout_rate=0.5, kernel_init=ones, recurrent_kernel_init=ones)
        run = lambda: model.apply(model.init(key, x), x, deterministic=False, rngs={"dropout": key})
        assert np.ptp(np.asarray(jax.jit(run)()), axis=0).all()
        jax.eval_shape(jax_lstm.linen.RNN(nn.GRUCell(4)).init, key, x)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@both
@pytest.mark.parametrize("option", [None, False])
def test_a_module_takes_the_configs_layout_and_order(make, option):
    weights = random_weights(direction="reverse", time_major=True, keep_order=False)
    model, time_major = make(weights, precision="highest", time_major=option), option is None
    expected = np.flip(reference_lstm(weights, X, time_major=time_major)[1], 0 if time_major else 1)
    assert relative_error(model.apply(model.params, X), expected) < 1e-5
    assert model.initialize_carry(X.shape)[0].shape[1] == X.shape[1 if time_major else 0]
    assert relative_error(jax_lstm.lstm(model.weights(), X)[1], expected) < 1e-5


@pytest.mark.parametrize("lengths", [None, np.array([6, 0, 2, 5])])
@pytest.mark.slow
def test_reversed_outputs_and_their_gradient_on_a_sharded_batch(lengths):
    weights = jax.tree.map(np.asarray, random_weights(direction="reverse", keep_order=False))
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def flip(y):
        ends = [6] * 4 if lengths is None else lengths
        return np.stack([np.concatenate([row[:n][::-1], row[n:]]) for row, n in zip(y, ends, strict=True)])

    def run(x):
        y, vjp = jax.vjp(lambda x: jax_lstm.lstm(weights, x, seq_lengths=lengths, implementation="xla")[1], x)
        return y, vjp(y)[0]

    with jax.set_mesh(mesh):
        y, dx = jax.jit(run)(jax.device_put(X, jax.P("data")))
    carry, aligned = reference_lstm(weights, X, seq_lengths=lengths)
    expected = reference_gradients(weights, X, (jax.tree.map(np.zeros_like, carry), aligned), seq_lengths=lengths)[1]
    assert y.sharding.shard_shape(y.shape) == (2, 6, 4)
    assert relative_error((y, dx), (flip(aligned), expected)) < 1e-5


@both
def test_required_inputs_are_required_of_a_call_and_not_of_init(make):
    weights = random_weights(required_inputs=("initial_carry", "seq_lengths"))
    model, carry, lengths = make(weights, precision="highest"), random_carry(weights.config, 4), np.array([6, 0, 2, 5])
    with pytest.raises(ValueError, match="need initial_carry and seq_lengths:"):
        model.apply(model.params, X)
    with pytest.raises(ValueError, match="need seq_lengths:"):
        model.apply(model.params, X, initial_carry=carry)
    with pytest.raises(ValueError, match="need initial_carry:"):
        model.initialize_carry(X.shape)
    for given in ({"seq_lengths": lengths}, {"mask": np.arange(6) < lengths[:, None]}):
        y = model.apply(model.params, X, initial_carry=carry, **given)
        assert relative_error(y, reference_lstm(weights, X, carry, lengths)[1]) < 1e-5


def test_linen_dropout_follows_its_rng_stream():
    model = jax_lstm.linen.LSTM(4, num_layers=2, dropout_rate=0.5, implementation="xla")
    variables = model.init(jax.random.key(0), X)
    a, b, c = (model.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(n)}) for n in (1, 1, 2))
    assert np.array_equal(a, b) and not np.array_equal(a, c)
    with pytest.raises(ValueError, match="deterministic"):
        model.apply(variables, X)


def test_nnx_train_and_eval():
    layer = jax_lstm.nnx.LSTM(5, 4, num_layers=2, dropout_rate=0.5, implementation="xla", rngs=nnx.Rngs(0))
    run = nnx.jit(lambda layer: layer(X))
    layer.eval()
    assert relative_error(run(layer), reference_lstm(layer.to_weights(), X)[1]) < 1e-5
    layer.train()
    assert not np.array_equal(run(layer), run(layer))
    np.testing.assert_array_equal(layer(X, rngs=nnx.Rngs(3)), layer(X, rngs=nnx.Rngs(3)))


@both
def test_dropout_on_a_batch_sharded_over_explicit_axes(make):
    model = make(STACK, dropout_rate=0.5)
    run = functools.partial(model.apply, model.params, deterministic=False)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    y = jax.jit(run)(jax.device_put(X, jax.NamedSharding(mesh, jax.P("data"))))
    assert y.sharding.shard_shape(y.shape) == (2, 6, 8)
    assert relative_error(y, jax.jit(run)(X)) < 1e-6
    assert relative_error(y, reference_lstm(model.weights(), X)[1]) > 0.1


def test_nnx_tabulates():
    layer = jax_lstm.nnx.LSTM(5, 4, num_layers=2, implementation="xla", rngs=nnx.Rngs(0))
    assert "[4,6,4]" in nnx.tabulate(layer, X)


def test_linen_apply_holds_no_weights_and_does_not_pack():
    model = jax_lstm.linen.LSTM.from_weights(random_weights(num_layers=2), implementation="xla")
    jaxpr = jax.make_jaxpr(model.apply)(model.init(jax.random.key(0), X), X)
    assert not jaxpr.consts and "reduce_precision" not in str(jaxpr)


def test_linen_init_runs_no_layer_but_init_with_output_does():
    weights = random_weights()
    model = jax_lstm.linen.LSTM.from_weights(weights, precision="highest", implementation="xla")
    assert "dot_general" not in str(jax.make_jaxpr(model.init)(jax.random.key(0), X))
    y, _ = model.init_with_output(jax.random.key(0), X)
    assert relative_error(y, reference_lstm(weights, X)[1]) < 1e-5


def test_linen_modules_are_static_arguments():
    weights = random_weights()
    make = jax_lstm.linen.LSTM.from_weights
    assert len({make(weights), make(weights), make(weights).clone(), make(random_weights(seed=1))}) == 2


def test_linen_inside_a_model_and_its_transforms():
    weights = random_weights(direction="bidirectional")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.remat(jax_lstm.linen.LSTM).from_weights(weights, implementation="xla", name="lstm")
            return nn.Dense(3)(layer(x) + layer(2 * x))

    params = Model().init(jax.random.key(0), X)["params"]
    packed = jax_lstm.linen.LSTM.from_config(weights.config).to_weights(params["lstm"])
    assert 0 < relative_error(packed, weights) < 2**-11
    features = reference_lstm(packed, X)[1] + reference_lstm(packed, 2 * X)[1]
    expected = features @ np.asarray(params["Dense_0"]["kernel"])
    assert relative_error(Model().apply({"params": params}, X), expected) < 1e-5
    with pytest.raises(ValueError, match=r"no layer_0, only \['.*subtree"):
        jax_lstm.linen.LSTM(4).to_weights({"params": params})


def test_an_nnx_ensemble():
    @nnx.vmap
    def make(key):
        return jax_lstm.nnx.LSTM(5, 4, implementation="xla", rngs=nnx.Rngs(key))

    ensemble = make(jax.random.split(jax.random.key(0), 2))
    y = nnx.vmap(lambda layer: layer(X))(ensemble)
    members = [jax.tree.map(lambda array, n=n: array[n], ensemble.to_weights()) for n in range(2)]
    assert relative_error(list(y), [reference_lstm(member, X)[1] for member in members]) < 1e-5


@both
def test_flax_serialization_restores_without_the_source(make):
    weights = random_weights(**UNUSUAL)
    saved = make(weights, precision="highest")
    text, content = saved.weights().config.to_json(), serialization.to_bytes(saved.params)
    model = make(LSTMConfig.from_json(text))
    y = model.apply(serialization.from_bytes(model.params, content), X)
    np.testing.assert_array_equal(y, saved.apply(saved.params, X))
    assert relative_error(y, reference_lstm(weights, X)[1]) < 1e-5


def test_orbax_restores_into_an_abstract_nnx_module(tmp_path):
    saved = jax_lstm.nnx.LSTM.from_weights(random_weights(**UNUSUAL), implementation="xla")
    config = LSTMConfig.from_json(saved.to_weights().config.to_json())
    abstract = nnx.eval_shape(lambda: jax_lstm.nnx.LSTM.from_config(config, implementation="xla", rngs=nnx.Rngs(0)))
    graph, state = nnx.split(abstract)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "lstm", nnx.state(saved))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "lstm", state)
    np.testing.assert_array_equal(nnx.merge(graph, state)(X), saved(X))


@both
def test_the_committed_checkpoint_opens(make):
    """These files are the checkpoint format: never write them again. `expected` holds float64 reference values."""
    model = make(LSTMConfig.from_json((CHECKPOINT / "config.json").read_text()), **NO_RANDOM_NUMBERS)
    params = serialization.from_bytes(model.params, (CHECKPOINT / "params.msgpack").read_bytes())
    expected = serialization.msgpack_restore((CHECKPOINT / "expected.msgpack").read_bytes())
    outputs = model.apply(params, expected["x"], return_carry=True)
    assert relative_error(outputs, ((expected["c"], expected["h"]), expected["y"])) < 1e-5


@both
@pytest.mark.parametrize(("folder", "config_class"), [("gru", GRUConfig), ("projected", LSTMConfig)])
def test_the_other_cells_committed_checkpoints_open(make, folder, config_class):
    """These too are never written again."""
    folder = CHECKPOINT.with_name(f"checkpoint_{folder}")
    model = make(config_class.from_json((folder / "config.json").read_text()), **NO_RANDOM_NUMBERS)
    params = serialization.from_bytes(model.params, (folder / "params.msgpack").read_bytes())
    expected = serialization.msgpack_restore((folder / "expected.msgpack").read_bytes())
    outputs = model.apply(params, expected["x"], return_carry=True)
    assert relative_error(outputs, [expected[name] for name in "chy" if name in expected]) < 1e-5


def test_gru_from_onnx_reads_the_files_gru(data):
    path = data / "aecmos.onnx"
    weights = jax_lstm.load_onnx(path, cell="gru")
    linen = jax_lstm.linen.GRU.from_onnx(path, precision="highest")
    variables = linen.init(jax.random.key(0), random_array(1, 1, weights.config.input_size))
    for read in (linen.to_weights(variables), jax_lstm.nnx.GRU.from_onnx(path, precision="highest").to_weights()):
        assert read.config == weights.config and relative_error(read, weights) == 0


def test_orbax_restores_plain_weights_from_their_four_fields(tmp_path):
    weights = random_weights(num_layers=2)
    stored = {"layers": [{"w": layer.w, "r": layer.r, "b": layer.b, "p": None} for layer in weights.layers]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", stored)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights", random_weights(num_layers=2, seed=1))
    assert restored.config == weights.config and relative_error(restored, weights) == 0


def test_weights_keep_their_structure_when_leaves_become_none():
    weights = random_weights(cell="gru")
    hollow = jax.tree.map(lambda _: None, weights)
    assert relative_error(jax.tree.map(lambda array, _: array, weights, hollow), weights) == 0


@both
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_rate": 1.5}, ValueError, "between 0 and 1, got 1.5"),
        ({"precision": "best"}, ValueError, "precision must be"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
        ({"bias_init": nn.with_partitioning(nn.zeros, ("data",))}, TypeError, "plain array, got Partitioned"),
        ({"param_dtype": jnp.int8}, TypeError, "param_dtype must be floating-point, got int8"),
    ],
)
def test_bad_option(make, options, error, message):
    with pytest.raises(error, match=message):
        make(STACK, **options)


@both
def test_bad_input(make):
    model = make(STACK, dtype=jnp.float32)
    with pytest.raises(ValueError, match=r"5 features.*got 3"):
        model.apply(model.params, X[..., :3])
    with pytest.raises(ValueError, match="rank 3"):
        model.apply(model.params, X[0])
    with pytest.raises(TypeError, match="floating-point, got int32"):
        model.apply(model.params, X.astype(np.int32))


def test_bad_construction():
    linen = jax_lstm.linen.LSTM
    with pytest.raises(ValueError, match=r"5 features.*got 3"):
        linen.from_weights(random_weights()).init(jax.random.key(0), X[..., :3])
    with pytest.raises(ValueError, match="hidden_size must be a positive integer"):
        linen(features=0)
    with pytest.raises(ValueError, match="The config fixes"):
        linen.from_config(STACK).clone(features=9)
    with pytest.raises(ValueError, match=r"hold layer_1.*1 layer"):
        linen(4, bidirectional=True).apply({"params": Linen(STACK).params}, X)
    with pytest.raises(TypeError, match="from_json"):
        linen.from_config(STACK.to_json())
    with pytest.raises(ValueError, match=r"The config fixes.*'proj_size': None}, got .*'proj_size': 2"):
        linen.from_config(STACK).clone(proj_size=2)
    for modules in (jax_lstm.linen, jax_lstm.nnx):
        with pytest.raises(TypeError, match=r"Expected LSTMConfig, got GRUConfig.*module GRU"):
            modules.LSTM.from_config(GRUConfig(5, 4))
        with pytest.raises(TypeError, match=r"Expected GRUWeights, got LSTMWeights.*module LSTM"):
            modules.GRU.from_weights(random_weights())
    with pytest.raises(TypeError, match="proj_size is an option of LSTM"):
        jax_lstm.nnx.GRU(5, 4, proj_size=2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"rngs=nnx.Rngs"):
        jax_lstm.nnx.LSTM(5, 4)
