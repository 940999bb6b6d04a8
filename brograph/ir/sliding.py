"""How a kernel slides along the spatial axes, which convolution, pooling and their gradients share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from brograph.ir import build
from brograph.ir.lengths import Length, ceil_div, maximum
from brograph.ir.node import Node, full
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most


class Slide(NamedTuple):
    """Along one axis, tap `j` of window `i` meets position `i * stride + j * dilation - before`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Length = 0
    after: Length = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def windows(self, length: Length) -> Length:
        """How many windows fit an axis, once it is padded."""
        return (length + self.before + self.after - self.reach) // self.stride + 1

    def require_fits(self, name: str, length: Length) -> None:
        message = f"{name}: {self} does not fit an axis of length {length}"
        require_at_most(0, self.before, message)
        require_at_most(0, self.after, message)
        require_at_most(self.reach, self.before + length + self.after, message)

    @property
    def period(self) -> int:
        """Taps this far apart meet the same positions, in different windows. Such taps form a *phase*."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def lag(self) -> int:
        """How many windows earlier the next tap of a phase meets a position."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def turns(self, length: Length) -> tuple[Length, Length]:
        """The first and the number of the windows in which a phase's first tap may meet one of `length` positions."""
        first = self.before // self.stride - (min(self.size, self.period) - 1) * self.dilation // self.stride
        return first, ceil_div(self.before + length, self.stride) - first


def span(x: Node, axis: int, start: Length, count: Length) -> Node:
    """`count` positions of `axis` from `start`, with zeros for those outside it."""
    before = maximum(-start, 0)
    padded = build.pad(x, axis, before, maximum(start + count - x.shape[axis], 0))
    return build.narrow(padded, axis, start + before, count)


def interleave(phases: Node, axis: int, slide: Slide, length: Length) -> Node:
    """Puts the sums of the phases at their positions. `axis` runs over `slide.turns(length)`, and the next over phases.

    They become one axis of `length`, which has zeros where no tap reaches.
    """
    stride, dilation = slide.stride, slide.dilation
    count = phases.shape[axis + 1]
    assert isinstance(count, int)
    if dilation == 1 or count == 1:
        slots = build.pad(phases, axis + 1, 0, stride - count)
    else:
        delay = (count - 1) * dilation // stride
        turns = phases.shape[axis] - delay
        pieces = [full(0, replace_axis(replace_axis(phases.shape, axis, turns), axis + 1, 1), phases.dtype)] * stride
        for phase in range(count):
            later, slot = divmod(phase * dilation, stride)
            pieces[slot] = build.narrow(build.narrow(phases, axis + 1, phase, 1), axis, delay - later, turns)
        slots = build.concat(pieces, axis + 1)
    return build.narrow(merge_axes(slots, axis), axis, slide.before % stride, length)


def merge_axes(x: Node, axis: int) -> Node:
    """Makes one axis of `axis` and the next."""
    return build.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def padded(x: Node, first_axis: int, slides: Sequence[Slide], value: float = 0) -> Node:
    for axis, slide in enumerate(slides, first_axis):
        x = build.pad(x, axis, slide.before, slide.after, value)
    return x
