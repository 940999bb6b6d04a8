"""Finds which of the axes that share a name are really one length.

A function is traced with a symbol for each of those axes. Where it needs two lengths to be equal, and they would be if
the names were right, the axes in them are tied, and the next trace gives them one symbol.
"""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from brograph.ir import lengths
from brograph.ir.lengths import Length


class AllTied(Exception):
    """Ends a trace that has nothing more to show."""


class Namesakes:
    """`names` has the name that each symbol was given, and `inputs` the numbers of the inputs that have the symbol."""

    def __init__(self, names: Mapping[str, str], inputs: Mapping[str, set[int]]) -> None:
        self._names, self._inputs = names, inputs
        # For each symbol, the first of those that it is tied to.
        self.leaders = {symbol: symbol for symbol in names}
        # The pairs that met and were left to broadcast.
        self.stretched: list[tuple[Length, Length]] = []
        self._equal_to: dict[tuple[str, int], Length] = {}

    def agree(self, first: Length, second: Length) -> bool:
        """Whether they differ only in which axis of a name they come from. One arbitrary value of each name decides."""
        symbols = lengths.symbols_of(first) | lengths.symbols_of(second)
        given = {symbol: self._names.get(symbol, symbol) for symbol in symbols}
        values = {symbol: 2 + zlib.crc32(name.encode(errors="replace")) % 251 for symbol, name in given.items()}
        is_shared = len(set(given.values())) < len(given)
        return is_shared and lengths.evaluate(first, values) == lengths.evaluate(second, values)

    def tie(self, first: Length, second: Length) -> None:
        length, number = sorted((first, second), key=lambda each: isinstance(each, int))
        if isinstance(number, int) and (atom := lengths.as_atom(length)) and atom.name in self._names:
            # Two that must be one number are equal.
            first, second = length, self._equal_to.setdefault((self._names[atom.name], number), length)
        if not self.agree(first, second):
            return
        symbols = lengths.symbols_of(first) | lengths.symbols_of(second)
        for name in {self._names[symbol] for symbol in symbols if symbol in self._names}:
            axes = [symbol for symbol in symbols if self._names.get(symbol) == name]
            owners = [number for symbol in axes for number in self._inputs[symbol]]
            # If `h * w` meets another `h * w` and all four have one name, that does not make an image square.
            if len(axes) == 2 or len(set(owners)) == len(owners):
                self._join({self.leaders[symbol] for symbol in axes})
        if len(set(self.leaders.values())) == len(set(self._names.values())):
            raise AllTied

    def _join(self, leaders: set[str]) -> None:
        first = next(symbol for symbol in self.leaders if symbol in leaders)
        self.leaders = {symbol: first if leader in leaders else leader for symbol, leader in self.leaders.items()}


_current: ContextVar[Namesakes | None] = ContextVar("namesakes", default=None)


@contextlib.contextmanager
def watching(namesakes: Namesakes | None) -> Iterator[None]:
    token = _current.set(namesakes)
    try:
        yield
    finally:
        _current.reset(token)


def agree(first: Length, second: Length) -> bool:
    watched = _current.get()
    return watched is not None and watched.agree(first, second)


def note_stretched(first: Length, second: Length) -> None:
    if (watched := _current.get()) is not None:
        watched.stretched.append((first, second))


def tie(first: Length, second: Length) -> None:
    if (watched := _current.get()) is not None:
        watched.tie(first, second)
