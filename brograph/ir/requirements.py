"""What ops need of lengths: settled at once where possible, and otherwise checked at each call."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from brograph.ir import lengths
from brograph.ir.lengths import Length
from brograph.ir.node import labelled


class Requirement(NamedTuple):
    small: Length
    large: Length
    message: str

    def check(self, values: Mapping[str, int]) -> None:
        if lengths.evaluate(self.small, values) > lengths.evaluate(self.large, values):
            names = sorted(lengths.symbols_of(self.small) | lengths.symbols_of(self.large))
            raise ValueError(f"{self.message}, with " + ", ".join(f"{name} = {values[name]}" for name in names))


_collected: ContextVar[dict[Requirement, None] | None] = ContextVar("requirements", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Requirement, None]]:
    """Gathers, in order, the requirements that could not be settled inside the block."""
    found: dict[Requirement, None] = {}
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def require_at_most(small: Length, large: Length, message: str) -> None:
    """Raises `ValueError(message)` if `small > large`: now if that is certain, or else at the call where it is."""
    if lengths.at_most(small, large):
        return
    if lengths.at_most(large + 1, small):
        raise ValueError(message)
    found = _collected.get()
    if found is None:
        raise ValueError(f"a symbolic length was used after its function was compiled ({small}, {large})")
    found[Requirement(small, large, labelled(message))] = None


def require_equal(first: Length, second: Length, message: str) -> None:
    if first != second:
        require_at_most(first, second, message)
        require_at_most(second, first, message)
