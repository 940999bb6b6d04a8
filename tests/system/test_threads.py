import functools
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from systems import needs_fork

import brograph as bg

PATIENCE_SECONDS = 120


def together(*jobs):
    """Each job's result. They start at once and are switched often, and a deadlock fails instead of hanging."""
    start = threading.Barrier(len(jobs))
    futures = [Future() for _ in jobs]

    def work(job, future):
        start.wait()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for pair in zip(jobs, futures, strict=True):
            threading.Thread(target=work, args=pair, daemon=True).start()
        return [future.result(PATIENCE_SECONDS) for future in futures]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("wrap", [bg.jit, lambda f: bg.compile(f, bg.Spec(("n",), "float32"))])
def test_eight_threads_call_one_function(wrap):
    function = wrap(lambda x: x * 2 + 1)

    def job(number):
        for step in range(30):
            x = np.arange((17, 100_000)[step % 2], dtype=np.float32) + number
            assert_array_equal(function(x).numpy(), x * 2 + 1)

    together(*(functools.partial(job, number) for number in range(8)))


@pytest.mark.filterwarnings("error")
def test_threads_that_make_the_same_trace_at_once_are_not_told_that_arguments_change():
    function = bg.jit(lambda x: x * 3 + 1)
    inputs = [np.ones(5 + number % 2, np.float32) for number in range(32)]

    results = together(*(functools.partial(function, x) for x in inputs))

    for x, result in zip(inputs, results, strict=True):
        assert_array_equal(result.numpy(), x * 3 + 1)


def test_writers_take_turns_and_readers_see_whole_updates():
    first, second = (bg.State(np.zeros(50_000, np.int32)) for _ in range(2))

    def incrementer(*states):
        def increment():
            for state in states:
                state.value += 1
            return states[0].value[0]

        return bg.compile(increment)

    # They touch the states in opposite orders.
    forward, backward = incrementer(first, second), incrementer(second, first)
    difference = bg.compile(lambda: first.value - second.value)

    def write(program):
        return [program().item() for _ in range(50)]

    def read():
        for _ in range(50):
            assert not difference().numpy().any()
            assert np.ptp(first.value.numpy()) == 0

    *counts, _, _ = together(*[lambda: write(forward), lambda: write(backward)] * 2, read, read)
    assert sorted(count for each in counts for count in each) == list(range(1, 201))


def test_threads_realize_overlapping_graphs():
    links = [bg.asarray(np.zeros(4, np.int32))]
    for _ in range(12):
        links.append(links[-1] + 1)

    def job(seed):
        with bg.options(eager=True):
            for number in np.random.default_rng(seed).permutation(len(links)):
                assert links[number].tolist() == [number] * 4

    together(*(functools.partial(job, seed) for seed in range(8)))


def test_a_trace_does_not_reach_other_threads():
    state = bg.State(1.0)
    tracing, done = threading.Event(), threading.Event()

    def traced():
        state.value += 1
        tracing.set()
        assert done.wait(PATIENCE_SECONDS)

    def outside():
        assert tracing.wait(PATIENCE_SECONDS)
        try:
            return (bg.State(2.0).value + state.value).item()
        finally:
            done.set()

    assert together(bg.jit(traced), outside) == [None, 3]
    assert state.value.item() == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@needs_fork
def test_a_forked_child_computes():
    x = np.arange(1_000_000, dtype=np.float32)
    function = bg.jit(lambda x: x * 2 + 1)
    with bg.options(threads=2):
        function(x)
        child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.alarm(PATIENCE_SECONDS)
                assert_array_equal(function(x).numpy(), x * 2 + 1)
                [lazy] = together(lambda: (bg.asarray(x) - 3).numpy())
                assert_array_equal(lazy, x - 3)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert_array_equal(function(x).numpy(), x * 2 + 1)


def test_a_state_dict_is_of_one_step_while_another_thread_trains():
    model = bg.nn.Module()
    model.parts = [bg.State(0.0) for _ in range(20)]
    step = bg.compile(lambda: [setattr(part, "value", part.value + 1) for part in model.parts])
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [step() for _ in range(2000)])
        while not training.done():
            assert len({value.item() for value in model.state_dict().values()}) == 1
