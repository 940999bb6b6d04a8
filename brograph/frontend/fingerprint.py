"""Keys that are equal when a trace made for one set of arguments serves another."""

import dataclasses
import struct
from collections.abc import Hashable
from typing import Any

import numpy as np

from brograph.frontend import trees
from brograph.frontend.quantized import QuantizedTensor
from brograph.frontend.tensor import Tensor

_PLAIN = frozenset({bool, int, str, bytes, type(None)})
_ARRAY = "array"


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor, a NumPy array or another library's array."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)


def fingerprint(value: Any, arrays: list[Any] | None) -> Hashable:
    """Describes all of a tree but its arrays, which are added to `arrays`.

    Numbers compare by type and bits, since `1`, `1.0` and `True` trace differently, and so do `0.0` and `-0.0`.
    """
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if arrays is not None and is_array(value):
        arrays.append(value)
        return _ARRAY
    if arrays is not None and kind is QuantizedTensor:
        arrays.extend(value._parts())
        return kind, value.format, value.shape
    if isinstance(value, dict):
        return kind, *[(fingerprint(key, None), fingerprint(item, arrays)) for key, item in value.items()]
    if isinstance(value, trees.BRANCHES):
        return kind, *[fingerprint(item, arrays) for item in value]
    return kind, _contents(value)


def _contents(value: Any) -> Hashable:
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, Tensor):
        # Inside some other object, and so a constant. The id comes first, so that tensors are never compared.
        return id(value), value
    if isinstance(value, slice):
        return fingerprint((value.start, value.stop, value.step), None)
    if isinstance(value, set | frozenset):
        return frozenset(fingerprint(item, None) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and type(value).__eq__ is not object.__eq__:
        return fingerprint([getattr(value, field.name) for field in dataclasses.fields(value)], None)
    hash(value)
    return value
