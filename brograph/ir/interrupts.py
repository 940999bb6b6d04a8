"""Holds Ctrl-C back from code that could not recover from it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers a Ctrl-C only when the block, or as a decorator the function, has ended.

    A package whose import is cut short may never import again. llvmlite may be left with its lock held, or free an
    object twice.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    process, frames = os.getpid(), []

    def hold(number: int, frame: FrameType | None) -> None:
        frames.append(frame)
        if os.getpid() != process:  # Forked by another thread, so the block will not end here.
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
