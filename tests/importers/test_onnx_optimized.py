"""Files as onnxruntime's optimizer and quantizer write them."""

import jax
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_runs, run
from onnxruntime import quantization

import jax_lstm
from reference import random_array

F, LEVELS = np.float32, onnxruntime.GraphOptimizationLevel


def optimized(model, folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(folder / "optimized.onnx")
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def operators(model):
    return {node.op_type for node in model.graph.node}


def test_heads_that_the_optimizer_fuses(tmp_path):
    b = Builder(opset=14)
    y = b.Reshape(b.gru(b.input(shape=X.shape)), [TIME, BATCH, HIDDEN])

    def dense():
        return b.MatMul(y, b.random(HIDDEN, HIDDEN))

    def gelu(z):
        return b.Mul(b.Mul(z, b.Add(b.Erf(b.Div(z, F(2**0.5))), F(1))), F(0.5))

    def fast_gelu(z):
        inner = b.Mul(b.Add(z, b.Mul(b.Pow(z, F(3)), F(0.044715))), F((2 / np.pi) ** 0.5))
        return b.Mul(b.Mul(z, F(0.5)), b.Add(b.Tanh(inner), F(1)))

    def rms_norm(z):
        return b.Mul(b.Div(z, b.Sqrt(b.Add(b.ReduceMean(b.Pow(z, F(2)), axes=[-1]), F(1e-5)))), b.random(HIDDEN))

    def layer_norm(z):
        return b.Add(rms_norm(b.Sub(z, b.ReduceMean(z, axes=[-1]))), b.random(HIDDEN))

    def gemm():
        return b.Gemm(b.Flatten(y, axis=2), b.random(HIDDEN, 3), b.random(3))

    heads = [
        b.Mul(z := dense(), b.Sigmoid(z)),
        gelu(dense()),
        gelu(b.Add(b.Neg(y), b.random(HIDDEN))),
        fast_gelu(dense()),
        rms_norm(dense()),
        layer_norm(dense()),
        layer_norm(b.Add(dense(), y)),
        b.MatMul(b.Transpose(y, perm=[1, 0, 2]), b.Transpose(dense(), perm=[1, 2, 0])),
        *(getattr(b, name)(gemm()) for name in ("Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu")),
        b.Selu(gemm(), alpha=1.2, gamma=0.7),
    ]
    model = optimized(b.model(*map(b.Neg, heads)), tmp_path)
    fused = {"QuickGelu", "Gelu", "BiasGelu", "FastGelu", "FusedGemm", "FusedMatMul"}
    assert operators(model) >= fused | {f"{kind}LayerNormalization" for kind in ("", "Simplified", "Skip")}
    assert_runs(model, {"x": X})


def network():
    b = Builder(opset=17)
    y = b.LeakyRelu(b.Conv(b.input(shape=(2, 3, 8, 8)), b.random(4, 3, 3, 3), b.random(4), pads=[1] * 4))
    y = b.Concat(b.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), b.MaxPool(y, kernel_shape=[5, 5]), axis=1)
    y = b.Add(b.Mul(y, b.Sigmoid(b.GlobalAveragePool(y))), y)
    y = b.Add(b.MatMul(b.Reshape(y, [2, 8, 16]), b.random(16, INPUT)), b.random(INPUT))
    y = b.Gemm(b.Flatten(b.gru(y)), b.random(6, 8 * HIDDEN), b.random(6), transB=1)
    model = b.model(b.Softmax(y))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2, 6]))
    return model


IMAGES = random_array(2, 3, 8, 8)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": IMAGES}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    ("level", "per_channel"), [(LEVELS.ORT_ENABLE_EXTENDED, False), (LEVELS.ORT_ENABLE_ALL, True)], ids=str
)
@pytest.mark.slow
def test_a_statically_quantized_model(tmp_path, level, per_channel):
    # Without reduce_range, onnxruntime's products overflow on some processors.
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static(network(), tmp_path / "int8.onnx", Calibration(), **options)
    model = optimized(onnx.load(tmp_path / "int8.onnx"), tmp_path, level)
    kinds = ("Conv", "Add", "Mul", "Sigmoid", "Concat", "AveragePool", "GlobalAveragePool", "Softmax")
    assert operators(model) >= {"QGemm", *(f"QLinear{kind}" for kind in kinds)}
    apply, params = jax_lstm.load_onnx_model(model, precision="highest")
    [y] = jax.jit(apply)(params, {"x": IMAGES}).values()
    np.testing.assert_allclose(y, run(model, x=IMAGES)[0], atol=1.01 / 255)  # One step of the output.


def test_a_dynamically_quantized_model(tmp_path):
    b = Builder(opset=17)
    y = b.merge(b.gru(b.input()))
    shared = b.Tanh(y)
    heads = [b.Add(b.MatMul(z, b.random(HIDDEN, 3)), b.random(3)) for z in (y, shared, shared)]
    model = b.model(*heads)
    for output in model.graph.output:
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx", reduce_range=True)
    model = optimized(onnx.load(tmp_path / "int8.onnx"), tmp_path)
    assert operators(model) >= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    assert_runs(model, {"x": X})


def test_weights_of_four_bits(tmp_path):
    b, rng = Builder(opset=21), np.random.default_rng(0)
    y = b.merge(b.gru(b.input(shape=X.shape)))
    y = b.MatMul(y, b.random(HIDDEN, 40))

    def head(dtype, has_zero_points):
        packed, zeros = (rng.integers(0, 8, (rows, 5)).astype(dtype) for rows in (40, 3))
        return b.MatMul(
            y, b.DequantizeLinear(packed, b.random(3, 5), *[zeros] * has_zero_points, axis=0, block_size=16)
        )

    model = optimized(b.model(head(ml_dtypes.int4, False), head(ml_dtypes.uint4, True)), tmp_path)
    nodes = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    assert len(nodes) == 2
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        attribute.i *= attribute.name != "accuracy_level"  # Or onnxruntime rounds the activations to 8 bits.
    assert_runs(model, {"x": X})


def test_weights_laid_out_for_one_processor_are_refused():
    b = Builder()
    model = b.model(b.Conv(b.input(), b.random(8, 8, 1, 1), domain="com.microsoft.nchwc"))
    with pytest.raises(ValueError, match=r"for one processor.*ORT_ENABLE_EXTENDED"):
        jax_lstm.load_onnx_model(model)
