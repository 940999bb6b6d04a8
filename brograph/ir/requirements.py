"""What ops need of lengths: settled at once where possible, and otherwise checked at each call."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from brograph.ir import lengths, namesakes
from brograph.ir.lengths import Length
from brograph.ir.node import labelled


class Requirement(NamedTuple):
    small: Length
    large: Length
    message: str

    def check(self, values: Mapping[str, int]) -> None:
        if lengths.evaluate(self.small, values) > lengths.evaluate(self.large, values):
            raise self.error(values)

    def error(self, values: Mapping[str, int]) -> ValueError:
        return ValueError(f"{self.message}, with " + ", ".join(f"{name} = {values[name]}" for name in self.symbols))

    @property
    def symbols(self) -> list[str]:
        return sorted(lengths.symbols_of(self.small) | lengths.symbols_of(self.large))


_collected: ContextVar[dict[Requirement, None] | None] = ContextVar("requirements", default=None)
_loose: ContextVar[bool] = ContextVar("loose", default=False)
is_loose = _loose.get

# How many minima and maxima a proof takes apart.
_MOST_CASES = 4


@contextlib.contextmanager
def loose_lengths() -> Iterator[None]:
    """Treats symbolic lengths as NumPy treats known ones, in a `with` block: slices clamp, and a 1 broadcasts.

    A `compile` in the block also lets axes that share a name differ, unless the function makes them meet. Lengths
    become minima and maxima, of which less can be proved. A pool's window may be longer than its input, as in ONNX.
    """
    token = _loose.set(True)
    try:
        yield
    finally:
        _loose.reset(token)


@functools.lru_cache(maxsize=4096)
def _never_negative(value: Length, cases: int = _MOST_CASES) -> bool:
    """As `lengths.at_most` from 0, but it tries each operand of a minimum or a maximum in its place."""
    if lengths.at_most(0, value):
        return True
    choices = []
    for term, factor in lengths.terms_of(value).items():
        if cases and len(term) == 1 and term[0].kind in ("min", "max"):
            rest = value - factor * lengths.of_atom(term[0])
            needs_both = (term[0].kind == "min") == (factor > 0)
            choices.append((needs_both, [rest + factor * operand for operand in term[0].operands]))
    if not choices:
        return False
    needs_both, values = max(choices, key=lambda choice: choice[0])
    return (all if needs_both else any)(_never_negative(each, cases - 1) for each in values)


def holds(small: Length, large: Length) -> bool:
    """Whether `small <= large` can be proved of every call that meets what has been required so far."""
    gap = large - small
    if isinstance(gap, int):
        return gap >= 0
    if _never_negative(gap):
        return True
    symbols, required = lengths.symbols_of(gap), {each[:2] for each in _collected.get() or ()}
    return any(_follows(gap, *each) for each in required if _symbols_in(*each) <= symbols)


@functools.lru_cache(maxsize=4096)
def _symbols_in(small: Length, large: Length) -> set[str]:
    return lengths.symbols_of(large - small)


@functools.lru_cache(maxsize=4096)
def _follows(gap: Length, small: Length, large: Length) -> bool:
    return _never_negative(gap - (large - small), 1)


def smaller(first: Length, second: Length) -> Length:
    """`lengths.minimum`, given what has been required so far."""
    return first if holds(first, second) else second if holds(second, first) else lengths.minimum(first, second)


def larger(first: Length, second: Length) -> Length:
    return second if holds(first, second) else first if holds(second, first) else lengths.maximum(first, second)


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
    gap = large - small
    if gap >= 0 if isinstance(gap, int) else _never_negative(gap):
        return
    if lengths.at_most(large + 1, small):
        raise ValueError(message)
    found = _collected.get()
    if found is None:
        raise ValueError(f"a symbolic length was used after its function was compiled ({small}, {large})")
    found[Requirement(small, large, labelled(message))] = None


def require_equal(first: Length, second: Length, message: str) -> None:
    if first != second:
        namesakes.tie(first, second)
        require_at_most(first, second, message)
        require_at_most(second, first, message)


def require_one_or(length: Length, other: Length, message: str) -> None:
    """Requires `length` to broadcast to `other`."""
    mismatch = (length - 1) * (other - length)
    # Not an equation, which would be solved for one of the two cases.
    require_at_most(lengths.maximum(mismatch, -mismatch), 0, message)
