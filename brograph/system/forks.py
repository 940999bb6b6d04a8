"""All that happens around a fork: the locks that it waits for, and what the child repairs, each in one order."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# Held while a subprocess starts, since a child that was forked meanwhile would keep its pipes open.
SUBPROCESS = threading.RLock()
# `tensor.capture.nodes_lock`.
NODES = threading.RLock()
# Held by `interrupts.uninterrupted`.
UNINTERRUPTED = threading.RLock()
# Held while the status line is drawn, since the stream has a lock of its own.
TERMINAL = threading.RLock()

# A fork takes these in order, so whoever holds one must not wait for an earlier one. llvmlite's is appended last.
LOCKS = [SUBPROCESS, NODES, UNINTERRUPTED, TERMINAL]

_repairs: dict[str, list[Callable[[], object]]] = {"options": [], "pool": [], "states": [], "models": []}
_LOGGING_CAME_FIRST = "logging" in sys.modules


def repair_in_child(part: str, repair: Callable[[], object]) -> None:
    """A child calls `repair` once the locks are free and the earlier parts of `_repairs` work again."""
    _repairs[part].append(repair)


def _before() -> None:
    # networkx takes the lock of `logging` while it is imported `uninterrupted`, so that lock must come after ours.
    if (logging_lock := _lock_of_later_logging()) and logging_lock._is_owned():
        logging_lock.release()
    for lock in LOCKS:
        lock.acquire()
    if logging_lock := _lock_of_later_logging():
        logging_lock.acquire()


def _lock_of_later_logging() -> Any:
    """The hooks registered last run first. So if `logging` came after us, a fork has taken its lock before `_before`.

    Or it was imported while `_before` waited, and then its other hook will release a lock that nothing has taken.
    """
    logging: Any = sys.modules.get("logging")
    # It registers its hooks before it defines this class.
    return logging._lock if hasattr(logging, "Logger") and not _LOGGING_CAME_FIRST else None


def _release() -> None:
    for lock in LOCKS:
        lock.release()


def _in_child() -> None:
    _release()
    if sys.version_info < (3, 12):
        _free_cached_properties()
    for repairs in _repairs.values():
        for repair in repairs:
            repair()


def _free_cached_properties() -> None:
    """Before Python 3.12, each has a lock that is held while it is computed for any object."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(("brograph.", "networkx.classes."))]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for owner in classes:
        for member in vars(owner).values():
            if type(member) is functools.cached_property:
                vars(member)["lock"] = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
