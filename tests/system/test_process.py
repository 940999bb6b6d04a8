"""Living in a real process: signals, forks, threads, limits and exit. Each test has a process of its own."""

import subprocess
import sys
from pathlib import Path

import process_scenarios as scenarios
import pytest
from systems import needs_fork, needs_proc

QUICK = [
    scenarios.ctrl_c_ends_an_endless_loop,
    scenarios.ctrl_c_waits_for_writes_unless_it_is_repeated,
    scenarios.a_handler_that_returns_leaves_the_call_right,
    scenarios.a_preempted_run_saves_one_whole_step,
    scenarios.forks_while_other_threads_call_and_compile,
    scenarios.forks_during_an_import,
    scenarios.forks_during_a_cached_property,
    scenarios.nothing_is_imported_where_a_fork_could_come,
    scenarios.an_error_of_llvm_can_be_collected,
    scenarios.an_exit_function_may_wait_for_a_thread_that_compiles,
    scenarios.a_failed_allocation_harms_nothing,
    scenarios.sizes_beyond_any_memory_are_refused,
    scenarios.exit_with_daemon_threads_in_calls,
]
SLOW = [
    scenarios.ctrl_c_ends_a_long_program,
    scenarios.ctrl_c_at_any_moment_of_a_compile,
    scenarios.forks_at_any_moment_of_a_first_compile,
    scenarios.pools_of_processes_take_programs,
    scenarios.many_threads_start_at_once,
    scenarios.a_quota_limits_the_threads,
    scenarios.a_full_cache_disk_costs_only_time,
    scenarios.exit_with_a_daemon_thread_in_llvm,
]
NEEDS = {
    scenarios.forks_while_other_threads_call_and_compile: needs_fork,
    scenarios.forks_during_an_import: needs_fork,
    scenarios.forks_during_a_cached_property: needs_fork,
    scenarios.forks_at_any_moment_of_a_first_compile: needs_fork,
    scenarios.ctrl_c_at_any_moment_of_a_compile: needs_fork,
    scenarios.a_failed_allocation_harms_nothing: needs_proc,
    scenarios.many_threads_start_at_once: needs_proc,
    scenarios.a_quota_limits_the_threads: needs_proc,
    scenarios.a_full_cache_disk_costs_only_time: needs_proc,
    scenarios.exit_with_a_daemon_thread_in_llvm: needs_proc,
}


def marked(scenario):
    marks = NEEDS.get(scenario), pytest.mark.slow if scenario in SLOW else None
    return pytest.param(scenario, marks=list(filter(None, marks)))


@pytest.mark.parametrize("scenario", list(map(marked, QUICK + SLOW)))
def test_a_process(scenario):
    scenarios.play(scenarios.__file__, scenario.__name__)


def test_threads_that_share_caches_use_no_freed_memory(monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    scenarios.play(scenarios.__file__, scenarios.threads_meet_inside_the_keys_of_caches.__name__)


@pytest.mark.slow
def test_first_compiles_under_stress(monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    command = [sys.executable, Path(__file__).parents[1] / "stress_threads.py", "40"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "40 runs, 0 failed\n", done.stderr


FORK_DURING_AN_IMPORT = """
import os, signal, sys, threading, time
from brograph.system.interrupts import uninterrupted

signal.alarm(120)
assert "logging" not in sys.modules
{before}
inside, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def work():
    with uninterrupted():
        inside.set()
        forking.wait()
        time.sleep(0.2)
        import logging
        logging.getLogger("one")

threading.Thread(target=work).start()
inside.wait()
child = os.fork()
other = threading.Thread(target=sys.modules["logging"].getLogger, args=["another"])
other.start()
other.join()
print(os.waitpid(child, 0)[1] if child else "child")
"""


@pytest.mark.parametrize("before", ["", "import logging"], ids=["during the fork", "after brograph"])
@needs_fork
def test_a_fork_waits_for_a_thread_that_logs_whenever_logging_is_imported(before):
    command = [sys.executable, "-W", "ignore", "-c", FORK_DURING_AN_IMPORT.format(before=before)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("child\n0\n", "")


def pretending(pretence, monkeypatch):
    monkeypatch.delenv("BROGRAPH_EAGER", raising=False)
    script = f"""
import os, platform, sys, numpy
{pretence}
import brograph as bg
print([bg.jit(lambda x: x + 1)(numpy.arange(n)).tolist() for n in (1, 2)], bg.stats().kernel_launches)
"""
    return subprocess.run([sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("pretence", "named"),
    [
        ("platform.machine = lambda: 'riscv64'", "riscv64"),
        ("platform.system = lambda: 'FreeBSD'", "FreeBSD"),
        ("sys.maxsize = 2**31 - 1", "32-bit"),
        (
            "import llvmlite.binding as llvm; platform.machine = lambda: 'x86_64'\n"
            "llvm.get_host_cpu_features = lambda: {'sse2': True, 'sse3': True, 'sse4.2': False}",
            "this x86_64 CPU",
        ),
    ],
    ids=["architecture", "system", "pointers", "x86-64-v1"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="pretends through what Linux is asked")
def test_an_unsupported_machine_runs_eagerly_with_one_warning(pretence, named, monkeypatch):
    done = pretending(pretence, monkeypatch)
    assert done.stdout == "[[1], [1, 2]] 0\n"
    assert done.stderr.count("RuntimeWarning: brograph compiles for") == 1 and named in done.stderr
