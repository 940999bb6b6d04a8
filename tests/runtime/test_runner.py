import contextlib
import ctypes
import ctypes.util
import multiprocessing
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from runner_kernels import FAULT_VALUE_OF_TASK_0, MirrorChain, Probe, kernels, new_runner, run_probes, runner_code
from systems import C_LIBRARY, WINDOWS, needs_fork

from brograph.codegen.target import parse_target
from brograph.runtime.runner import (
    ALIGNMENT,
    ARENA,
    FIRST_ARRAY,
    LITERAL,
    KernelFault,
    Step,
    Table,
    references,
    release_workspaces,
)

HANG_SECONDS = 60
SUBNORMAL = 2.0**-1030

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")
forks = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def runner():
    return new_runner()


def in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(HANG_SECONDS)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_the_runner_compiles_for_every_target(name):
    assert b"brograph_run" in runner_code(parse_target(name))


# Past 65535 tasks, one claim holds several.
@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_task_runs_once(runner, threads):
    probes = [Probe(tasks) for tasks in (0, 1, 2, 3, 7, 64, 1, 1001, 2, 65535, 65536, 131071, 5)]
    run_probes(runner, threads, *probes)
    for probe in probes:
        assert (probe["runs"] == 1).all()
        assert probe.arrivals[0] == len(probe.tasks)


@pytest.mark.parametrize("threads", [9, 16, 17, 64])
def test_several_crews_run_every_task_once_and_see_the_step_before(runner, threads):
    probes = [Probe(tasks) for tasks in (threads, 3, 1001, 9, 8, 2 * threads + 1, 65536, 17)]
    run_probes(runner, threads, *probes)
    assert all((probe["runs"] == 1).all() for probe in probes)
    MirrorChain(200, 257).check(runner, threads, calls=5)


def test_sleeping_workers_wake_each_other(runner):
    for threads in (40, 7, 64, 22):
        time.sleep(0.05)
        probe = Probe(threads, quorum=threads)
        run_probes(runner, threads, probe)
        assert len(np.unique(probe["scratch"])) == threads


def test_one_free_thread_takes_the_tasks_of_every_crew(runner):
    probe = Probe(40, quorum=20)
    probe["quorum"][:38:2] = 40
    run_probes(runner, 20, probe)
    assert (probe.threads[1::2] == 19).all()


def test_a_second_caller_gets_the_cores_that_are_left(monkeypatch):
    monkeypatch.setattr("brograph.runtime.runner.available_cores", lambda: 8)
    runner, blocked, other = new_runner(), Probe(3, quorum=4), Probe(500, quorum=5)
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(run_probes, runner, 3, blocked)
        while blocked.arrivals[0] < 3 and not running.done():
            time.sleep(0.001)
        run_probes(runner, 8, other)
        blocked.arrivals[0] = 4
        running.result()
    assert len(np.unique(other["scratch"])) == 5
    run_probes(runner, 8, Probe(8, quorum=8))
    chain = MirrorChain(50, 64)
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(lambda seed: chain.check(runner, 2 + seed, seed, calls=30), range(6)))


@pytest.mark.parametrize(
    ("tasks", "most", "threads", "shards"), [(2, 32, 2, 1), (3, 32, 2, 2), (6, 32, 16, 8), (2, 5, 64, 4)]
)
def test_tasks_are_cut_into_as_few_shards_as_keep_the_threads_busy(runner, tasks, most, threads, shards):
    probe = Probe(tasks)
    runner.run(Table([probe.step._replace(shards=most)], 0, 0), [], threads)
    assert (probe["runs"] == shards).all()


def test_touching_writes_once_to_each_whole_page(runner):
    memory = np.ones(5 * 4096 + 100, np.uint8)
    runner.touch(memory, 3)
    assert np.flatnonzero(memory == 0).tolist() == list(range(0, 5 * 4096, 4096))


def test_a_table_may_be_empty(runner):
    assert runner.profile(Table([], 0, 0), [], 2) == []


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("tasks", [2, 3, 257])
def test_a_step_sees_all_that_the_one_before_wrote(runner, threads, tasks):
    MirrorChain(500, tasks).check(runner, threads, calls=20)


@pytest.mark.parametrize(("threads", "tasks"), [(2, 2), (2, 9), (3, 12), (4, 103)])
def test_each_thread_starts_on_its_own_contiguous_share(runner, threads, tasks):
    probes = [Probe(tasks, quorum=threads) for _ in range(3)]
    run_probes(runner, threads, *probes)
    for probe in probes:
        starts = np.flatnonzero(probe["arrival"] < threads)
        assert starts.tolist() == [thread * tasks // threads for thread in range(threads)]
        assert probe.threads[starts].tolist() == list(range(threads))


def test_a_free_thread_steals_from_the_end_of_a_busy_ones_share(runner):
    probe = Probe(10, quorum=2)
    probe["quorum"][0] = 10
    run_probes(runner, 2, probe)
    assert probe.threads.tolist() == [0] + [1] * 9
    assert (np.argsort(probe["arrival"][1:]) + 1).tolist() == [5, 6, 7, 8, 9, 4, 3, 2, 1]


def test_a_run_uses_no_more_threads_than_it_asked_for(runner):
    for threads in (6, 2, 1, 3):
        probe = Probe(5000, quorum=threads)
        run_probes(runner, threads, probe)
        assert len(np.unique(probe["scratch"])) == threads


def test_each_thread_has_aligned_scratch_of_its_own(runner):
    probe = Probe(3, quorum=3)
    runner.run(Table([probe.step], 0, 100_001), [], 3)
    assert (probe["scratch"] % ALIGNMENT == 0).all()
    assert (np.diff(probe["scratch"]) >= 100_001).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_arguments_are_resolved_out_of_reach_of_the_scratch(runner, threads):
    view, constant = np.arange(9.0)[3:], np.ones(2)
    literals = [0, -1, 2**63 - 1, 2**64 - 2, *range(2000)]
    arguments = [(ARENA, 128), (FIRST_ARRAY + 1, 8), (FIRST_ARRAY + 2, -8), *((LITERAL, word) for word in literals)]
    words = np.zeros(len(arguments), np.uint64)
    step = Step(kernels()["echo"], len(words), False, [(FIRST_ARRAY, 0), (LITERAL, 10_001), *arguments])
    with runner.workspace(256, 0, 1) as space:
        runner.run(Table([step], 256, 10_001), [words, view], threads, references([constant]), space)
        addresses = [space.arena.ctypes.data + 128, view.ctypes.data + 8, constant.ctypes.data - 8]
    assert words.tolist() == addresses + [word % 2**64 for word in literals]


def test_a_lent_workspace_keeps_its_arena_between_runs(runner):
    source, result = np.array([1, 2]), np.zeros(2, np.int64)
    first, second = (
        Table([Step(kernels()["mirror"], 2, False, [*places, (LITERAL, 1)])], 16, scratch_bytes)
        for places, scratch_bytes in [([(ARENA, 0), (FIRST_ARRAY, 0)], 0), ([(FIRST_ARRAY, 0), (ARENA, 0)], 2**20)]
    )
    with runner.workspace(16, 0, 1) as space:
        assert space.arena.ctypes.data % ALIGNMENT == 0
        runner.run(first, [source], 1, workspace=space)
        MirrorChain(4, 50).check(runner, 2)
        runner.run(second, [result], 2, workspace=space)
    assert result.tolist() == [12, 19]


def test_idle_workspaces_are_reused_until_they_are_released(runner):
    with runner.workspace(2**22, 0, 1) as large:
        pass
    release_workspaces(larger_than=large.nbytes)
    with runner.workspace(0, 0, 1) as space:
        assert space is large
    release_workspaces(larger_than=large.nbytes - 1)
    with runner.workspace(0, 0, 1) as space:
        assert space is not large


def test_misuse_is_refused_before_anything_runs(runner):
    table = MirrorChain(2, 4).table
    with pytest.raises(ValueError, match="needs 2 arrays, not 1"):
        runner.run(table, [np.zeros(4, np.int64)], 1)
    with runner.workspace(0, 0, 1) as space, pytest.raises(ValueError, match="needs an arena of"):
        runner.run(Table([], space.arena_bytes + 1, 0), [], 1, workspace=space)
    with pytest.raises(TypeError, match="NumPy array, not list"):
        references([[1]])
    with pytest.raises(TypeError, match="holds addresses"):
        pickle.dumps(table)


def test_a_profile_has_a_time_for_each_step(runner):
    probes = [Probe(50_000), Probe(50_000)]
    times = runner.profile(Table([probe.step for probe in probes], 0, 0), [], 2)
    assert len(times) == 2
    assert all(0 < nanoseconds < HANG_SECONDS * 10**9 and turns == 1 for nanoseconds, turns in times)


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("failing", [[0], [99], [75, 50, 26], range(100)], ids=["first", "last", "some", "all"])
def test_a_fault_names_the_lowest_task_and_ends_the_run(runner, threads, failing):
    before, faulty, after = Probe(100), Probe(100, quorum=threads), Probe(100)
    faulty["check"][list(failing)] = np.array(failing) + 1
    with pytest.raises(KernelFault) as caught:
        run_probes(runner, threads, before, faulty, after)
    fault, task = caught.value, min(failing)
    assert (fault.step, fault.check, fault.value) == (1, task + 1, FAULT_VALUE_OF_TASK_0 + task)
    assert (before["runs"] == 1).all()
    assert not after["runs"].any()
    # The next call works, and has the pool.
    again = Probe(100, quorum=threads)
    run_probes(runner, threads, again)
    assert (again["runs"] == 1).all()


def test_a_fault_survives_pickling():
    assert vars(pickle.loads(pickle.dumps(KernelFault(1, 2, -3)))) == {"step": 1, "check": 2, "value": -3}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("factors", [(SUBNORMAL, 2.0**100), (2.0**-1000, 2.0**-30)], ids=["operand", "result"])
def test_only_flagged_steps_flush_subnormals(runner, threads, factors):
    probes = [Probe(threads, quorum=threads, flush=flush) for flush in (False, True, False, True)]
    for probe in probes:
        probe["factors"][:] = factors
    run_probes(runner, threads, *probes)
    exact = factors[0] * factors[1]
    assert exact.hex() != (0.0).hex()
    assert [probe["product"].tolist() for probe in probes] == [[exact] * threads, [0.0] * threads] * 2


@contextlib.contextmanager
def rounding_upward():
    libm = C_LIBRARY if WINDOWS else ctypes.CDLL(ctypes.util.find_library("m"))
    assert libm.fesetround(0x200 if WINDOWS else 0x800 if parse_target("host").arch == "x86_64" else 0x400000) == 0
    try:
        yield
    finally:
        libm.fesetround(0)


@pytest.mark.parametrize("check", [0, 1], ids=["success", "fault"])
def test_kernels_ignore_the_callers_float_mode_and_restore_it(check):
    runner = new_runner()  # Its workers start under the odd mode, and inherit it.
    factor = 1 + 2.0**-52
    probe = Probe(2, quorum=2, flush=True)
    probe["factors"][:], probe["check"][:] = factor, check
    with rounding_upward():
        with pytest.raises(KernelFault) if check else contextlib.nullcontext():
            run_probes(runner, 2, probe)
        callers_square, callers_subnormal = factor * factor, SUBNORMAL * 2
    assert probe["product"].tolist() == [1 + 2 * 2.0**-52] * 2
    assert callers_square == 1 + 3 * 2.0**-52
    assert callers_subnormal.hex() == "0x0.0200000000000p-1022"


def test_eight_python_threads_share_a_table(runner):
    chain = MirrorChain(50, 64)
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda seed: chain.check(runner, 1 + seed % 3, seed, calls=100), range(8)))


def test_a_run_waits_for_neither_the_gil_nor_the_pool(runner):
    blocked, other = Probe(2, quorum=3), Probe(8)
    with ThreadPoolExecutor(1) as caller:
        running = caller.submit(run_probes, runner, 2, blocked)
        while blocked.arrivals[0] < 2 and not running.done():
            time.sleep(0.001)
        run_probes(runner, 2, other)
        blocked.arrivals[0] = 3
        running.result()
    assert (other["runs"] == 1).all()


@forks
@needs_fork
def test_a_child_forked_in_the_middle_of_a_run_gets_its_own_threads(runner):
    chain, blocked = MirrorChain(20, 64), Probe(2, quorum=3)

    def child():
        run_probes(runner, 3, Probe(3, quorum=3))
        chain.check(runner, 2)

    in_forked_child(child)
    caller = threading.Thread(target=run_probes, args=(runner, 2, blocked))
    caller.start()
    while blocked.arrivals[0] < 2 and caller.is_alive():
        time.sleep(0.001)
    in_forked_child(child)
    blocked.arrivals[0] = 3
    caller.join()
    chain.check(runner, 2)


@linux_only
@forks
def test_many_threads_on_one_core_do_not_collapse(runner):
    # If each of these 200,000 steps waited for every thread to be scheduled, they would take many minutes.
    chain = MirrorChain(1000, 64)

    def child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        chain.check(runner, 32, calls=200)

    in_forked_child(child)


def scheduling(thread):
    """A thread's state, and how often it has left a core."""
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]


@linux_only
def test_workers_start_when_needed_and_sleep_between_calls():
    runner, others = new_runner(), set(os.listdir("/proc/self/task"))
    run_probes(runner, 3, Probe(1))
    run_probes(runner, 1, Probe(9))
    assert set(os.listdir("/proc/self/task")) <= others
    for _ in range(2):
        run_probes(runner, 3, Probe(3, quorum=3))
        workers = set(os.listdir("/proc/self/task")) - others
        assert len(workers) == 2
        for _ in range(HANG_SECONDS * 10):
            before = [scheduling(worker) for worker in workers]
            time.sleep(0.1)
            if before == [scheduling(worker) for worker in workers] and all("sleeping" in each[0] for each in before):
                break
        else:
            pytest.fail("the workers kept running")
