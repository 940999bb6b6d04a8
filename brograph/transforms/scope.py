"""Which code is followed while a function is traced, and how brograph's own code says what it depends on."""

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_PACKAGE = __file__[: __file__.rindex(os.sep + "brograph" + os.sep)] + os.sep + "brograph" + os.sep
# The parts of brograph whose objects have attributes that users change. The rest depends on its arguments alone.
_CHANGEABLE_CLASSES = (
    "brograph.nn.",
    "brograph.optim.",
    "brograph.llm.lora.",
    "brograph.custom_vjp",
    "brograph.transforms.modes.",
)
_CHANGEABLE_FILES = tuple(
    _PACKAGE + os.path.normpath(part)
    for part in ("nn", "llm/lora", "optim/base", "optim/lr_scheduler", "transforms/custom_vjp", "transforms/modes")
)
# These keep state of their own, which no result depends on.
_UNFOLLOWED_FILES = (
    "<frozen abc",
    "<frozen importlib",
    *(os.path.join(os.path.dirname(functools.__file__), name) for name in ("importlib", "logging", "warnings.py")),
    os.path.join(os.path.dirname(functools.__file__), "_py_warnings.py"),
)

_unfollowed: set[CodeType] = set()
# The `Reads` of the trace that is being made for `jit`, if there is one.
current_reads: ContextVar[Any] = ContextVar("reads", default=None)


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_followed(code: CodeType) -> bool:
    if is_own(code):
        return code.co_filename.startswith(_CHANGEABLE_FILES) and code not in _unfollowed
    return not code.co_filename.startswith(_UNFOLLOWED_FILES)


def is_sealed(cls: type) -> bool:
    """Whether this is one of brograph's classes, such as `Tensor` or `State`, with nothing in it to guard."""
    name = f"{cls.__module__}.{cls.__name__}"
    return name.startswith("brograph.") and not name.startswith(_CHANGEABLE_CLASSES)


def unfollowed(function: Function) -> Function:
    """Marks a function whose reads make no difference to any result."""
    _unfollowed.update([function.__code__, *(each for each in function.__code__.co_consts if type(each) is CodeType)])
    return function


def summary(function: Callable[[Any], tuple[Any, ...]]) -> Callable[[Any], tuple[Any, ...]]:
    """Makes a trace depend on what `function` finds among an object's attributes, and not on all of them."""
    unfollowed(function)

    @functools.wraps(function)
    def summarised(holder: Any) -> tuple[Any, ...]:
        result, reads = function(holder), current_reads.get()
        if reads is not None:
            reads.summarise(function, holder, result)
        return result

    return summarised


def depend_on(function: Callable[[Any], Result], holder: Any) -> Result:
    """`function(holder)`, which a trace that is being made will call again before each use."""
    result, reads = function(holder), current_reads.get()
    if reads is not None:
        reads.depend_on(function, holder, result)
    return result
