"""Sliding windows as a view. Convolution is a product with one, and pooling a reduction over one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brograph.ir import build
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape
from brograph.ir.node import Array, Backward, Kind, Node, Primitive, full
from brograph.ir.primitives.leaves import empty
from brograph.ir.primitives.rules import along_axis, each_operand, expect
from brograph.ir.primitives.updates import scatter, update_slice
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, interleave, merge_axes, padded, span

# The gradient is a sum of shifted slices if at most this many windows share an element, and otherwise a scatter.
_MAX_OVERLAP = 8
# Windows of the last axis that lie this far apart, as the frames of a sound do, fill whole vectors.
_LONG_HOP = 16


class Windows(NamedTuple):
    """Element `j` of window `i` is element `i * stride + j * dilation` of the axis."""

    axis: int
    size: int
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _windows_type(attributes: Windows, x: Node) -> tuple[Shape, DType]:
    axis, size, stride, dilation = attributes
    expect(0 <= axis < x.ndim and min(size, stride, dilation) >= 1, "windows", f"cannot take {attributes}", x)
    length = x.shape[axis]
    require_at_most(attributes.reach, length, f"a window of {attributes.reach} does not fit an axis of length {length}")
    return (*x.shape[:axis], (length - attributes.reach) // stride + 1, size, *x.shape[axis + 1 :]), x.dtype


def _windows(attributes: Windows, x: Array) -> Array:
    axis, _, stride, dilation = attributes
    every = np.lib.stride_tricks.sliding_window_view(x, attributes.reach, axis)[..., ::dilation]
    return np.moveaxis(every[(slice(None),) * axis + (slice(None, None, stride),)], -1, axis + 1)


def _shifted_sum(cells: Node, axis: int, slide: Slide, length: Length) -> Node:
    first, turns = slide.turns(length)
    phases = min(slide.size, slide.period)
    terms = []
    for earlier, tap in enumerate(range(0, slide.size, slide.period)):
        taps = build.narrow(cells, axis + 1, tap, min(phases, slide.size - tap))
        terms.append(span(span(taps, axis + 1, 0, phases), axis, first - earlier * slide.lag, turns))
    total = sum(terms[1:], terms[0])
    if len(terms) > 1 and phases >= _LONG_HOP and axis + 2 == cells.ndim:
        # Written out a hop at a time. Computed under a later slice, it would divide each position by the hop.
        room = empty(shape=total.shape, dtype=total.dtype)
        total = update_slice.make((room, total), build.axis_window(room, axis, 0, turns))
    return interleave(total, axis, slide, length)


def _scattered_sum(cells: Node, axis: int, slide: Slide, length: Length) -> Node:
    met = build.positions(cells.shape, axis) * slide.stride + build.positions(cells.shape, axis + 1) * slide.dilation
    values = merge_axes(cells, axis)
    zeros = full(0, replace_axis(values.shape, axis, length), values.dtype)
    return scatter(zeros, build.broadcast(merge_axes(met, axis), values.shape), values, axis=axis, combine="add")


def overlap_add(cells: Node, attributes: Windows, length: Length) -> Node:
    """Adds each element of the windows `cells` to the one of `length` positions that it stands for."""
    axis, size, stride, dilation = attributes
    slide = Slide(size, stride, dilation)
    add_up = _shifted_sum if size <= _MAX_OVERLAP * slide.period else _scattered_sum
    return add_up(cells, axis, slide, length)


def _windows_gradient(step: Backward) -> Node:
    (x,), attributes = step.operands, step.attributes
    return build.convert(overlap_add(build.widen(step.cotangent), attributes, x.shape[attributes.axis]), x.dtype)


# The axis becomes two: the windows, and the elements of each.
windows: Primitive = Primitive(
    "windows",
    Kind.VIEW,
    _windows_type,
    _windows,
    Windows,
    lambda draw: [
        windows(draw((9, 19)), axis=0, size=3, stride=2, dilation=1),
        windows(draw((2, 40)), axis=1, size=4, stride=3, dilation=2),
        windows(draw((2, 90)), axis=1, size=40, stride=16, dilation=1),
        windows(draw((2, 19)), axis=1, size=9, stride=1, dilation=1),
    ],
    cost=0,
    gradient=each_operand(_windows_gradient),
    batch=along_axis,
)


def patches(x: Node, first_axis: int, slides: Sequence[Slide], padding: float = 0) -> Node:
    """Pads the axes from `first_axis` on, and makes two of each: `(..., count, size, count, size, ...)`."""
    x = padded(x, first_axis, slides, padding)
    for axis, slide in reversed(list(enumerate(slides, first_axis))):
        x = windows(x, axis=axis, size=slide.size, stride=slide.stride, dilation=slide.dilation)
    return x
