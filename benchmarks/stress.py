"""Measures brograph against itself: beside a busy process, with too many threads, when idle, over time and at scale.

Needs Linux. A missed goal is only reported.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import brograph as bg
from benchmarks import gguf_models, growth, worker
from benchmarks.process import SideProcess
from benchmarks.row import OURS, Run
from benchmarks.rows import encoder, language
from examples.minilm import TOKENS

# The workload at a size, and the smaller of the two sizes.
GROWING = {
    "nodes/chain": (growth.chain, 300),
    "nodes/branches": (growth.branches, 100),
    "layers/encoder": (growth.encoder, 6),
    "layers/decoder": (growth.decoder, 12),
    "layers/training": (growth.training, 12),
    "batch/encoder": (partial(growth.encoder, 2), 16),
}

# SmolLM2's keys and values: 30 layers of 3 heads of 64, in `float16`.
CACHE_BYTES = 2 * 30 * 3 * 64 * 2 * language.CONTEXT


class Figure(NamedTuple):
    name: str
    value: float
    most: float
    detail: str


def busy(effort: float) -> Iterator[Figure]:
    """Two threads on two cores, with and without a process that spins on one of them."""
    allowed = os.sched_getaffinity(0)
    cores = sorted(allowed)[:2]
    setups = {
        "minilm-1x16": lambda: partial(encoder._brograph, encoder._checkpoint(), (1, 16)),
        "minilm-1x128": lambda: partial(encoder._brograph, encoder._checkpoint(), (1, 128)),
        "decode": lambda: partial(
            language._decode, language.PROMPT, language._brograph, gguf_models.model_file("Q8_0"), language.repeating(7)
        ),
    }
    os.sched_setaffinity(0, cores)
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        spinner.send_signal(signal.SIGSTOP)
        os.sched_setaffinity(spinner.pid, cores[-1:])
        for name, setup in setups.items():
            with SideProcess(OURS, setup(), len(cores)) as side:
                side.ask(worker.result)
                rounds = []
                for _ in range(max(round(7 * effort), 1)):
                    spinner.send_signal(signal.SIGCONT)
                    crowded = side.ask(partial(_mean_seconds, effort))
                    spinner.send_signal(signal.SIGSTOP)
                    rounds.append((crowded, side.ask(partial(_mean_seconds, effort))))
            ratio = statistics.median(crowded / alone for crowded, alone in rounds)
            crowded, alone = np.median(rounds, axis=0) * 1e3
            yield Figure(f"busy/{name}", ratio, 2.2, f"{alone:.2f} ms alone, {crowded:.2f} ms beside it")
    finally:
        spinner.kill()
        spinner.wait()
        os.sched_setaffinity(0, allowed)


def crowded(effort: float) -> Iterator[Figure]:
    """Sixty-four threads on two cores, against two."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    try:
        for batch, tokens in (1, 16), (8, 128):
            with SideProcess(OURS, partial(encoder._brograph, encoder._checkpoint(), (batch, tokens)), 2) as side:
                turns = range(max(round(7 * effort), 1))
                rounds = [[side.ask(partial(_on_threads, count, effort / 2)) for count in (64, 2)] for _ in turns]
            assert len({bits for pair in rounds for _, bits in pair}) == 1
            ratio = statistics.median(many / few for (many, _), (few, _) in rounds)
            yield Figure(f"crowded/minilm-{batch}x{tokens}", ratio, 2, "with the same bits")
    finally:
        os.sched_setaffinity(0, allowed)


def idle(effort: float) -> Iterator[Figure]:
    with SideProcess(OURS, _changing_lengths, 2) as side:
        share = side.ask(partial(_idle_share, 5 * effort))
    yield Figure("idle/share-of-a-core", share, 0.001, "from 10 ms after a call")


def memory(effort: float) -> Iterator[Figure]:
    calls = round(100_000 * effort)
    with SideProcess(OURS, _changing_lengths, 2) as side:
        early, late = (side.ask(partial(_resident_after, count)) for count in (calls // 10, calls - calls // 10))
    detail = f"{early / 1e6:.1f} MB after {calls // 10} calls, {late / 1e6:.1f} MB after {calls}"
    yield Figure("memory/changing-lengths", late / early, 1.02, detail)


def footprint(effort: float) -> Iterator[Figure]:
    """What a language model keeps resident beyond its cache and the interpreter with its imports, over its file."""
    for kind in ("Q8_0", "Q4_K_M"):
        file = gguf_models.model_file(kind)
        with tempfile.TemporaryDirectory() as folder:
            for state in ("compiling", "cached"):
                with SideProcess(OURS, partial(_unloaded, file, folder), 2) as side:
                    bare, resident = side.ask(_call)
                size = file.stat().st_size
                detail = f"{resident / 1e6:.0f} MB, of which {bare / 1e6:.0f} bare; the file has {size / 1e6:.0f}"
                yield Figure(f"footprint/{kind.lower()}/{state}", (resident - bare - CACHE_BYTES) / size, 1.25, detail)


def _unloaded(file: Path, cache_folder: str, threads: int) -> Run:
    import gguf  # noqa: F401
    import tokenizers  # noqa: F401

    from brograph import llm

    os.environ["BROGRAPH_CACHE_DIR"] = cache_folder
    (bg.asarray(1.0) + 1).item()  # Imports what running needs, and the compiler if the cache is empty.

    def run() -> list[int]:
        bare, model = _status_bytes("VmRSS"), llm.load(file, context=language.CONTEXT)
        list(model.generate("Once upon a time " * 500, max_tokens=32))
        return [bare, _status_bytes("VmRSS")]

    return run


def _call(run: Run) -> Any:
    return run()


def scaling(effort: float) -> Iterator[Figure]:
    for name, (make, size) in GROWING.items():
        setups = [partial(_uncompiled, make, max(round(size * effort), 1) * times) for times in (1, 10)]
        with ExitStack() as stack:
            sides = [stack.enter_context(SideProcess(OURS, setup, 2, empty_caches=True)) for setup in setups]
            costs = [side.ask(_costs) for side in sides]
            rounds = [[side.ask(_run_ms) for side in sides] for _ in range(max(round(15 * effort), 1))]
        # The round with the median ratio.
        for cost, time_taken in zip(costs, sorted(rounds, key=lambda ms: ms[1] / ms[0])[len(rounds) // 2], strict=True):
            cost["run-ms"] = time_taken
        for what, small in costs[0].items():
            large = costs[1][what]
            yield Figure(f"scaling/{name}/{what}", large / small, 12, f"{small:.4g} and {large:.4g}")


def _uncompiled(make: Callable[[int], growth.Workload], size: int, threads: int) -> Run:
    (bg.asarray(1.0) + 1).item()  # Imports the compiler and makes the runner, which would flatter the ratios.
    function, inputs = make(size)
    return cache(lambda: partial(bg.compile(function, *inputs), *inputs))


def _changing_lengths(threads: int) -> Run:
    """More shapes than a program keeps tables for."""
    program, rng = bg.compile(growth.encoder(1).function, TOKENS, TOKENS, TOKENS), np.random.default_rng(0)
    return lambda: program(*[np.ones(rng.integers(1, (21, growth.TOKENS + 1)), np.int64)] * 3)


def _mean_seconds(seconds: float, run: Run) -> float:
    """Not the median, which would leave out the calls that had to wait for a core."""
    return statistics.mean(worker._sample(run, 1, seconds))


def _on_threads(count: int, seconds: float, run: Run) -> tuple[float, bytes]:
    with bg.options(threads=count):
        bits = np.asarray(run()).tobytes()
        return _mean_seconds(seconds, run), bits


def _idle_share(seconds: float, run: Run) -> float:
    _resident_after(20, run)  # Some of these are large enough for every thread.
    time.sleep(0.01)
    began = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - began) / seconds


def _resident_after(calls: int, run: Run) -> int:
    for _ in range(calls):
        run()
    return _status_bytes("VmRSS")


def _costs(build: Run) -> dict[str, float]:
    """The memory to compile includes packing the weights. The memory to run is what the first call allocates."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, began = _status_bytes("VmRSS"), time.perf_counter()
    run = build()
    costs = {"compile-s": time.perf_counter() - began, "compile-MB": (_status_bytes("VmHWM") - resident) / 1e6}
    tracemalloc.start()
    run()
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return costs | {"run-MB": allocated / 1e6}


def _run_ms(build: Run) -> float:
    return statistics.median(worker._sample(build(), 1, 0.1)) * 1e3


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def main() -> None:
    groups = {group.__name__: group for group in (busy, crowded, idle, memory, footprint, scaling)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("-k", dest="chosen", action="append", choices=groups, help="only this group; repeatable")
    parser.add_argument("--quick", action="store_true", help="a fiftieth of the work, only to see that it runs")
    args = parser.parse_args()
    for group in args.chosen or groups:
        for name, value, most, detail in groups[group](0.02 if args.quick else 1):
            verdict = "met" if value <= most else "MISSED"
            print(f"{name:<36} {value:>8.4f}  at most {most:<6} {verdict:<7} {detail}", flush=True)


if __name__ == "__main__":
    main()
