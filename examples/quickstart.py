"""From an ONNX file to a Flax module to a jitted output, checked against onnxruntime and timed.

With no arguments it writes a model with the shape of pyannote's LSTM, so it needs no download.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from jaxtyping import Float32
from onnx import helper, numpy_helper

import jax_lstm

LAYERS, FEATURES, HIDDEN, STEPS = 4, 60, 128, 589
WINDOW, HOP = 160_000, 16_000  # samples at 16 kHz: pyannote reads 10 s at a time

type Sequences = Float32[np.ndarray, "batch time features"]


def write_model(path: Path) -> None:
    """Writes four bidirectional layers with random weights, joined as PyTorch's exporter joins them."""
    rng = np.random.default_rng(0)
    constants = {"shape": np.array([0, 0, -1])}
    nodes = []
    for n in range(LAYERS):
        width = 2 * HIDDEN if n else FEATURES
        for name, shape in {"W": (4 * HIDDEN, width), "R": (4 * HIDDEN, HIDDEN), "B": (8 * HIDDEN,)}.items():
            constants[f"{name}{n}"] = (rng.uniform(-1, 1, (2, *shape)) / np.sqrt(HIDDEN)).astype(np.float32)
        inputs = [f"x{n}", f"W{n}", f"R{n}", f"B{n}"]
        nodes += [
            helper.make_node("LSTM", inputs, [f"y{n}"], f"lstm{n}", hidden_size=HIDDEN, direction="bidirectional"),
            helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"t{n}", "shape"], [f"x{n + 1}"]),
        ]
    graph = helper.make_graph(
        nodes,
        "pyannote_shaped",
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["time", "batch", FEATURES])],
        [helper.make_tensor_value_info(f"x{LAYERS}", onnx.TensorProto.FLOAT, ["time", "batch", 2 * HIDDEN])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def read_windows(recording: Path, count: int) -> Float32[np.ndarray, "batch 1 samples"]:
    """The recording's first `count` windows, one second apart, or as many as it has."""
    from _audio import read_audio  # only a recording needs the audio libraries

    audio = read_audio(recording)
    audio = np.pad(audio, (0, max(0, WINDOW - len(audio))))
    return np.lib.stride_tricks.sliding_window_view(audio, WINDOW)[::HOP][:count, None].copy()


def run_onnxruntime(path: Path, model_input: np.ndarray) -> tuple[Sequences, Sequences]:
    """Runs the whole model, and returns what went into its first LSTM node and what came out of its last."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type == "LSTM"]
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.input]
    if not nodes or [len(shape) for shape in shapes] != [3] or shapes[0][1].dim_value > 1:
        raise ValueError(f"{path} is not like pyannote's segmentation model, which takes [batch, 1, samples] alone.")
    names = [nodes[0].input[0], nodes[-1].output[0]]
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    options = onnxruntime.SessionOptions()
    # At higher levels, onnxruntime crashes on the float16 conversion of pyannote's model.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    x, y = session.run(names, {model.graph.input[0].name: model_input})
    # ONNX has [time, batch, features] and [time, directions, batch, hidden].
    return x.swapaxes(0, 1), np.concatenate(np.unstack(y, axis=1), axis=-1).swapaxes(0, 1)


def compare(path: Path, model_input: np.ndarray, precision: str | None) -> None:
    model = jax_lstm.linen.LSTM.from_onnx(path, precision=precision)
    x, expected = run_onnxruntime(path, model_input)
    x = jax.device_put(x)

    start = time.perf_counter()
    variables = model.init(jax.random.key(0), x)
    apply = jax.jit(model.apply)
    y = apply(variables, x).block_until_ready()
    first_call = time.perf_counter() - start

    call = statistics.median(timeit.repeat(lambda: apply(variables, x).block_until_ready(), number=1, repeat=5))
    errors = np.linalg.norm(np.asarray(y) - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    print(f"Model:   {path.name}, {x.shape} -> {y.shape}")
    print(f"Device:  {y.device.device_kind}")
    print(f"Path:    {jax_lstm.explain(model.to_weights(variables), x, precision=precision)}")
    print(f"Error:   {np.median(errors):.1e} against onnxruntime (relative L2, median row; worst {errors.max():.1e})")
    print(f"Time:    {call * 1e3:.2f} ms a call, after {first_call:.1f} s for init, compilation and the first call")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="pyannote's segmentation-3.0.onnx")
    parser.add_argument("recording", nargs="?", type=Path, help="speech, from which the model makes the LSTM's input")
    parser.add_argument("--batch", type=int, default=32, help="the number of sequences, at most (default: 32)")
    parser.add_argument("--precision", choices=["highest"], help="float32-grade products instead of TF32-grade")
    args = parser.parse_args(argv)
    if args.model and not args.recording:
        parser.error("give a recording too: on noise, pyannote's weights are chaotic and no two programs agree")
    if args.batch < 1:
        parser.error(f"--batch must be at least 1, got {args.batch}")

    try:
        if args.model:
            compare(args.model, read_windows(args.recording, args.batch), args.precision)
        else:
            with tempfile.TemporaryDirectory() as folder:
                write_model(path := Path(folder, "pyannote-shaped.onnx"))
                noise = np.random.default_rng(1).standard_normal((STEPS, args.batch, FEATURES), np.float32)
                compare(path, noise, args.precision)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
