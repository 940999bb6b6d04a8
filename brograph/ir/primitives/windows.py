"""Sliding windows as a view. Convolution is a product with one, and pooling a reduction over one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Kind, Node, Primitive
from brograph.ir.primitives.rules import expect
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, padded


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
    ],
    cost=0,
)


def patches(x: Node, first_axis: int, slides: Sequence[Slide], padding: float = 0) -> Node:
    """Pads the axes from `first_axis` on, and makes two of each: `(..., count, size, count, size, ...)`."""
    x = padded(x, first_axis, slides, padding)
    for axis, slide in reversed(list(enumerate(slides, first_axis))):
        x = windows(x, axis=axis, size=slide.size, stride=slide.stride, dilation=slide.dilation)
    return x
