"""Primitives that only move elements. Inside a kernel they are index maps; `ir.indexing` has those."""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, minimum, product, total
from brograph.ir.node import (
    PRIMITIVES,
    Array,
    Backward,
    Batch,
    Gradients,
    Kind,
    Node,
    Primitive,
    full,
    with_leading_axis,
)
from brograph.ir.primitives.complex import by_parts
from brograph.ir.primitives.elementwise import convert
from brograph.ir.primitives.reductions import reduce
from brograph.ir.primitives.rules import along_axis, each_operand, expect, expect_dtype, partials
from brograph.ir.requirements import require_at_most, require_equal, require_one_or


class ToShape(NamedTuple):
    shape: Shape


class Permutation(NamedTuple):
    axes: tuple[int, ...]


class Window(NamedTuple):
    """Position `i` of an axis is position `start + i * step` of the whole."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def slices(self) -> tuple[Any, ...]:
        """The same as a NumPy index, once the lengths are bound."""
        bounds: Any = zip(self.starts, self.steps, self.shape, strict=True)
        return (
            *(
                slice(start, None if start + count * step < 0 else start + count * step, step) if count else slice(0, 0)
                for start, step, count in bounds
            ),
            ...,
        )

    def require_inside(self, name: str, whole: Node) -> None:
        expect(len(self.starts) == len(self.steps) == len(self.shape) == whole.ndim, name, "ranks must agree", whole)
        expect(0 not in self.steps, name, "a step cannot be 0", whole)
        for start, step, count, length in zip(self.starts, self.steps, self.shape, whole.shape, strict=True):
            message = f"{name}: {count} elements from {start} in steps of {step} do not fit an axis of length {length}"
            require_at_most(0, count, message)
            if count != 0:
                # Written so that both also hold when a symbolic count turns out to be 0 at the edge of the axis.
                last = start + (count - 1) * step
                require_at_most(0, start if step > 0 else last, message)
                require_at_most((last if step > 0 else start) + 1, length, message)


class Axis(NamedTuple):
    axis: int


class Stretch(NamedTuple):
    axis: int
    length: Length


def replace_axis(shape: Shape, axis: int, length: Length) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _reshape_type(attributes: ToShape, x: Node) -> tuple[Shape, DType]:
    if x.size != product(attributes.shape):
        require_equal(x.size, product(attributes.shape), f"reshape: cannot turn {x.shape} into {attributes.shape}")
    return attributes.shape, x.dtype


def _permute_type(attributes: Permutation, x: Node) -> tuple[Shape, DType]:
    expect(sorted(attributes.axes) == list(range(x.ndim)), "permute", f"{attributes.axes} must list each axis once", x)
    return tuple(x.shape[axis] for axis in attributes.axes), x.dtype


def _broadcast_type(attributes: ToShape, x: Node) -> tuple[Shape, DType]:
    shape = attributes.shape
    if x.ndim != len(shape) or any(old != 1 and old != new for old, new in zip(x.shape, shape, strict=True)):
        expect(False, "broadcast", f"only axes of length 1 stretch to {shape}", x)
    return shape, x.dtype


def _stretch_type(attributes: Stretch, x: Node) -> tuple[Shape, DType]:
    axis, new = attributes
    expect(0 <= axis < x.ndim, "stretch", f"needs an axis {axis}", x)
    old = x.shape[axis]
    require_one_or(old, new, f"stretch: an axis of length {old} does not broadcast to {new}")
    return replace_axis(x.shape, axis, new), x.dtype


def stretch_step(length: Length) -> Length:
    """How far a stretched axis moves in its operand's, which has this length."""
    return minimum(length - 1, 1)


def _slice_type(attributes: Window, x: Node) -> tuple[Shape, DType]:
    attributes.require_inside("slice", x)
    return attributes.shape, x.dtype


def expect_equal_but_for(name: str, axis: int, first: Node, *others: Node) -> None:
    expect(0 <= axis < first.ndim, name, f"needs an axis {axis}", first)
    for other in others:
        same = other.ndim == first.ndim and replace_axis(other.shape, axis, 0) == replace_axis(first.shape, axis, 0)
        expect(same, name, f"shapes may differ only on axis {axis}", first, other)


def _concat_type(attributes: Axis, *pieces: Node) -> tuple[Shape, DType]:
    expect_dtype("concat", dtypes.ALL, *pieces)
    expect_equal_but_for("concat", attributes.axis, *pieces)
    length = total(piece.shape[attributes.axis] for piece in pieces)
    return replace_axis(pieces[0].shape, attributes.axis, length), pieces[0].dtype


def _gather_type(attributes: Axis, table: Node, positions: Node) -> tuple[Shape, DType]:
    expect_dtype("gather", [dtypes.int64], positions)
    expect_equal_but_for("gather", attributes.axis, table, positions)
    return positions.shape, table.dtype


def clamp_positions(positions: Array, length: int) -> Array:
    return np.where((positions < 0) | (positions >= length), length - 1, positions)


def _gather(attributes: Axis, table: Array, positions: Array) -> Array:
    length = table.shape[attributes.axis]
    if not length:
        return np.zeros(positions.shape, table.dtype)
    return np.take_along_axis(table, clamp_positions(positions, length), attributes.axis)


def _permute_gradient(step: Backward) -> Node:
    axes = step.attributes.axes
    return permute(step.cotangent, axes=tuple(map(axes.index, range(len(axes)))))


def _converted(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def _broadcast_gradient(g: Node, _: Node, x: Node) -> Node:
    axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] != g.shape[axis])
    wide = _converted(g, dtypes.computed_in(g.dtype))
    return _converted(by_parts(lambda part: reduce(part, combine="add", axes=axes), wide), g.dtype)


def _stretch_gradient(g: Node, x: Node, axis: int) -> Node:
    """It sums all of the axis or none of it, by making it two of which one has length 1."""
    old, new = x.shape[axis], g.shape[axis]
    times = 1 + (new - 1) * (1 - stretch_step(old)) * minimum(old, 1)
    split = reshape(g, shape=(*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
    like = reshape(x, shape=replace_axis(split.shape, axis + 1, 1))
    return reshape(_broadcast_gradient(split, split, like), shape=x.shape)


def ascending(values: Node, window: Window) -> tuple[Node, Window]:
    """The same positions with positive steps, and `values` in that order."""
    starts, steps, shape = window
    ends = tuple(count - 1 if stride < 0 else 0 for stride, count in zip(steps, shape, strict=True))
    flipped = slice_(values, starts=ends, steps=tuple(-1 if stride < 0 else 1 for stride in steps), shape=shape)
    starts = tuple(start + end * stride for start, end, stride in zip(starts, ends, steps, strict=True))
    return flipped, Window(starts, tuple(map(abs, steps)), shape)


def _slice_gradient(step: Backward) -> Node:
    """An update of zeros with positive steps, which `cotangents.add_up` turns into a concatenation where it can."""
    (x,), g, window = step.operands, step.cotangent, step.attributes
    if 0 in window.shape:
        return full(0, x.shape, x.dtype)
    if min(window.steps, default=1) < 0:
        g, window = ascending(g, window)
    return PRIMITIVES["update_slice"].make((full(0, x.shape, x.dtype), g), window)


def _concat_gradient(step: Backward) -> Gradients:
    g, axis = step.cotangent, step.attributes.axis
    starts: Shape = (0,) * g.ndim
    gradients = []
    for piece, wanted in zip(step.operands, step.wanted, strict=True):
        gradients.append(slice_(g, starts=starts, steps=(1,) * g.ndim, shape=piece.shape) if wanted else None)
        starts = replace_axis(starts, axis, starts[axis] + piece.shape[axis])
    return gradients


def _gather_gradient(step: Backward) -> Node:
    table, positions = step.operands

    def scattered(values: Node) -> Node:
        zeros = full(0, table.shape, values.dtype)
        return PRIMITIVES["scatter"](zeros, positions, values, axis=step.attributes.axis, combine="add")

    return _converted(by_parts(scattered, _converted(step.cotangent, dtypes.computed_in(table.dtype))), table.dtype)


def _to_batched_shape(step: Batch) -> Node:
    return with_leading_axis(step, shape=step.shape)


def batch_window(step: Batch) -> Node:
    starts, steps, shape = step.attributes
    return with_leading_axis(step, starts=(0, *starts), steps=(1, *steps), shape=(step.size, *shape))


def _batch_gather(step: Batch) -> Node:
    (table, positions), axis = step.operands, step.attributes.axis
    if step.is_batched[0]:
        return along_axis(step)
    # One longer gather. From a repeated table, the gradient would be a whole table for each example.
    order = (*range(1, axis + 1), 0, *range(axis + 1, positions.ndim))
    beside = permute(positions, axes=order)
    merged = reshape(beside, shape=replace_axis(step.node.shape, axis, step.size * step.node.shape[axis]))
    found = reshape(gather(table, merged, axis=axis), shape=beside.shape)
    return permute(found, axes=tuple(map(order.index, range(len(order)))))


reshape: Primitive = Primitive(
    "reshape",
    Kind.VIEW,
    _reshape_type,
    lambda a, x: x.reshape(a.shape),
    ToShape,
    lambda draw: [reshape(permute(draw((6, 35)), axes=(1, 0)), shape=(10, 21))],
    cost=0,
    gradient=partials(lambda g, y, x: g if g.shape == x.shape else reshape(g, shape=x.shape)),
    batch=_to_batched_shape,
)
permute: Primitive = Primitive(
    "permute",
    Kind.VIEW,
    _permute_type,
    lambda a, x: x.transpose(a.axes),
    Permutation,
    lambda draw: [permute(draw((3, 19, 5)), axes=(2, 0, 1))],
    cost=0,
    gradient=each_operand(_permute_gradient),
    batch=lambda step: with_leading_axis(step, axes=(0, *(axis + 1 for axis in step.attributes.axes))),
)
broadcast: Primitive = Primitive(
    "broadcast",
    Kind.VIEW,
    _broadcast_type,
    lambda a, x: np.broadcast_to(x, a.shape),
    ToShape,
    lambda draw: [broadcast(draw((1, 3, 1)), shape=(2, 3, 19))],
    cost=0,
    gradient=partials(_broadcast_gradient),
    batch=_to_batched_shape,
)
# Broadcasts an axis whose length may be either 1 or the new one.
stretch: Primitive = Primitive(
    "stretch",
    Kind.VIEW,
    _stretch_type,
    lambda a, x: np.broadcast_to(x, replace_axis(x.shape, a.axis, a.length)),  # type: ignore[arg-type]
    Stretch,
    lambda draw: [stretch(draw((2, length, 19)), axis=1, length=3) for length in (1, 3)],
    cost=0,
    gradient=lambda step: [_stretch_gradient(step.cotangent, step.operands[0], step.attributes.axis)],
    batch=along_axis,
)
slice_: Primitive = Primitive(
    "slice",
    Kind.VIEW,
    _slice_type,
    lambda a, x: x[a.slices()],
    Window,
    lambda draw: [
        slice_(draw((5, 40)), starts=(1, 38), steps=(2, -2), shape=(2, 20)),
        slice_(draw((5, 40)), starts=(1, 30), steps=(1, -1), shape=(3, 19)),
    ],
    cost=0,
    gradient=each_operand(_slice_gradient),
    batch=batch_window,
)
concat: Primitive = Primitive(
    "concat",
    Kind.VIEW,
    _concat_type,
    lambda a, *pieces: np.concatenate(pieces, a.axis),
    Axis,
    lambda draw: [concat(*(draw((3, n + 1)) for n in range(count)), axis=1) for count in (3, 9)],
    cost=2,
    gradient=_concat_gradient,
    batch=along_axis,
)
# NumPy's take_along_axis. A position outside the axis reads its last element; ops put a `check` in front.
gather: Primitive = Primitive(
    "gather",
    Kind.VIEW,
    _gather_type,
    _gather,
    Axis,
    lambda draw: [gather(draw((5, 19)), draw((5, 19), "int64", 0, 4), axis=axis) for axis in (0, 1)],
    cost=4,
    gradient=each_operand(_gather_gradient, None),
    batch=_batch_gather,
)
