"""The machine's limits: its float32 multiply-add peak, and how fast it reads memory."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jinja2
import llvmlite.binding as llvm
import numpy as np

from benchmarks.row import Work
from brograph.codegen.llvm import object_code
from brograph.codegen.target import parse_target
from brograph.ir.dtypes import float32

MULTIPLY_ADD_STEPS = 2_000_000
READ_BYTES = 1 << 30  # Far more than a cache holds.
STREAMS = 4
LINE_BYTES = 64
SECONDS_OF_TRIALS = 1.0  # For each limit: long enough to catch a shared host at a quiet moment.


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, work: Work) -> float:
        """The least time that the work could take."""
        return max(work.flops / self.flops_per_second, work.weight_bytes / self.bytes_per_second)


class Probes:
    """Each method is one trial of a bare kernel on so many threads."""

    def __init__(self, threads: int) -> None:
        target = parse_target("host")
        lanes, chains = target.lanes(float32), target.registers * 3 // 4
        template = jinja2.Template(Path(__file__).with_name("limits.ll.j2").read_text())
        source = template.render(lanes=lanes, chains=chains, streams=STREAMS, line_bytes=LINE_BYTES)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._jit = llvm.create_lljit_compiler()
        builder = llvm.JITLibraryBuilder().add_object_img(object_code(source, target))
        self._library = builder.export_symbol("multiply_add").export_symbol("read_streams").link(self._jit, "limits")
        self._vectors = np.ones((threads, chains + 2, lanes), np.float32)
        self._flops = 2 * threads * chains * lanes * MULTIPLY_ADD_STEPS
        # An odd number of lines keeps the streams in different cache sets. Ones, as untouched pages are all one page.
        self._stream_bytes = (READ_BYTES // (threads * STREAMS * LINE_BYTES) | 1) * LINE_BYTES
        self._memory = np.ones((threads, STREAMS * self._stream_bytes), np.uint8)
        self._pool = ThreadPoolExecutor(threads)

    def flops_per_second(self) -> float:
        return self._flops / self._seconds("multiply_add", self._vectors, MULTIPLY_ADD_STEPS)

    def bytes_per_second(self) -> float:
        return self._memory.nbytes / self._seconds("read_streams", self._memory, self._stream_bytes)

    def _seconds(self, name: str, parts: np.ndarray, count: int) -> float:
        """In which a thread for each part ran the kernel on it."""
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library[name])
        barrier = threading.Barrier(len(parts))

        def run(part: np.ndarray) -> tuple[float, float]:
            barrier.wait()
            start = time.perf_counter()
            kernel(part.ctypes.data, count)  # ctypes lets go of the GIL.
            return start, time.perf_counter()

        starts, ends = zip(*self._pool.map(run, parts), strict=True)
        return max(ends) - min(starts)


def measure_limits(threads: int) -> Limits:
    probes = Probes(threads)
    return Limits(_best_of(probes.flops_per_second), _best_of(probes.bytes_per_second))


def _best_of(trial: Callable[[], float]) -> float:
    """Noise can only slow a trial."""
    best, deadline = 0.0, time.perf_counter() + SECONDS_OF_TRIALS
    while time.perf_counter() < deadline:
        best = max(best, trial())
    return best
