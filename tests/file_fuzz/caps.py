"""Caps that turn a huge allocation or a hang into an exception. They hold for the whole process."""

import sys
from pathlib import Path

from systems import after_working

SPARE_BYTES = 2**30
# Of CPU time, so that a busy machine fails nothing. A case takes milliseconds.
SECONDS = 10


class Hang(BaseException):
    """Not an `Exception`, so that no reader takes it for a parser's complaint."""


def cap_memory():
    """Only Linux enforces one."""
    if sys.platform == "linux":
        import resource

        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, mapped + SPARE_BYTES))


def time_cap():
    def stop(*_):
        raise Hang(f"still running after {SECONDS} seconds")

    return after_working(SECONDS, stop)
