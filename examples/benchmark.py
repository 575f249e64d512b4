"""Times jax-lstm beside cuDNN, jax.experimental.rnn and Flax's LSTM.

Each time is that of a whole call on random data, from input on the device to output on the device. "train" adds
the gradients of the input and of all weights. A result is timed only if it agrees with cuDNN's in full float32.
cuDNN runs through torch.nn.LSTM, at the better of eager calls and CUDA-graph replay.

    python examples/benchmark.py --json results.json
    python examples/benchmark.py pyannote-b32 2bi,40,256,500,16 --peers jax-lstm cudnn
    python examples/benchmark_report.py results.json --plot results.png
"""

import argparse
import dataclasses
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# PyTorch needs its share of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import torch

import benchmark_shapes
from benchmark_peers import JAX_PEERS, TORCH_PEERS
from benchmark_report import OURS, table_header, table_row
from benchmark_timing import Case, Settings

PASSES = ("forward", "train")
DEFAULT_PEERS = ["jax-lstm", "cudnn", "cudnn-fp16", "jax-rnn", "flax"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    names = ", ".join(benchmark_shapes.NAMED)
    add("shapes", nargs="*", help=f"LAYERS[bi],INPUT,HIDDEN,STEPS,BATCH or a name; by default all of {names}")
    add("--random", type=int, default=0, metavar="N", help="the first N of a fixed sequence of random shapes")
    add("--passes", nargs="+", choices=PASSES, default=PASSES)
    add("--peers", nargs="+", choices=[*JAX_PEERS, *TORCH_PEERS], default=DEFAULT_PEERS)
    add("--precision", choices=["default", "highest"], default="default", help="highest turns TF32 off for all")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of jax-lstm's input and output")
    add("--lengths", action="store_true", help="also time jax-lstm with random sequence lengths")
    add("--resets", type=float, default=0, metavar="RATE", help="also time jax-lstm with resets on this share of steps")
    add("--seconds", type=float, default=0.2, help="the time to spend on each measurement (default: 0.2)")
    add("--json", type=Path, help="where to write the results, updated after each row")
    arguments = parser.parse_args(argv)
    try:
        shapes = [*map(benchmark_shapes.parse, arguments.shapes), *benchmark_shapes.random_shapes(arguments.random)]
    except ValueError as error:
        parser.error(str(error))
    arguments.shapes = shapes or list(benchmark_shapes.NAMED.values())
    arguments.peers = list(dict.fromkeys(arguments.peers))
    return arguments


def measure(case: Case) -> dict[str, Any]:
    shape, settings = case.shape, case.settings
    highest = settings.precision == "highest"
    floor = shape.floor_seconds(train=case.train, highest=highest, itemsize=jnp.dtype(settings.dtype).itemsize)
    return {
        "shape": dataclasses.asdict(shape),
        "pass": PASSES[case.train],
        "path": case.path(),
        "floor_ms": 1e3 * floor,
        "target": shape.targets[case.train] if shape.targets and not highest else None,
        "results": case.run(),
    }


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if jax-lstm failed on any shape. A peer's failure is only reported."""
    arguments = parse_arguments(argv)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "versions": {"jax": jax.__version__, "torch": torch.__version__, "cudnn": torch.backends.cudnn.version()},
        "settings": dataclasses.asdict(settings),
        "rows": [],
    }

    # All compilation ends before any timing begins, since it would disturb it.
    start, cases = time.perf_counter(), []
    with ThreadPoolExecutor(os.cpu_count()) as compiler:
        for shape in arguments.shapes:
            print(f"Compiling {shape.name} for {report['device']}", file=sys.stderr)
            cases += [Case(shape, name == "train", settings, compiler) for name in arguments.passes]
    print(f"Compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    print(table_header(cases[0].names))
    failed = False
    for case in cases:
        row = measure(case)
        report["rows"].append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))
        print(table_row(row), flush=True)
        for peer, result in row["results"].items():
            if "failure" in result:
                print(f"{peer} failed on {case.shape.name}, {row['pass']}: {result['failure']}", file=sys.stderr)
                failed |= peer.startswith(OURS)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
