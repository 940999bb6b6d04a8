"""Compiles and checks a draw, and times it in turns with ONNX Runtime."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

import brograph as bg
import brograph.onnx
from benchmarks.peers import onnxruntime_run
from benchmarks.row import Run
from benchmarks.sweep.draws import Draw

ROUNDS = 5
BURST_SECONDS = 0.008
TOLERANCE = 1e-4
"""Of the largest value."""


@dataclass(frozen=True)
class Pair:
    draw: Draw
    threads: int
    ours: Run
    theirs: Run


@dataclass(frozen=True)
class Timing:
    draw: Draw
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        return f"{self.ratio:5.2f}x {self.ours * 1e6:8.1f} us, theirs {self.theirs * 1e6:8.1f}  {self.draw}"


def prepare(draw: Draw, threads: int) -> Pair:
    """Both sides, from NumPy arrays to a NumPy array. Raises `ValueError` if their results differ."""
    model, feed = draw.model(), draw.feed()
    program = brograph.onnx.load(model).compile()
    pair = Pair(
        draw, threads, lambda: program(**feed)[0].numpy(), onnxruntime_run(model.SerializeToString(), feed, threads)
    )
    with bg.options(threads=threads):
        ours, theirs = pair.ours(), pair.theirs()
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        raise ValueError(f"the result is {ours.dtype}{ours.shape}, and theirs {theirs.dtype}{theirs.shape}")
    if not (difference := np.abs(ours - theirs).max()) <= TOLERANCE * max(np.abs(theirs).max(), 1):
        raise ValueError(f"the results differ by {difference:.3g}")
    return pair


def measure(pairs: list[Pair]) -> list[Timing]:
    """Each side's best burst, since noise only ever slows one. It comes in spells, so the draws take turns."""
    best = np.min([list(map(_bursts, pairs)) for _ in range(ROUNDS)], axis=0)
    return [Timing(pair.draw, *seconds) for pair, seconds in zip(pairs, best.tolist(), strict=True)]


def _bursts(pair: Pair) -> tuple[float, float]:
    with bg.options(threads=pair.threads):
        return _burst(pair.ours), _burst(pair.theirs)


def _burst(run: Run) -> float:
    """The median seconds of a call, after one that wakes the side's threads."""
    _wait_until_idle()
    run()
    seconds: list[float] = []
    began = now = time.perf_counter()
    while len(seconds) < 3 or now - began < BURST_SECONDS:
        run()
        before, now = now, time.perf_counter()
        seconds.append(now - before)
    return statistics.median(seconds)


def _wait_until_idle() -> None:
    """Each side's threads spin after a call, which would take a core from the side that follows."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.0005:
            return
