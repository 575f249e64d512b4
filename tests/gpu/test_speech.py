"""pyannote's weights on real speech: our error against float64 beside cuDNN's."""

import contextlib

import jax
import numpy as np
import pytest
import torch
from calls import gradients, torch_gradients, torch_lstm

import jax_lstm
import quickstart
from benchmarking import other_gpus
from devices import card
from reference import random_array, relative_error

pytestmark = pytest.mark.gpu
WINDOWS = 21


@pytest.fixture(params=["own", "A100"])
def source(request):
    """This card's kernels, or another's."""
    if request.param != "own" and other_gpus.on_card(other_gpus.KNOWN[request.param], card()) in (None, card()):
        pytest.skip(f"this GPU cannot run the {request.param}'s source, or has the same")
    with contextlib.nullcontext() if request.param == "own" else other_gpus.emulate(request.param):
        yield


@pytest.mark.usefixtures("source")
@pytest.mark.parametrize("precision", [None, "highest"])
def test_errors_are_within_twice_those_of_cudnn(data, precision, monkeypatch):
    pytest.importorskip("soundfile")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", precision is None)
    path = data / "segmentation-3.0.onnx"
    weights = jax_lstm.load_onnx(path)
    x, y = quickstart.run_onnxruntime(path, quickstart.read_windows(data / "sample.wav", WINDOWS))
    dy, zeros = random_array(*y.shape), np.zeros((8, 1, 128), np.float32)
    exact, cudnn = torch_lstm(weights, torch.float64), torch_lstm(weights, torch.float32)

    def window(x, dy):
        (_, y), (dweights, dx, _) = gradients(weights, x, ((zeros, zeros), dy), precision=precision)
        return y, dx, dweights.layers[0].r[0]

    # cuDNN picks its products by the batch, so it gets all windows, and a cotangent for one.
    def batched(module, n):
        y, dx, dr = torch_gradients(module, x, dy * (np.arange(WINDOWS) == n)[:, None, None])
        return y[n : n + 1], dx[n : n + 1], dr

    ours = [jax.device_get(window(x[n : n + 1], dy[n : n + 1])) for n in range(WINDOWS)]
    theirs, expected = ([batched(module, n) for n in range(WINDOWS)] for module in (cudnn, exact))
    for index, name in enumerate(["output", "input's gradient", "recurrent weights' gradient"]):
        a, b, truth = ([each[index] for each in results] for results in (ours, theirs, expected))
        medians = [np.median(list(map(relative_error, each, truth))) for each in (a, b)]
        overall = [relative_error(np.stack(each), np.stack(truth)) for each in (a, b)]
        print(f"{name}: median {medians[0]:.1e}, cuDNN {medians[1]:.1e}; overall {overall[0]:.1e}, {overall[1]:.1e}")
        assert medians[0] < 2 * medians[1] and overall[0] < 10 * overall[1], name
