"""A long run: batches in worker processes, which a native crash or a hang costs only the worker."""

import concurrent.futures
import contextlib
import faulthandler
import itertools
import multiprocessing
import tempfile
import threading
from pathlib import Path

from fuzz.search import HANG_SECONDS, Findings, search, verdict, verdict_of_a_child

BATCH = 250


def _batch(count, seed, shrink, reached, running):
    def judge(case):
        running.write_text(repr(case))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            return verdict(case)
        finally:
            faulthandler.cancel_dump_traceback_later()

    faulthandler.enable()
    return search(count, seed, judge, shrink, reached)


class _Worker:
    """A process that is replaced when it dies. The file `running` holds the case that it is checking."""

    def __init__(self, running, prepare):
        self.running, self.prepare = running, prepare
        self._start()

    def _start(self):
        self.process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self.prepare)

    def run(self, count, seed, shrink, reached):
        self.running.write_text("(none)")
        with contextlib.suppress(concurrent.futures.BrokenExecutor):
            return self.process.submit(_batch, count, seed, shrink, reached, self.running).result()
        self.process.shutdown()
        self._start()
        findings = self.process.submit(search, count, seed, verdict_of_a_child, shrink, reached).result()
        if not findings.failures:
            findings.failures.append(f"a process died, but not again in the same case:\n{self.running.read_text()}")
        return findings


def campaign(count, seed, processes=1, shrink=True, max_failures=10, say=print, prepare=None):
    """Runs batches with the seeds from `seed` on, until `count` different programs have run.

    A batch ends at its first failure. Each worker calls `prepare` when it starts.
    """
    total, seeds, lock, has_ended = Findings(), itertools.count(seed), threading.Lock(), threading.Event()

    def serve(running):
        worker = _Worker(running, prepare)
        try:
            while not has_ended.is_set() and len(total.ran) < count and len(total.failures) < max_failures:
                with lock:
                    own_seed, reached = next(seeds), set(total.reached)
                findings = worker.run(min(BATCH, count), own_seed, shrink, reached)
                with lock:
                    total.add(findings)
                    for failure in findings.failures:
                        say(f"\nFAILED with --seed {own_seed} --count {min(BATCH, count)}: {failure}")
                    say(f"seed {own_seed}: {len(total.ran)} graphs so far, {len(total.failures)} failed")
        finally:
            has_ended.set()
            worker.process.shutdown()

    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(processes) as threads:
        try:
            list(threads.map(serve, [Path(folder, str(number)) for number in range(processes)]))
        finally:
            has_ended.set()
    return total
