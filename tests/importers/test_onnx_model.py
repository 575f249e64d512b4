"""`load_onnx_model`: its parameters, its inputs, its layers and what it refuses."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_runs, run

import jax_lstm
from jax_lstm._onnx.runtime import recurrent
from reference import random_array, relative_error

FLOAT, INT32, INT64, STRING = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "INT32", "INT64", "STRING"))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network():
    b = Builder()
    y = b.merge(b.lstm(b.Relu(b.MatMul(b.input(), b.random(INPUT, 16))), 16, direction="bidirectional"))
    y = b.merge(b.gru(y, 2 * HIDDEN, h=b.input("h", (1, "batch", HIDDEN))))
    return b.model(b.LogSoftmax(y), b.ArgMax(y, axis=2))


FEEDS = {"x": X, "h": random_array(1, BATCH, HIDDEN)}


@pytest.mark.slow
def test_onnx_is_not_imported_with_the_package():
    subprocess.run([sys.executable, "-c", "import sys, jax_lstm; assert 'onnx' not in sys.modules"], check=True)


def test_transformations(strict_cpu):
    model = network()
    apply, params = jax_lstm.load_onnx_model(model, precision="highest")
    name, best = (output.name for output in model.graph.output)
    outputs = jax.vmap(jax.jit(apply), (None, 0))(params, {key: np.stack([a, -a]) for key, a in FEEDS.items()})
    expected = run(model, **{key: -a for key, a in FEEDS.items()})
    assert relative_error(outputs[name][1], expected[0]) < 1e-5
    np.testing.assert_array_equal(outputs[best][1], expected[1].astype(np.int32), strict=True)

    # The slope along a random direction, against onnxruntime's on models with shifted weights.
    direction = {key: random_array(*a.shape, seed=a.size) for key, a in params.items()}

    def shifted(step):
        for tensor in model.graph.initializer:
            if tensor.name in params:
                array = np.asarray(params[tensor.name]) + step * direction[tensor.name]
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return run(model, **FEEDS)[0][..., 0].sum(dtype=np.float64)

    gradient = jax.jit(jax.grad(lambda params: apply(params, FEEDS)[name][..., 0].sum()))(params)
    slope = sum(np.vdot(gradient[key], direction[key]) for key in params)
    assert slope == pytest.approx((shifted(1e-3) - shifted(-1e-3)) / 2e-3, rel=5e-3)


def test_precision_and_implementation_reach_every_product():
    def lowered(**options):
        apply, params = jax_lstm.load_onnx_model(network(), **options)
        return jax.jit(apply).trace(params, FEEDS).lower(lowering_platforms=("cuda",)).as_text()

    products = [
        line for line in lowered(precision="highest", implementation="xla").splitlines() if "dot_general" in line
    ]
    assert len(products) >= 5 and all("HIGHEST" in line for line in products)
    b = Builder()
    apply, params = jax_lstm.load_onnx_model(b.model(b.lstm(b.input())), implementation="mosaic")
    assert "mosaic_gpu" in jax.jit(apply).trace(params, {"x": X}).lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def stacks(monkeypatch):
    """The number of layers in each stack that runs."""
    sizes, run_stack = [], recurrent.run_stack
    monkeypatch.setattr(recurrent, "run_stack", lambda *args: sizes.append(len(args[1])) or run_stack(*args))
    return sizes


def test_a_stack_runs_as_one_with_each_layers_states(stacks):
    b, options = Builder(), {"direction": "bidirectional", "lengths": "n", "outputs": 3}
    b.input("n", ["batch"], INT32)
    y, h, c = b.lstm(b.input(), c=b.random(2, BATCH, HIDDEN), **options)
    early = b.Tanh(h)
    state = b.Expand(b.random(2, 1, HIDDEN), b.Shape(c))
    top = b.lstm(b.merge(y), 2 * HIDDEN, h=state, **options)
    assert_runs(b.model(*top, early, c, b.Shape(b.merge(y))), {"x": X, "n": np.int32([6, 0, 3])})
    assert stacks == [2]


def test_an_output_between_two_layers_keeps_them_apart(stacks):
    b = Builder()
    y = b.merge(b.gru(b.input()))
    assert_runs(b.model(b.gru(y, HIDDEN), y), {"x": X})
    assert stacks == [1, 1]


def test_weights_may_be_inputs_or_computed():
    b = Builder()
    weights = b.input("w", None), b.Softmax(b.random(1, 4 * HIDDEN, HIDDEN)), None
    assert_runs(b.model(b.lstm(b.input(), weights=weights)), {"x": X, "w": random_array(1, 4 * HIDDEN, INPUT)})


def test_params_are_the_weights_and_nothing_that_training_would_break():
    b = Builder()
    weights = [b.constant(b.random(*shape)) for shape in [(1, 16, INPUT), (1, 16, HIDDEN), (1, BATCH, HIDDEN), (1,)]]
    weights.append(b.Constant(value=numpy_helper.from_array(b.random(HIDDEN))))
    y = b.lstm(b.input(), weights=(*weights[:2], None), h=weights[2], c=np.zeros((1, BATCH, HIDDEN), np.float32))
    y = b.Add(b.Mul(b.Pow(b.Add(y, weights[3]), np.float32([2])), np.float32(0.5)), weights[4])
    y = b.Resize(b.Mul(y, b.Constant(value=numpy_helper.from_array(np.float32([6])))), None, np.float32([1, 1, 1, 2]))
    model = b.model(b.Reshape(y, b.Cast(np.float32([TIME, -1]), to=INT64)))
    assert_runs(model, {"x": X})
    assert set(jax_lstm.load_onnx_model(model)[1]) == set(weights)


def test_params_hold_no_running_statistics_and_apply_takes_any_float_tensor():
    b = Builder()
    scale, shift, mean, variance = (b.constant(np.abs(b.random(BATCH)).astype(t)) for t in "fffe")
    literal, state, unused = map(b.constant, (np.float32(3), np.zeros((1, BATCH, HIDDEN), np.float32), b.random(2)))
    y = b.BatchNormalization(b.input(), scale, shift, mean, b.Cast(variance, to=FLOAT))
    model = b.model(y := b.Mul(b.lstm(y, h=state), b.Sqrt(literal)))
    apply, params = jax_lstm.load_onnx_model(model, precision="highest")
    others = {mean, variance, literal, state, unused}
    assert params.keys() == {tensor.name for tensor in model.graph.initializer} - others

    given = dict(params)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in others):
        given[tensor.name] = np.asarray(numpy_helper.to_array(tensor) + 0.5)
        tensor.CopyFrom(numpy_helper.from_array(given[tensor.name], tensor.name))
    assert relative_error(jax.jit(apply)(given, {"x": X})[y], run(model, x=X)[0]) < 1e-5
    gradient = jax.jit(jax.grad(lambda params: apply(params, {"x": X})[y].sum()))(given)
    assert [bool(gradient[name].any()) for name in (scale, shift, mean, variance)] == [True, True, False, False]


def test_the_keys_of_tensors_that_share_a_name():
    """Stored parameters depend on these: the weights are numbered first, running statistics among them."""
    b, yes, no = Builder(), Builder("yes"), Builder("no")
    ends = [yes.BatchNormalization("x", "a", "b", "c", "d"), no.Mul(no.MatMul(no.MatMul("x", "c"), "a"), "b")]
    arrays = {yes: {name: np.ones(BATCH, np.float32) for name in "abcd"}}
    arrays[no] = {"a": b.random(2, INPUT), "b": np.float32(2), "c": b.random(INPUT, 2)}
    for branch, named in arrays.items():
        branch.initializers += [numpy_helper.from_array(array, name) for name, array in named.items()]
    b.input()
    y = b.If(b.input("on", [], onnx.TensorProto.BOOL), then_branch=yes.graph(ends[0]), else_branch=no.graph(ends[1]))
    params = jax_lstm.load_onnx_model(b.model(y))[1]
    shapes = {name: x.shape for name, x in params.items()}
    assert shapes == {"c": (INPUT, 2), "a": (2, INPUT), "a#2": (BATCH,), "b": (BATCH,)}


def test_everything_that_we_lack_is_in_one_message():
    b = Builder()
    y = b.Mystery(b.Det(b.Det(b.input(), name="first")), domain="local")
    y = b.Resize(b.Relu(y, slope=2), None, np.float32([2]), mode="cubic")
    y = b.Dropout(b.gru(y, activations=["Gelu", "Tanh"]), None, True)
    b.Unused(y)
    with pytest.raises(ValueError, match=r"operators=\{") as error:
        jax_lstm.load_onnx_model(b.model(b.Cast(y, to=STRING), b.MaxPool(y, kernel_shape=[1], outputs=2)[1]))
    lines = str(error.value).splitlines()[1:-1]
    expected = [
        "Det: node 'first' and 1 more",
        "local.Mystery",
        "slope=2",
        "'cubic'",
        "Gelu",
        "training",
        "to=8",
        "MaxPool",
    ]
    assert len(lines) == len(expected) and all(part in line for part, line in zip(expected, lines, strict=True))


@pytest.mark.parametrize("opset", [6, 99])
def test_opsets_that_we_do_not_know(opset):
    b = Builder(opset=opset)
    with pytest.raises(ValueError, match=f"Add in opset {opset}"):
        jax_lstm.load_onnx_model(b.model(b.Add(b.input(), "x")))


def test_the_users_operators():
    f, b = Builder("f"), Builder()
    function = f.function("Twice", ["a"], f.Add("a", "a"))
    low, high = b.Parts(b.Twice(b.Tanh(b.input()), domain="local"), None, at=2, how="cut", outputs=2, domain="local")
    model = b.model(low, b.Mul(high, b.Tanh(np.float32([1, 2, 3]))), functions=[function])

    def parts(x, nothing, at, how):
        assert (nothing, how) == (None, "cut")
        return x[..., :at], x[..., at:]

    operators = {"local.Parts": parts, "local.Twice": lambda x: 3 * x, "Tanh": jnp.negative}
    apply, params = jax_lstm.load_onnx_model(model, operators=operators)
    outputs = list(apply(params, {"x": X}).values())
    assert relative_error(outputs, [-3 * X[..., :2], 3 * X[..., 2:] * [1, 2, 3]]) < 1e-6
    apply, params = jax_lstm.load_onnx_model(model, operators=operators | {"local.Parts": lambda x, _, **__: x})
    with pytest.raises(ValueError, match=r"Parts node.*each of its 2 output"):
        apply(params, {"x": X})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "inputs lacks 'h'"),
        (FEEDS | {"c": X}, "has the extra 'c'. The model takes 'x', 'h'"),
        (X, "inputs must be a dict with the keys 'x', 'h'"),
        (FEEDS | {"x": X[0]}, r"'x' must have the shape \[time, batch, 5\], got \[3, 5\]"),
        (FEEDS | {"h": X[:1]}, r"'h' must have the shape \[1, batch, 4\]"),
        (FEEDS | {"x": X.astype(np.int16)}, "'x' must be float32, got int16"),
        (FEEDS | {"x": X[:, :2]}, r"GRU node.*initial_h must have.*'x' \[6, 2, 5\], 'h' \[1, 3, 4\]"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    apply, params = jax_lstm.load_onnx_model(network())
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(apply, params, inputs)


def test_bad_params_are_named():
    apply, params = jax_lstm.load_onnx_model(network())
    with pytest.raises(ValueError, match="params lacks 'v_0_'"):
        apply({name: array for name, array in params.items() if name != "v_0_"}, FEEDS)
    with pytest.raises(ValueError, match="params has the extra 'typo'"):
        apply(params | {"typo": X}, FEEDS)
    with pytest.raises(ValueError, match=r"params\['v_0_'\] must have the shape \(5, 16\)"):
        apply(params | {"v_0_": params["v_0_"].T}, FEEDS)


def test_a_shape_that_follows_the_data():
    b = Builder()
    model = b.model(b.Slice(b.input(), [0], b.Add(b.input("n", [1], INT64), [1]), name="cut"))
    assert_runs(model, feeds := {"x": X, "n": np.array([2])}, static=["n"])
    apply, params = jax_lstm.load_onnx_model(model)
    with pytest.raises(ValueError, match=r"Slice node 'cut' must know.*Make 'n' static.*without jit"):
        jax.jit(apply)(params, feeds)
    b = Builder()
    apply, params = jax_lstm.load_onnx_model(b.model(y := b.NonZero(b.Relu(b.input()))))
    np.testing.assert_array_equal(apply(params, {"x": jnp.asarray(X)})[y], np.nonzero(X > 0))


BIG = 2**40
INTEGERS = {
    "product": lambda b, n: b.Div(b.Mul(n, n), 7),
    "large constant": lambda b, n: b.Mod(b.Add(n, BIG), 1_000_003),
    "comparison": lambda b, n: b.Or(b.Equal(n, 2**32 + 5), b.Greater(n, 2**63 - 1)),
    "bounds": lambda b, n: b.Min(b.Clip(n, -(2**63), 2**63 - 1), BIG),
    "from floats": lambda b, n: b.Cast(b.Mul(b.Cast(n, to=FLOAT), np.float32(2**20)), to=INT64),
    "through float64": lambda b, n: b.Cast(b.Max(b.Cast(b.Add(n, BIG), to=onnx.TensorProto.DOUBLE), 0.0), to=INT64),
    "sums": lambda b, n: b.Add(b.CumSum(b.Mul(n, 20_000), 0), b.ReduceProd(b.Mod(n, 99_991))),
    "table": lambda b, n: b.Gather([BIG, 1, -BIG], b.Mod(n, 3)),
    "ranks": lambda b, n: b.Add(b.TopK(b.Mul(n, BIG), [2], largest=0, outputs=2)[0], b.ArgMax(b.Mul(n, BIG))),
    "scatter": lambda b, n: b.ScatterElements(
        b.Mul(n, BIG), b.Mod(n, 2), b.GatherElements(n, [1, 0, 0]), reduction="add"
    ),
    "shapes": lambda b, n: b.Concat(
        b.Mul(b.Shape(n), BIG), b.Pad(b.Slice(n, [-1], [-(2**63)], [0], [-2]), [1, 0], BIG), axis=0
    ),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_int64_keeps_its_range(name):
    b, n = Builder(), np.array([5, 100_000, -99_999])
    model = b.model(y := INTEGERS[name](b, b.input("n", [3], INT64)))
    apply, params = jax_lstm.load_onnx_model(model)
    np.testing.assert_array_equal(jax.vmap(jax.jit(apply), (None, 0))(params, {"n": n[None]})[y][0], run(model, n=n)[0])
    np.testing.assert_array_equal(apply(params, {"n": n * 2**14})[y], run(model, n=n * 2**14)[0])
    jax.jit(apply).trace(params, {"n": n}).lower(lowering_platforms=("cuda",))


def test_float64_inside_a_model_has_a_gradient():
    b = Builder()
    wide = b.Cast(b.Mul(b.input(), b.random(INPUT)), to=onnx.TensorProto.DOUBLE)
    z = b.Div(b.Softmax(b.CumSum(b.Sigmoid(wide), 0)), b.Sqrt(b.ReduceMean(b.Pow(wide, 2.0), [0])))
    model = b.model(y := b.Cast(b.Mul(b.Pad(b.Relu(z), [1, 0, 0, 0, 0, 0]), 0.1), to=FLOAT))
    assert_runs(model, {"x": X})
    apply, params = jax_lstm.load_onnx_model(model)
    [gradient] = jax.grad(lambda params: jax.jit(apply)(params, {"x": X})[y].sum())(params).values()
    assert np.isfinite(gradient).all() and gradient.all()


def test_an_index_beyond_int32_does_not_wrap_around():
    b = Builder()
    apply, params = jax_lstm.load_onnx_model(b.model(y := b.Gather(X, b.Add(b.input("n", [], INT64), 2**32))))
    assert np.isnan(jax.jit(apply)(params, {"n": 1})[y]).all()
    with pytest.raises(ValueError, match=r"Gather node.*outside an axis of size 6"):
        apply(params, {"n": 1})


def test_a_shape_from_the_input_allocates_nothing_while_tracing():
    b = Builder()
    apply, params = jax_lstm.load_onnx_model(b.model(y := b.Exp(b.ConstantOfShape(b.Mul(b.Shape(b.input()), 10**4)))))
    assert jax.eval_shape(apply, params, {"x": X})[y].size == X.size * 10**12


@pytest.mark.parametrize("op", ["LSTM", "RNN"])
def test_a_threshold_on_which_runtimes_disagree_is_refused(op):
    b, names = Builder(), ["Sigmoid", "Tanh"] * (op == "LSTM") + ["ThresholdedRelu"]
    weights = [b.random(1, len(names) + (op == "LSTM"), size) for size in (INPUT, 1)]
    with pytest.raises(ValueError, match=f"{op} .*runtimes disagree.*Set activation_alpha"):
        jax_lstm.load_onnx_model(b.model(getattr(b, op)(b.input(), *weights, hidden_size=1, activations=names)))
