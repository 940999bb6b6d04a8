"""Errors that are not one of Python's own."""


class FormatError(ValueError):
    """A file is damaged or of a kind that is not supported."""


class CompilerError(RuntimeError):
    """A fault in brograph itself, as opposed to a mistake in the program that it was given."""
