"""Measures a row: its sides take turns, so that a noisy machine slows them alike, and their results must agree."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from benchmarks import worker
from benchmarks.process import SideError, SideProcess
from benchmarks.row import OURS, Metric, Row, Setup

Samples = dict[str, list[float]]
"""For each side, its seconds or bytes in each round."""

DEFAULT_ROUNDS = {Metric.TIME: 15, Metric.FIRST_CALL: 1, Metric.PEAK_MEMORY: 3, Metric.CHILDREN_MEMORY: 3}


def measure(row: Row, threads: int, rounds: int | None = None) -> Samples:
    """Raises `SideError` if a side fails, or if the results differ."""
    measure_sides = _in_lasting_processes if row.metric is Metric.TIME else _in_new_processes
    return measure_sides(row, row.sides(), threads, rounds or row.rounds or DEFAULT_ROUNDS[row.metric])


def _in_lasting_processes(row: Row, sides: dict[str, Setup], threads: int, rounds: int) -> Samples:
    with ExitStack() as stack:
        processes = {name: stack.enter_context(SideProcess(name, setup, threads)) for name, setup in sides.items()}
        ours = processes[OURS].ask(worker.result)
        samples: Samples = {OURS: []}
        for name in (name for name in sides if name != OURS):
            try:
                _check_agreement({OURS: ours, name: processes[name].ask(worker.result)}, row)
                samples[name] = []
            except SideError as error:
                if name not in row.optional:
                    raise
                print(f"{row.name}: without {name}: {' '.join(str(error).split())[-150:]}", file=sys.stderr)
        for name in _turns(list(samples), rounds):
            samples[name].append(processes[name].ask(worker.seconds_per_call))
    return samples


def _in_new_processes(row: Row, sides: dict[str, Setup], threads: int, rounds: int) -> Samples:
    sizes = {Metric.PEAK_MEMORY: worker.peak_bytes, Metric.CHILDREN_MEMORY: worker.childrens_bytes}
    request = sizes.get(row.metric, worker.seconds_for_one_call)
    samples: Samples = {name: [] for name in sides}
    results = {}
    for name in _turns(list(sides), rounds):
        with SideProcess(name, sides[name], threads, empty_caches=True) as process:
            samples[name].append(process.ask(request))
            results[name] = process.ask(worker.result)
    _check_agreement(results, row)
    return samples


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """Every side once a round, in a rotating order, so that none is always first."""
    for index in range(rounds):
        first = index % len(names)
        yield from names[first:] + names[:first]


def _check_agreement(results: dict[str, np.ndarray], row: Row) -> None:
    if row.summary:
        results = {name: row.summary(result) for name, result in results.items()}
    ours = results[OURS]
    for name, theirs in results.items():
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise SideError(f"{OURS} gives {ours.dtype}{ours.shape}, but {name} gives {theirs.dtype}{theirs.shape}")
        if not np.isfinite(theirs).all():
            raise SideError(f"the result of {name} is not finite")
        difference = np.abs(ours.astype(np.result_type(ours, np.float64)) - theirs).max()
        allowed = row.tolerance * np.abs(theirs).max()
        if not difference <= allowed:
            raise SideError(f"{OURS} and {name} differ by {difference:.3g}, where {allowed:.3g} is allowed")
