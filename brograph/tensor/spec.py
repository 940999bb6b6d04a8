"""The type of a program's input or output."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from brograph.ir import dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node
from brograph.ir.text.values import Reader, Symbols, print_length
from brograph.tensor.dim import Dim, unwrap_length


class Symbol(str):
    """The name of a symbolic length, with what is known of it. It is a string, but is never read as an expression.

    A call is refused if the length is below `min` or above `max`. `typical` is the length that tiles and fusions are
    chosen for, and changes only the speed.
    """

    min: int
    max: int | None
    typical: int | None

    def __new__(cls, name: str, *, min: int = 0, max: int | None = None, typical: int | None = None) -> "Symbol":
        if not isinstance(name, str) or not name:
            raise TypeError(f"Symbol: the name must be a string that is not empty, but got {name!r}")
        self = super().__new__(cls, name)
        self.min = _checked_count("min", min)
        self.max = None if max is None else _checked_count("max", max)
        self.typical = None if typical is None else _checked_count("typical", typical)
        given = [each for each in (self.min, self.typical, self.max) if each is not None]
        if given != sorted(given):
            raise ValueError(f"Symbol: {name} needs min <= typical <= max, but got {min}, {typical} and {max}")
        return self

    def __mul__(self, other: Any) -> NoReturn:
        raise TypeError(f"Symbol: write arithmetic as a string, such as '2*{self} + 1'")

    __rmul__ = __mul__


@dataclass(frozen=True, init=False)
class Spec:
    """A shape, a dtype and perhaps a name.

    A string in `shape` is a symbolic length: one program serves every value, and equal strings must be equal at the
    call. It is a name, a `Symbol`, or an expression in names such as `"2*n + 1"`.
    """

    shape: tuple[Any, ...]
    dtype: DType
    name: str | None

    def __init__(self, shape: Sequence[int | str | Dim], dtype: Any, name: str | None = None) -> None:
        if not isinstance(shape, tuple | list):
            raise TypeError(f"Spec: the shape must be a tuple or a list, but got {shape!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"Spec: the name must be a string, but got {name!r}")
        object.__setattr__(self, "shape", tuple(_checked_length(length, shape) for length in shape))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))
        object.__setattr__(self, "name", name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Spec({self.shape}, {self.dtype.name!r}{name})"


def _checked_count(role: str, value: Any) -> int:
    rule = f"Symbol: {role} must be an int from 0 to 2**62, but got {value!r}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(rule)
    if not 0 <= value <= 2**62:
        raise ValueError(rule)
    return operator.index(value)


def _checked_length(length: Any, shape: Sequence[Any]) -> int | str | Dim:
    if isinstance(length, Dim) or (isinstance(length, str) and length):
        return length
    rule = f"Spec: a length must be an int of at least 0, or a name such as 'batch', but got {length!r} in {shape}"
    if isinstance(length, bool) or not hasattr(length, "__index__"):
        raise TypeError(rule)
    if length < 0:
        raise ValueError(rule)
    return int(length)


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> Length:
    """Text that is no expression in names is itself a name."""
    try:
        reader = Reader(text, Symbols())
        length = reader.length()
        reader.expect("")
    except (ValueError, RecursionError):
        return lengths.symbol(text)
    return length if isinstance(length, lengths.Sym) and "#" not in text else lengths.symbol(text)


def length_of(length: int | str | Dim) -> Length:
    if not isinstance(length, str):
        return unwrap_length(length)
    return lengths.symbol(str(length)) if isinstance(length, Symbol) or length.isidentifier() else _read(length)


def is_expression(length: int | str | Dim) -> bool:
    return isinstance(length, str) and length_of(length) != lengths.symbol(str(length))


def shape_of(spec: Spec) -> Shape:
    return tuple(map(length_of, spec.shape))


def symbols_in(specs: Iterable[Spec]) -> list[str]:
    """The names of their symbolic lengths, in order."""
    found = (sorted(lengths.symbols_of(length)) for spec in specs for length in shape_of(spec))
    return list(dict.fromkeys(name for names in found for name in names))


def written(length: Length) -> int | str:
    """`length` as it stands in a spec."""
    atom = lengths.as_atom(length)
    if atom is not None and atom.kind == "symbol":
        return Symbol(atom.name) if atom.name else print_length(length)
    return length if isinstance(length, int) else print_length(length)


def spec_of(node: Node, name: str) -> Spec:
    return Spec(list(map(written, node.shape)), node.dtype, name)


def with_values(spec: Spec, values: Mapping[str, int]) -> Spec:
    """`spec` with numbers in place of some of its symbolic lengths."""

    def replaced(length: int | str) -> int | str:
        value = length_of(length)
        return length if lengths.symbols_of(value).isdisjoint(values) else written(lengths.substitute(value, values))

    return Spec(list(map(replaced, spec.shape)), spec.dtype, spec.name)
