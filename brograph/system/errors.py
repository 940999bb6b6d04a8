"""Errors that are not one of Python's own."""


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
