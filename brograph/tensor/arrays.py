"""Brings outside data into the form that buffers and kernels need."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import xxhash

from brograph.ir import dtypes
from brograph.ir.buffer import Buffer, aligned_empty, bytes_of
from brograph.ir.dtypes import DType
from brograph.ir.node import Array
from brograph.ir.primitives.elementwise import ToDType, convert
from brograph.tensor import dlpack

# NumPy's C_CONTIGUOUS and ALIGNED flags, which can be tested together in `array.flags.num`.
DENSE = 0x0001 | 0x0100


def to_array(obj: Any, dtype: DType | None = None, copy: bool = False) -> Array:
    """`obj` as a contiguous, aligned array of a supported dtype. Unless `copy`, it shares memory where it can."""
    source = _read(obj)
    if source.dtype == object and dtype in dtypes.FLOATS and all(isinstance(each, int | float) for each in source.flat):
        source = source.astype(np.float64)  # Ints beyond 64 bits.
    if source.dtype == object and not isinstance(obj, np.ndarray):
        raise TypeError("needs an array, or numbers that fit in 64 bits")
    if source.dtype.kind == "c":
        if dtype not in (None, dtypes.complex64, dtypes.bool_):
            raise TypeError(f"complex numbers do not convert to {dtype}: take real, imag or abs of them")
        if dtype is not None or _is_python_data(obj):
            with np.errstate(over="ignore"):
                source = source.astype(dtypes.complex64 if dtype is None else dtype, copy=False)
    held = source.dtype if source.dtype in dtypes.ALL else dtypes.as_dtype(source.dtype)
    if _is_python_data(obj):
        if dtype is None:
            dtype = dtypes.float32 if held == dtypes.float64 else held
        elif dtype in dtypes.INTEGERS:
            # Read again, so that a number that does not fit raises and a large one does not pass through a float.
            source, held = np.asarray(obj, dtype), dtype
    if dtype is not None and dtype != held:
        assert convert.reference is not None
        with np.errstate(all="ignore"):
            source, held = np.asarray(convert.reference(ToDType(dtype), source.astype(held, copy=False))), dtype
    elif not copy and source.dtype == held and source.flags.num & DENSE == DENSE:
        # A view, because the owner can change an array's shape and dtype in place.
        return source.view()
    return aligned_copy(source, held)


def digest(array: Array) -> bytes:
    """128 bits that stand for the elements, found about as fast as memory can be read."""
    return xxhash.xxh3_128_digest(bytes_of(np.ascontiguousarray(array)))


_is_sharing: ContextVar[bool] = ContextVar("sharing", default=False)
_shared: weakref.WeakValueDictionary[Hashable, Buffer] = weakref.WeakValueDictionary()
_LEAST_SHARED_BYTES = 2**12


@contextlib.contextmanager
def sharing_copies() -> Iterator[None]:
    """Makes equal arrays into one buffer, so that all the traces of a function hold one copy of what it captures."""
    token = _is_sharing.set(True)
    try:
        yield
    finally:
        _is_sharing.reset(token)


def to_buffer(obj: Any, dtype: DType | None, copy: bool) -> Buffer:
    array = to_array(obj, dtype, copy)
    buffer = Buffer(array, reusable=True)
    if copy and array.nbytes >= _LEAST_SHARED_BYTES and _is_sharing.get():
        return _shared.setdefault((array.shape, array.dtype, digest(array)), buffer)
    return buffer


def aligned_copy(source: Array, dtype: DType) -> Array:
    array = aligned_empty(source.shape, dtype)
    array[...] = source
    return array


def _read(obj: Any) -> Array:
    if type(obj) is not np.ndarray and isinstance(obj, np.ndarray) and np.any(getattr(obj, "mask", False)):
        raise TypeError("a tensor cannot hide elements as a masked array does: call its filled()")
    if isinstance(obj, np.ndarray) or not hasattr(obj, "__dlpack__"):
        return np.asarray(obj)
    return dlpack.from_producer(obj)


def _is_python_data(obj: Any) -> bool:
    """Whether `obj` is a Python number or nested lists of numbers, which have no dtype of their own to keep."""
    if isinstance(obj, np.generic):
        return False
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return isinstance(obj, int | float | complex | np.generic | list | tuple | range)
