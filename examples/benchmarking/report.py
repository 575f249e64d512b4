"""The benchmark's results as a Markdown table and a plot."""

from pathlib import Path
from typing import Any

OURS, OUR_SCAN, LAX_SCAN = "jax-lstm", "jax-lstm-scan", "lax-scan"
# PyTorch in float32 and in float16, by where it runs.
TORCH_PEERS = {"cuda": ("cudnn", "cudnn-fp16"), "cpu": ("torch-cpu", "torch-cpu-fp16")}

type Report = dict[str, Any]
type Row = dict[str, Any]


def merge(reports: list[Report]) -> Report:
    """One report of several runs on the same kind of device. Each time comes from the first run that has it."""
    kinds = {(report["device"], report["settings"]["precision"]) for report in reports}
    if len(kinds) > 1:
        raise ValueError(f"runs can be merged only if their device and precision agree, and these have {sorted(kinds)}")
    rows: dict[tuple[str, str], Row] = {}
    for report in reports:
        for row in report["rows"]:
            merged = rows.setdefault((row["shape"]["name"], row["pass"]), row | {"results": {}})
            merged["results"] |= {peer: each for peer, each in row["results"].items() if peer not in merged["results"]}
    return reports[0] | {"rows": list(rows.values())}


def peers_of(report: Report) -> list[str]:
    return list(dict.fromkeys(peer for row in report["rows"] for peer in row["results"]))


def baselines(peers: list[str]) -> dict[str, tuple[str, ...]]:
    """What our speed-ups are over: PyTorch with its defaults, the faster of that and its float16, and `lax.scan`."""
    found: dict[str, tuple[str, ...]] = {}
    for default, half in TORCH_PEERS.values():
        if default in peers:
            found[default] = (default,)
            if half in peers:
                found[f"the faster {default}"] = default, half
    return found | ({LAX_SCAN: (LAX_SCAN,)} if LAX_SCAN in peers else {})


def _ours(row: Row) -> dict[str, Any]:
    """The result that the row is about."""
    return row["results"].get(OUR_SCAN if row["shape"].get("user_cell") else OURS, {})


def speed_up(row: Row, over: tuple[str, ...]) -> float | None:
    """How many times as fast we are as the fastest of the peers, if all have a time."""
    own, others = _ours(row).get("ms"), [row["results"].get(name, {}).get("ms") for name in over]
    return min(others) / own if own and all(others) else None


def table_header(peers: list[str]) -> str:
    times, ratios = (f"{peer} ms" for peer in peers), (f"Over {name}" for name in baselines(peers))
    columns = ["Shape", "Pass", *times, "H100 floor ms", *ratios, "Target", "First call s", "Error"]
    return f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def table_row(row: Row, peers: list[str]) -> str:
    results = [row["results"].get(peer, {}) for peer in peers]
    times = [f"{each['ms']:.3f}" if "ms" in each else "failed" if each else "" for each in results]
    ratios = [f"{ratio:.2f}x" if (ratio := speed_up(row, over)) else "" for over in baselines(peers).values()]
    ours = _ours(row)
    details = [format(ours[key], spec) if key in ours else "" for key, spec in [("first_s", ".1f"), ("error", ".1e")]]
    cells = [row["shape"]["name"], row["pass"], *times, f"{row['floor_ms']:.3f}", *ratios, _target(row)]
    return f"| {' | '.join(cells + details)} |"


def _target(row: Row) -> str:
    target = row.get("target_ms")
    if "target_over_lstm" in row and (lstm := row["results"].get(OURS, {}).get("ms")):
        multiple, added = row["target_over_lstm"]
        target = round(multiple * lstm + added, 3)
    if target:
        return f"{target} ms{' (missed)' * (_ours(row).get('ms', 0) > target)}"
    if target := row.get("target"):
        return f"{target}x{' (missed)' * ((speed_up(row, ('cudnn',)) or target) < target)}"
    return ""


def plot(report: Report, path: Path) -> None:
    """Our speed-ups: a bar over each baseline and a mark over each other peer, with a panel for each pass."""
    from matplotlib.figure import Figure

    rows, peers = report["rows"], peers_of(report)
    passes = list(dict.fromkeys(row["pass"] for row in rows))
    shapes = list(dict.fromkeys(row["shape"]["name"] for row in rows))
    bars = baselines(peers)
    others = [peer for peer in peers if not peer.startswith(OURS) and not any(peer in over for over in bars.values())]
    figure = Figure(figsize=(2 + 4.5 * len(passes), 1.8 + 0.32 * len(shapes)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, name in zip(panels, passes, strict=True):
        lines = {shapes.index(row["shape"]["name"]): row for row in rows if row["pass"] == name}
        for index, (label, over) in enumerate(bars.items()):
            ratios = {line: ratio for line, row in lines.items() if (ratio := speed_up(row, over))}
            places = [line + 0.4 * index - 0.2 * (len(bars) - 1) for line in ratios]
            drawn = panel.barh(places, [ratio - 1 for ratio in ratios.values()], 0.4, left=1, label=f"over {label}")
            panel.bar_label(drawn, [f"{ratio:.3g}" for ratio in ratios.values()], padding=2, fontsize=7)
        for peer, marker in zip(others, "oxs^v", strict=False):
            marks = [speed_up(row, (peer,)) or float("nan") for row in lines.values()]
            panel.plot(marks, list(lines), marker, color="dimgray", markersize=4, label=f"over {peer}")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=name, xlabel=f"{OURS}'s speed-up", xscale="log", ylim=(len(shapes) - 0.5, -0.5))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        panel.set_yticks(range(len(shapes)), shapes)
        panel.margins(x=0.1)
        panel.grid(axis="x", alpha=0.3)
    figure.suptitle(f"How many times as fast {OURS} is\n{title(report)}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def title(report: Report) -> str:
    """Where and how a run was made."""
    settings = report["settings"]
    source = [f"running the {settings['as_gpu']}'s plan and source"] if settings.get("as_gpu") else []
    return ", ".join([report["device"], *source, f"{settings['precision']} precision"])
