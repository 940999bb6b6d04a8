"""The memory behind a realized tensor, and what has been derived from it."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from brograph.ir.dtypes import DType
from brograph.ir.node import Array
from brograph.system.mapping import evict_if_mapped, file_of, reading

ALIGNMENT = 64
# NumPy's own ways to an address take microseconds, and every call allocates its results.
_first_byte: Any = ctypes.c_char.from_buffer


def aligned_empty(shape: tuple[int, ...], dtype: DType, alignment: int = ALIGNMENT) -> Array:
    """An uninitialised array whose vectors do not straddle cache lines."""
    size = dtype.itemsize
    for length in shape:
        size *= length
    memory = np.empty(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(_first_byte(memory)) % alignment)


# Makes the memory of a weight, given its shape and dtype.
Empty: TypeAlias = Callable[[tuple[int, ...], DType], Array]


def untouched_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that take memory a page at a time, as they are written. NumPy's would take it in huge pages."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY))


def bytes_of(array: Array) -> memoryview:
    """The memory of a contiguous array. NumPy's own `data` refuses `bfloat16`."""
    return array.reshape(-1).view(np.uint8).data


class Panels(NamedTuple):
    """The layout of a matrix that is the right side of a product: `[panel][depth][width]`, padded with zeros.

    The matrix is `(depth, columns)`, or `(columns, depth)` if `transposed`. Leading axes stay in front.
    """

    width: int
    transposed: bool

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < 2 or self.width < 1:
            raise ValueError(f"{self} cannot hold the shape {list(shape)}")
        columns, depth = shape[-2:] if self.transposed else (shape[-1], shape[-2])
        return (*shape[:-2], -(-columns // self.width), depth, self.width)

    def pack(self, matrix: Array, empty: Empty = aligned_empty) -> Array:
        source = matrix.mT if self.transposed else matrix
        packed = empty(self.packed_shape(matrix.shape), matrix.dtype)
        for panel, start in zip(np.moveaxis(packed, -3, 0), range(0, source.shape[-1], self.width), strict=True):
            part = source[..., start : start + self.width]
            panel[..., : part.shape[-1]] = part
            panel[..., part.shape[-1] :] = 0
        return packed

    def unpack(self, packed: Array, shape: tuple[int, ...]) -> Array:
        matrix = aligned_empty(shape, packed.dtype)
        target = matrix.mT if self.transposed else matrix
        for number, panel in enumerate(np.moveaxis(packed, -3, 0)):
            part = target[..., number * self.width : (number + 1) * self.width]
            part[...] = panel[..., : part.shape[-1]]
        return matrix


# A layout is a NamedTuple with these three methods. Artifacts name it and its fields, so its meaning can never change.
Layout: TypeAlias = Panels


class Buffer:
    """An array that never changes, in row-major order, packed for products, or both.

    Packing lets go of the row-major form, so that a weight is held once. If that form is wanted again it is rebuilt,
    and from then on kept. A form may lie in a mapped file, and is then given only while that file is unchanged.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_mapped",
        "_rebuild",
        "_released",
        "derived",
        "dtype",
        "packed",
        "reusable",
        "shape",
    )

    def __init__(self, array: Array, reusable: bool = False) -> None:
        # The row-major form is in one of these two, so that reading an ordinary one checks nothing.
        self._array: Array | None = array
        self._mapped: Array | None = None
        if reusable and file_of(array) is not None:
            self._array, self._mapped = None, array
        self._released: weakref.ref[Array] | None = None
        self._rebuild: Callable[[tuple[int, ...], DType], Array] | None = None
        self.shape: tuple[int, ...] = array.shape
        self.dtype: DType = array.dtype
        # Given by the user rather than computed, so probably a weight, and worth preparing for many products.
        self.reusable = reusable
        self.packed: dict[Layout, Array] = {}
        # Constants folded from this one (and perhaps others), kept for as long as it lives.
        self.derived: dict[Hashable, Any] = {}

    @classmethod
    def stored(
        cls,
        shape: tuple[int, ...],
        dtype: DType,
        forms: Mapping[Layout | None, Array],
        rebuild: Callable[[tuple[int, ...], DType], Array] | None = None,
    ) -> "Buffer":
        """A buffer that has only `forms`, where None stands for row-major. If there are none, `rebuild` makes that."""
        buffer = cls(forms.get(None, np.empty(0, dtype)), reusable=True)
        if None not in forms:
            buffer._array = None
        buffer.shape, buffer._rebuild = shape, rebuild
        buffer.packed = {layout: array for layout, array in forms.items() if layout is not None}
        return buffer

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> Array:
        """The row-major form: contiguous, not to be written, and borrowed as from `borrow`."""
        array = self._array
        if array is None:
            array = self.borrow()
            if array is not self._mapped:
                self._array = array
        return array

    def peek(self) -> Array:
        """The row-major form, for the user to keep. It is a copy if it lies in a file, which others can write."""
        array = self._array
        if array is not None:
            return array
        array = self.borrow()
        if array is not self._mapped:
            return array
        copy = aligned_empty(self.shape, self.dtype)
        with reading(array):
            copy[...] = array
        evict_if_mapped(array)
        return copy

    def borrow(self, layout: Layout | None = None) -> Array:
        """The row-major form, or that in `layout`, without keeping it if it has to be made.

        It may lie in a file, which is unchanged now. Whoever keeps it must check again before each use.
        """
        array = self._held(layout)
        if array is not None:
            if (file := file_of(array)) is not None:
                file.require_unchanged()
            return array
        if layout is not None:
            with reading(rows := self.borrow()):
                return layout.pack(rows)
        if self.packed:
            held, packed = next(iter(self.packed.items()))
            with reading(packed):
                return held.unpack(packed, self.shape)
        assert self._rebuild is not None
        return self._rebuild(self.shape, self.dtype)

    def _held(self, layout: Layout | None) -> Array | None:
        if layout is not None:
            return self.packed.get(layout)
        array = self._array if self._mapped is None else self._mapped
        return self._released() if array is None and self._released is not None else array

    def in_layout(self, layout: Layout | None, empty: Empty = aligned_empty) -> Array:
        if layout is None:
            return self.array
        if layout not in self.packed:
            with reading(array := self.borrow()):
                packed = layout.pack(array, empty)
            self.packed[layout] = packed
            if self._released is None:
                # A mapped form stays, since it takes no memory.
                self._released, self._array = weakref.ref(array), None
                evict_if_mapped(array)
        return self.borrow(layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.peek(), self.reusable)
