"""Views as index maps.

A position in a tensor is one number, its offset in row-major order. Elementwise work and reshapes leave it alone, so
only the other views cost any arithmetic.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple, TypeAlias

from brograph.ir.lengths import Length, Shape, divide_exactly, product, recombine, total
from brograph.ir.node import Node
from brograph.ir.primitives.views import Window, replace_axis, stretch_step

STRIDED_VIEWS = frozenset({"reshape", "permute", "broadcast", "stretch", "slice", "windows"})

# A shape as alternating runs of axes: each one's length, and whether it is reduced (or, the other way, broadcast).
Pattern: TypeAlias = tuple[tuple[Length, bool], ...]


class Strided(NamedTuple):
    """Where the elements of a view lie in its base."""

    shape: Shape
    strides: Shape
    offset: Length = 0

    @classmethod
    def contiguous(cls, shape: Shape, offset: Length = 0) -> "Strided":
        return cls(shape, tuple(product(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    def at(self, position: Length) -> Length:
        """The position in the base of the view's element at `position`."""
        runs = self.runs()
        steps = zip(digits(position, [length for length, _ in runs]), runs, strict=True)
        return recombine(total([self.offset, *(digit * stride for digit, (_, stride) in steps)]))

    def viewed(self, view: Node) -> "Strided | None":
        """This after one more view, unless that is a reshape that strides cannot express."""
        attributes = view.attributes
        if view.name == "reshape":
            return self._reshaped(view.shape)
        if view.name == "permute":
            return Strided(view.shape, tuple(self.strides[axis] for axis in attributes.axes), self.offset)
        if view.name == "broadcast":
            strides = (0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
            return Strided(view.shape, tuple(strides), self.offset)
        if view.name == "stretch":
            step = self.strides[attributes.axis] * stretch_step(self.shape[attributes.axis])
            return Strided(view.shape, replace_axis(self.strides, attributes.axis, step), self.offset)
        if view.name == "windows":
            axis, step = attributes.axis, self.strides[attributes.axis]
            steps = (step * attributes.stride, step * attributes.dilation)
            return Strided(view.shape, (*self.strides[:axis], *steps, *self.strides[axis + 1 :]), self.offset)
        return self.windowed(attributes)

    def windowed(self, window: Window) -> "Strided":
        skipped = total(start * stride for start, stride in zip(window.starts, self.strides, strict=True))
        strides = (step * stride for step, stride in zip(window.steps, self.strides, strict=True))
        return Strided(window.shape, tuple(strides), self.offset + skipped)

    def runs(self) -> list[tuple[Length, Length]]:
        """Lengths and strides, with axes of length 1 dropped and neighbours that step evenly joined."""
        runs: list[tuple[Length, Length]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1:
                continue
            if runs and runs[-1][1] == length * stride:
                length = length * runs.pop()[0]
            runs.append((length, stride))
        return runs

    def _reshaped(self, shape: Shape) -> "Strided | None":
        runs = self.runs()
        if len(runs) <= 1:
            unit = runs[0][1] if runs else 1
            return Strided(shape, tuple(unit * stride for stride in Strided.contiguous(shape).strides), self.offset)
        strides: list[Length] = []
        left, stride = runs.pop()
        for length in reversed(shape):
            if left == 1 and runs and length != 1:
                left, stride = runs.pop()
            quotient = divide_exactly(left, length)
            if quotient is None:
                return None
            strides.append(stride)
            left, stride = quotient, stride * length
        return Strided(shape, tuple(reversed(strides)), self.offset)


def digits(position: Length, lengths: Iterable[Length]) -> list[Length]:
    """The index along each axis of the element at `position`."""
    found: list[Length] = []
    # By one length at a time: a division by the product of two such as `n - 1` would not be seen to cancel.
    for axis, length in reversed(list(enumerate(lengths))):
        found.append(position if axis == 0 else position % length if length != 0 else 0)
        position = position if length == 1 else position // length if length != 0 else 0
    return found[::-1]


def strided_view(node: Node, stop: Container[Node] = ()) -> tuple[Node, Strided]:
    """The furthest base that `node` is a strided view of, looking through no node in `stop`."""
    chain = []
    while node.name in STRIDED_VIEWS and node not in stop:
        chain.append(node)
        node = node.operands[0]
    return through_views(node, reversed(chain))


def through_views(base: Node, views: Iterable[Node]) -> tuple[Node, Strided]:
    """Applies `views` in turn. Where strides give out, the view before that becomes the base."""
    layout = Strided.contiguous(base.shape)
    for view in views:
        viewed = layout.viewed(view)
        if viewed is None:
            base, viewed = view.operands[0], Strided.contiguous(view.shape)
        layout = viewed
    return base, layout


def without_reshapes(node: Node) -> Node:
    """The node whose buffer also serves as that of `node`."""
    while node.name == "reshape":
        node = node.operands[0]
    return node


def pattern_of(shape: Shape, marked: Container[int]) -> Pattern:
    runs: list[tuple[Length, bool]] = []
    for axis, length in enumerate(shape):
        if length != 1:
            joins = runs and runs[-1][1] == (axis in marked)
            runs.append((length * runs.pop()[0] if joins else length, axis in marked))
    return tuple(runs)


def part_of(pattern: Pattern, marked: bool) -> Strided:
    """The marked or the unmarked runs of `pattern`, as a view of the whole."""
    whole = Strided.contiguous(tuple(length for length, _ in pattern))
    chosen = [run for run, (_, mark) in enumerate(pattern) if mark == marked]
    return Strided(tuple(whole.shape[run] for run in chosen), tuple(whole.strides[run] for run in chosen))
