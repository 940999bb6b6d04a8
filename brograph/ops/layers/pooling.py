"""Pooling. The functions on nodes take any number of trailing spatial axes, and any padding before and after each."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from brograph.ir import build, dtypes, lengths
from brograph.ir.lengths import Length, Shape, product
from brograph.ir.node import Node, elementwise, full
from brograph.ir.primitives import composites, views
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.elementwise import copy, not_equal
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, padded
from brograph.ops.array.reductions import without_axes
from brograph.ops.support.arguments import LengthLike, as_length
from brograph.ops.support.broadcasting import restate
from brograph.ops.support.images import PerAxis, as_slides, batched, each_axis, ints_per_axis, require_windows
from brograph.ops.support.operands import TensorLike, float_node, rounded
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor

# A window of up to this many cells is written out as shifted slices, which fuse into one map. A larger one is a loop.
_UNROLLED_CELLS = 9


def with_last_window(slide: Slide, length: Length) -> Slide:
    """Pads for `ceil_mode`: a last, partial window counts, unless it would start beyond the last element."""
    rounded_up = lengths.ceil_div(slide.before + length + slide.after - slide.reach, slide.stride) + 1
    count = lengths.minimum(rounded_up, lengths.ceil_div(slide.before + length, slide.stride))
    return slide._replace(after=lengths.maximum((count - 1) * slide.stride + slide.reach - slide.before - length, 0))


def _counts(x: Node, slides: Sequence[Slide]) -> Shape:
    return tuple(slide.windows(length) for slide, length in zip(slides, x.shape[-len(slides) :], strict=True))


def _shifted(x: Node, slides: Sequence[Slide], offsets: Sequence[int], padding: float) -> Node:
    """What lies at `offsets` in each window."""
    for axis, (slide, offset) in enumerate(zip(slides, offsets, strict=True), x.ndim - len(slides)):
        length, count, start = x.shape[axis], slide.windows(x.shape[axis]), offset - slide.before
        early = lengths.maximum(lengths.ceil_div(-start, slide.stride), 0)
        inside = lengths.minimum(lengths.ceil_div(length - start, slide.stride), count) - early
        if isinstance(inside, int) and inside > 0:
            # Padding each slice, and not the image that they share, leaves nothing that is worth storing.
            x = build.narrow(x, axis, start + early * slide.stride, inside, slide.stride)
            x = build.pad(x, axis, early, count - early - inside, padding)
        else:
            x = build.narrow(padded(x, axis, [slide], padding), axis, offset, count, slide.stride)
    return x


def _is_unrolled(slides: Sequence[Slide]) -> bool:
    return math.prod(slide.size for slide in slides) <= _UNROLLED_CELLS


def _reduced(combine: str, cells: Node, slides: Sequence[Slide]) -> Node:
    taps = tuple(range(cells.ndim - 2 * len(slides) + 1, cells.ndim, 2))
    return without_axes(build.reduce(cells, combine, taps), taps)


def _over_windows(
    combine: str,
    slides: Sequence[Slide],
    term: Callable[..., Node],
    *images: tuple[Node, float],
    beside: Node | None = None,
) -> Node:
    """Combines, over each window, `term` of the cells of `images`, each padded with its value, and of `beside`."""
    x = images[0][0]
    first, counts = x.ndim - len(slides), _counts(x, slides)
    if not _is_unrolled(slides):
        cells = [patches(image, first, slides, value) for image, value in images]
        if beside is not None:
            cells.append(build.reshape(beside, (*x.shape[:first], *(each for n in counts for each in (n, 1)))))
        return _reduced(combine, term(*cells), slides)
    terms = []
    for starts in itertools.product(*(range(0, slide.reach, slide.dilation) for slide in slides)):
        cells = [_shifted(image, slides, starts, value) for image, value in images]
        terms.append(term(*cells) if beside is None else term(*cells, beside))
    return functools.reduce(functools.partial(elementwise, combine), terms)


def window_maxima(x: Node, slides: Sequence[Slide]) -> tuple[Node, Node]:
    """The largest element of each window, and the row-major position of the first such in the spatial axes."""
    first = x.ndim - len(slides)
    size = product(x.shape[first:])
    image = x, dtypes.extremes(x.dtype)[0]
    largest = _over_windows("maximum", slides, lambda cell: cell, image)
    # Half as many vectors, and before AVX-512 no instruction gives the least of two int64.
    narrowest = dtypes.int32 if lengths.at_most(size, 2**31 - 1) else dtypes.int64
    nowhere = dtypes.extremes(narrowest)[1]

    def position_if_largest(cell: Node, position: Node, peak: Node) -> Node:
        return build.where(elementwise("equal", cell, peak) | not_equal(cell, cell), position, nowhere)

    grid = build.reshape(build.convert(build.positions((size,), 0), narrowest), (1,) * first + x.shape[first:])
    winners = _over_windows("minimum", slides, position_if_largest, image, (grid, nowhere), beside=largest)
    # The copy has them found along with the maxima, and not inside the scatter that their gradient is.
    winners = build.convert(copy(winners), dtypes.int64)
    if x.dtype not in dtypes.FLOATS:
        return largest, winners
    # The winner alone gets the gradient. Unless one is taken, this gather is never computed.
    flat = build.reshape(winners, (*x.shape[:first], product(winners.shape[first:])))
    picked = views.gather(build.reshape(x, (*x.shape[:first], size)), flat, axis=first)
    return composites.straight_through(build.reshape(picked, largest.shape), largest), winners


def window_means(x: Node, slides: Sequence[Slide], counted: Sequence[tuple[Length, Length]]) -> Node:
    """Each window's sum, over the number of its cells that lie in the image or in each axis's `counted` padding."""
    sums = _over_windows("add", slides, lambda cell: cell, (x, 0))
    if _is_unrolled(slides):
        # The gradient of a view of windows fuses, where that of each strided slice would be a pass over the image.
        sums = composites.straight_through(_reduced("add", patches(x, x.ndim - len(slides), slides), slides), sums)
    cells = full(1, (), dtypes.int64)
    for axis, (slide, (before, after)) in enumerate(zip(slides, counted, strict=True), x.ndim - len(slides)):
        if slide.before == before and lengths.at_most(slide.after, after):
            cells = cells * slide.size
            continue
        start = build.positions(sums.shape, axis) * slide.stride - slide.before
        skipped = elementwise("maximum", (-start - before + (slide.dilation - 1)) // slide.dilation, 0)
        reached = elementwise("minimum", (-start + (x.shape[axis] + after - 1)) // slide.dilation + 1, slide.size)
        cells = cells * (reached - skipped)
    return sums / build.convert(cells, sums.dtype)


def _planes(op: str, x: TensorLike) -> Node:
    node = float_node(op, "x", x)
    for length in batched(op, node, 2).shape[2:]:
        require_at_most(1, length, f"{op}: the spatial axes must not be empty, but x has shape {node.shape}")
    return node


def _pool_slides(op: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    sizes = ints_per_axis(op, "kernel_size", kernel_size, 2)
    slides = as_slides(op, sizes, sizes if stride is None else stride, padding, dilation)
    for slide in slides:
        problem = f"{op}: padding must be at most half of kernel_size {kernel_size!r}, but got {padding!r}"
        require_at_most(slide.before, slide.size // 2, problem)
    return slides


def _fitted(op: str, slides: list[Slide], x: Node, ceil_mode: bool) -> list[Slide]:
    if ceil_mode:
        for slide, length in zip(slides, x.shape[-2:], strict=True):
            require_windows(op, [slide._replace(after=slide.after + slide.stride - 1)], (length,))
        return list(map(with_last_window, slides, x.shape[-2:]))
    require_windows(op, slides, x.shape[-2:])
    return slides


def _require_no_empty_window(op: str, slide: Slide, length: Length) -> None:
    """Only a window that starts in the padding can step over the whole axis."""
    assert isinstance(slide.before, int)
    problem = f"{op}: a dilation of {slide.dilation} leaves a window with no element of an axis of {length}"
    for window, start in enumerate(range(-slide.before, 0, slide.stride)):
        exists = lengths.minimum(slide.windows(length) - window, 1)
        require_at_most(exists * (start % slide.dilation + 1), length, problem)


def max_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's largest element and, with `return_indices`, its `row * W + column`. The first of equals wins."""
    op = "max_pool2d"
    node = _planes(op, x)
    slides = _fitted(op, _pool_slides(op, kernel_size, stride, padding, dilation), node, ceil_mode)
    for slide, length in zip(slides, node.shape[-2:], strict=True):
        if slide.dilation > 1:
            _require_no_empty_window(op, slide, length)
    largest, winners = window_maxima(build.widen(node), slides)
    y = rounded(largest, node.dtype)
    return (y, Tensor(winners)) if return_indices else y


def avg_pool2d(
    x: TensorLike,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. Cells that `ceil_mode` puts beyond the padding never count."""
    op = "avg_pool2d"
    node = _planes(op, x)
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
    node = _planes(op, x)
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
