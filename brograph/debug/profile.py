"""Times each kernel of a program, as in `print(profile(program, ids))`."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from brograph.compiler import driver, options
from brograph.compiler.listing import summarise
from brograph.debug.call import call_of
from brograph.debug.costs import cost_of
from brograph.debug.wording import counted, source_text, table_text
from brograph.ir.interpret import bind_lengths
from brograph.ir.node import Source, label_of, type_text
from brograph.ir.schedule.groups import Group
from brograph.ir.schedule.scheduler import Schedule
from brograph.programs.program import Program
from brograph.runtime.plan import EagerStep, KernelStep
from brograph.runtime.runner import Timing

_MIN_RUNS, _MAX_RUNS = 3, 2000


@dataclass(frozen=True)
class KernelTime:
    # Its place in the order of launches, as in the `kernels` stage. Those in a loop or a branch have the loop's.
    number: int
    kind: str
    # None for an eager step.
    symbol: str | None
    operations: tuple[str, ...]
    outputs: tuple[str, ...]
    source: Source | None
    # What `bg.label` called its parts: for an ONNX model, the nodes.
    labels: tuple[str, ...]
    # How many times a call launches it. The time, which is the median over the runs, and the costs are of them all.
    turns: int
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops_per_second(self) -> float:
        return _billions_per_second(self.flops, self.seconds)

    @property
    def gb_per_second(self) -> float:
        return _billions_per_second(self.bytes, self.seconds)


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelTime]
    runs: int
    threads: int
    lengths: dict[str, int]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "seconds": self.seconds, "kernels": list(map(_kernel_json, self.kernels))}

    def as_trace(self) -> dict[str, Any]:
        """Chrome's trace event format: one call, in which each kernel takes its median time."""
        events, start = [], 0.0
        for kernel in self.kernels:
            name, duration = f"{kernel.kind} {source_text(kernel.source)}".strip(), kernel.seconds * 1e6
            span = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration}
            events.append({"name": name, "cat": kernel.kind, **span, "args": _kernel_json(kernel)})
            start += duration
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def text(self, merged: bool = True) -> str:
        """With `merged`, launches that do the same work share a row and the slowest come first. Else, launch order."""
        alike: dict[Any, list[KernelTime]] = {}
        for each in self.kernels:
            key = (each.symbol, _line(each), each.outputs, each.flops, each.bytes) if merged else id(each)
            alike.setdefault(key, []).append(each)
        rows = list(alike.values())
        if merged:
            rows.sort(key=lambda row: -sum(kernel.seconds for kernel in row))
        titles: tuple[str, ...]
        titles = ("Kernel", "Count", "Total us", "Share", "GFLOP/s", "GB/s", "Kind", "Source", "Writes", "Holds")
        cells = list(map(self._row, rows))
        if any(kernel.labels for kernel in self.kernels):
            titles += ("Nodes",)
            cells = [[*each, ", ".join(row[0].labels)] for each, row in zip(cells, rows, strict=True)]
        rate = _billions_per_second(sum(kernel.flops for kernel in self.kernels), self.seconds)
        launches = sum(kernel.turns for kernel in self.kernels)
        return (
            f"{table_text(titles, cells, numeric=6)}\n\n"
            f"Launches: {launches}, in {self.seconds * 1e3:.3f} ms at {rate:.1f} GFLOP/s. "
            f"Times are medians of {self.runs} runs. Threads: {self.threads}."
        )

    __str__ = text

    def _row(self, kernels: list[KernelTime]) -> list[str]:
        first, seconds = kernels[0], sum(kernel.seconds for kernel in kernels)
        return [
            str(first.number),
            str(sum(kernel.turns for kernel in kernels)),
            f"{seconds * 1e6:.1f}",
            f"{seconds / (self.seconds or 1):.1%}",
            f"{_billions_per_second(first.flops * len(kernels), seconds):.1f}",
            f"{_billions_per_second(first.bytes * len(kernels), seconds):.1f}",
            first.kind,
            _line(first),
            counted(first.outputs),
            counted(first.operations, most=4),
        ]


def profile(program: Program, *inputs: Any, seconds: float = 0.5) -> Profile:
    """Runs the program's graph for about `seconds`, under the options in force. Its states stay as they are."""
    call, threads = call_of(program, inputs), options.THREADS.get()
    planned, compiled = driver.build_afresh(call.graph, call.weights)
    bound = compiled.bind(call.symbols)
    # The first run pays for fresh pages and for starting the threads.
    _, lengths = bound.profile(call.arrays(), threads)
    runs: list[list[Timing]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and time.perf_counter() < deadline):
        runs.append(bound.profile(call.arrays(), threads)[0])
    steps = zip(planned.plan.steps, zip(*runs, strict=True), strict=True)
    working = [(step, timings) for step, timings in steps if isinstance(step, KernelStep | EagerStep)]
    kernels = [
        _kernel_time(number, groups, step.symbol if isinstance(step, KernelStep) else None, timings, lengths)
        for (number, groups), (step, timings) in zip(launches_of(planned.schedule), working, strict=True)
        if timings[0].turns
    ]
    return Profile(kernels, len(runs), threads, call.symbols)


def launches_of(decided: Schedule) -> Iterator[tuple[int, list[Group]]]:
    """The kernels and eager steps in the plan's order, at any depth, each with the number of its outermost step."""
    for number, groups in enumerate(decided.order.steps):
        if groups[0].kind == "loop":
            body = decided.bodies[groups[0].roots[0]]
            yield from ((number, inner) for part in (*body.preparations, body) for _, inner in launches_of(part))
        elif groups[0].kind != "measure":
            yield number, groups


def _kernel_time(
    number: int, groups: list[Group], symbol: str | None, timings: tuple[Timing, ...], lengths: dict[str, int]
) -> KernelTime:
    turns = timings[0].turns
    summary, costs = summarise(groups), [cost_of(group, lengths) for group in groups]
    written = [node for group in groups for node in group.writes]
    return KernelTime(
        number,
        summary.kind,
        symbol,
        summary.operations,
        tuple(type_text(bind_lengths(node.shape, lengths), node.dtype) for node in written),
        summary.source,
        summary.labels,
        turns,
        statistics.median(each.nanoseconds for each in timings) / 1e9,
        turns * sum(cost.flops for cost in costs),
        turns * sum(cost.bytes for cost in costs),
    )


def _line(kernel: KernelTime) -> str:
    return "" if label_of(kernel.source) else source_text(kernel.source)


def _kernel_json(kernel: KernelTime) -> dict[str, Any]:
    return {**asdict(kernel), "gflops_per_second": kernel.gflops_per_second, "gb_per_second": kernel.gb_per_second}


def _billions_per_second(count: int, seconds: float) -> float:
    return count / seconds / 1e9 if seconds else 0.0
