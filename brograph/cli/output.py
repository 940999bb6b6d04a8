"""How commands print."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import typer
from rich.console import Console

from brograph.system.errors import printable, printable_message

# Strings hold users' names and paths, so none is read as markup or broken over lines. Style with `style=` or `Text`.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class UserError(Exception):
    """A mistake in how the command was called, or in the user's code. The message is all that is shown."""


def write_any_text() -> None:
    """On Windows, what is piped or redirected would be in an old code page, which lacks most characters."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def say(line: str) -> None:
    """Prints one line, which may hold names from a file."""
    typer.echo(printable(line))


def print_error(message: str) -> None:
    print(f"Error: {printable_message(message)}", file=sys.stderr)


@contextlib.contextmanager
def warnings_as_text() -> Iterator[None]:
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable_message(str(message))}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
