import ctypes
import functools
import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from systems import needs_fork

from brograph.codegen.llvm import object_code
from brograph.codegen.target import parse_target
from brograph.runtime.loader import LinkError, load

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)


@functools.cache
def adding(amount, name="f", to=None):
    """An object with the function `name(x) = to(x) + amount`."""
    value = f"call double @{to}(double %x)" if to else "bitcast double %x to double"
    body = f"%y = {value}\n%sum = fadd double %y, {amount}.0\nret double %sum"
    declaration = f"declare double @{to}(double)" if to else ""
    return object_code(f"{declaration}\ndefine double @{name}(double %x) {{\n{body}\n}}", parse_target("host"))


def call(library, x, name="f"):
    return FUNCTION(library[name])(x)


def test_objects_call_each_other_and_libm():
    library = load([adding(1, "f", to="g"), adding(10, "g", to="cbrt")], ["f"])
    assert call(library, 8) == 13


def test_libraries_keep_their_symbols_apart_and_outlive_each_other():
    libraries = {number: load([adding(number % 3)], ["f"]) for number in range(100)}
    libraries = {number: library for number, library in libraries.items() if number % 41 == 0}
    gc.collect()
    assert [call(library, 0) for library in libraries.values()] == [0, 2, 1]


def test_a_library_needs_no_objects():
    with pytest.raises(KeyError):
        load([], [])["f"]


@pytest.mark.parametrize(
    ("objects", "symbol", "message"),
    [
        (lambda: [adding(1)], "absent", "absent"),
        (lambda: [adding(1, to="undefined")], "f", "cannot link"),
        (lambda: [adding(1), adding(2)], "f", "(?i)duplicate"),
        (lambda: [adding(1)[:200]], "f", "cannot link"),
        (lambda: [b"not an object"], "f", "cannot link"),
        (lambda: [b""], "f", "cannot link"),
    ],
    ids=["absent", "undefined", "twice", "cut", "garbage", "empty"],
)
def test_a_bad_link_raises_and_the_next_works(objects, symbol, message):
    with pytest.raises(LinkError, match=message):
        load(objects(), [symbol])
    assert call(load([adding(1)], ["f"]), 1) == 2


def test_threads_load_and_drop_libraries_at_once():
    objects = [adding(amount) for amount in range(3)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda number: call(load([objects[number % 3]], ["f"]), 0), range(300)))
    assert results == [0, 1, 2] * 100


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@needs_fork
def test_a_child_forked_while_another_thread_links_can_link():
    code, finished = adding(1), threading.Event()
    inherited = load([code], ["f"])

    def keep_linking():
        while not finished.is_set():
            load([code], ["f"])

    def child():
        assert call(inherited, 1) == call(load([code], ["f"]), 1) == 2

    linker = threading.Thread(target=keep_linking)
    linker.start()
    try:
        for _ in range(5):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(30)
            exit_code = process.exitcode
            process.kill()
            assert exit_code == 0
    finally:
        finished.set()
        linker.join()


LOAD_AND_DROP = """
import mmap, sys
from brograph.runtime.loader import load

code = sys.stdin.buffer.read()
for count in (500, 5000):
    for _ in range(count):
        cycle = [load([code], ["f"])]
    print(int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE)
cycle.append(cycle)  # Left for the interpreter's shutdown to find.
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs /proc")
def test_memory_levels_off_when_libraries_are_dropped():
    done = subprocess.run([sys.executable, "-c", LOAD_AND_DROP], input=adding(1), capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    early, late = map(int, done.stdout.split())
    # A library that stayed would hold two pages, and even its name would add up to more than this.
    assert late - early < 5000 * 200
