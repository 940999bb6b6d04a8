"""The transforms that the running code is inside: traces, bodies of loops and branches, maps and gradients' tapes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from brograph.ir.node import Node


class Transform:
    """Stands between a function and the states."""

    # Whether the function runs on placeholders, which have no values.
    is_trace = True

    def read(self, state: Any) -> Node | None:
        """What the state reads as. None leaves that to the transforms outside this one."""
        return None

    def write(self, state: Any, value: Node) -> None:
        """Only the innermost trace is given an assignment."""
        raise NotImplementedError

    def note_changing(self, value: Node) -> None:
        """Says that `value`, if it is a state's, is likely to be another at the next call."""


_stack: ContextVar[tuple[Transform, ...]] = ContextVar("transforms", default=())
# Innermost first. It is empty, and so false, unless the running code is being transformed.
transforms = _stack.get


@contextlib.contextmanager
def inside(*stack: Transform) -> Iterator[None]:
    token = _stack.set(stack)
    try:
        yield
    finally:
        _stack.reset(token)


def active_trace() -> Transform | None:
    for transform in transforms():
        if transform.is_trace:
            return transform
    return None
