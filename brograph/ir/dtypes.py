"""The element types, which are NumPy dtypes, and how they promote."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
# Storage formats: primitives move and convert them, but compute only in WIDE_FLOATS.
HALVES = frozenset({float16, bfloat16})
WIDE_FLOATS = frozenset({float32, float64})
FLOATS = HALVES | WIDE_FLOATS
# What has a gradient. `complex64` is a storage format too, whose arithmetic is done on its parts.
INEXACT = FLOATS | {complex64}
REAL = INTEGERS | FLOATS | {bool_}
ALL = REAL | {complex64}

BY_NAME = {dtype.name: dtype for dtype in sorted(ALL, key=lambda dtype: (dtype.kind, dtype.itemsize))}
# `dtype.name` is computed in Python on every read.
NAME = {dtype: name for name, dtype in BY_NAME.items()}


def as_dtype(value: Any) -> DType:
    """The supported dtype that a name, a NumPy type or a dtype stands for, in native byte order."""
    try:
        return BY_NAME[np.dtype(value).name if value is not None else ""]
    # NumPy evaluates a string that starts with a number.
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise TypeError(f"unsupported dtype {value!r}: use one of {', '.join(BY_NAME)}") from None


def kind_rank(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 3 if dtype == complex64 else 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def promote(first: DType, second: DType) -> DType:
    """The dtype of an operation on two tensors."""
    if first == second:
        return first
    if kind_rank(first) != kind_rank(second):
        return max(first, second, key=kind_rank)
    if first in FLOATS:
        return float64 if float64 in (first, second) else float32
    promoted = np.promote_types(first, second)
    if promoted not in INTEGERS:
        raise TypeError(f"no integer dtype holds both {first} and {second}: convert one with astype")
    return as_dtype(promoted)


def computed_in(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype in HALVES else dtype


def exact_float(dtype: DType) -> DType:
    """The dtype to compute in where fractions are needed, but large integers must stay apart."""
    if dtype in INEXACT:
        return computed_in(dtype)
    return float64 if dtype.itemsize >= 4 else float32


def extremes(dtype: DType) -> tuple[int | float, int | float]:
    """The lowest and the highest value."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == bool_:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def bits_of(value: int | float, dtype: DType) -> int:
    """The bit pattern of `value` as a `dtype`, as an unsigned integer."""
    with np.errstate(over="ignore"):
        return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
