"""Pooling, over the last two axes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import composites
from brograph.ir.primitives.convolutions.pools import pooling, winners
from brograph.ir.primitives.elementwise import copy
from brograph.ir.requirements import is_loose, larger, require_at_most, smaller
from brograph.ir.sliding import Slide
from brograph.ops.array.reductions import without_axes
from brograph.ops.support.arguments import LengthLike, as_length
from brograph.ops.support.broadcasting import restate
from brograph.ops.support.images import PerAxis, as_slides, batched, each_axis, ints_per_axis, require_windows
from brograph.ops.support.operands import TensorLike, as_node, float_node, rounded
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor

_Padding: TypeAlias = int | Sequence[int | Sequence[LengthLike]]


def with_last_window(slide: Slide, length: Length) -> Slide:
    """Pads for `ceil_mode`: a last, partial window counts, unless it would start beyond the last element."""
    rounded_up = lengths.ceil_div(slide.before + length + slide.after - slide.reach, slide.stride) + 1
    count = lengths.minimum(rounded_up, lengths.ceil_div(slide.before + length, slide.stride))
    return slide._replace(after=lengths.maximum((count - 1) * slide.stride + slide.reach - slide.before - length, 0))


def window_means(x: Node, slides: Sequence[Slide], counted: Sequence[tuple[Length, Length]]) -> Node:
    """Each window's sum, over the number of its cells that lie in the image or in each axis's `counted` padding."""
    sums = pooling(x, combine="add", down=slides[0], across=slides[1])
    cells = full(1, (), dtypes.int64)
    for axis, (slide, (before, after)) in enumerate(zip(slides, counted, strict=True), x.ndim - len(slides)):
        if slide.before == before and lengths.at_most(slide.after, after):
            cells = cells * slide.size
            continue
        start = build.positions(sums.shape, axis) * slide.stride - slide.before
        skipped = elementwise("maximum", (-start - before + (slide.dilation - 1)) // slide.dilation, 0)
        reached = elementwise("minimum", (-start + (x.shape[axis] + after - 1)) // slide.dilation + 1, slide.size)
        cells = cells * (reached - skipped)
    divisors = build.convert(cells, sums.dtype)
    # The copy is a table that all the planes share.
    return sums / (copy(divisors) if divisors.ndim else divisors)


def _planes(op: str, node: Node) -> Node:
    for length in batched(op, node, 2).shape[2:]:
        require_at_most(1, length, f"{op}: the spatial axes must not be empty, but x has shape {node.shape}")
    return node


def _pool_slides(op: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    sizes = ints_per_axis(op, "kernel_size", kernel_size, 2)
    slides = as_slides(op, sizes, sizes if stride is None else stride, 0, dilation)
    for axis, pads in enumerate(each_axis(op, "padding", padding, 2)):
        before, after = (as_length(op, "padding", each) for each in each_axis(op, "padding", pads, 2))
        for each in (before, after):
            require_at_most(0, each, f"{op}: padding must be at least 0, but got {padding!r}")
            problem = f"{op}: padding must be at most half of kernel_size {kernel_size!r}, but got {padding!r}"
            require_at_most(each, sizes[axis] // 2, problem)
        slides[axis] = slides[axis]._replace(before=before, after=after)
    return slides


def _fitted(op: str, slides: list[Slide], x: Node, ceil_mode: bool) -> list[Slide]:
    for slide, length in zip(slides, x.shape[-2:], strict=True):
        overhang = 2 * slide.stride - 1 if is_loose() else slide.stride - 1 if ceil_mode else 0
        require_windows(op, [slide._replace(after=slide.after + overhang)], (length,))
    if ceil_mode:
        return list(map(with_last_window, slides, x.shape[-2:]))
    return list(map(_with_first_window, slides, x.shape[-2:])) if is_loose() else slides


def _with_first_window(slide: Slide, length: Length) -> Slide:
    """Pads an axis that is shorter than a window. It has one if it lacks less than a stride, and else none."""
    lacking = larger(slide.reach - (slide.before + length + slide.after), 0)
    return slide._replace(after=slide.after + smaller(lacking, slide.stride - 1))


def _require_no_empty_window(op: str, slide: Slide, length: Length) -> None:
    """Only a window that starts in the padding can step over the whole axis."""
    if not isinstance(slide.before, int):
        raise ValueError(f"{op}: with a dilation, padding cannot be symbolic, but got {slide.before}")
    problem = f"{op}: a dilation of {slide.dilation} leaves a window with no element of an axis of {length}"
    for window, start in enumerate(range(-slide.before, 0, slide.stride)):
        exists = lengths.minimum(slide.windows(length) - window, 1)
        require_at_most(exists * (start % slide.dilation + 1), length, problem)


def max_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: _Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's largest element and, with `return_indices`, its `row * W + column`. The first of equals wins.

    `x` may be of integers. An axis's `padding` may be a pair, for its two ends.
    """
    op = "max_pool2d"
    node = as_node(op, x)
    node = _planes(op, node if node.dtype in dtypes.INTEGERS else float_node(op, "x", x))
    slides = _fitted(op, _pool_slides(op, kernel_size, stride, padding, dilation), node, ceil_mode)
    for slide, length in zip(slides, node.shape[-2:], strict=True):
        if slide.dilation > 1:
            _require_no_empty_window(op, slide, length)
    wide = build.widen(node)
    largest = pooling(wide, combine="maximum", down=slides[0], across=slides[1])
    y = rounded(largest, node.dtype)
    return (y, Tensor(winners(wide, largest, slides))) if return_indices else y


def avg_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: _Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. Cells that `ceil_mode` puts beyond the padding never count.

    An axis's `padding` may be a pair, for its two ends.
    """
    op = "avg_pool2d"
    node = _planes(op, float_node(op, "x", x))
    slides = _pool_slides(op, kernel_size, stride, padding, 1)
    counted = [(slide.before, slide.after) if count_include_pad else (0, 0) for slide in slides]
    return rounded(window_means(build.widen(node), _fitted(op, slides, node, ceil_mode), counted), node.dtype)


def _adaptive_means(x: Node, axis: int, count: Length) -> Node:
    """For windows of unequal lengths: reads as many cells as the longest has, and leaves out those beyond each."""
    length = x.shape[axis]
    grid = (count, lengths.minimum(lengths.ceil_div(length, count) + 1, length))
    window = build.positions(grid, 0)
    start, stop = window * length // count, (window * length + (length + count - 1)) // count
    position = start + build.positions(grid, 1)
    cells = select(x, elementwise("minimum", position, length - 1), axis)

    def along(value: Node) -> Node:
        return build.reshape(value, (1,) * axis + value.shape + (1,) * (x.ndim - axis - 1))

    sums = build.reduce(build.where(along(position < stop), cells, 0), "add", [axis + 1])
    return without_axes(sums / along(build.convert(stop - start, x.dtype)), (axis + 1,))


def adaptive_avg_pool2d(x: TensorLike, output_size: LengthLike | Sequence[LengthLike | None] | None) -> Tensor:
    """Output `o` of `m` is the mean of the inputs from `floor(o * n / m)` up to `ceil((o + 1) * n / m)`."""
    op = "adaptive_avg_pool2d"
    node = _planes(op, float_node(op, "x", x))
    wanted = zip(each_axis(op, "output_size", output_size, 2), node.shape[-2:], strict=True)
    counts = tuple(length if size is None else as_length(op, "output_size", size) for size, length in wanted)
    for count in counts:
        require_at_most(1, count, f"{op}: output_size must be at least 1, but got {output_size!r}")
    y = build.widen(node)
    axes = list(enumerate(counts, node.ndim - 2))
    y = composites.mean(y, [axis for axis, count in axes if count == 1]) if 1 in counts else y
    sizes = []
    for axis, count in axes:
        size = lengths.divide_exactly(y.shape[axis], count)
        y = y if isinstance(size, int) else _adaptive_means(y, axis, count)
        sizes.append(size if isinstance(size, int) else 1)
    if sizes != [1, 1]:
        y = window_means(y, [Slide(size, size) for size in sizes], [(0, 0)] * 2)
    return rounded(restate(y, node.shape[:-2] + counts), node.dtype)
