"""Times jax-lstm beside cuDNN, jax.experimental.rnn and Flax, each with its own defaults.

Each time is that of a whole call on random data, from input on the device to output on the device. "train" adds
the gradients of the input and of all weights. A result is timed only if it agrees with PyTorch's in full float32.
cuDNN runs through torch.nn.LSTM or GRU, at the better of eager calls and CUDA-graph replay. With no GPU, its columns
are PyTorch's CPU code, and are called so.

A cell of benchmarking/user_cells.py runs through jax_lstm.scan and lax.scan, and is checked against lax.scan at
"highest". In its row, every other peer runs an LSTM of the same sizes. The first call includes its compilation.

    python examples/benchmark.py --json results.json
    python examples/benchmark.py pyannote-b32 2bi,40,256,500,16 gru:1,64,128,250,32 --peers jax-lstm cudnn
    python examples/benchmark.py elman light_gru:64,128,250,32 plain_lstm:ppo --peers jax-lstm-scan jax-lstm
    python examples/benchmark_report.py results.json --plot results.png
"""

import dataclasses
import functools
import json
import os
import sys
import time
from typing import Any

# PyTorch and the processes that compile need their share of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

import jax_lstm
from benchmarking import cell_peers, flags
from benchmarking.cases import Case, Settings
from benchmarking.compilation import compile_all
from benchmarking.jax_peers import JAX_PEERS, has_the_cell
from benchmarking.report import LAX_SCAN, OUR_SCAN, OURS, TORCH_PEERS, table_header, table_row, title
from benchmarking.targets import targets


def describe(ours: Case) -> dict[str, Any]:
    """All of a row but its results."""
    shape, settings, highest = ours.shape, ours.settings, ours.precision == "highest"
    weights = ours.weights(lambda sizes: jax.ShapeDtypeStruct(sizes, jnp.float32))
    with settings.on_gpu():
        if shape.user_cell:
            scan = dataclasses.replace(ours, peer=OUR_SCAN, train=False)
            path = jax_lstm.explain(functools.partial(cell_peers.call, scan), *cell_peers.arguments(scan))
        else:
            x = jax.ShapeDtypeStruct(ours.data_shapes[0], ours.dtype)
            path = jax_lstm.explain(weights, x, precision=ours.precision)
    floor = shape.floor_seconds(train=ours.train, highest=highest, itemsize=jnp.dtype(ours.dtype).itemsize)
    row = {"shape": dataclasses.asdict(shape), "pass": flags.PASSES[ours.train], "path": path, "floor_ms": 1e3 * floor}
    cards = ["H100", "H200"] if shape.user_cell else ["H100"]
    has_targets = not highest and any(card in jax.devices()[0].device_kind for card in cards)
    return row | {"target": None} | (targets(shape, ours.train, settings.as_gpu) if has_targets else {})


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if jax-lstm failed on any shape. A peer's failure is only reported."""
    arguments = flags.parse(argv, __doc__)
    # The processes that compile import this file too, and have no use for PyTorch.
    import torch

    from benchmarking.timing import Row

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        sys.exit("JAX runs on a GPU, and this PyTorch cannot. Install a build of it with CUDA and cuDNN.")
    names = dict(zip(TORCH_PEERS["cuda"], TORCH_PEERS[device], strict=True))
    arguments.peers = tuple(names.get(peer, peer) for peer in arguments.peers)
    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    cudnn = torch.backends.cudnn.version() if device == "cuda" else None
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "versions": {"jax": jax.__version__, "torch": torch.__version__} | ({"cudnn": cudnn} if cudnn else {}),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "settings": dataclasses.asdict(settings),
        "rows": [],
    }
    if report["xla_flags"] and {"flax", "jax-rnn", LAX_SCAN} & set(settings.peers):
        print("XLA_FLAGS is set, so the peers that XLA compiles do not have their defaults.", file=sys.stderr)

    columns = [*((peer, None) for peer in settings.peers), *((OURS, variant) for variant in settings.variants)]
    if settings.lengths and "jax-lstm-drop-in" in settings.peers:
        columns.append(("jax-lstm-drop-in", "lengths"))
    rows = [
        [Case(shape, name == "train", settings, *column) for column in columns]
        for shape in arguments.shapes
        for name in arguments.passes
    ]
    cases = [case for row in rows for case in row if (case.peer in JAX_PEERS or case.is_scan) and has_the_cell(case)]
    print(f"Compiling {len(cases)} call(s) for {title(report)}", file=sys.stderr)
    start = time.perf_counter()
    compiled = compile_all(list(dict.fromkeys(call for case in cases for call in case.calls)), arguments.processes)
    print(f"Compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    peers, failed = [case.name for case in rows[0]], False
    print(table_header(peers))
    for cases in rows:
        row = describe(dataclasses.replace(cases[0], peer=OURS))
        row["results"] = Row(list(filter(has_the_cell, cases)), compiled, device).run()
        report["rows"].append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1))
        print(table_row(row, peers), flush=True)
        for peer, result in row["results"].items():
            if "failure" in result:
                print(f"{peer} failed on {row['shape']['name']}, {row['pass']}: {result['failure']}", file=sys.stderr)
                failed |= peer.startswith(OURS)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
