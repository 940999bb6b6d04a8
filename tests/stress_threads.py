"""Looks for crashes in a first compile by many threads: `python stress_threads.py RUNS [FIRST_SEED]`.

Each run is a forked child with empty caches, which switches threads and collects garbage far more often than usual.
`PYTHONMALLOC=debug` turns more of the damage to memory into a crash.
"""

import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
from numpy.testing import assert_array_equal

import brograph as bg

THREADS = 8
ROUNDS = 12
PATIENCE_SECONDS = 300


def one_run(seed):
    choose = random.Random(seed).choice
    function, start = bg.jit(lambda x: x * 2 + 1), threading.Barrier(THREADS)

    def job(number):
        for length in range(17, 17 + ROUNDS):
            start.wait()
            x = np.arange(length, dtype=np.float32) + number
            assert_array_equal(function(x).numpy(), x * 2 + 1)

    sys.setswitchinterval(choose((1e-6, 1e-5, 1e-4)))
    gc.set_threshold(choose((10, 100, 700)), choose((2, 10)), choose((2, 10)))
    with ThreadPoolExecutor(THREADS) as pool:
        jobs = [pool.submit(job, number) for number in range(THREADS)]
        done, _ = wait(jobs, return_when=FIRST_EXCEPTION)
        start.abort()
        for each in done:
            each.result()
    gc.collect()


def status_of_run(seed):
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE_SECONDS)
            os.environ["BROGRAPH_CACHE_DIR"] = folder
            try:
                one_run(seed)
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(runs, first_seed=0):
    faulthandler.enable()
    # The imports, the templates and the runner are most of a first compile, and the children need not repeat them.
    with tempfile.TemporaryDirectory() as folder, bg.options(cache_dir=folder):
        bg.compile(lambda x: x - 3, np.ones(5, np.float32))
    warnings.filterwarnings("ignore", "jit: .* has been traced")
    statuses = Counter()
    for seed in range(first_seed, first_seed + runs):
        statuses[status := status_of_run(seed)] += 1
        if status:
            print(f"seed {seed}: status {status}", flush=True)
    print(f"{runs} runs, {runs - statuses[0]} failed")
    return statuses[0] != runs


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
