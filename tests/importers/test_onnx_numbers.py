"""Where the last bit, a type's range or an edge decides a whole model's result or its gradient."""

import jax
import numpy as np
import onnx
import pytest
import torch
from onnx_builder import INPUT, Builder, X, assert_runs, run

import jax_lstm
from reference import random_array, relative_error

FLOAT, DOUBLE, INT32, INT64 = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "INT32", "INT64"))
F = np.float32
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model_of(make, opset=18, **feeds):
    b = Builder(opset=opset)
    names = [b.input(name, x.shape, onnx.helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()]
    return b.model(*make(b, *names))


def assert_equal(make, opset=18, **feeds):
    """To the last bit, under `jit` and on values that are known while tracing."""
    model = model_of(make, opset, **feeds)
    apply, params = jax_lstm.load_onnx_model(model)
    for outputs in (jax.jit(apply)(params, feeds), jax.jit(lambda params: apply(params, feeds))(params)):
        for output, expected in zip(model.graph.output, run(model, **feeds), strict=True):
            assert outputs[output.name].shape == expected.shape
            np.testing.assert_array_equal(outputs[output.name], expected, err_msg=output.name)


def test_quotients_are_exact():
    def make(b, x, hop):
        rows = b.Expand(b.Unsqueeze(x, [1]), [1, 7])
        return [
            b.Ceil(b.Div(x, F(480))),
            b.Div(x, hop),
            b.Div(b.Div(x, F(3)), F(7)),
            b.Div(F(1e6), b.Sqrt(b.Mul(x, x))),
            b.Reciprocal(x),
            b.Cast(b.Ceil(b.Div(b.Cast(x, to=DOUBLE), 49.0 * 480)), to=INT64),
            b.Floor(b.Div(b.Cast(x, to=DOUBLE), 49.0)),
            b.ReduceMean(rows, [1]),
            b.GlobalAveragePool(b.Unsqueeze(rows, [0])),
            b.AveragePool(b.Unsqueeze(rows, [0]), kernel_shape=[7]),
            b.QuantizeLinear(x, F(2 * 480 * 7), np.uint8(0)),
            *b.DynamicQuantizeLinear(x, outputs=3),
        ]

    assert_equal(make, x=np.arange(1, 511, dtype=F) * 480, hop=np.array(480, F))


def test_so_is_the_arithmetic_before_a_jump():
    def make(b, x):
        return [
            b.Floor(b.Mul(b.Mul(x, F(0.1)), F(30))),
            b.Cast(b.Sub(b.Add(b.Mul(x, F(0.25)), F(2**23)), F(2**23)), to=INT32),
            b.Greater(b.Sub(b.Mul(x, F(0.1)), b.Div(x, F(10))), F(0)),
        ]

    assert_equal(make, x=np.arange(2000, dtype=F))


def test_float64_keeps_its_digits():
    def make(b, t):
        stamps = b.Add(b.Cast(t, to=DOUBLE), 1.7e9)
        weighted = b.MatMul(b.Unsqueeze(stamps, [1]), np.array([[1, 1 + 1e-9]]))  # These two are in `params`.
        elapsed = b.Sub(weighted, np.array([1.7e9 - 1, 1.7e9 + 0.25]))
        return [b.Cast(y, to=FLOAT) for y in (elapsed, b.Sin(stamps), b.Mod(stamps, 7.0, fmod=1))]

    feeds = {"t": np.arange(8, dtype=F)}
    assert_runs(model := model_of(make, **feeds), feeds, bar=1e-6)
    apply, params = jax_lstm.load_onnx_model(model)
    assert len(params) == 2
    slopes = jax.grad(lambda t: jax.jit(apply)(params, {"t": t})[model.graph.output[1].name].sum())(feeds["t"])
    np.testing.assert_allclose(slopes, np.cos(np.arange(8) + 1.7e9), rtol=1e-6)


@pytest.mark.slow
def test_a_float64_layer_and_loop_have_the_gradient_that_they_have_in_64_bit_mode():
    b, body = Builder(), Builder("body")
    body.input("i", [], INT64), body.input("go", [], onnx.TensorProto.BOOL), body.input("h", None, DOUBLE)
    h = body.Mul(body.Pow(body.Abs("h"), 0.9), b.constant(np.full(4, 1.5)))
    graph = body.graph(body.Less(body.ReduceMax(h, keepdims=0), 9.0), h)
    y = b.lstm(b.Cast(b.input(), to=DOUBLE), weights=[b.random(1, 16, n).astype(float) for n in (INPUT, 4)])
    model = b.model(name := b.Cast(b.Softmax(b.Loop(None, True, y, body=graph)), to=FLOAT))
    apply, params = jax_lstm.load_onnx_model(model)

    def gradient():
        return jax.jit(jax.grad(lambda params: apply(params, {"x": X})[name][..., 0].sum()))(params)

    actual = gradient()
    with jax.enable_x64():
        assert relative_error(actual, gradient()) < 1e-6


def test_integer_powers():
    def make(b, x, e):
        narrow = b.Cast(x, to=INT32)
        return [b.Pow(x, e), b.Pow(narrow, e), b.Pow(x, [-1]), b.Pow(narrow, 2), b.Pow(x, 4), b.Pow(x, F(0.5))]

    x, e = np.array(
        [[0, 1, -1, -1, 2, 3, -3, 2, 0, 7, 50_000, 2**24 + 1], [-1, -5, -5, -4, -1, 19, 21, 64, 64, 0, 3, 1]]
    )
    assert_equal(make, x=x, e=e)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_reductions(dtype):
    x = np.array([[2**30 + 1, 2**30 + 3, 2**30 + 7], [-7, 1, 1], [2**24 + 1] * 3], dtype)
    names = ("Mean", "Sum", "L1", "L2", "SumSquare", "LogSumExp", "Max")
    assert_equal(lambda b, x: [getattr(b, f"Reduce{name}")(x, [1]) for name in names], x=x)


def test_casts_out_of_range():
    """The expected values are onnxruntime's on x86."""
    x, low = F([np.nan, np.inf, -3e9, 3e9, 300.7, -200.5, -1.5, 70000]), -(2**31)
    expected = {
        np.uint8: [0, 0, 0, 0, 44, 56, 255, 112],
        np.int16: [0, 0, 0, 0, 300, -200, -1, 4464],
        np.int32: [low, low, low, low, 300, -200, -1, 70000],
        np.uint32: [2**31, 0, 2**31, 3 * 10**9, 300, 2**32 - 200, 2**32 - 1, 70000],
        np.int64: [-(2**63), -(2**63), -3 * 10**9, 3 * 10**9, 300, -200, -1, 70000],
    }
    types = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in expected]
    apply, params = jax_lstm.load_onnx_model(model_of(lambda b, x: [b.Cast(x, to=to) for to in types], x=x))
    for function in (apply, jax.jit(apply)):
        assert [y.tolist() for y in function(params, {"x": x}).values()] == list(expected.values())


def test_edges():
    x = F([-0.0, 0, np.inf, -0.0, -np.inf, 0])
    assert_equal(lambda b, x: [b.Clip(x), b.Clip(x, min=0.0), b.Clip(x, max=0.0)], opset=10, x=x)

    def make(b, x, image):
        return [
            b.Clip(x, F(0)),
            *b.TopK(x, [4], outputs=2),
            *b.TopK(x, [4], largest=0, outputs=2),
            b.GatherND(x, np.zeros((2, 0), int)),
            b.GatherND(image, np.zeros((1, 3, 0), int), batch_dims=1),
            b.Resize(image, None, F([1, 1, 1.3, 1.2]), mode="linear"),
            b.Resize(image, None, F([1, 1, 1.5, 1.2])),
        ]

    assert_equal(make, x=x, image=random_array(1, 1, 2, 4))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["AveragePool", "Conv"])
def test_same_padding_with_a_long_stride_is_onnxruntimes_or_refused(op, auto_pad):
    b, refused = Builder(opset=19), []
    weights = [np.ones((1, 1, 2), F)] * (op == "Conv")
    model = b.model(
        y := getattr(b, op)(b.input(shape=None), *weights, kernel_shape=[2], strides=[7], auto_pad=auto_pad)
    )
    apply, params = jax_lstm.load_onnx_model(model)
    for size in range(9, 15):
        x = np.arange(size, dtype=F)[None, None]
        expected = run(model, x=x)[0]
        if expected.ravel()[0] > 1:  # Its first window does not begin at the first element.
            with pytest.raises(ValueError, match=f"{op} node.*runtimes disagree.*its pads instead"):
                apply(params, {"x": x})
            refused.append(size)
        else:
            np.testing.assert_array_equal(jax.jit(apply)(params, {"x": x})[y], expected)
    assert 0 < len(refused) < 6


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_same_padding_with_dilations_is_refused(op):
    b = Builder(opset=19)
    with pytest.raises(ValueError, match=f"{op} with dilations and auto_pad='SAME_UPPER'"):
        jax_lstm.load_onnx_model(
            b.model(getattr(b, op)(b.input(), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"))
        )


NORMS = {
    "ReduceL2": (2, lambda b, x: b.ReduceL2(x, [1])),
    "ReduceL1": (1, lambda b, x: b.ReduceL1(x, [1])),
    "Sqrt": (2, lambda b, x: b.Sqrt(b.ReduceSum(b.Mul(x, x), [1]))),
    "Pow": (3, lambda b, x: b.Pow(b.ReduceSum(b.Pow(b.Abs(x), F(3)), [1]), F(1 / 3))),
    "GlobalLpPool": (2, lambda b, x: b.Squeeze(b.GlobalLpPool(b.Unsqueeze(x, [1])), [1])),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_norm_of_a_zero_vector_has_pytorchs_gradient(name):
    (p, norm), x, target = NORMS[name], F([[0, 0, 0], [3, 0, -4]]), F([[0, 0, 0], [1, 2, 3]])

    def make(b, x):
        return [y := norm(b, x), b.Div(x, b.Clip(y, F(1e-30)))]

    def loss(x):
        length, unit = apply(params, {"x": x}).values()
        return length.sum() + (unit * target).sum()

    apply, params = jax_lstm.load_onnx_model(model_of(make, x=x))
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    unit = torch.nn.functional.normalize(leaf, p, eps=1e-30)
    (torch.linalg.vector_norm(leaf, p, 1).sum() + (unit * torch.tensor(target)).sum()).backward()
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(x), leaf.grad, atol=1e-6)


@pytest.mark.parametrize("length", [16, 20])
def test_the_phases_of_bins_that_are_zero_in_exact_arithmetic(length):
    """As in Kokoro's vocoder, whose signal is constant in a pause, and else nearly so within a frame."""

    def make(b, x):
        spectrum = b.STFT(x, 5, np.hanning(length + 1)[:-1].astype(F))
        real, imaginary = (b.Gather(spectrum, part, axis=3) for part in (0, 1))
        return [b.Atan(b.Div(imaginary, real)), b.Greater(imaginary, F(0)), spectrum]

    x = F(-0.03 + 0.01 * np.sin(np.arange(600) / 30) * (np.arange(600) > 100))[None, :, None]
    model = model_of(make, x=x)
    apply, params = jax_lstm.load_onnx_model(model)
    phases, is_above, spectrum = jax.jit(lambda x: list(apply(params, {"x": x}).values()))(x)
    expected = run(model, x=x)
    assert np.isfinite(expected[0]).all() and np.isfinite(phases).all()
    assert relative_error(spectrum, expected[2]) < 3e-7
    # The first and last bins are real, and the sign of their error chooses between the phases pi and -pi.
    assert (is_above == expected[1])[..., [0, -1]].mean() > 0.9


def test_late_gradients_ignore_the_users_strict_promotion(strict_cpu):
    def make(b, x):
        scaled = b.Mul(b.Div(x, b.random(INPUT)), b.random(INPUT))
        wide = b.Mul(b.Cast(b.Sub(scaled, b.Floor(scaled)), to=DOUBLE), np.arange(5.0))
        return [b.Cast(wide, to=FLOAT)]

    apply, params = jax_lstm.load_onnx_model(model_of(make, x=X))
    divisor, factor, wide = (np.asarray(x) for x in params.values())
    slopes = jax.grad(lambda x: sum(jax.jit(apply)(params, {"x": x}).values()).sum())(X)
    np.testing.assert_allclose(slopes, np.broadcast_to(factor / divisor * wide, X.shape), rtol=1e-6)
