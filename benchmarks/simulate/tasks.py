"""Measures how long each task of a program takes on one thread."""

import copy
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

import brograph as bg
from benchmarks.limits import Probes
from benchmarks.simulate.model import Launch
from brograph.codegen.llvm import object_code
from brograph.codegen.target import parse_target
from brograph.compiler import driver
from brograph.compiler.listing import summarise
from brograph.debug.call import call_of
from brograph.debug.costs import cost_of
from brograph.debug.profile import launches_of
from brograph.ir.interpret import bind_lengths
from brograph.ir.node import type_text
from brograph.runtime.compiled import Code
from brograph.runtime.loader import load
from brograph.runtime.plan import EagerStep, KernelStep, Place

_MOST_TASKS = 2**22
# They wake the workers, and give each core its share of the data again.
_WARMING_RUNS = 4


class Measured(NamedTuple):
    # For each number of cores, since the runner cuts tasks into shards if they are too few.
    launches: dict[int, list[Launch]]
    # Of a whole call on `threads` real threads, taken in turn with the runs that timed the tasks.
    seconds: float
    # What those threads could read just before and after. On a shared machine it changes from one second to the next.
    bytes_per_second: float


class _Timers:
    """Stands in for a library. A table asks for a kernel once for each step, in order, and gets that step's timer."""

    def __init__(self, code: Code, log: np.ndarray) -> None:
        addresses = [code.library[step.symbol] for step in code.plan.steps if isinstance(step, KernelStep)]
        template = jinja2.Template(Path(__file__).with_name("timed.ll.j2").read_text("utf-8"))
        source = template.render(
            addresses=addresses, log=log.ctypes.data, room=len(log) - 1, clock=time.CLOCK_MONOTONIC
        )
        names = [f"step{number}" for number in range(len(addresses))]
        self._library, self._names = load([object_code(source, parse_target("host"))], names), iter(names)

    def __getitem__(self, symbol: str) -> int:
        return self._library[next(self._names)]


def measure(program: bg.Program, inputs: tuple[Any, ...], threads: int, cores: list[int], runs: int) -> Measured:
    call = call_of(program, inputs)
    planned, compiled = driver.build_afresh(call.graph, call.weights)
    if any(isinstance(step, EagerStep) for step in planned.plan.steps):
        raise ValueError("a program with an eager op cannot be simulated")
    log = np.zeros((1 + _MOST_TASKS, 3), np.int64)
    timers: Any = _Timers(compiled.code, log)
    # With no pool, the caller alone does what so many threads would.
    alone = copy.copy(compiled.code.runner)
    alone._pool = 0
    timed = replace(compiled, code=Code(planned.plan, timers, alone)).bind(call.symbols)
    plain, arrays, seconds = compiled.bind(call.symbols), call.arrays(), []
    logs: dict[int, list[np.ndarray]] = {count: [] for count in (*cores, threads)}
    _, lengths = plain.profile(arrays, threads)
    probes, bandwidths = Probes(threads), []
    for _ in range(runs):
        for count, own in logs.items():
            log[0] = 0
            timed.profile(arrays, count)
            if log[0, 0] > _MOST_TASKS:
                raise ValueError(f"a program with over {_MOST_TASKS:,} tasks cannot be simulated")
            own.append(log[1 : 1 + log[0, 0]].copy())
        bandwidths.append(probes.bytes_per_second())
        for _ in range(_WARMING_RUNS):
            plain.profile(arrays, threads)
        seconds.append(sum(step.nanoseconds for step in plain.profile(arrays, threads)[0]) / 1e9)
        bandwidths.append(probes.bytes_per_second())
    described = list(_described(planned, {"weight": compiled.arrays, "input": arrays}, lengths))
    launches = {count: _launches(own, described) for count, own in logs.items()}
    return Measured(launches, statistics.median(seconds), statistics.median(bandwidths))


def _launches(logs: list[np.ndarray], described: list[tuple[str, int]]) -> list[Launch]:
    steps, is_later, _ = logs[0].T
    durations = np.median([each[:, 2] for each in logs], axis=0) / 1e9
    starts = np.flatnonzero(is_later == 0)
    return [
        Launch(*described[steps[start]], own.tolist())
        for start, own in zip(starts, np.split(durations, starts[1:]), strict=True)
    ]


def _described(planned: Any, kept: dict[str, Any], lengths: dict[str, int]) -> Iterator[tuple[str, int]]:
    """Each kernel's name, and the bytes that it reads of the arrays in `kept`, which outlive a call."""
    kernels = (step for step in planned.plan.steps if isinstance(step, KernelStep))
    for step, (_, groups) in zip(kernels, launches_of(planned.schedule), strict=True):
        summary, written = summarise(groups), (node for group in groups for node in group.writes)
        types = dict.fromkeys(type_text(bind_lengths(node.shape, lengths), node.dtype) for node in written)
        places = {(each.kind, each.number) for each in step.arguments if isinstance(each, Place) and each.kind in kept}
        moved = sum(cost_of(group, lengths).bytes for group in groups)
        held = sum(kept[kind][number].nbytes for kind, number in places)
        yield f"{summary.kind} {', '.join(types)}", min(held, moved)
