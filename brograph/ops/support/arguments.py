"""Checks on the arguments of ops that are not tensors. `op` is always the name to blame in a message."""

import contextlib
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, Sym
from brograph.ir.node import Node, Scalar
from brograph.ir.requirements import require_at_most
from brograph.tensor.dim import Dim
from brograph.tensor.tensor import Tensor
from brograph.transforms.measures import signed_length, unsigned_length

LengthLike: TypeAlias = int | Dim | Tensor
ShapeLike: TypeAlias = LengthLike | Sequence[LengthLike]
Axes: TypeAlias = int | Sequence[int] | None
DTypeLike: TypeAlias = DType | type | str


def as_scalar(value: Any) -> Scalar | None:
    """The Python number or symbolic length that `value` stands for, if it is one."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Dim):
        return value._length
    return value if isinstance(value, int | float) else None


def as_int(op: str, name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an int, but got {value!r}")
    return operator.index(value)


def count_node(op: str, name: str, value: Tensor) -> Node:
    if value.ndim or value.dtype not in dtypes.INTEGERS:
        raise TypeError(f"{op}: {name} must be an int or a 0-d integer tensor, but got {value._type_text()}")
    return value._node


def as_length(op: str, name: str, value: Any) -> Length:
    """An int or a symbolic length, of either sign, which may be given as a 0-d tensor."""
    if isinstance(value, Tensor):
        return signed_length(count_node(op, name, value))
    return value._length if isinstance(value, Dim) else as_int(op, name, value)


def as_count(op: str, name: str, value: Any) -> Length:
    if isinstance(value, Tensor):
        length = unsigned_length(count_node(op, name, value), f"{op}: {name} must not be negative")
    else:
        length = as_length(op, name, value)
    require_at_most(0, length, f"{op}: {name} must not be negative, but got {length}")
    return length


def as_float(op: str, name: str, value: Any) -> float:
    number = as_scalar(value)
    if number is None or isinstance(number, Sym):
        raise TypeError(f"{op}: {name} must be a number, but got {value!r}")
    return float(number)


def as_sequence(value: Any) -> Sequence[Any]:
    """Several values, where one may stand for itself."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return value if isinstance(value, tuple | list | range) else (value,)


def as_shape(op: str, shape: Any) -> Shape:
    return tuple(as_count(op, "a length", length) for length in as_sequence(shape))


def as_axis(op: str, axis: Any, ndim: int) -> int:
    axis = as_int(op, "axis", axis)
    if not -ndim <= axis < ndim:
        # Both a ValueError and the IndexError that the Array API asks for.
        raise np.exceptions.AxisError(f"{op}: axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def as_axes(op: str, axes: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes in the order given. `None` is all of them."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(as_axis(op, axis, ndim) for axis in as_sequence(axes))
    if len(set(found)) != len(found):
        raise ValueError(f"{op}: each axis may be given once, but got {axes}")
    return found


def as_dtype(op: str, dtype: Any, default: DType | None = None) -> DType:
    if dtype is None and default is not None:
        return default
    try:
        return dtypes.as_dtype(dtype)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None


def require_choice(op: str, name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


@contextlib.contextmanager
def refusing_as(op: str) -> Iterator[None]:
    """Names `op` in the refusals of the other ops that it calls."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"{op}: {error}",)
        raise
