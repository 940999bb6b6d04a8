"""Follows a function through `sys.settrace`, and gives a shadow to each frame that runs on its behalf."""

import contextlib
import random
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from brograph.transforms.guards import places
from brograph.transforms.guards.places import Place
from brograph.transforms.guards.reads import Reads
from brograph.transforms.guards.shadow import Shadow, variables_of
from brograph.transforms.scope import current_reads, is_followed, is_own


@contextlib.contextmanager
def following(*roots: Any) -> Iterator[Reads]:
    """Follows what the block runs of `roots`, which are a function and the objects that it is given."""
    reads = Reads()
    for root in roots:
        reads.meet(root)
        reads.expose(root)
    follower = _Follower(reads, sys.gettrace())
    token = current_reads.set(reads)
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no instruction unless one frame asks beforehand.
    _set_trace(follower.enter)
    try:
        yield reads
    finally:
        present = sys.gettrace()
        _set_trace(follower.earlier if present in (follower.enter, None) else present)
        current_reads.reset(token)
        if present != follower.enter:
            reads.unrepeatable = "a debugger interrupts it"
        elif any(function.cache_info().misses != misses for function, misses in follower.caches.items()):
            reads.unrepeatable = "it adds to a function's cache"


def _set_trace(function: Any) -> None:
    """Python 3.11 refuses while another thread is in the middle of the same, as it can be in an audit hook."""
    while True:
        try:
            return sys.settrace(function)
        except RuntimeError as error:
            if "being installed" not in str(error):
                raise


class _Follower:
    """Decides which frames get a shadow. `earlier` is the trace function of a debugger or a coverage tool."""

    def __init__(self, reads: Reads, earlier: Any) -> None:
        self.reads, self.earlier = reads, earlier
        # The misses that each `lru_cache` had before it was called. What it returns after one has not been met.
        self.caches: dict[Any, int] = {}
        # The code of functions that followed code has made. brograph may call those, as it does the body of a loop.
        self._nested: set[CodeType] = set()
        self._followed: dict[int, tuple[CodeType, bool]] = {}

    def enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        other = None
        if self.earlier is not None:
            other = self.earlier(frame, event, argument)
            _set_trace(self.enter)  # A native one puts itself back.
        code = frame.f_code
        known = self._followed.get(id(code)) or self._followed.setdefault(id(code), (code, is_followed(code)))
        if not known[1] or not self._is_called_for_the_function(frame):
            return other
        if code.co_name == "set_trace":
            self._make_way_for_a_debugger(frame)
            return other
        self._note_start(frame)
        shadow = frame.f_trace = Shadow(self.reads, self.caches, frame, other)
        frame.f_trace_opcodes, frame.f_trace_lines = True, other is not None
        return shadow

    def _make_way_for_a_debugger(self, frame: FrameType) -> None:
        """As at `breakpoint()`. A debugger expects to be told of lines, and not of instructions."""
        _set_trace(self.earlier)
        for each, _ in traceback.walk_stack(frame):
            if type(each.f_trace) is Shadow:
                each.f_trace, each.f_trace_opcodes, each.f_trace_lines = each.f_trace.earlier, False, True

    def _is_called_for_the_function(self, frame: FrameType) -> bool:
        """As opposed to for brograph, which uses other libraries too."""
        code, caller = frame.f_code, frame.f_back
        is_direct = caller is not None and type(caller.f_trace) is Shadow
        return is_direct or is_own(code) or code in self.reads.functions or code in self._nested

    def _note_start(self, frame: FrameType) -> None:
        code, reads = frame.f_code, self.reads
        if code.co_argcount and code.co_name.startswith("__"):
            # No instruction looks up a special method.
            first = variables_of(frame).get(code.co_varnames[0])
            reads.inherited(type(first), code.co_name)
            if reads.has_met(first):
                reads.read(Place(places.TYPE, first))
        if code is random.Random.seed.__code__ and variables_of(frame)["a"] is None:
            reads.unrepeatable = "it draws on the system's randomness"
        self._nested.update(each for each in code.co_consts if type(each) is CodeType)
        if is_own(code):
            return
        functions = reads.functions.get(code, [])
        while functions:
            function = functions.pop()
            reads.read(Place(places.FIELD, function, "__code__"))
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    reads.expose(reads.read(Place(places.FIELD, function, name)))
