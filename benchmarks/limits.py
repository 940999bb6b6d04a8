"""The machine's limits: its float32 multiply-add peak, and how fast it reads memory."""

import ctypes
import math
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


def measure_limits(threads: int) -> Limits:
    target = parse_target("host")
    lanes, chains = target.lanes(float32), target.registers * 3 // 4
    template = jinja2.Template(Path(__file__).with_name("limits.ll.j2").read_text())
    source = template.render(lanes=lanes, chains=chains, streams=STREAMS, line_bytes=LINE_BYTES)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    jit = llvm.create_lljit_compiler()
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(source, target))
    library = builder.export_symbol("multiply_add").export_symbol("read_streams").link(jit, "limits")
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    vectors = np.ones((threads, chains + 2, lanes), np.float32)
    flops = 2 * threads * chains * lanes * MULTIPLY_ADD_STEPS
    flop_seconds = _best_seconds(kernel(library["multiply_add"]), vectors, MULTIPLY_ADD_STEPS)

    # An odd number of lines keeps the streams in different cache sets. Ones, since untouched pages are all one page.
    stream_bytes = (READ_BYTES // (threads * STREAMS * LINE_BYTES) | 1) * LINE_BYTES
    memory = np.ones((threads, STREAMS * stream_bytes), np.uint8)
    read_seconds = _best_seconds(kernel(library["read_streams"]), memory, stream_bytes)
    return Limits(flops / flop_seconds, memory.nbytes / read_seconds)


def _best_seconds(kernel: Callable[[int, int], None], parts: np.ndarray, count: int) -> float:
    """The shortest time in which a thread for each part ran the kernel on it. Noise can only lengthen a trial."""
    barrier = threading.Barrier(len(parts))

    def run(part: np.ndarray) -> tuple[float, float]:
        barrier.wait()
        start = time.perf_counter()
        kernel(part.ctypes.data, count)  # ctypes lets go of the GIL.
        return start, time.perf_counter()

    def trial() -> float:
        starts, ends = zip(*pool.map(run, parts), strict=True)
        return max(ends) - min(starts)

    best, deadline = math.inf, time.perf_counter() + SECONDS_OF_TRIALS
    with ThreadPoolExecutor(len(parts)) as pool:
        while time.perf_counter() < deadline:
            best = min(best, trial())
    return best
