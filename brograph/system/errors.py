"""Errors that are not one of Python's own."""

import errno
import os
import sys


def printable(text: str) -> str:
    """With newlines, a terminal's escape codes and their like spelt out, since a name in a file may hold anything."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_message(message: str) -> str:
    """As `printable`, but a message may go on in indented lines."""
    return "\n  ".join(map(printable, message.split("\n  ")))


class FormatError(ValueError):
    """A file is damaged or of a kind that is not supported."""

    def __str__(self) -> str:
        return printable_message(super().__str__())


class CompilerError(RuntimeError):
    """A fault in brograph itself, as opposed to a mistake in the program that it was given."""


def cause_of(error: OSError) -> str:
    """What went wrong with a file, in the same words on every system."""
    if sys.platform == "win32" and error.errno is not None:
        if error.errno == errno.EACCES and error.filename and os.path.isdir(error.filename):
            return os.strerror(errno.EISDIR)
        if error.errno in (errno.ENOENT, errno.EEXIST):
            return os.strerror(error.errno)
    return error.strerror or str(error)
