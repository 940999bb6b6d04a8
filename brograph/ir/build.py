"""Shorthand for making nodes, used by ops, decompositions and passes. Arguments are trusted: ops check them."""

from collections.abc import Iterable, Sequence

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Node, Operand, elementwise, full, stretch
from brograph.ir.primitives import elementwise as pointwise, leaves, reductions, views
from brograph.ir.primitives.complex import from_real, parts
from brograph.ir.primitives.views import replace_axis


def convert(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.dtype == dtypes.complex64:
        if dtype != dtypes.bool_:
            raise TypeError(f"complex64 does not convert to {dtype}: take real, imag or abs of it")
        re, im = parts(x)
        return convert(re, dtype) | convert(im, dtype)
    return from_real(convert(x, dtypes.float32)) if dtype == dtypes.complex64 else pointwise.convert(x, dtype=dtype)


def widen(x: Node) -> Node:
    """`x` in the dtype that arithmetic on it is done in."""
    return convert(x, dtypes.computed_in(x.dtype))


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    """At least one of `chosen` and `otherwise` is a node."""
    return elementwise("where", condition, chosen, otherwise)


def full_like(x: Node, value: float) -> Node:
    return full(value, x.shape, x.dtype)


def reshape(x: Node, shape: Sequence[Length]) -> Node:
    return x if x.shape == tuple(shape) else views.reshape(x, shape=tuple(shape))


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axes)
    return x if axes == tuple(range(x.ndim)) else views.permute(x, axes=axes)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return permute(x, axes)


def transpose(x: Node) -> Node:
    """Swaps the last two axes."""
    return move_axis(x, -1, -2)


def broadcast(x: Node, shape: Shape) -> Node:
    """NumPy's broadcasting: adds leading axes, and stretches those of length 1."""
    return stretch(reshape(x, (1,) * (len(shape) - x.ndim) + x.shape), shape)


def axis_window(x: Node, axis: int, start: Length, count: Length, step: int = 1) -> views.Window:
    """The window of `x` that narrows one axis."""
    steps = tuple(step if each == axis else 1 for each in range(x.ndim))
    return views.Window(replace_axis((0,) * x.ndim, axis, start), steps, replace_axis(x.shape, axis, count))


def narrow(x: Node, axis: int, start: Length, count: Length, step: int = 1) -> Node:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return views.slice_.make((x,), axis_window(x, axis % x.ndim, start, count, step))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    return pieces[0] if len(pieces) == 1 else views.concat(*pieces, axis=axis % pieces[0].ndim)


def pad(x: Node, axis: int, before: Length, after: Length, value: float = 0) -> Node:
    def margin(length: Length) -> list[Node]:
        return [] if length == 0 else [full(value, replace_axis(x.shape, axis % x.ndim, length), x.dtype)]

    return concat([*margin(before), x, *margin(after)], axis)


def positions(shape: Shape, axis: int) -> Node:
    """0, 1, 2, ... along `axis` of `shape`, with length 1 on the other axes."""
    return reshape(leaves.iota(length=shape[axis]), replace_axis((1,) * len(shape), axis % len(shape), shape[axis]))


def reduce(x: Node, combine: str, axes: Iterable[int]) -> Node:
    """Combines with add, multiply, maximum or minimum. The axes stay, with length 1."""
    axes = tuple(sorted(axis % x.ndim for axis in axes))
    return reductions.reduce(x, combine=combine, axes=axes) if axes else x
