"""Caps that turn a huge allocation or a hang into an exception. They hold for the whole process."""

import contextlib
import resource
import signal
from pathlib import Path

SPARE_BYTES = 2**30
# Of CPU time, so that a busy machine fails nothing. A case takes milliseconds.
SECONDS = 10


class Hang(BaseException):
    """Not an `Exception`, so that no reader takes it for a parser's complaint."""


def cap_memory():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, mapped + SPARE_BYTES))


@contextlib.contextmanager
def time_cap():
    def stop(*_):
        raise Hang(f"still running after {SECONDS} seconds")

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
