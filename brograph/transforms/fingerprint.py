"""Keys that are equal when a trace made for one set of arguments serves another."""

import dataclasses
import struct
from collections.abc import Hashable, Mapping
from types import MemberDescriptorType
from typing import Any

import numpy as np

from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.tensor import Tensor

_PLAIN = frozenset({bool, int, str, bytes, type(None)})
_ARRAY = "array"


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor, a NumPy array or another library's array."""
    return hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)


def fingerprint(value: Any, arrays: list[Any] | None, above: tuple[int, ...] = ()) -> Hashable:
    """Describes all of a tree but its arrays, which are added to `arrays`.

    Numbers compare by type and bits, since `1`, `1.0` and `True` trace differently, and so do `0.0` and `-0.0`.
    `above` has the ids of the objects that `value` lies in, which ends a cycle.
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
    # Inside another object, a mapping of some class of its own may be anything, and is compared as an object.
    if isinstance(value, dict) or (arrays is not None and isinstance(value, Mapping)):
        return kind, *[(fingerprint(key, None), fingerprint(item, arrays, above)) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return kind, *[fingerprint(item, arrays, above) for item in value]
    return kind, _contents(value, above)


def _contents(value: Any, above: tuple[int, ...]) -> Hashable:
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, Tensor):
        return _Itself(value)  # Inside some other object, and so a constant.
    if isinstance(value, slice):
        return fingerprint((value.start, value.stop, value.step), None)
    if isinstance(value, set | frozenset):
        return frozenset(fingerprint(item, None, above) for item in value)
    if type(value).__eq__ is object.__eq__ or isinstance(value, type):
        hash(value)
        return value
    # Its `==` may leave out attributes that the function reads, so they are all compared.
    if dataclasses.is_dataclass(value):
        return _attributes(value, above)
    hash(value)
    return value, _attributes(value, above)


def _attributes(value: Any, above: tuple[int, ...]) -> Hashable:
    def described(item: Any) -> Hashable:
        try:
            return fingerprint(item, None, (*above, id(value)))
        except TypeError:
            return _Itself(item)

    if id(value) in above:
        return _Itself(value)
    slots = [
        name for cls in type(value).__mro__ for name, each in vars(cls).items() if type(each) is MemberDescriptorType
    ]
    found = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    return tuple((name, described(item)) for name, item in found.items())


class _Itself:
    """Equal only to another of the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
