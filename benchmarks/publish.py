"""Writes a run's figures into the manual: the tables of docs/performance.md, and the README's chart.

A table of which the run has no row stays as it is, and so does the chart unless the run has all of its rows.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.report import quantity
from benchmarks.row import OURS, Metric

DOCS = Path(__file__).parent.parent / "docs"
# A table lists the rows whose names start with one of the words in its first comment.
_TABLE = re.compile(r"(<!-- rows: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_CHARTED = {
    "minilm/1x16": "MiniLM, 16 tokens",
    "minilm/8x128": "MiniLM, 8 x 128 tokens",
    "onnx/minilm-quantized/8x128": "MiniLM int8, 8 x 128 tokens",
    "onnx/resnet-50": "ResNet-50",
    "onnx/whisper-encoder": "Whisper's encoder",
    "llm/smollm2-q4_k_m/prefill-128": "SmolLM2 Q4_K_M, prompt",
    "llm/smollm2-q4_k_m/decode-8": "SmolLM2 Q4_K_M, decoding",
    "llm/random-1b-q4_k/decode-8": "1B weights Q4_K, decoding",
    "train/gpt-4x256": "GPT, a training step",
}


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Row | Ratio | Quartiles | Of the limit | brograph | Peers |", "|---|--:|--:|--:|--:|---|"]
    for row in rows:
        medians = {side: quantity(value, Metric(row["metric"])) for side, value in row["medians"].items()}
        share = "" if row["share_of_limit"] is None else f"{row['share_of_limit']:.0%}"
        quartiles = "{:.2f}-{:.2f}".format(*row["ratio_quartiles"]) if len(row["samples"][OURS]) > 1 else ""
        peers = ", ".join(f"{side} {text}" for side, text in medians.items() if side != OURS)
        lines.append(f"| `{row['name']}` | {row['ratio']:.2f} | {quartiles} | {share} | {medians[OURS]} | {peers} |")
    return "\n".join(lines) + "\n"


def draw_chart(rows: dict[str, dict[str, Any]], title: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    charted = [rows[name] for name in _CHARTED]
    bars = axes.barh(list(_CHARTED.values()), [row["ratio"] for row in charted], color="#2f6fb0")
    axes.bar_label(bars, [f"{row['ratio']:.2f}x {row['best_peer']}" for row in charted], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"Speed over the fastest peer\n{title}", xmargin=0.3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument(
        "runs", nargs="+", type=Path, help="from `python -m benchmarks --json`; a later file's rows win"
    )
    runs = [json.loads(file.read_text()) for file in parser.parse_args().runs]
    machines = {f"{run['cpu']}, {run['threads']} threads" for run in runs}
    if len(machines) > 1:
        parser.error(f"the runs are of different machines: {'; '.join(sorted(machines))}")
    rows = {row["name"]: row for run in runs for row in run["rows"]}
    machine = machines.pop()

    def filled(found: re.Match[str]) -> str:
        chosen = [row for prefix in found[2].split() for name, row in rows.items() if name.startswith(prefix)]
        return f"{found[1]}{table(chosen)}\nMeasured on {machine}.\n{found[3]}" if chosen else found[0]

    page = DOCS / "performance.md"
    page.write_text(_TABLE.sub(filled, page.read_text("utf-8")), "utf-8")
    if rows.keys() >= _CHARTED.keys():
        draw_chart(rows, machine, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
