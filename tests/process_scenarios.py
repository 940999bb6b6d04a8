"""What may happen to a process that uses brograph. `python process_scenarios.py NAME` plays one, and prints "done"."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal
from systems import after_working, press_ctrl_c

import brograph as bg
from brograph.system.cpus import available_cores
from brograph.system.errors import CompilerError

PATIENCE_SECONDS = 300
LARGE = np.arange(500_000, dtype=np.float32)
NEVER = np.int64(2**62)


def play(script, name):
    """Runs a scenario in a new process, which must end well and complain of nothing."""
    environment = {key: value for key, value in os.environ.items() if key != "BROGRAPH_THREADS"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", script, name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", ""), done.stderr


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def affine():
    return bg.compile(lambda x: x * 2 + 1, bg.Spec(("n",), "float32"))


def assert_computes(program, x=LARGE):
    assert_array_equal(program(x).numpy(), x * 2 + 1)


def count_to(limit):
    return bg.while_loop(lambda count: count < limit, lambda count: count + 1, bg.asarray(np.int64(0)))


def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE_SECONDS // 4)
        try:
            function()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, status


def forever(function):
    """Repeats a call in a daemon thread, and returns when it has been made once."""
    called = threading.Event()

    def repeat():
        while True:
            function()
            called.set()

    threading.Thread(target=repeat, daemon=True).start()
    called.wait()


def ctrl_c_ends_an_endless_loop():
    total = bg.State(np.int64(5))

    def add(limit):
        total.value += count_to(limit)

    pure, writing = bg.compile(count_to, NEVER), bg.compile(add, NEVER)
    for program in (pure, writing):
        program(np.int64(1))
        timer = threading.Timer(0.05, press_ctrl_c)
        with raises(KeyboardInterrupt):
            timer.start()
            program(NEVER)
    writing(np.int64(3))
    assert (pure(np.int64(7)).item(), total.value.item()) == (7, 9)


def ctrl_c_ends_a_long_program():
    weight, done = bg.asarray(np.eye(1024, dtype=np.float32)), bg.State(False)

    def chain(x):
        for _ in range(400):
            x = x @ weight
        done.value = x.max() > 0

    program = bg.compile(chain, bg.Spec(("rows", 1024), "float32"))
    program(np.zeros((1, 1024), np.float32))
    assert not done.value.item()
    with raises(KeyboardInterrupt), after_working(0.05):
        program(np.ones((1024, 1024), np.float32))
    assert not done.value.item()
    program(np.ones((1, 1024), np.float32))
    assert done.value.item()


def ctrl_c_waits_for_writes_unless_it_is_repeated():
    # Too large to be kept aside, so the first is written before the loop that depends on it.
    first, second = bg.State(np.zeros(2**21, np.int64)), bg.State(np.int64(0))

    def step(limit):
        first.value += 1
        second.value += count_to(limit + first.value.min() * 0)

    program, limit, seconds = bg.compile(step, NEVER), 2**18, 0
    while seconds < 0.3:  # Long enough to pause.
        limit, began = limit * 2, time.process_time()
        program(np.int64(limit))
        seconds = time.process_time() - began
    program.reset()
    with raises(KeyboardInterrupt), after_working(0.08):
        program(np.int64(limit))
    assert (np.unique(first.value.numpy()).tolist(), second.value.item()) == ([1], limit)

    presses = iter(range(2))

    def twice(*_):
        for _ in presses:
            raise KeyboardInterrupt

    with raises(KeyboardInterrupt), after_working(0.15, twice, every=0.15):
        program(NEVER)
    with raises(RuntimeError, "a call failed while writing it (KeyboardInterrupt())"):
        _ = second.value
    program.reset()
    program(np.int64(4))
    assert second.value.item() == 4


def a_handler_that_returns_leaves_the_call_right():
    def add_up(limit):
        start = bg.asarray(np.int64(0)), bg.zeros(LARGE.shape, dtype="int32")
        return bg.while_loop(lambda carry: carry[0] < limit, lambda carry: (carry[0] + 1, carry[1] + 1), start)[1]

    program, other, limit, pauses = bg.compile(add_up, NEVER), affine(), 256, []

    def handler(_, frame):
        pauses.append(frame.f_code.co_name == "resume")
        assert_computes(other)

    while sum(pauses) < 2:
        limit *= 2
        with after_working(0.05, handler, every=0.05):
            result = program(np.int64(limit)).numpy()
        assert (result == limit).all()


def a_preempted_run_saves_one_whole_step():
    from brograph import nn, optim

    x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    model = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.1), nn.Linear(256, 256))
    optimiser = optim.AdamW(model.parameters(), lr=0.01)
    step = bg.jit(lambda x: optimiser.step(nn.value_and_grad(model, lambda: bg.mse_loss(model(x), x))()[1]))

    def train_until_stopped(seconds, path):
        signal.signal(signal.SIGTERM, lambda *_: (nn.save_checkpoint(path, model, optimiser), sys.exit()))
        with raises(SystemExit), after_working(seconds, lambda *_: signal.raise_signal(signal.SIGTERM)):
            while True:
                step(x)

    with tempfile.TemporaryDirectory() as folder:
        start, saved, again = (Path(folder, f"{name}.safetensors") for name in ("start", "saved", "again"))
        nn.save_checkpoint(start, model, optimiser)
        # The first is stopped while it compiles.
        for seconds in (0.3, *np.linspace(0.004, 0.04, 9)):
            nn.load_checkpoint(start, model, optimiser)
            train_until_stopped(seconds, saved)
            nn.load_checkpoint(saved, model, optimiser)
            steps = optimiser.steps
            nn.load_checkpoint(start, model, optimiser)
            for _ in range(steps):
                step(x)
            nn.save_checkpoint(again, model, optimiser)
            assert saved.read_bytes() == again.read_bytes()
            step(x)


def ctrl_c_at_any_moment_of_a_compile():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)

    def check(rows):
        weight = np.ones((rows, 6), np.float32)
        program = bg.compile(lambda x: bg.linear(x, weight).max(axis=0), x)
        assert_array_equal(program(x).numpy(), (x @ weight.T).max(axis=0))

    def interrupt_then_finish(seconds, rows):
        with tempfile.TemporaryDirectory() as folder, bg.options(cache_dir=folder):
            with raises(KeyboardInterrupt), after_working(seconds):
                check(rows)
                for _ in range(10**8):
                    pass
            check(rows)
            # A lock that the main thread had been left holding would stop only another.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(check, rows + 100).result()

    # Each in a process that has yet to import the compiler.
    for number, seconds in enumerate(np.linspace(0.004, 0.6, 16)):
        in_child(lambda number=number, seconds=seconds: interrupt_then_finish(seconds, number + 1))


def forks_while_other_threads_call_and_compile():
    program, state, sizes = affine(), bg.State(np.zeros(2**20, np.int32)), iter(range(1, 10**9))

    def increment():
        state.value += 1

    step = bg.compile(increment)

    def child():
        assert_computes(program)
        assert (bg.asarray(LARGE[:5]) - 3).tolist() == [-3, -2, -1, 0, 1]
        try:
            assert np.ptp(state.value.numpy()) == 0
        except RuntimeError as error:
            assert "when this process was forked" in str(error)
        step.reset()
        step()
        assert (state.value.numpy() == 1).all()

    forever(step)
    forever(lambda: assert_computes(program))
    forever(lambda: bg.compile(lambda x: x - 3, LARGE[: next(sizes)]))
    for _ in range(5):
        in_child(child)


def fork_while_a_first_compile_is_at(is_the_place):
    """Another thread stays for a while where `is_the_place(frame)` first holds, and the child compiles the same."""
    arrived, forked = threading.Event(), threading.Event()

    def linger(frame, event, _):
        if event == "call" and is_the_place(frame):
            sys.setprofile(None)
            arrived.set()
            forked.wait(0.2)  # The fork may be waiting for it.

    def compute():
        with tempfile.TemporaryDirectory() as folder, bg.options(cache_dir=folder):
            assert_computes(affine())

    def work():
        sys.setprofile(linger)
        compute()

    os.register_at_fork(after_in_parent=forked.set)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(work)
        assert arrived.wait(PATIENCE_SECONDS / 4), compiling.result()
        in_child(compute)
        compiling.result()


def within(path, function):
    return lambda frame: frame.f_code.co_name == function and frame.f_code.co_filename.endswith(path)


def forks_during_an_import():
    # It goes on to take the lock of `logging`, which a fork takes too.
    fork_while_a_first_compile_is_at(within("networkx/__init__.py", "<module>"))


def forks_during_a_cached_property():
    fork_while_a_first_compile_is_at(within("networkx/classes/digraph.py", "in_degree"))


def forks_at_any_moment_of_a_first_compile():
    places = [
        within("llvmlite/__init__.py", "<module>"),
        within("llvmlite/binding/ffi.py", "<module>"),
        within("jinja2/environment.py", "<module>"),
        within("jinja2/utils.py", "__setitem__"),
        within("graph.py", "in_order"),
        within("graph.py", "structure"),
        within("llvmlite/binding/targets.py", "emit_object"),
        within("llvmlite/binding/orcjit.py", "link"),
    ]
    for place in places:
        in_child(lambda place=place: fork_while_a_first_compile_is_at(place))


def nothing_is_imported_where_a_fork_could_come():
    from brograph import fft, nn, optim
    from brograph.system import forks

    exposed, lock = [], forks.UNINTERRUPTED
    sys.addaudithook(lambda event, args: event != "import" or lock._is_owned() or exposed.append(args[0]))
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    optimiser, x = optim.AdamW(model.parameters(), lr=0.1), np.ones((2, 4), np.float32)
    for eager in (False, True):
        with tempfile.TemporaryDirectory() as folder, bg.options(cache_dir=folder, eager=eager):
            bg.jit(lambda x: optimiser.step(nn.value_and_grad(model, lambda: model(x).sum())()[1]))(x)
            nn.save_checkpoint(f"{folder}/saved.safetensors", model, optimiser)
            nn.load_checkpoint(f"{folder}/saved.safetensors", model, optimiser)
            bg.dump(bg.asarray(x) + 1, "kernels")
            fft.rfft(LARGE[:34]).numpy()
    assert not exposed, exposed


def an_error_of_llvm_can_be_collected():
    from brograph.codegen import llvm
    from brograph.codegen.target import parse_target

    target, unverified = parse_target("host"), "define i64 @f() {\n %a = add i64 %a, 1\n ret i64 %a }"
    for fail in (
        lambda: llvm.object_code(unverified, target),
        lambda: llvm.linked_object([unverified], {}, target),
        lambda: llvm.linked_object(["", ""], {"missing": "f"}, target),
    ):
        try:
            fail()
        except (CompilerError, NameError) as error:
            error.cycle = error
        else:
            raise AssertionError("no error")
        gc.collect()


def an_exit_function_may_wait_for_a_thread_that_compiles():
    exiting = threading.Event()

    def work():
        exiting.wait()
        assert (bg.asarray(LARGE[:2]) - 3).tolist() == [-3, -2]

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    atexit.register(worker.join)
    atexit.register(exiting.set)
    assert_computes(affine())


def pools_of_processes_take_programs():
    program = affine()
    assert_computes(program)
    for method in multiprocessing.get_all_start_methods():
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            pool.submit(assert_computes, program).result()


def many_threads_start_at_once():
    barrier = threading.Barrier(32)

    def job(number):
        barrier.wait()
        program = pickle.loads(pickle.dumps(affine())) if number % 8 == 0 else affine()
        for _ in range(3):
            with bg.options(threads=2):
                assert_computes(program, LARGE + number)

    before = thread_count()
    with ThreadPoolExecutor(barrier.parties) as pool:
        list(pool.map(job, range(barrier.parties)))
    # One chain of pools, with a worker for each pair of cores, however many threads raced to make it.
    while thread_count() > before + max(available_cores() // 2, 1):
        time.sleep(0.01)


def threads_meet_inside_the_keys_of_caches():
    """The keys compare in Python, and here they let another thread in each time."""
    start, delays = threading.Barrier(4), itertools.cycle((0, 1e-4, 0, 0, 3e-4))
    # There CPython itself may crash if it collects while another thread has a profile function (gh-101975).
    if sys.version_info < (3, 11, 3):
        gc.disable()

    def give_way(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__eq__":
            time.sleep(next(delays))

    def job(_):
        sys.setprofile(give_way)
        for length in range(1, 25):
            start.wait(PATIENCE_SECONDS / 4)
            assert_computes(bg.jit(lambda x: x * 2 + 1), LARGE[:length])

    with ThreadPoolExecutor(start.parties) as pool:
        list(pool.map(job, range(start.parties)))
    gc.collect()


def thread_count():
    return len(os.listdir("/proc/self/task"))


def a_quota_limits_the_threads():
    from brograph.system import cpus

    os.sched_getaffinity = lambda _: set(range(64))
    cpus.cores_of, cpus.cpu_quota = len, lambda: 3.5
    before = thread_count()
    assert_computes(affine())
    assert thread_count() == before + 2


def a_full_cache_disk_costs_only_time():
    import resource

    with tempfile.TemporaryDirectory() as folder, bg.options(cache_dir=folder):
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        assert_computes(affine())
        assert os.listdir(folder) == []


def a_failed_allocation_harms_nothing():
    import resource

    calls = bg.State(0)

    def through_the_arena(x):
        calls.value += 1
        square = x[:, None] * x
        return (square @ square).sum()

    spec = bg.Spec(("n",), "float32")
    programs = bg.compile(lambda x: x[:, None] * x, spec), bg.compile(through_the_arena, spec), affine()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for program in programs[:2]:
        with raises(MemoryError):
            program(LARGE)
        assert program(np.ones(2, np.float32)).numpy().sum() in (4, 8)
    assert calls.value.item() == 1
    with raises(MemoryError):
        (bg.asarray(LARGE)[:, None] * bg.asarray(LARGE)).numpy()
    # Nor is there room for all their stacks.
    x = np.ones(2**23, np.float32)
    with bg.options(threads=200):
        result = programs[2](x).numpy()
    assert result.min() == result.max() == 3


def sizes_beyond_any_memory_are_refused():
    def power(x):
        cube = x[:, None, None] * x[:, None] * x
        return (cube @ cube).sum()

    program = bg.compile(power, bg.Spec(("n",), "float32"))
    for length in (2**17, 2**20, 2**21, 2**22):
        with raises(MemoryError):
            program(np.ones(length, np.float32))
    assert program(np.ones(2, np.float32)).item() == 16


def exit_with_daemon_threads_in_calls():
    # Registered first, so it keeps the process alive after Python and LLVM have freed what they are going to.
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(500_000), None)
    program, endless = affine(), bg.compile(count_to, NEVER)
    threading.Thread(target=endless, args=(NEVER,), daemon=True).start()
    forever(lambda: program(LARGE))
    atexit.register(assert_computes, program)


def exit_with_a_daemon_thread_in_llvm():
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(1_000_000), None)
    from brograph.codegen import llvm
    from brograph.codegen.target import parse_target

    # Takes LLVM's back end far longer than Python takes to shut down.
    body = "(<64 x i64> %x) { %y = sdiv <64 x i64> %x, splat (i64 7)\n ret <64 x i64> %y }"
    source = "\n".join(f"define <64 x i64> @f{number}{body}" for number in range(300))
    llvm.object_code("", target := parse_target("host"))
    compiling = threading.Thread(target=llvm.object_code, args=(source, target), daemon=True)
    compiling.start()
    began = time.process_time()
    while time.process_time() < began + 0.1:
        time.sleep(0.01)
        assert compiling.is_alive()


if __name__ == "__main__":
    faulthandler.enable()
    globals()[sys.argv[1]]()
    print("done")
