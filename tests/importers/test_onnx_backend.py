"""Our operators on ONNX's own cases, and against onnxruntime where those are silent: old opsets and odd attributes."""

import functools
import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx_builder import Builder, assert_runs

import jax_lstm
from jax_lstm._onnx.operators.registry import OPERATORS
from jax_lstm._onnx.runtime.definitions import find_definition
from jax_lstm._onnx.runtime.frame import NotStatic
from reference import random_array

WRITTEN = {*OPERATORS, "If", "Loop", "Scan", "LSTM", "GRU", "Identity"}
DEFINED = {s.name for s in onnx.defs.get_all_schemas() if not s.domain and find_definition(s.name, 7)}
LISTED = sorted(WRITTEN | DEFINED - {"SequenceMap"})
# ONNX has no case of these with tensors for inputs and outputs, or none whose result is fixed.
WITHOUT_CASES = ("com.microsoft.", "ConstantFill", "Sequence", "SplitToSequence", "ConcatFromSequence", "Simplified")
WITHOUT_CASES += ("Affine$", "ParametricSoftplus", "ScaledTanh", "Bernoulli", "Multinomial", "Random")
# The names of the cases that are refused. Every other one must load.
REFUSED = (
    r"(cast|castlike|quantizelinear|dequantizelinear)_.*(float[468]|int[24]|e[45]m)",  # Narrow types.
    r"equal_string|identity_(sequence|opt)|if_(seq|opt)|loop\d+_seq",  # Inputs or outputs that are no numbers.
    r"batchnorm_.*training_mode|training_dropout",
    r"averagepool_.*dilations_(same|large_count_include_pad_is_1_ceil_mode_is_true)",  # Runtimes disagree.
    r"resize_.*(scales_linear_align_corners|cubic|crop|antialias|not_larger|not_smaller|half_pixel_symmetric)",
    r"maxpool_with_argmax|simple_rnn_batchwise|scan_sum$|scatter.*_mean",
)
# Each has dozens of cases, which must all load. One in eight is run.
SAMPLED = ("Attention", "LinearAttention", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


@functools.cache
def cases():
    package = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(package.__path__):
            if module.name.replace("_", "").startswith(tuple(name.lower() for name in LISTED)):
                importlib.import_module(f"{package.__name__}.{module.name}")
    return [case for case in package._NodeTestCases if "_expanded" not in case.name]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def traced(apply, params, inputs, static=()):
    """Runs under `jit`, with only those inputs static that an error asks for."""
    fixed = {name: inputs[name] for name in static}
    try:
        return jax.jit(lambda rest: apply(params, rest | fixed))({k: v for k, v in inputs.items() if k not in fixed})
    except NotStatic as error:
        return traced(apply, params, inputs, (*static, re.search(r"Make '(.*?)'", str(error))[1]))


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in LISTED if not re.match("|".join(WITHOUT_CASES), op)])
def test_onnxs_cases_pass_or_are_known_to_be_refused(op):
    passed = 0
    for index, case in enumerate(case for case in cases() if op == case.model.graph.node[-1].op_type):
        if re.match("|".join(REFUSED), case.name.removeprefix("test_").lower()):
            with pytest.raises(ValueError, match="operators="):
                jax_lstm.load_onnx_model(case.model)
            continue
        apply, params = jax_lstm.load_onnx_model(case.model, precision="highest")
        if op in SAMPLED and index % 8:
            continue
        for inputs, outputs in case.data_sets:
            inputs = {value.name: as_array(x) for value, x in zip(case.model.graph.input, inputs, strict=True)}
            with jax.enable_x64(any(x.dtype == np.float64 for x in [*inputs.values(), *map(as_array, outputs)])):
                results = [traced(apply, params, inputs)]
                results += [apply(params, inputs)] if op in OPERATORS and OPERATORS[op][0].on_host else []
            for value, expected in zip(case.model.graph.output, map(as_array, outputs), strict=True):
                # These cases are computed in float64, and have zeros where a float32 transform has its rounding.
                atol = 1e-7 * np.abs(expected).max() if op == "DFT" else case.atol
                rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol  # As ONNX's own runner has it.
                for actual in (np.asarray(result[value.name]) for result in results):
                    assert len(set(map(jax.dtypes.canonicalize_dtype, (actual.dtype, expected.dtype)))) == 1, case.name
                    pair = actual.astype(float), expected.astype(float)
                    np.testing.assert_allclose(*pair, rtol=rtol, atol=atol, strict=True, err_msg=case.name)
        passed += 1
    assert passed


def w(*shape):
    return random_array(*shape, seed=len(shape))


def resize(**attributes):
    return lambda b, x: b.Resize(x, None, np.float32([1, 1, 0.6, 2.5]), **attributes)


IMAGE, AUDIO, STEPS = (2, 4, 7, 9), (2, 1, 1003), (5, 3, 4)
RNN = {"hidden_size": 2, "direction": "bidirectional", "activations": ["Relu", "Tanh"], "clip": 0.8, "outputs": 2}
MICROSOFT = {"domain": "com.microsoft"}
# The opset, the input's shape and the nodes.
ODD = {
    "softmax over later axes": (11, IMAGE, lambda b, x: [b.Softmax(x), b.LogSoftmax(x, axis=-2), b.Hardmax(x, axis=2)]),
    "attributes of opset 9": (
        9,
        IMAGE,
        lambda b, x: [
            b.Clip(x, min=-0.2),
            b.Pad(x, pads=[0, 1, 0, 2, 0, 0, -1, 1], value=0.5),
            b.Slice(x, starts=[-3, 1], ends=[99, -1], axes=[3, 1]),
            b.Split(x, axis=2, split=[3, 4], outputs=2)[1],
            b.TopK(x, k=2, axis=1, outputs=2)[1],
            b.Squeeze(b.Unsqueeze(b.ReduceSum(x, axes=[1]), axes=[0, 5]), axes=[2]),
            b.Dropout(x, ratio=0.5),
            b.Upsample(x, np.float32([1, 1, 2, 1.5]), mode="linear"),
        ],
    ),
    "early resize": (10, IMAGE, lambda b, x: [b.Resize(x, np.float32([1, 1, 0.6, 2.5]))]),
    "resize": (
        13,
        IMAGE,
        lambda b, x: [
            resize()(b, x),
            resize(mode="linear")(b, x),
            resize(coordinate_transformation_mode="asymmetric", nearest_mode="floor")(b, x),
            b.Resize(x, None, None, [2, 4, 1, 4], mode="linear", coordinate_transformation_mode="pytorch_half_pixel"),
            b.Resize(x, None, np.float32([1, 1, 2, 3]), mode="linear", coordinate_transformation_mode="align_corners"),
        ],
    ),
    "filter banks": (
        18,
        AUDIO,
        lambda b, x: [
            b.Conv(x, w(3, 1, 251), strides=[10]),
            b.Conv(x, w(3, 1, 64), w(3), pads=[70, 5]),
            b.Conv(x, w(3, 1, 256), strides=[128], auto_pad="SAME_LOWER"),
            b.Conv(x, w(3, 1, 65), strides=[333]),
            b.Conv(x, w(3, 1, 65), dilations=[2]),
        ],
    ),
    "convolutions": (
        18,
        IMAGE,
        lambda b, x: [
            b.Conv(x, w(6, 2, 2, 3), w(6), group=2, dilations=[2, 1], strides=[1, 2], pads=[2, 0, 0, 1]),
            b.Conv(x, w(4, 1, 2, 4), group=4, strides=[2, 3], auto_pad="SAME_UPPER"),
            b.ConvTranspose(x, w(4, 3, 2, 3), w(6), group=2, strides=[3, 2], pads=[2, 0, 0, 3], output_padding=[2, 1]),
            b.ConvTranspose(x, w(4, 1, 3, 4), strides=[2, 3], dilations=[1, 2], auto_pad="SAME_LOWER"),
            b.ConvTranspose(x, w(4, 1, 3, 4), strides=[2, 2], output_shape=[14, 17]),
        ],
    ),
    "pools": (
        18,
        IMAGE,
        lambda b, x: [
            b.MaxPool(x, kernel_shape=[2, 4], strides=[2, 4]),
            b.MaxPool(x, kernel_shape=[2, 4], strides=[2, 4], ceil_mode=1),
            b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 1], pads=[1, 0, 1, 1], ceil_mode=1),
            b.AveragePool(x, kernel_shape=[3, 2], strides=[3, 2], pads=[1, 0, 0, 0], ceil_mode=1, count_include_pad=1),
            b.AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
        ],
    ),
    "reversals": (
        18,
        STEPS,
        lambda b, x: [
            b.Slice(x, [-1, -99], [-(2**63), -100], [0, 2], [-2, -1]),
            b.Slice(x, [-1], [2**63 - 1], [1], [-1]),
            b.ReverseSequence(x, [5, 2, 1]),
            b.CumSum(x, -2, exclusive=1, reverse=1),
            b.GatherElements(x, [[[2, -1]], [[0, 1]]], axis=1),
        ],
    ),
    "spectra": (
        17,
        (2, 100, 1),
        lambda b, x: [b.STFT(x, 7, w(16)), b.DFT(b.DFT(x, 128), inverse=1), b.STFT(b.Squeeze(x, [2]), 9, None, 20)],
    ),
    "fused": (
        18,
        IMAGE,
        lambda b, x: [
            b.FusedConv(x, w(2, 4, 2, 3), w(2), w(2, 2, 6, 7), activation="Relu", **MICROSOFT),
            b.FusedConv(x, w(2, 2, 2, 3), group=2, activation="Clip", activation_params=[-0.5, 1.0], **MICROSOFT),
            b.FusedConv(x, w(2, 4, 2, 3), activation="HardSigmoid", activation_params=[0.3, 0.4], **MICROSOFT),
            b.FusedGemm(
                b.Flatten(x, axis=3), w(2, 9), w(2), transB=1, activation="LeakyRelu", activation_alpha=0.2, **MICROSOFT
            ),
            b.FusedMatMul(x, w(4, 3, 7), transA=1, transB=1, alpha=0.5, **MICROSOFT),
        ],
    ),
    "onnxruntime's own": (
        9,
        STEPS,
        lambda b, x: [
            b.ScaledTanh(b.Affine(x, alpha=0.5, beta=0.1), alpha=2.0, beta=0.7),
            b.ParametricSoftplus(b.ThresholdedRelu(x, alpha=0.2), alpha=2.0, beta=0.7),
            *b.SkipSimplifiedLayerNormalization(x, w(*STEPS), w(4), w(4), epsilon=0.1, outputs=4, **MICROSOFT)[::3],
        ],
    ),
    "definitions in opsets that lack them": (
        11,
        IMAGE,
        lambda b, x: [
            b.Shrink(x, bias=0.1),
            b.MeanVarianceNormalization(x),
            b.SpaceToDepth(b.DepthToSpace(x, blocksize=2, mode="CRD"), blocksize=2),
        ],
    ),
    "windows": (
        18,
        IMAGE,
        lambda b, x: [
            b.LRN(x, size=3, alpha=0.5),
            b.LpPool(x, kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1], p=3),
            b.Col2Im(b.Reshape(x, [2, 12, 21]), [6, 8], [2, 3], strides=[2, 1], dilations=[2, 1], pads=[1, 0, 0, 1]),
            b.ConcatFromSequence(b.SequenceErase(b.SplitToSequence(x, axis=1), 1), axis=1),
        ],
    ),
    "grids": (
        20,
        IMAGE,
        lambda b, x: [
            b.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
            for grid in [
                b.Concat(2 * w(2, 3, 5, 2), np.resize(np.float32(np.arange(-9, 10) / 9), (2, 3, 5, 2)), axis=1)
            ]
            for mode, padding, corners in [
                ("linear", "border", 1),
                ("linear", "reflection", 0),
                ("nearest", "zeros", 0),
                ("nearest", "reflection", 1),
                ("cubic", "border", 0),
            ]
        ],
    ),
    "counts and uneven parts": (
        18,
        (9000,),
        lambda b, x: [b.Shape(b.NonZero(b.Relu(x))), b.SequenceAt(b.SplitToSequence(x, [10, 8990]), -1)],
    ),
    "rnn": (18, STEPS, lambda b, x: b.RNN(x, w(2, 2, 4), w(2, 2, 2), w(2, 4), np.int32([5, 2, 0]), w(2, 3, 2), **RNN)),
}


@pytest.mark.parametrize("name", ODD)
def test_against_onnxruntime(name):
    opset, shape, make = ODD[name]
    b = Builder(opset=opset)
    assert_runs(b.model(*make(b, b.input(shape=shape))), {"x": random_array(*shape)})


def test_instance_normalization_far_from_zero_and_after_an_outlier():
    x = random_array(2, 1, 50_000, dtype=np.float64) / 100 + [[[100]], [[0]]]
    x[1, 0, 0] = 1000
    b, x = Builder(), x.astype(np.float32).astype(np.float64)
    apply, params = jax_lstm.load_onnx_model(
        b.model(y := b.InstanceNormalization(b.input(shape=None), *np.float32([[1], [0]])))
    )
    expected = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(jax.jit(apply)(params, {"x": x})[y], expected, rtol=1e-4, atol=1e-3)


def test_the_docs_list_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    table = page[page.index("| Kind | Operators |") :].split("\n\n")[0]
    assert set(re.findall(r"`(.*?)`", table)) == {*LISTED, "com.microsoft.DynamicQuantizeLSTM"}
