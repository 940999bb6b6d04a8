"""What the Array API standard asks of a namespace besides ops: its version, and questions about dtypes and devices."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.node import Operand, full
from brograph.ops.support.arguments import DTypeLike, as_dtype, as_scalar, require_choice
from brograph.ops.support.operands import common_dtype
from brograph.tensor.devices import CPU, require_cpu
from brograph.tensor.tensor import Tensor

API_VERSION = "2024.12"
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", API_VERSION)
_KINDS = {
    "bool": {dtypes.bool_},
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": {dtypes.complex64},
    "numeric": dtypes.ALL - {dtypes.bool_},
}
# NumPy's limit, since results are NumPy arrays.
_MAX_AXES = 64


def array_namespace(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The module that has the standard's functions for this tensor: `brograph` itself."""
    if api_version is not None:
        require_choice("__array_namespace__", "api_version", api_version, _API_VERSIONS)
    return importlib.import_module("brograph")


def _dtype_of(op: str, value: Any) -> DType:
    return as_dtype(op, value.dtype if isinstance(value, Tensor | np.ndarray) else value)


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerLimits(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: DTypeLike | Tensor, /) -> FloatLimits:
    """The limits of a float dtype, or of a tensor's. Those of `complex64` are its parts'."""
    dtype = _dtype_of("finfo", type)
    dtype = dtypes.float32 if dtype == dtypes.complex64 else dtype
    if dtype not in dtypes.FLOATS:
        raise TypeError(f"finfo: needs a float dtype, but got {dtype}")
    limits = ml_dtypes.finfo(dtype)
    eps, highest, smallest = float(limits.eps), float(limits.max), float(limits.smallest_normal)
    return FloatLimits(limits.bits, eps, highest, -highest, smallest, dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerLimits:
    """The limits of an integer dtype, or of a tensor's."""
    dtype = _dtype_of("iinfo", type)
    if dtype not in dtypes.INTEGERS:
        raise TypeError(f"iinfo: needs an integer dtype, but got {dtype}")
    limits = np.iinfo(dtype)
    return IntegerLimits(limits.bits, limits.max, limits.min, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is of a kind, such as `"integral"` or `"real floating"`, or is a dtype, or any of a tuple."""
    allowed: set[DType] = set()
    for each in kind if isinstance(kind, tuple) else (kind,):
        if isinstance(each, str) and each not in dtypes.BY_NAME:
            require_choice("isdtype", "kind", each, _KINDS)
            allowed.update(_KINDS[each])
        else:
            allowed.add(as_dtype("isdtype", each))
    return as_dtype("isdtype", dtype) in allowed


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that tensors, dtypes and scalars promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: needs at least one tensor or dtype, but got none")

    def operand(value: Any) -> Operand:
        scalar = as_scalar(value)
        value = dtypes.complex64 if isinstance(value, complex) else value
        return full(0, (), _dtype_of("result_type", value)) if scalar is None else scalar

    return common_dtype("result_type", map(operand, arrays_and_dtypes))


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether `from_` and `to` promote to `to`."""
    source, wanted = _dtype_of("can_cast", from_), as_dtype("can_cast", to)
    try:
        return dtypes.promote(source, wanted) == wanted
    except TypeError:
        return False


class NamespaceInfo:
    """What the library can do, and the dtypes and devices that it has."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _MAX_AXES}

    def default_device(self) -> str:
        return CPU

    def devices(self) -> list[str]:
        return [CPU]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType | None]:
        require_cpu("default_dtypes", device)
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes by name, among which the 16-bit floats are not."""
        require_cpu("dtypes", device)
        standard = {name: dtype for name, dtype in dtypes.BY_NAME.items() if dtype not in dtypes.HALVES}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}
