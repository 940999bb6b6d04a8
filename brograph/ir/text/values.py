"""How types and attribute values are spelt, in both directions."""

import json
import math
import re
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from brograph import limits
from brograph.ir import dtypes, lengths
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Atom, Length, Shape, Sym
from brograph.ir.node import Float

Item = TypeVar("Item")

_WORDS: dict[str, Any] = {"True": True, "False": False, "None": None, **dtypes.BY_NAME}
# All that looks like a dtype is reserved, so that a saved graph keeps its meaning when the list of dtypes grows.
_RESERVED = re.compile(r"True|False|None|bool|(u?int|b?float|complex)\d.*|inf|nan|min|max|dim")
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FLOAT = re.compile(r"\d+(\.\d*(e[-+]?\d+)?|e[-+]?\d+)", re.ASCII)
_TOKEN = re.compile(rf'"(?:[^"\\]|\\.)*"?|#.*|0x[0-9a-f]+|\d+(?:\.\d*)?(?:e[-+]?\d+)?|{_WORD.pattern}|//|<=|\S', re.A)
_NAN_BITS = "7ff8000000000000"
_LARGEST_INTEGER = 2**64 - 1


def print_type(shape: Shape, dtype: DType) -> str:
    return f"{dtypes.NAME[dtype]}[{', '.join(map(print_length, shape))}]"


def print_value(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int):
        return str(value)
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, tuple):
        return f"({', '.join(map(print_value, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        bits = struct.pack(">d", value).hex()
        return f"nan(0x{bits})" if math.isnan(value) and bits != _NAN_BITS else repr(float(value))
    if isinstance(value, Sym):
        return print_length(value)
    if isinstance(value, np.dtype):
        return dtypes.NAME[value]
    return f"<{type(value).__name__}>"


def print_length(length: Length) -> str:
    if not isinstance(length, Sym):
        return str(length)
    text = ""
    for term, factor in sorted(length.terms.items(), key=lambda item: (item[1] < 0, not item[0])):
        sign = ("-" if factor < 0 else "") if not text else " - " if factor < 0 else " + "
        parts = [str(abs(factor))] if abs(factor) != 1 or not term else []
        text += sign + "*".join(parts + [_print_atom(atom) for atom in term])
    return text


def _print_atom(atom: Atom) -> str:
    if atom.kind == "symbol":
        plain = _WORD.fullmatch(atom.name) and not _RESERVED.fullmatch(atom.name)
        return atom.name if plain else f"dim({print_value(atom.name)})"
    if atom.kind == "index":
        return atom.text
    if atom.kind in ("min", "max"):
        return f"{atom.kind}({', '.join(map(print_length, atom.operands))})"
    first, second = (
        print_length(side) if isinstance(side, int) or lengths.as_atom(side) else f"({print_length(side)})"
        for side in atom.operands
    )
    return f"({first} {atom.kind} {second})"


class Symbols(dict[str, Length]):
    """The value of each named length. One that has not been bound to a number is entered when it is first met."""

    def __missing__(self, name: str) -> Length:
        self[name] = lengths.symbol(name)
        return self[name]


class Reader:
    """Reads values from part of a line, and raises `ValueError` where it cannot."""

    def __init__(self, text: str, symbols: Symbols) -> None:
        # Reversed, so that the next token is the last. The empty token stands for the end of the line.
        self._tokens = ["", *(token for token in reversed(_TOKEN.findall(text)) if token[0] != "#")]
        self._symbols = symbols
        self._depth = 0

    def peek(self) -> str:
        return self._tokens[-1]

    def skip(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found:
            self._tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise self._expected(f"'{token}'" if token else "the end of the line")

    def word(self) -> str:
        if not _WORD.fullmatch(self.peek()):
            raise self._expected("a name")
        return self._tokens.pop()

    def integer(self) -> int:
        if not (self.peek().isascii() and self.peek().isdigit()):
            raise self._expected("a whole number")
        digits = self._tokens.pop()
        if len(digits) > len(str(_LARGEST_INTEGER)) or int(digits) > _LARGEST_INTEGER:
            raise ValueError(f"the number {digits:.40} does not fit 64 bits")
        return int(digits)

    def string(self) -> str:
        if not self.peek().startswith('"'):
            raise self._expected("a string")
        try:
            return json.loads(self._tokens.pop())
        except json.JSONDecodeError as error:
            raise ValueError(f"a string is damaged ({error.msg.removesuffix(' at').lower()})") from None

    def items(self, read: Callable[[], Item], closer: str) -> tuple[Item, ...]:
        """What `read` finds between commas, up to and including `closer`."""
        found = []
        while not self.skip(closer):
            found.append(read())
            if self.peek() != closer and not self.skip(","):
                raise self._expected(f"',' or '{closer}'")
        return tuple(found)

    def type(self) -> tuple[Shape, DType]:
        if self.peek() not in dtypes.BY_NAME:
            raise self._expected("a dtype")
        dtype = dtypes.BY_NAME[self._tokens.pop()]
        self.expect("[")
        return self.items(self.length, "]"), dtype

    def length(self) -> Length:
        return _as_length(self.value())

    def value(self) -> Any:
        self._depth += 1
        if self._depth > limits.MAX_BRACKETS:
            raise ValueError(f"brackets are nested more than {limits.MAX_BRACKETS} deep")
        terms = [self._term()]
        while self.peek() in ("+", "-"):
            sign = 1 if self._tokens.pop() == "+" else -1
            terms.append(_as_length(self._term()) * sign)
        self._depth -= 1
        return terms[0] if len(terms) == 1 else lengths.total(map(_as_length, terms))

    def _term(self) -> Any:
        value, operators = self._signed(), 0
        while self.peek() in ("*", "//", "%"):
            operator = self._tokens.pop()
            left, right = _as_length(value), _as_length(self._signed())
            limits.require_count(operators := operators + 1, limits.MAX_BRACKETS, "operators in a row")
            require_small_product((left, right))
            value = left * right if operator == "*" else lengths.APPLY[operator](left, right)
            if _nesting(value) > limits.MAX_BRACKETS:
                raise ValueError("a length is nested too deeply")
        return value

    def _signed(self) -> Any:
        if not self.skip("-"):
            return self._primary()
        value = self._primary()
        return Float(-value) if isinstance(value, float) else -_as_length(value)

    def _primary(self) -> Any:
        token = self.peek()
        if token.isdigit():
            return self.integer()
        if token.startswith('"'):
            return self.string()
        if token in _WORDS:
            return _WORDS[self._tokens.pop()]
        if token == "inf" or _FLOAT.fullmatch(token):
            return Float(self._tokens.pop())
        if self.skip("("):
            return self._bracketed()
        if self.skip("nan"):
            return self._nan()
        if token in ("min", "max"):
            return self._choice()
        if not _WORD.fullmatch(token):
            raise self._expected("a value")
        return self._symbol()

    def _bracketed(self) -> Any:
        if self.skip(")"):
            return ()
        first = self.value()
        if self.skip(","):
            return first, *self.items(self.value, ")")
        self.expect(")")
        return first

    def _nan(self) -> Float:
        bits = _NAN_BITS
        if self.skip("("):
            if not re.fullmatch("0x[7f]ff[0-9a-f]{13}", self.peek()):
                raise self._expected("the 64 bits of a NaN")
            bits = self._tokens.pop()[2:]
            self.expect(")")
        return Float(*struct.unpack(">d", bytes.fromhex(bits)))

    def _choice(self) -> Length:
        kind = self.word()
        self.expect("(")
        first = self.length()
        self.expect(",")
        second = self.length()
        self.expect(")")
        return lengths.APPLY[kind](first, second)

    def _symbol(self) -> Length:
        name = self.word()
        if name == "dim":
            self.expect("(")
            name = self.string()
            self.expect(")")
        return self._symbols[name]

    def _expected(self, what: str) -> ValueError:
        return ValueError(f"expected {what}, but found {repr(self.peek()[:40]) if self.peek() else 'nothing more'}")


def require_small_product(factors: Shape) -> None:
    """Says beforehand whether multiplying them out would pass the limits, since each factor may double the work."""
    symbolic = [each for each in factors if isinstance(each, Sym)]
    terms = math.prod(len(each.terms) for each in symbolic)
    if terms > limits.MAX_TERMS:
        raise ValueError(f"a length has more than {limits.MAX_TERMS} terms")
    characters = sum(len(each.text) * terms // len(each.terms) for each in symbolic)
    limits.require_count(characters, limits.MAX_LENGTH_CHARACTERS, "characters in a length")


def _nesting(length: Length) -> int:
    operands = (each for term in lengths.terms_of(length) for atom in term for each in atom.operands)
    return max((1 + _nesting(each) for each in operands), default=0)


def _as_length(value: Any) -> Length:
    if isinstance(value, bool) or not isinstance(value, int | Sym):
        raise ValueError(f"{print_value(value)} is not a length")
    return value
