"""Files as PyTorch's exporters and onnxruntime's tools write them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_builder import HIDDEN, INPUT, X, assert_runs, output_of

import jax_lstm
from reference import relative_error

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = [6, 4, 1]
PACKED = ("packed", "unsorted")


class Model(torch.nn.Module):
    """Time-major in and out, whatever its layers take."""

    def __init__(self, kind, bidirectional=True):
        super().__init__()
        torch.manual_seed(0)
        self.kind, d = kind, 1 + bidirectional
        options = {"bidirectional": bidirectional, "batch_first": kind == "two modules", "bias": kind != "no bias"}
        self.first = torch.nn.LSTM(INPUT, HIDDEN, 2, dropout=0.3, **options)
        self.second = torch.nn.LSTM(d * HIDDEN, HIDDEN, **options)
        self.h, self.c = (torch.nn.Parameter(torch.randn(2 * d, 1, HIDDEN)) for _ in range(2))
        self.eval()

    def forward(self, x, lengths=None):
        if self.kind == "two modules":
            return self.second(self.first(x.transpose(0, 1))[0])[0].transpose(0, 1)
        if self.kind == "learned state":
            return self.first(x, (self.h.expand(-1, x.shape[1], -1).contiguous(), self.c.repeat(1, x.shape[1], 1)))[0]
        if self.kind == "packed":
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
            return torch.nn.utils.rnn.pad_packed_sequence(self.first(packed)[0])[0]
        if self.kind == "unsorted":
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            state = self.h.repeat(1, x.shape[1], 1), self.c.repeat(1, x.shape[1], 1)
            return torch.nn.utils.rnn.pad_packed_sequence(self.first(packed, state)[0])[0]
        return self.first(x)[0]


def export(model, path, dynamo, dynamic, **options):
    arguments = (torch.tensor(X), torch.tensor(LENGTHS))[: 1 + (model.kind in PACKED)]
    if dynamo:
        pytest.importorskip("onnxscript")
        options["dynamic_shapes"] = ({1: "batch"},) if dynamic else None
    elif dynamic:
        options["dynamic_axes"] = {"x": {0: "time", 1: "batch"}}
    torch.onnx.export(model, arguments, path, dynamo=dynamo, input_names=["x"], verbose=False, **options)
    return model(*arguments).detach().numpy()


def check(path, model, expected, bar=1e-5):
    [stack] = jax_lstm.list_onnx(path)
    assert stack.runtime_inputs == (("seq_lengths",) if model.kind in PACKED else ())
    y = output_of(jax_lstm.load_onnx(path), seq_lengths=LENGTHS if stack.runtime_inputs else None)
    assert relative_error(y, expected) < bar


def optimized(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return options.optimized_model_filepath


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "no bias", "two modules", "learned state", *PACKED])
@pytest.mark.parametrize(
    ("bidirectional", "dynamic", "options"),
    [
        (True, True, {}),
        (False, False, {"opset_version": 9}),
        (False, True, {"do_constant_folding": False, "keep_initializers_as_inputs": True}),
    ],
)
def test_the_torchscript_exporter(tmp_path, kind, bidirectional, dynamic, options):
    model, path = Model(kind, bidirectional), tmp_path / "model.onnx"
    expected = export(model, path, False, dynamic, **options)
    check(path, model, expected)
    if (kind, options.get("opset_version")) != ("unsorted", 9):  # onnxruntime sorts no integers in that opset.
        check(optimized(path), model, expected)


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_zero_state_of_an_early_opset_is_no_input(tmp_path, opset, dynamic):
    model, path = Model("plain"), tmp_path / "model.onnx"
    expected = export(model, path, False, dynamic, opset_version=opset)
    with warnings.catch_warnings(action="error", category=UserWarning):
        check(path, model, expected)


@pytest.mark.slow
def test_a_projection_that_the_exporter_drops_is_refused():
    pytest.importorskip("onnxscript")
    model = torch.onnx.export(torch.nn.LSTM(INPUT, 8, proj_size=4).eval(), (torch.tensor(X),), verbose=False)
    for read in (jax_lstm.load_onnx, jax_lstm.load_onnx_model):
        with pytest.raises(ValueError, match=r"initial_c has the shape.*proj_size.*from_torch"):
            read(model.model_proto)


def test_a_whole_model_sorts_its_packed_batch(tmp_path):
    export(Model("unsorted"), path := tmp_path / "model.onnx", False, True)
    lengths = onnx.load(path).graph.input[1].name
    assert_runs(path, {"x": X, lengths: np.array([2, 6, 4])})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dynamic", "optimize"), [("two modules", True, True), ("learned state", True, False)])
def test_the_dynamo_exporter(tmp_path, kind, dynamic, optimize):
    model, path = Model(kind), tmp_path / "model.onnx"
    expected = export(model, path, True, dynamic, optimize=optimize)
    check(path, model, expected)
    check(optimized(path), model, expected)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_onnxruntimes_quantizer(tmp_path, per_channel, weight_type):
    quantization = pytest.importorskip("onnxruntime.quantization")
    model, path, quantized = Model("learned state"), tmp_path / "model.onnx", tmp_path / "quantized.onnx"
    expected = export(model, path, False, True)
    quantization.quantize_dynamic(
        path, quantized, per_channel=per_channel, weight_type=quantization.QuantType[weight_type]
    )
    with pytest.warns(UserWarning, match="DynamicQuantizeLSTM"):
        check(quantized, model, expected, 1e-2)
    difference = np.abs(jax_lstm.load_onnx(quantized).layers[1].w - jax_lstm.load_onnx(path).layers[1].w)
    assert 0 < difference.max() < 1 / 250  # Half a step, of weights within +-0.5.
