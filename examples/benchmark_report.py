"""Turns the benchmark's JSON into a Markdown table and a plot."""

import argparse
import json
from pathlib import Path
from typing import Any

OURS, BASELINE = "jax-lstm", "cudnn"

type Row = dict[str, Any]


def speed_up(row: Row, peer: str = OURS) -> float | None:
    """How many times faster than cuDNN `peer` is, if both have a time."""
    baseline, own = (row["results"].get(name, {}).get("ms") for name in (BASELINE, peer))
    return baseline / own if baseline and own else None


def table_header(peers: list[str]) -> str:
    columns = ["Shape", "Pass", *(f"{peer} ms" for peer in peers), "Floor ms", "Speed-up", "Target", "Error"]
    return f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def table_row(row: Row) -> str:
    times = [f"{result['ms']:.3f}" if "ms" in result else "failed" for result in row["results"].values()]
    ratio, target, error = speed_up(row), row["target"], row["results"].get(OURS, {}).get("error")
    cells = [
        row["shape"]["name"],
        row["pass"],
        *times,
        f"{row['floor_ms']:.3f}",
        f"{ratio:.2f}x" if ratio else "",
        f"{target}x{' (missed)' if ratio and ratio < target else ''}" if target else "",
        "" if error is None else f"{error:.1e}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(report: dict[str, Any], path: Path) -> None:
    """Each peer's speed relative to cuDNN's, and the floor's: a line for each shape, a panel for each pass."""
    from matplotlib.figure import Figure

    rows = report["rows"]
    passes = list(dict.fromkeys(row["pass"] for row in rows))
    shapes = list(dict.fromkeys(row["shape"]["name"] for row in rows))
    peers = [peer for peer in rows[0]["results"] if peer != BASELINE]
    figure = Figure(figsize=(2 + 4.5 * len(passes), 1.8 + 0.3 * len(shapes)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, passes, strict=True):
        timed = [row for row in rows if row["pass"] == name and speed_up(row, BASELINE)]
        lines = [shapes.index(row["shape"]["name"]) for row in timed]
        panel.axvline(1, color="black", linewidth=1, label=BASELINE)
        for peer, marker in zip(peers, "os^vDP<>X", strict=False):
            ratios = [speed_up(row, peer) or float("nan") for row in timed]
            panel.plot(ratios, lines, marker, label=peer, markersize=8 if peer == OURS else 5)
        floors = [row["results"][BASELINE]["ms"] / row["floor_ms"] for row in timed]
        panel.plot(floors, lines, "|", color="gray", markersize=12, label="floor")
        panel.set(title=name, xlabel="times as fast as cuDNN", ylim=(len(shapes) - 0.5, -0.5))
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_yticks(range(len(shapes)), shapes)
        panel.grid(alpha=0.3)
    figure.suptitle(f"{report['device']}, {report['settings']['precision']} precision")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="a file written by benchmark.py --json")
    parser.add_argument("--plot", type=Path, help="the image to write")
    arguments = parser.parse_args()
    report = json.loads(arguments.json.read_text())
    print(table_header(list(report["rows"][0]["results"])), *map(table_row, report["rows"]), sep="\n")
    if arguments.plot:
        plot(report, arguments.plot)


if __name__ == "__main__":
    main()
