"""Keeps a command from writing over a file that it reads.

Those are not only the ones that its arguments name: a model may have external data, and a user's Python may open
anything. So every file that is opened while the command runs is noted.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from brograph.cli.output import UserError
from brograph.system.files import misnamed

# A set of paths for each command that is running.
_reads: list[set[str]] = []


@contextlib.contextmanager
def noting_reads() -> Iterator[None]:
    _listen()
    _reads.append(set())
    try:
        yield
    finally:
        _reads.pop()


@functools.cache
def _listen() -> None:
    """Only once, since a hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _reads and not isinstance(arguments[0], int) and not arguments[2] & os.O_WRONLY:
            with contextlib.suppress(OSError):
                _reads[-1].add(os.path.join(os.getcwd(), os.fsdecode(arguments[0])))

    sys.addaudithook(note)


def require_safe_outputs(*outputs: tuple[Path | None, str], may_replace: str | None = None) -> None:
    """Call it once the inputs are loaded. Each output, unless it is None, comes with the suffix of its format."""
    # A module may have been read from its bytecode.
    modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    read = set(map(_identity, {*_reads[-1], *filter(None, modules)}))
    if may_replace is not None:
        read.discard(_identity(may_replace))
    written = set()
    for output, suffix in outputs:
        if output is None:
            continue
        if output.is_file() and _identity(output) in read:
            raise UserError(f"{output} is the source or an input, and would be overwritten: name another file to write")
        if cause := misnamed(output, suffix):
            raise UserError(cause)
        if (target := os.path.realpath(output)) in written:
            raise UserError(f"{output} would be written twice: name another file for one of the outputs")
        written.add(target)


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
