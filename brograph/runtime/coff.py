"""What objects in Windows' format, COFF, need from outside."""

import struct
from collections.abc import Iterator, Sequence

# Where the symbols start, and how many there are.
_HEADER = struct.Struct("<8xII")
# A name, a section, and the number of further records that belong to the symbol.
_SYMBOL = struct.Struct("<8s4xh3xB")
_UNDEFINED = 0


def undefined_symbols(objects: Sequence[bytes]) -> set[str]:
    """Those that some object uses and none defines. A damaged object raises `ValueError`."""
    try:
        symbols = [symbol for code in objects for symbol in _symbols(code)]
    except struct.error:
        raise ValueError("an object is cut short") from None
    defined = {name for name, section in symbols if section != _UNDEFINED}
    return {name for name, _ in symbols} - defined


def _symbols(code: bytes) -> Iterator[tuple[str, int]]:
    offset, count = _HEADER.unpack_from(code)
    long_names = offset + count * _SYMBOL.size
    while offset < long_names:
        name, section, further = _SYMBOL.unpack_from(code, offset)
        if name.startswith(bytes(4)):
            start = long_names + int.from_bytes(name[4:], "little")
            name = code[start : code.index(0, start)]
        yield name.rstrip(b"\0").decode(), section
        offset += (1 + further) * _SYMBOL.size
