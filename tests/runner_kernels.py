"""Tiny kernels that show what the runner did with them."""

import functools
import sys

import numpy as np

from brograph.codegen.llvm import object_code
from brograph.codegen.render import render
from brograph.codegen.target import parse_target
from brograph.runtime.loader import load
from brograph.runtime.runner import ARENA, FIRST_ARRAY, LITERAL, Runner, Step, Table

# `probe` takes a count of arrivals, and one of these for each task. A task waits until `quorum` tasks have arrived,
# which forces them onto different threads, and then fails with `check` unless that is 0.
PROBE = np.dtype(
    [(name, np.int64) for name in ("quorum", "check", "runs", "arrival", "scratch")]
    + [("factors", np.float64, 2), ("product", np.float64)]
)
GAVE_UP = 999
NAP, NAP_LENGTH = ("Sleep", 1) if sys.platform == "win32" else ("usleep", 100)
FAULT_VALUE_OF_TASK_0 = -(2**40)

SOURCE = f"""
%probe = type {{ i64, i64, i64, i64, ptr, double, double, double }}
declare void @{NAP}(i32)

define i64 @probe(ptr %words, i64 %task, ptr %scratch) {{
entry:
  %arrivals = load ptr, ptr %words
  %probes.ptr = getelementptr ptr, ptr %words, i64 1
  %probes = load ptr, ptr %probes.ptr
  %quorum.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 0
  %check.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 1
  %runs.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 2
  %arrival.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 3
  %scratch.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 4
  %first.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 5
  %second.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 6
  %product.ptr = getelementptr %probe, ptr %probes, i64 %task, i32 7
  atomicrmw add ptr %runs.ptr, i64 1 seq_cst
  %arrival = atomicrmw add ptr %arrivals, i64 1 seq_cst
  store i64 %arrival, ptr %arrival.ptr
  store ptr %scratch, ptr %scratch.ptr
  %first = load double, ptr %first.ptr
  %second = load double, ptr %second.ptr
  %product = fmul double %first, %second
  store double %product, ptr %product.ptr
  %value = add i64 %task, {FAULT_VALUE_OF_TASK_0}
  store i64 %value, ptr %scratch
  %quorum = load i64, ptr %quorum.ptr
  br label %look
look:
  %naps = phi i64 [0, %entry], [%naps.next, %nap]
  %arrived = load atomic i64, ptr %arrivals seq_cst, align 8
  %enough = icmp sge i64 %arrived, %quorum
  br i1 %enough, label %done, label %nap
nap:
  call void @{NAP}(i32 {NAP_LENGTH})
  %naps.next = add i64 %naps, 1
  %patient = icmp slt i64 %naps, 200000
  br i1 %patient, label %look, label %give_up
give_up:
  ret i64 {GAVE_UP}
done:
  %check = load i64, ptr %check.ptr
  ret i64 %check
}}

; (target, source, last): target[task] = 3 * source[last - task] + task, which another thread has usually just written.
define i64 @mirror(ptr %words, i64 %task, ptr %scratch) {{
  %target = load ptr, ptr %words
  %source.ptr = getelementptr ptr, ptr %words, i64 1
  %source = load ptr, ptr %source.ptr
  %last.ptr = getelementptr i64, ptr %words, i64 2
  %last = load i64, ptr %last.ptr
  %opposite = sub i64 %last, %task
  %from = getelementptr i64, ptr %source, i64 %opposite
  %old = load i64, ptr %from
  %tripled = mul i64 %old, 3
  %new = add i64 %tripled, %task
  %to = getelementptr i64, ptr %target, i64 %task
  store i64 %new, ptr %to
  ret i64 0
}}

; (target, bytes, *others): fills that many bytes of scratch, and then target[task] = others[task].
define i64 @echo(ptr %words, i64 %task, ptr %scratch) {{
  %bytes.ptr = getelementptr i64, ptr %words, i64 1
  %bytes = load i64, ptr %bytes.ptr
  call void @llvm.memset.p0.i64(ptr %scratch, i8 -1, i64 %bytes, i1 false)
  %target = load ptr, ptr %words
  %others = getelementptr i64, ptr %words, i64 2
  %from = getelementptr i64, ptr %others, i64 %task
  %word = load i64, ptr %from
  %to = getelementptr i64, ptr %target, i64 %task
  store i64 %word, ptr %to
  ret i64 0
}}
"""


def runner_code(target):
    return object_code(render("runner", target=target), target)


@functools.cache
def _host_runner_code():
    return runner_code(parse_target("host"))


def new_runner():
    return Runner(_host_runner_code())


@functools.cache
def kernels():
    return load([object_code(SOURCE, parse_target("host"))], ["probe", "mirror", "echo"])


class Probe:
    """One step of the `probe` kernel, with the memory that it reads and writes."""

    def __init__(self, tasks, quorum=0, flush=False):
        self.arrivals = np.zeros(1, np.int64)
        self.tasks = np.zeros(tasks, PROBE)
        self.tasks["quorum"] = quorum
        arguments = [(LITERAL, self.arrivals.ctypes.data), (LITERAL, self.tasks.ctypes.data)]
        self.step = Step(kernels()["probe"], tasks, flush, arguments)

    def __getitem__(self, field):
        return self.tasks[field]

    @property
    def threads(self):
        """The number of the thread that ran each task, if all threads took part."""
        return np.unique(self["scratch"], return_inverse=True)[1]


def run_probes(runner, threads, *probes):
    runner.run(Table([probe.step for probe in probes], 0, 0), [], threads)


class MirrorChain:
    """Steps that each read all that the one before wrote, from array 0 through the arena to array 1."""

    def __init__(self, steps, tasks):
        self.steps, self.tasks = steps, tasks
        places = [(FIRST_ARRAY, 0), *((ARENA, k % 2 * 8 * tasks) for k in range(steps - 1)), (FIRST_ARRAY + 1, 0)]
        arguments = [[places[k + 1], places[k], (LITERAL, tasks - 1)] for k in range(steps)]
        self.table = Table([Step(kernels()["mirror"], tasks, False, each) for each in arguments], 16 * tasks, 0)

    def check(self, runner, threads, seed=0, calls=1):
        expected = source = np.random.default_rng(seed).integers(0, 2**40, self.tasks)
        for _ in range(self.steps):
            expected = 3 * expected[::-1] + np.arange(self.tasks)
        for _ in range(calls):
            result = np.zeros_like(source)
            runner.run(self.table, [source, result], threads)
            assert np.array_equal(result, expected)
