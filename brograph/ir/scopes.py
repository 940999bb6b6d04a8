"""Keeps track of the symbolic lengths that a run itself finds, while a function or a body is traced.

A node that mentions such a length does not have the node that defines it as an operand. A graph therefore lists those
*definers* among what it keeps, in the order in which they were made, and computes each before all that follows it.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from brograph.ir.lengths import Sym, symbol
from brograph.ir.node import Node


@dataclass
class Scope:
    outer: "Scope | None"
    # Shared with the scopes around it.
    names: Iterator[str]
    definers: list[Node] = field(default_factory=list)
    # What has been made once, so that asking again gives an equal length.
    _made: dict[Hashable, Sym] = field(default_factory=dict)

    def new_symbol(self) -> Sym:
        return symbol(next(self.names))

    def recall(self, key: Hashable) -> Sym | None:
        scope: Scope | None = self
        while scope is not None and key not in scope._made:
            scope = scope.outer
        return None if scope is None else scope._made[key]

    def remember(self, key: Hashable, length: Sym) -> None:
        self._made[key] = length


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
# None where nothing is being traced, and so every value can be computed at once.
current = _current.get


def of_function(taken: Iterable[str]) -> contextlib.AbstractContextManager[Scope]:
    """`taken` are the names of the lengths that the function is given."""
    # A branch's decomposition adds to a name.
    given = tuple(taken)
    return _entered(Scope(None, (name for name in _names("found") if not any(n.startswith(name) for n in given))))


def of_body() -> contextlib.AbstractContextManager[Scope]:
    outer = current()
    # A lazy loop may end up inside a function that has lengths of its own.
    return _entered(Scope(outer, outer.names if outer else _names("found_inside")))


def _names(prefix: str) -> Iterator[str]:
    return (f"{prefix}{number}" for number in itertools.count())


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)
