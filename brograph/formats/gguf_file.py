"""Reads GGUF files: their metadata, and their tensors.

The `gguf` package says what the types are. Its own reader makes two arrays for each token of a vocabulary, which takes
seconds and more memory than a small model, so the header is parsed here.
"""

import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from brograph import limits
from brograph.ir import dtypes
from brograph.ir.buffer import Buffer
from brograph.ir.quantized.blocks import BLOCKS
from brograph.system.errors import FormatError
from brograph.system.interrupts import uninterrupted
from brograph.system.mapping import Content, evict_if_mapped, map_file, reading
from brograph.tensor.quantized import QuantizedTensor, from_block_bytes
from brograph.tensor.tensor import Tensor, asarray, constant_node

MAGIC = b"GGUF"
PLAIN_TYPES = {
    "bf16": dtypes.bfloat16,
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "fi" for bits in (16, 32, 64)},
    "i8": dtypes.int8,
}
# The `struct` code of each type of metadata but these two.
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# The format's own limit.
_MAX_AXES = 4


class Entry(NamedTuple):
    """A tensor in the file. `type` is the lower-case name of its GGML type, and `shape` is in row-major order."""

    type: str
    shape: tuple[int, ...]
    start: int
    size: int


def is_gguf(path: str | os.PathLike[str]) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class GGUFFile:
    """A mapped file that starts with `MAGIC`. Its header has been read, and its tensors lie within it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._mapped = map_file(path)
        try:
            self.metadata, self.entries = _Header(self._mapped).read()
        except ValueError as error:
            raise FormatError(f"{self.path}: {error}") from None
        evict_if_mapped(np.frombuffer(self._mapped, np.uint8))

    def tensors(self) -> dict[str, Tensor | QuantizedTensor]:
        """Plain matrices stay mapped. Quantised ones are repacked, and the file's pages given back."""
        for name, entry in self.entries.items():
            if entry.type not in PLAIN_TYPES and entry.type not in BLOCKS:
                supported = ", ".join([*PLAIN_TYPES, *BLOCKS]).upper()
                raise FormatError(
                    f"{self.path}: {name!r} has the block type {entry.type.upper()}, which is not one of {supported}"
                )
        with reading(self._mapped):
            tensors = {name: self._tensor(entry) for name, entry in self.entries.items()}
        evict_if_mapped(np.frombuffer(self._mapped, np.uint8))
        return tensors

    def _tensor(self, entry: Entry) -> Tensor | QuantizedTensor:
        raw = np.frombuffer(self._mapped, np.uint8, entry.size, entry.start)
        if entry.type in BLOCKS:
            return from_block_bytes(raw, entry.type, entry.shape)
        values = raw.view(PLAIN_TYPES[entry.type]).reshape(entry.shape)
        # To read a bias or a norm from the mapping would bring back up to 2 MiB of the matrices around it.
        return asarray(values) if values.ndim < 2 else Tensor(constant_node(Buffer(values, reusable=True)))


class _Header:
    """Raises `ValueError` with the cause alone."""

    def __init__(self, mapped: Content) -> None:
        self._mapped, self._position = mapped, len(MAGIC)

    def read(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        version = self._number("I")
        if version not in (2, 3):
            raise ValueError("is big-endian" if version > 0xFFFF else f"has GGUF version {version}, not 2 or 3")
        tensor_count, key_count = self._count("tensors"), self._count("keys")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        listed = [(self._string(), self._shape(), self._number("I"), self._number("Q")) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"general.alignment must be a power of two, but is {alignment!r}")
        data_start = self._position + -self._position % alignment
        entries: dict[str, Entry] = {}
        for name, shape, number, offset in listed:
            if name in entries:
                raise ValueError(f"holds {name!r} twice")
            entries[name] = entry = _entry(name, shape, number, data_start + offset)
            if (end := entry.start + entry.size) > len(self._mapped):
                raise ValueError(f"is cut short: {name!r} ends at byte {end}, but the file has {len(self._mapped)}")
        return metadata, entries

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._mapped):
            needs = f"its header needs {self._position} bytes or more, but the file has {len(self._mapped)}"
            raise ValueError(f"is cut short or damaged: {needs}")
        limits.require_count(size, limits.MAX_TEXT_BYTES, "bytes in one value")
        return self._mapped[start : self._position]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, label: str) -> int:
        count = self._number("Q")
        if count > limits.MAX_ITEMS:
            raise ValueError(f"is damaged: it claims {count} {label}, but the limit is {limits.MAX_ITEMS:,}")
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _shape(self) -> tuple[int, ...]:
        if (rank := self._number("I")) > _MAX_AXES:
            raise ValueError(f"is damaged: a tensor has {rank} axes")
        return tuple(self._number("Q") for _ in range(rank))[::-1]

    def _value(self, kind: int, nesting: int = 0) -> Any:
        """An array of numbers is given as a NumPy array, and any other as a list."""
        if kind == _STRING:
            return self._string()
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind != _ARRAY or nesting == limits.MAX_NESTING:
            raise ValueError(f"is damaged: metadata of type {kind} before byte {self._position}")
        inner, count = self._number("I"), self._count("items in an array")
        if inner in _NUMBERS:
            return np.frombuffer(self._take(count * struct.calcsize(_NUMBERS[inner])), f"<{_NUMBERS[inner]}")
        return [self._value(inner, nesting + 1) for _ in range(count)]


def _entry(name: str, shape: tuple[int, ...], number: int, start: int) -> Entry:
    try:
        with uninterrupted():
            from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
    except ImportError:
        raise ImportError("reading a GGUF file needs the gguf package: pip install 'brograph[llm]'") from None
    if number not in GGML_QUANT_SIZES:
        raise ValueError(f"{name!r} has the unknown block type {number}")
    kind = GGMLQuantizationType(number)
    values, size = GGML_QUANT_SIZES[kind]
    # An empty tensor has no bytes to bound its other lengths.
    if (shape[-1] if shape else 1) % values or math.prod(max(length, 1) for length in shape) > limits.MAX_ELEMENTS:
        raise ValueError(f"{name!r} has the shape {shape}, which its type {kind.name} cannot hold")
    return Entry(kind.name.lower(), shape, start, math.prod(shape) // values * size)
