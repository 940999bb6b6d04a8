"""One line of progress for a compile that takes long, on a terminal and nowhere else. It is erased afterwards."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from brograph.system.forks import TERMINAL

_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_ERASE = "\r\x1b[K"


class _Line(threading.Thread):
    """Draws from a thread of its own, since one pass or one kernel may take seconds."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__(name="brograph progress", daemon=True)
        self.terminal, self.activity, self.finished = terminal, "running the passes", threading.Event()

    def run(self) -> None:
        if self.finished.wait(_DELAY_SECONDS):
            return
        # A terminal that has gone away is no reason to fail a compile.
        with contextlib.suppress(OSError, ValueError):
            while not self.finished.is_set():
                self._draw(f"brograph: {self.activity}")
                self.finished.wait(_REDRAW_SECONDS)
            self._draw("")

    def _draw(self, text: str) -> None:
        with TERMINAL:
            print(_ERASE + text, end="", file=self.terminal, flush=True)


_line: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Marks a block, or as a decorator a function, as one compile. Those inside it share its line."""
    if _line.get() is not None or not _is_terminal(sys.stderr):
        yield
        return
    line = _Line(sys.stderr)
    token = _line.set(line)
    try:
        with contextlib.suppress(RuntimeError):  # The system may refuse a thread.
            line.start()
        yield
    finally:
        _line.reset(token)
        line.finished.set()
        if line.is_alive():
            line.join()


def report(activity: str) -> None:
    if line := _line.get():
        line.activity = activity


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # Replaced by something that only writes, or closed.
        return False
