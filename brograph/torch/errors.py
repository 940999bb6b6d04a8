"""What the front end raises. PyTorch's own errors of these kinds are mostly a `RuntimeError`, so these are too."""


class UnsupportedError(NotImplementedError):
    """A graph that cannot be run around what we lack."""


class BadIndexError(IndexError, RuntimeError):
    pass


class BadLengthError(ValueError, RuntimeError):
    pass


def as_in_pytorch(error: Exception) -> Exception:
    kind = {IndexError: BadIndexError, ValueError: BadLengthError}.get(type(error))
    return kind(*error.args) if kind else error
