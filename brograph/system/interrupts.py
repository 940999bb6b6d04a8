"""Keeps signals' handlers, forks and the exit away from code that could not recover from them."""

import atexit
import contextlib
import contextvars
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

from brograph.system.forks import LOCKS, UNINTERRUPTED

Handler: TypeAlias = Callable[[int, FrameType | None], Any]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Makes signals' handlers, a fork and the exit wait for the end of the block, or as a decorator of the function.

    It is for llvmlite, and for every import inside a function. A package whose import is cut short may never import
    again, and a child would wait for ever for an import that another thread had begun. llvmlite may be left with its
    lock held, or free an object twice. One thread at a time is in such a block, which must not compute a tensor.
    """
    with handlers_delayed(), UNINTERRUPTED:
        yield


@contextlib.contextmanager
def handlers_delayed(but: Handler | None = None) -> Iterator[None]:
    """Runs the handlers of the signals that come during the block only after it, all of them even if one raises."""
    with contextlib.ExitStack() as afterwards:
        seen = set()

        def delay(handler: Handler, number: int, frame: FrameType | None) -> None:
            if number not in seen:
                seen.add(number)
                afterwards.callback(handler, number, frame)

        with _diverted(delay, but):
            yield


def handlers_outside() -> contextlib.AbstractContextManager[None]:
    """Runs handlers in the context as it is now, so that they neither see nor join a trace that the block begins."""
    outside = contextvars.copy_context()
    return _diverted(lambda *call: outside.copy().run(*call), signal.default_int_handler)


@contextlib.contextmanager
def _diverted(through: Callable[[Handler, int, FrameType | None], Any], but: Handler | None) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # No other runs handlers.
        yield
        return
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG)}
    originals = {number: each for number, each in handlers.items() if callable(each) and each is not but}
    process: int | None = os.getpid()

    def divert(number: int, frame: FrameType | None) -> None:
        # It outlives the block if a handler raises while they are put back, or in a child that another thread forks.
        if os.getpid() == process:
            through(originals[number], number, frame)
        else:
            originals[number](number, frame)

    try:
        for number in originals:
            signal.signal(number, divert)
        yield
    finally:
        process = None
        for number, original in originals.items():
            if signal.getsignal(number) is divert:  # Or else the block has set its own.
                signal.signal(number, original)


class _Exit:
    """Takes the locks around LLVM for good, or LLVM's globals would be destroyed under a daemon thread.

    It does so when `atexit` lets go of its functions, which is after it has called them all: any may wait for a thread
    that compiles.
    """

    has_begun = False

    def begin(self) -> None:
        self.has_begun = True

    def __del__(self) -> None:
        if self.has_begun:
            for lock in LOCKS[LOCKS.index(UNINTERRUPTED) :]:
                lock.acquire()


atexit.register(_Exit().begin)
