"""How commands print."""

import sys

from rich.console import Console

# Strings hold users' names and paths, so none is read as markup or broken over lines. Style with `style=` or `Text`.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class UserError(Exception):
    """A mistake in how the command was called, or in the user's code. The message is all that is shown."""


def print_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)


def size_text(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
