"""The benchmark's command line. Every flag is checked before anything is compiled."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

import jax

from benchmarking import shapes
from benchmarking.jax_peers import JAX_PEERS
from benchmarking.other_gpus import KNOWN, emulate
from benchmarking.report import LAX_SCAN, OUR_SCAN, OURS, TORCH_PEERS
from benchmarking.user_cells import CELLS

PASSES = ("forward", "train")
DEFAULT_PEERS = ["jax-lstm", "cudnn", "cudnn-fp16", "jax-rnn", "flax"]
CELL_PEERS = [OUR_SCAN, LAX_SCAN, OURS]


def _ranged[T: (int, float)](kind: type[T], holds: Callable[[T], bool], wanted: str) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not holds(value := kind(text)):
            raise argparse.ArgumentTypeError(f"must be {wanted}, got {text}")
        return value

    return number


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"must be a file that can be written, in a folder that exists; got {text}")
    return path


def _known_gpu(text: str) -> str:
    if text not in KNOWN:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(KNOWN)}; got {text}")
    if jax.default_backend() != "gpu":
        raise argparse.ArgumentTypeError("needs a GPU to run on, and JAX has found none")
    try:
        with emulate(text):
            return text
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse(argv: list[str] | None, description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    count = _ranged(int, lambda n: n >= 0, "0 or more")
    share = _ranged(float, lambda rate: 0 <= rate <= 1, "from 0 to 1")
    seconds = _ranged(float, lambda time: 0 <= time < math.inf, "0 or more")
    stacks = f"{shapes.SYNTAX} or a name; by default all of {', '.join(shapes.NAMED)}"
    add("shapes", nargs="*", help=f"{stacks}. Or {shapes.CELL_SYNTAX}, with one of {', '.join(CELLS)}")
    add("--random", type=count, default=0, metavar="N", help="the first N of a fixed sequence of random shapes")
    add("--random-large", type=count, default=0, metavar="N", help="the same, from hidden 128 and up to batch 4096")
    add("--passes", nargs="+", choices=PASSES, default=PASSES)
    add("--peers", nargs="+", choices=[*JAX_PEERS, OUR_SCAN, LAX_SCAN, *TORCH_PEERS["cuda"]])
    add("--precision", choices=["default", "highest"], default="default", help="highest turns TF32 off for all")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of jax-lstm's input and output")
    add("--lengths", action="store_true", help="also time jax-lstm, and its drop-in, with random sequence lengths")
    add("--resets", type=share, default=0, metavar="RATE", help="also time jax-lstm with resets on this share of steps")
    add("--mask", action="store_true", help="also time jax-lstm with a mask that pads each row on the left")
    add("--onnx-cell", action="store_true", help="also time jax-lstm with clip, hard sigmoids and an LSTM's peepholes")
    add("--as-gpu", type=_known_gpu, metavar="NAME", help="run another GPU's plan and source, such as the A100's")
    add("--seconds", type=seconds, default=0.2, help="the time to spend on each measurement (default: 0.2)")
    add("--processes", type=count, default=min(16, os.cpu_count() or 1), help="that compile (default: one a core)")
    add("--json", type=_writable, help="where to write the results, updated after each row")
    arguments = parser.parse_args(argv)
    try:
        chosen = [shapes.parse(text) for text in arguments.shapes]
    except ValueError as error:
        parser.error(str(error))
    chosen += shapes.random_shapes(arguments.random) + shapes.random_shapes(arguments.random_large, large=True)
    arguments.shapes = list(dict.fromkeys(chosen or map(shapes.parse, shapes.NAMED)))
    defaults = [peer for shape in arguments.shapes for peer in (CELL_PEERS if shape.user_cell else DEFAULT_PEERS)]
    arguments.passes = list(dict.fromkeys(arguments.passes))
    arguments.peers = list(dict.fromkeys(arguments.peers or defaults))
    return arguments
