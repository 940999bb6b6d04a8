"""Symbolic integers: the lengths of axes, and the index expressions of kernels.

A `Length` is an `int` or a `Sym`, a polynomial in canonical form over atoms. Equality is structural, so equal forms
have equal values, while unequal forms may have either. An atom is a named length (at least 0), a loop index (from 0 up
to its extent), or a floor division, remainder, minimum or maximum that would not simplify.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias, Union

Length: TypeAlias = Union[int, "Sym"]
Shape: TypeAlias = tuple[Length, ...]
Monomial: TypeAlias = "tuple[Atom, ...]"

# What a symbol is estimated as, unless it has a typical value of its own.
TYPICAL = 64

_NONE: frozenset[str] = frozenset()
# A model's layers repeat, and every pass asks the same things of the same few lengths.
_remembered = functools.lru_cache(maxsize=2048, typed=True)


class Atom:
    """`kind` is symbol, index, //, %, min or max. The operand of an index is its extent."""

    __slots__ = ("indices", "kind", "name", "operands", "text")

    def __init__(self, kind: str, operands: Shape = (), name: str = "") -> None:
        self.kind, self.operands, self.name = kind, operands, name
        self.indices: frozenset[str] = frozenset().union(*map(indices_of, operands)) or _NONE
        if kind == "symbol":
            self.text = name if name.isascii() and name.isidentifier() and name.islower() else f"dim({name!r})"
        elif kind == "index":
            self.text, self.indices = f"{name}<{operands[0]}>", frozenset([name])
        elif kind in ("min", "max"):
            self.text = f"{kind}({operands[0]}, {operands[1]})"
        else:
            first, second = (str(side) if str(side).isalnum() else f"({side})" for side in operands)
            self.text = f"({first} {kind} {second})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: "Atom") -> bool:
        return self.text < other.text

    def __reduce__(self) -> tuple[Any, ...]:
        return Atom, (self.kind, self.operands, self.name)


class Sym:
    """A polynomial that is not a constant. Make one with `symbol` or `index`, and arithmetic."""

    __slots__ = ("indices", "terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), reverse=True))
        self.indices: frozenset[str] = frozenset().union(*(atom.indices for term in terms for atom in term)) or _NONE
        self.text = " + ".join(
            "*".join([str(factor)] * (factor != 1 or not term) + [atom.text for atom in term])
            for term, factor in self.terms.items()
        )

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return polynomial, (self.terms,)

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic length {self} has no truth value")

    def __add__(self, other: Length) -> Length:
        return _sum(self, other) if isinstance(other, _LENGTHS) else NotImplemented

    __radd__ = __add__

    def __neg__(self) -> Length:
        return self * -1

    def __sub__(self, other: Length) -> Length:
        return self + -other

    def __rsub__(self, other: Length) -> Length:
        return -self + other

    def __mul__(self, other: Length) -> Length:
        return _times(self, other) if isinstance(other, _LENGTHS) else NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Length) -> Length:
        return _divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: Length) -> Length:
        return _divide(dividend, self)[0]

    def __mod__(self, divisor: Length) -> Length:
        return _divide(self, divisor)[1]

    def __rmod__(self, dividend: Length) -> Length:
        return _divide(dividend, self)[1]


_LENGTHS = (int, Sym)


@_remembered
def _sum(first: Sym, second: Length) -> Length:
    return total((first, second))


@_remembered
def _times(first: Sym, second: Length) -> Length:
    terms: dict[Monomial, int] = {}
    for left, left_factor in first.terms.items():
        for right, right_factor in terms_of(second).items():
            term = tuple(sorted(left + right))
            terms[term] = terms.get(term, 0) + left_factor * right_factor
    return polynomial(terms)


def symbol(name: str) -> Sym:
    return of_atom(Atom("symbol", name=name))


def index(name: str, extent: Length) -> Length:
    """A loop index. One that can only be 0 is 0."""
    return 0 if extent == 1 else of_atom(Atom("index", (extent,), name))


def of_atom(atom: Atom) -> Sym:
    return _shared((((atom,), 1),))


def polynomial(terms: Mapping[Monomial, int]) -> Length:
    kept = {term: factor for term, factor in terms.items() if factor}
    return _shared(tuple(kept.items())) if any(kept) else kept.get((), 0)


@functools.lru_cache(maxsize=2048)
def _shared(terms: tuple[tuple[Monomial, int], ...]) -> Sym:
    """Every layer of a model has the same few lengths, of which a plan would otherwise hold megabytes of copies."""
    return Sym(dict(terms))


def terms_of(value: Length) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Sym) else {(): value}


def indices_of(value: Length) -> frozenset[str]:
    """The names of the loop indices that `value` depends on."""
    return value.indices if isinstance(value, Sym) else _NONE


def total(values: Iterable[Length]) -> Length:
    terms: dict[Monomial, int] = {}
    for value in values:
        for term, factor in terms_of(value).items():
            terms[term] = terms.get(term, 0) + factor
    return polynomial(terms)


def product(values: Iterable[Length]) -> Length:
    return math.prod(values)


def ceil_div(dividend: Length, divisor: Length) -> Length:
    return (dividend + divisor - 1) // divisor


def round_up(value: Length, multiple: int) -> Any:
    return ceil_div(value, multiple) * multiple


def even_chunk(length: Length, most: int) -> int:
    """The largest size that divides `length` and is at least a quarter of `most`, or else `most`."""
    sizes = range(most, (most - 1) // 4, -1) if isinstance(length, int) else ()
    return next((size for size in sizes if length % size == 0), most)


def minimum(first: Length, second: Length) -> Length:
    return first if at_most(first, second) else second if at_most(second, first) else _choice("min", first, second)


def maximum(first: Length, second: Length) -> Length:
    return second if at_most(first, second) else first if at_most(second, first) else _choice("max", first, second)


def _choice(kind: str, *operands: Length) -> Sym:
    return of_atom(Atom(kind, tuple(sorted(operands, key=str))))


def by_index(value: Length) -> dict[Monomial, Length]:
    """`value` as a sum of products of index-dependent atoms, each with a coefficient that depends on no index."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for term, factor in terms_of(value).items():
        moving = tuple(atom for atom in term if atom.indices)
        groups.setdefault(moving, {})[tuple(atom for atom in term if not atom.indices)] = factor
    return {moving: polynomial(terms) for moving, terms in groups.items()}


def atoms_of(value: Length) -> Iterator[Atom]:
    """Every atom in `value`, nested ones too."""
    for term in terms_of(value):
        for atom in term:
            yield atom
            for operand in atom.operands:
                yield from atoms_of(operand)


def symbols_of(value: Length) -> set[str]:
    return {atom.name for atom in atoms_of(value) if atom.kind == "symbol"}


# How each kind of compound atom is made from its operands.
APPLY: dict[str, Callable[[Any, Any], Any]] = {
    "//": lambda dividend, divisor: dividend // divisor if divisor != 0 else 0,
    "%": lambda dividend, divisor: dividend % divisor if divisor != 0 else 0,
    "min": minimum,
    "max": maximum,
}
_APPLY_TO_INTS: dict[str, Callable[[int, int], int]] = {**APPLY, "min": min, "max": max}


def evaluate(value: Length, values: Mapping[str, int]) -> int:
    """The value for given symbols. Division by zero gives 0, as it does in kernels."""
    if isinstance(value, int):
        return value
    result = 0
    for term, factor in value.terms.items():
        for atom in term:
            if atom.name or atom.kind == "symbol":
                factor *= values[atom.name]
            else:
                first, second = atom.operands
                factor *= _APPLY_TO_INTS[atom.kind](evaluate(first, values), evaluate(second, values))
        result += factor
    return result


def substitute(value: Length, values: Mapping[str, Length]) -> Length:
    """`value` with some of its symbols or indices replaced, and simplified anew."""

    def replaced(atom: Atom) -> Length:
        if atom.kind in APPLY:
            return APPLY[atom.kind](*(substitute(operand, values) for operand in atom.operands))
        if atom.name in values:
            return values[atom.name]
        return index(atom.name, substitute(atom.operands[0], values)) if atom.kind == "index" else of_atom(atom)

    if isinstance(value, int):
        return value
    return total(factor * product(map(replaced, term)) for term, factor in value.terms.items())


class _Typical(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return TYPICAL


_typical: ContextVar[_Typical] = ContextVar("typical", default=_Typical())  # noqa: B039


@contextlib.contextmanager
def typically(values: Iterable[tuple[str, int]]) -> Iterator[None]:
    """Inside the block, `estimate` takes these symbols to have these values."""
    token = _typical.set(_Typical(_typical.get() | dict(values)))
    try:
        yield
    finally:
        _typical.reset(token)


def estimate(value: Length) -> int:
    """A plausible value, for choices that affect only speed or memory."""
    return evaluate(value, _typical.get())


def at_most(small: Length, large: Length) -> bool:
    """Whether `small <= large` can be proved."""
    if isinstance(small, int) and isinstance(large, int):
        return small <= large
    return _provably_at_most(small, large)


@_remembered
def _provably_at_most(small: Length, large: Length) -> bool:
    lowest = _bound(large - small, upper=False)
    return lowest is not None and (_plainly_nonnegative(lowest) or _plainly_nonnegative(_unrounded(lowest)))


def _unrounded(value: Length) -> Length:
    """A lower bound that subtracts `x` where `value` subtracts `x // n * n`. It shows that the last window fits."""
    for term, factor in terms_of(value).items():
        if factor < 0 and len(term) == 1 and term[0].kind == "//":
            dividend, divisor = term[0].operands
            if isinstance(divisor, int) and divisor > 0 and factor % divisor == 0:
                value = value + factor // divisor * dividend - factor * of_atom(term[0])
    return value


def _plainly_nonnegative(value: Length) -> bool:
    return all(factor >= 0 and all(map(_atom_nonnegative, term)) for term, factor in terms_of(value).items())


@_remembered
def _atom_nonnegative(atom: Atom) -> bool:
    if atom.kind in ("symbol", "index", "%"):
        return True
    signs = [at_most(0, operand) for operand in atom.operands]
    return signs[0] if atom.kind == "//" else any(signs) if atom.kind == "max" else all(signs)


def _bound(value: Length, upper: bool) -> "Length | None":
    """An upper or lower bound of `value` that depends on no index, if there is an evident one."""
    if not indices_of(value):
        return value
    bounds, parts = [], by_index(value)
    extents = [atom.operands[0] for moving in parts for atom in moving if atom.kind == "index"]
    for moving, coefficient in parts.items():
        sign = _without_factors(coefficient, extents)
        rising = not moving or _plainly_nonnegative(sign)
        if not rising and not _plainly_nonnegative(-sign):
            return None
        if len(moving) > 1 and not all(map(_atom_nonnegative, moving)):
            return None
        for atom in moving:
            bound = _atom_bound(atom, upper == rising)
            if bound is None:
                return None
            coefficient = coefficient * bound
        bounds.append(coefficient)
    return total(bounds)


def _without_factors(coefficient: Length, extents: Iterable[Length]) -> Length:
    """A value of the same sign. An extent such as `n - 2` is positive wherever its index has a value."""
    for extent in extents:
        if not _plainly_nonnegative(extent) and (quotient := divide_exactly(coefficient, extent)) is not None:
            coefficient = quotient
    return coefficient


def _atom_bound(atom: Atom, upper: bool) -> "Length | None":
    if atom.kind in ("index", "%"):
        return atom.operands[-1] - 1 if upper else 0
    bound = _bound(atom.operands[0], upper)
    if atom.kind != "//" or bound is None:
        return None
    blocks = divide_exactly(bound + 1, atom.operands[1])
    return bound // atom.operands[1] if blocks is None else blocks - 1


@_remembered
def divide_exactly(dividend: Length, divisor: Length) -> "Length | None":
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    if divisor == 0:
        return None

    def leading(value: Length) -> tuple[Monomial, int]:
        return max(terms_of(value).items(), key=lambda item: (len(item[0]), item[0]))

    head, head_factor = leading(divisor)
    quotient: Length = 0
    while dividend != 0:
        term, factor = leading(dividend)
        rest = list(term)
        for atom in head:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % head_factor:
            return None
        step = polynomial({tuple(rest): factor // head_factor})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _split(value: Length, divisor: Length) -> tuple[Length, Length]:
    """`(multiple, rest)` with `value == multiple * divisor + rest`, moving what evidently divides into `multiple`."""
    if len(terms_of(divisor)) == 1:
        parts = [polynomial({term: factor}) for term, factor in terms_of(value).items()]
    else:
        parts = [coefficient * polynomial({moving: 1}) for moving, coefficient in by_index(value).items()]
    multiples = [
        part // divisor if isinstance(part, int) and isinstance(divisor, int) else divide_exactly(part, divisor)
        for part in parts
    ]
    multiple = total(found for found in multiples if found is not None)
    return multiple, value - multiple * divisor


def _below(value: Length, limit: Length) -> bool:
    return at_most(0, value) and at_most(value + 1, limit)


@_remembered
def _divide(dividend: Length, divisor: Length) -> tuple[Length, Length]:
    """Floor quotient and remainder. A symbolic divisor is taken to be positive."""
    if isinstance(divisor, int):
        if isinstance(dividend, int) or divisor == 0:
            return divmod(dividend, divisor) if isinstance(dividend, int) and divisor else (0, 0)
        if divisor < 0:
            quotient, remainder = _divide(-dividend, -divisor)
            return quotient, -remainder
    whole, rest = _split(dividend, divisor)
    if rest == 0 or _below(rest, divisor):
        return whole, rest
    # (high * unit + low) // (count * unit) is high // count, as long as low stays below unit.
    for moving, unit in by_index(rest).items():
        count = divide_exactly(divisor, unit)
        if moving and unit != 1 and count is not None and _plainly_nonnegative(unit):
            high, low = _split(rest, unit)
            if _below(low, unit):
                quotient, remainder = _divide(high, count)
                return whole + quotient, remainder * unit + low
    quotient, remainder = of_atom(Atom("//", (rest, divisor))), of_atom(Atom("%", (rest, divisor)))
    inner = as_atom(rest)
    if inner is not None and inner.kind == "//":
        quotient = inner.operands[0] // (inner.operands[1] * divisor)
    elif inner is not None and inner.kind == "%" and divide_exactly(inner.operands[1], divisor) is not None:
        remainder = inner.operands[0] % divisor
    return whole + quotient, remainder


def as_atom(value: Length) -> Atom | None:
    """The atom that `value` consists of, if it is nothing more."""
    (term, factor), *others = terms_of(value).items()
    return term[0] if not others and factor == 1 and len(term) == 1 else None


@_remembered
def recombine(value: Length) -> Length:
    """Turns `(x // n) * n + x % n` back into `x`, wherever that saves a division."""

    def divisions(candidate: Length) -> int:
        return sum(atom.kind != "index" for moving in by_index(candidate) for atom in moving)

    for moving, coefficient in by_index(value).items():
        if len(moving) == 1 and moving[0].kind == "%":
            dividend, divisor = moving[0].operands
            candidate = value + coefficient * (dividend - dividend // divisor * divisor - of_atom(moving[0]))
            if divisions(candidate) < divisions(value):
                return recombine(candidate)
    return value
