"""DLPack through NumPy, which does not know `bfloat16`: such a tensor crosses relabelled as `uint16`."""

import ctypes
from typing import Any

import numpy as np

from brograph.ir import dtypes
from brograph.ir.node import Array

CPU_DEVICE = (1, 0)

_UINT, _BFLOAT = 1, 4
# For each capsule name, where `DLTensor.dtype` (code, bits, lanes) lies in the struct that the capsule points to.
_DTYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Changes the type code of a tensor of 16-bit elements, if it is `old`."""
    name = _name_of(capsule)
    if name not in _DTYPE_OFFSETS:
        return False
    dtype = (ctypes.c_uint8 * 2).from_address(_pointer_of(capsule, name) + _DTYPE_OFFSETS[name])
    if list(dtype) != [old, 16]:
        return False
    dtype[0] = new
    return True


class _Relabelling:
    def __init__(self, producer: Any) -> None:
        self.producer, self.was_bfloat16 = producer, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        self.was_bfloat16 = _relabel(capsule, _BFLOAT, _UINT)
        return capsule


def from_producer(producer: Any) -> Array:
    """A view of another library's array."""
    relabelling = _Relabelling(producer)
    try:
        array = np.from_dlpack(relabelling)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"it cannot be read through DLPack: {error}") from None
    return array.view(dtypes.bfloat16) if relabelling.was_bfloat16 else array


def to_capsule(array: Array, **options: Any) -> Any:
    if array.dtype != dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _UINT, _BFLOAT)
    return capsule
