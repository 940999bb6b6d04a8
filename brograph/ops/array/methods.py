"""Gives `Tensor` its operators and methods. They are attached from here because `tensor/` cannot import ops."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from brograph.ir import build, dtypes, node
from brograph.ir.lengths import Sym
from brograph.ir.primitives import elementwise as pointwise
from brograph.ir.requirements import require_at_most
from brograph.ops.array import at, elementwise, indexing, namespace, products, reductions, shapes
from brograph.ops.support.shortcuts import binary_shortcut
from brograph.tensor.dim import Dim
from brograph.tensor.quantized import QuantizedTensor
from brograph.tensor.tensor import Tensor

_OPERAND_TYPES = (Tensor, QuantizedTensor, int, float, complex, Dim, np.ndarray, np.generic, list, tuple)
_FROM_NUMPY = {"ddof": "correction"}

_ARITHMETIC = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
}
_WITH_SHORTCUTS = {
    "add": pointwise.add,
    "sub": pointwise.subtract,
    "mul": pointwise.multiply,
    "truediv": pointwise.divide,
}
# Python reflects these by itself.
_COMPARISONS = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}


def _operator(op: Callable[[Any, Any], Tensor], reflected: bool = False) -> Callable[[Tensor, Any], Any]:
    def method(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES):
            return NotImplemented
        return op(other, self) if reflected else op(self, other)

    return method


def _reduction(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As a method a reduction also takes `axis` by position, as in NumPy."""

    def method(self: Tensor, axis: Any = None, **options: Any) -> Tensor:
        # `np.mean(tensor)` and the like call the method, with NumPy's keywords.
        given = {_FROM_NUMPY.get(name, name): value for name, value in options.items() if value is not None}
        return op(self, axis=axis, **given)

    method.__name__, method.__doc__ = op.__name__, op.__doc__
    return method


def _iterate(self: Tensor) -> Iterator[Tensor]:
    shape = self._node.shape
    if not shape or not isinstance(shape[0], int):
        raise TypeError(f"iterating over a tensor needs a first axis of known length, but got shape {shape}")
    return (indexing.getitem(self, position) for position in range(shape[0]))


def _contains(self: Tensor, value: Any) -> bool:
    return bool(reductions.any(elementwise.equal(self, value)))


def _reversed_axes(self: Tensor) -> Tensor:
    """The tensor with its axes in reverse order."""
    return Tensor(build.permute(self._node, reversed(range(self._node.ndim))))


def _reshape(self: Tensor, *shape: Any) -> Tensor:
    """`reshape`, given a shape or its lengths one by one."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)


def _squeeze(self: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """Removes the given axes, or all of length 1. The rank cannot depend on a call, so a symbolic one is refused."""
    if axis is None:
        for length in self._node.shape:
            if isinstance(length, Sym):
                problem = f"squeeze: cannot drop the symbolic length {length} when it is 1: name the axes to drop"
                require_at_most(1, (length - 1) * (length - 1), problem)
        axis = [each for each, length in enumerate(self._node.shape) if length == 1]
    return shapes.squeeze(self, axis)


def _refuse_assignment(self: Tensor, key: Any, value: Any) -> None:
    raise TypeError("a tensor is immutable: write `x = x.at[key].set(value)` for `x[key] = value`")


def _in_float32(primitive: str, *operands: Sym | float) -> Tensor:
    return Tensor(node.elementwise(primitive, *(node.full(operand, (), dtypes.float32) for operand in operands)))


def attach() -> None:
    Dim._in_float32 = _in_float32
    members: dict[str, Any] = {
        **{f"__{name}__": _operator(op) for name, op in (_ARITHMETIC | _COMPARISONS).items()},
        **{f"__r{name}__": _operator(op, reflected=True) for name, op in _ARITHMETIC.items()},
        "__array_namespace__": namespace.array_namespace,
        "__pos__": elementwise.positive,
        "__neg__": elementwise.negative,
        "__abs__": elementwise.abs,
        "__invert__": elementwise.bitwise_invert,
        "__getitem__": indexing.getitem,
        "__setitem__": _refuse_assignment,
        "__iter__": _iterate,
        "__contains__": _contains,
        "at": property(at.Indexer, doc=f"`x.at[key].set(values)` and its kin. {at.Elements.__doc__}"),
        "T": property(_reversed_axes),
        "mT": property(shapes.matrix_transpose),
        "astype": elementwise.astype,
        "flatten": shapes.flatten,
        "reshape": _reshape,
        "squeeze": _squeeze,
    }
    for name, primitive in _WITH_SHORTCUTS.items():
        members[f"__{name}__"] = binary_shortcut(primitive)(members[f"__{name}__"])
        members[f"__r{name}__"] = binary_shortcut(primitive, reflected=True)(members[f"__r{name}__"])
    for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"):
        members[name] = _reduction(getattr(reductions, name))
    for name, member in members.items():
        setattr(Tensor, name, member)
    for name in ("__matmul__", "__rmatmul__"):
        setattr(QuantizedTensor, name, members[name])
