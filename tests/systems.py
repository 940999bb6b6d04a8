"""What tests need of the operating system, on each, and marks for what one lacks."""

import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
C_LIBRARY = ctypes.CDLL("ucrtbase" if WINDOWS else None)
# One that a program may use as it likes.
SPARE_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR1


def _has_symlinks():
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        (link := Path(folder, "link")).symlink_to("target")
        return link.is_symlink()
    return False


HAS_SYMLINKS = _has_symlinks()


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows {reason}")


needs_fork = not_on_windows("has no fork")
needs_limits = not_on_windows("has no resource limits")
needs_symlinks = pytest.mark.skipif(not HAS_SYMLINKS, reason="needs symbolic links")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def press_ctrl_c():
    """From any thread."""
    if WINDOWS:
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def die():
    """Ends the process at once."""
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


@contextlib.contextmanager
def after_working(seconds, handler=lambda *_: signal.raise_signal(signal.SIGINT), every=0):
    """Calls a signal's handler, which by default presses Ctrl-C, after so much CPU time."""
    if not WINDOWS:
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, seconds, every)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return

    def watch(due):
        while not ended.wait(0.002):
            if time.process_time() >= due:
                signal.raise_signal(SPARE_SIGNAL)
                due = time.process_time() + (every or float("inf"))

    signal.signal(SPARE_SIGNAL, lambda *arguments: ended.is_set() or handler(*arguments))
    ended = threading.Event()
    try:
        threading.Thread(target=watch, args=(time.process_time() + seconds,), daemon=True).start()
        yield
    finally:
        ended.set()


@contextlib.contextmanager
def resource_limit(name, most):
    import resource

    limits = resource.getrlimit(kind := getattr(resource, f"RLIMIT_{name}"))
    resource.setrlimit(kind, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, limits)
