"""The inside of a side's process: sets the side up, then answers the harness's requests."""

import os
import pickle
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.row import Run

WARM_UP_SECONDS = 0.03
BURST_SECONDS = 0.06
SAMPLE_SECONDS = 2e-4  # Long enough that reading the clock costs nothing.
CALLS_FOR_PEAK_MEMORY = 5


def serve(connection: Connection, pickled_setup: bytes, threads: int, environment: dict[str, str]) -> None:
    """Applies each function that arrives to the side's `Run`. Every reply is `(succeeded, value or traceback)`."""
    # A process group of its own: signals reach its children too, and the system ends it if it is left stopped.
    os.setpgid(0, 0)
    # Libraries read their variables on import, which is why the setup is still pickled and NumPy is not imported yet.
    os.environ.update(environment)
    try:
        run = pickle.loads(pickled_setup)(threads)
        connection.send((True, None))
        while True:
            request: Callable[[Run], Any] = connection.recv()
            connection.send((True, request(run)))
    except EOFError:
        return
    except Exception:
        connection.send((False, traceback.format_exc()))


def result(run: "Run") -> Any:
    import numpy as np

    return np.array(run())


def seconds_per_call(run: "Run") -> float:
    """The median of a short burst of calls, after waking the thread pool and refilling the caches."""
    fastest = min(_sample(run, 1, WARM_UP_SECONDS))
    return statistics.median(_sample(run, max(1, round(SAMPLE_SECONDS / fastest)), BURST_SECONDS))


def seconds_for_one_call(run: "Run") -> float:
    return _sample(run, 1, 0)[0]


def peak_bytes(run: "Run") -> float:
    """The most memory that this process has had resident, after several calls."""
    for _ in range(CALLS_FOR_PEAK_MEMORY):
        run()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts from the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def childrens_bytes(run: "Run") -> float:
    """The sum of the children's proportional set sizes, in which a page is divided among those that share it."""
    import psutil

    return sum(child.memory_full_info().pss for child in psutil.Process().children())


def _sample(run: "Run", calls: int, seconds: float) -> list[float]:
    """Seconds per call for groups of `calls` calls: at least one group, and more until `seconds` have passed."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        samples.append((time.perf_counter() - start) / calls)
    return samples
