"""Presents a run, as lines of text and as JSON."""

import json
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.limits import Limits
from benchmarks.outcome import Outcome
from benchmarks.row import Metric
from brograph.codegen.target import parse_target

PACKAGES = (
    "brograph",
    "llvmlite",
    "numpy",
    "onnxruntime",
    "openvino",
    "torch",
    "transformers",
    "diffusers",
    "llama_cpp_python",
)
COLUMNS = "{:<44} {:>7} {:<13} {:>6} {:<6} {:>5}  {}"


def heading(threads: int, limits: Limits) -> str:
    return "\n".join(
        [
            f"{_cpu()}, threads: {threads}",
            ", ".join(f"{name} {version}" for name, version in _versions().items()),
            f"Limits: {limits.flops_per_second / 1e9:.0f} GFLOP/s of float32 multiply-adds, "
            f"{limits.bytes_per_second / 1e9:.1f} GB/s of reads",
            "A ratio is the best peer's time or memory over ours, paired by round: higher is better.",
            "",
            COLUMNS.format("row", "ratio", "quartiles", "goal", "", "limit", "medians"),
        ]
    )


def line(outcome: Outcome) -> str:
    low, high = outcome.ratio_quartiles
    return COLUMNS.format(
        outcome.name,
        f"{outcome.ratio:.2f}x",
        f"{low:.2f}-{high:.2f}",
        f"{outcome.goal:.2f}x",
        "met" if outcome.met else "MISSED",
        "-" if outcome.share_of_limit is None else f"{outcome.share_of_limit:.0%}",
        ", ".join(f"{name} {quantity(value, outcome.metric)}" for name, value in outcome.medians.items()),
    )


def as_json(threads: int, limits: Limits, outcomes: list[Outcome], failures: dict[str, str]) -> str:
    """Everything that was measured, in seconds and bytes."""
    run = {
        "cpu": _cpu(),
        "threads": threads,
        "versions": _versions(),
        "limits": asdict(limits),
        "rows": [asdict(outcome) | {"metric": outcome.metric.value} for outcome in outcomes],
        "failures": failures,
    }
    return json.dumps(run, indent=2) + "\n"


def quantity(value: float, metric: Metric) -> str:
    if metric in (Metric.PEAK_MEMORY, Metric.CHILDREN_MEMORY):
        return f"{value / 1e6:.0f} MB"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    return f"{value * scale:.2f} {unit}"


def _cpu() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()} ({parse_target('host').name})"


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version()} | installed
