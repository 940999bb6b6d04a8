"""Convolution and its transpose, with the channels last.

It is a product whose left side is a view of the padded image, unless its groups are too narrow for one.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from brograph.ir import build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, estimate, maximum, product
from brograph.ir.node import Backward, Kind, Node, Primitive
from brograph.ir.primitives.depthwise import GROUP_WIDTHS, depthwise
from brograph.ir.primitives.products import matmul
from brograph.ir.primitives.rules import each_operand, expect, expect_dtype
from brograph.ir.primitives.windows import patches
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, interleave, merge_axes

# With this many outputs for each input channel, a product of its own for each channel fills its vectors.
_WIDE_GROUP = 8
# The depthwise kernel is unrolled over one line of the weight, which may be this long.
_MAX_UNROLLED = 64


class Convolution(NamedTuple):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    # The zeros before and after each spatial axis.
    pads: tuple[tuple[Length, Length], ...]
    groups: int

    def slides(self, weight: Node) -> list[Slide]:
        axes: Any = zip(weight.shape[:-2], self.strides, self.dilations, self.pads, strict=True)
        return [Slide(size, stride, dilation, *pads) for size, stride, dilation, pads in axes]


def _convolution_type(attributes: Convolution, x: Node, weight: Node) -> tuple[Shape, DType]:
    strides, dilations, pads, groups = attributes
    expect_dtype("convolution", dtypes.WIDE_FLOATS, x, weight)
    fits = (
        x.ndim - 2 == weight.ndim - 2 == len(strides) == len(dilations) == len(pads) >= 1
        and all(isinstance(each, int) and each >= 1 for each in (*weight.shape[:-2], *strides, *dilations, groups))
        and x.shape[-1] == weight.shape[-2] * groups
        and weight.shape[-1] % groups == 0
    )
    expect(fits, "convolution", f"shapes must fit {attributes}", x, weight)
    counts = []
    for slide, length in zip(attributes.slides(weight), x.shape[1:-1], strict=True):
        message = f"convolution: {slide} does not fit an axis of length {length}"
        require_at_most(0, slide.before, message)
        require_at_most(0, slide.after, message)
        require_at_most(slide.reach, slide.before + length + slide.after, message)
        counts.append(slide.windows(length))
    return (x.shape[0], *counts, weight.shape[-1]), x.dtype


def _taps(x: Node, slides: Sequence[Slide]) -> Node:
    """What each tap meets: `(N, *counts, *sizes, C)`."""
    cells = patches(x, 1, slides)
    last = cells.ndim - 1
    return build.permute(cells, (0, *range(1, last, 2), *range(2, last, 2), last))


def _by_group(x: Node, groups: int, row_axes: int) -> Node:
    """A matrix for each group of channels, whose rows are the first `row_axes` axes. One group has no axis."""
    matrix = (product(x.shape[:row_axes]), product(x.shape[row_axes:-1]) * (x.shape[-1] // groups))
    if groups == 1:
        return build.reshape(x, matrix)
    split = build.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return build.reshape(build.move_axis(split, -2, 0), (groups, *matrix))


def _from_groups(matrices: Node, leading: Shape) -> Node:
    """Lays the columns of each group's matrix side by side, and gives the rows the shape `leading`."""
    rows = matrices if matrices.ndim == 2 else merge_axes(build.move_axis(matrices, 0, 1), 1)
    return build.reshape(rows, (*leading, rows.shape[-1]))


def _is_depthwise(groups: int, weight: Node) -> bool:
    return groups > 1 and weight.shape[-2] == 1 and estimate(weight.shape[-1]) < _WIDE_GROUP * groups


def _repeat_channels(x: Node, times: Length) -> Node:
    if times == 1:
        return x
    return merge_axes(build.broadcast(build.reshape(x, (*x.shape, 1)), (*x.shape, times)), x.ndim - 1)


def _by_depthwise_kernel(x: Node, weight: Node, slides: Sequence[Slide]) -> Node:
    if len(slides) == 2:
        return depthwise(x, weight, down=slides[0], across=slides[1])
    line = build.reshape(x, (x.shape[0], 1, *x.shape[1:]))
    return merge_axes(depthwise(line, build.reshape(weight, (1, *weight.shape)), down=Slide(1), across=slides[0]), 0)


def _decompose(attributes: Convolution, x: Node, weight: Node) -> Node:
    groups, slides = attributes.groups, attributes.slides(weight)
    row_axes = x.ndim - 1
    width, outputs = weight.shape[-2:]
    is_depthwise = _is_depthwise(groups, weight)
    if is_depthwise:
        x = _repeat_channels(x, outputs // groups)
    is_narrow = is_depthwise or (groups > 1 and width in GROUP_WIDTHS and outputs == x.shape[-1])
    if is_narrow and len(slides) <= 2 and slides[-1].size * estimate(width) <= _MAX_UNROLLED:
        return _by_depthwise_kernel(x, weight, slides)
    if is_depthwise:
        taps = _taps(x, slides)
        factors = build.broadcast(merge_axes(weight, weight.ndim - 2), taps.shape)
        sums = build.reduce(taps * factors, "add", range(row_axes, taps.ndim - 1))
        return build.reshape(sums, (*taps.shape[:row_axes], taps.shape[-1]))
    if weight.name == "convert" and dtypes.computed_in(weight.operands[0].dtype) == weight.dtype:
        weight = weight.operands[0]  # The product widens 16-bit weights as it reads them.
    taps = _taps(x, slides)
    result = matmul(_by_group(taps, groups, row_axes), _by_group(weight, groups, row_axes))
    return _from_groups(result, taps.shape[:row_axes])


def convolve(x: Node, weight: Node, slides: Sequence[Slide], groups: int) -> Node:
    return convolution(
        x,
        weight,
        strides=tuple(slide.stride for slide in slides),
        dilations=tuple(slide.dilation for slide in slides),
        pads=tuple((slide.before, slide.after) for slide in slides),
        groups=groups,
    )


def convolve_transposed(y: Node, weight: Node, slides: Sequence[Slide], groups: int, lengths: Shape) -> Node:
    """The adjoint of `convolve` by the same `weight`, for an image whose spatial axes have `lengths`.

    Each phase of the taps is a convolution of stride 1, so no zeros are put between the elements of `y`. Phases with
    equally many taps run as further output channels of one convolution, and along an axis there are at most two kinds.
    """
    kinds = [_kinds_of_phase(slide) for slide in slides]
    parts = [_phase_sums(y, weight, slides, groups, lengths, chosen) for chosen in itertools.product(*kinds)]
    for axis, each in reversed(list(enumerate(kinds))):
        parts = [build.concat(parts[at : at + len(each)], 2 * axis + 2) for at in range(0, len(parts), len(each))]
    (result,) = parts
    for axis, (slide, length) in enumerate(zip(slides, lengths, strict=True), 1):
        result = interleave(result, axis, slide, length)
    return result


class _Phases(NamedTuple):
    """A run of phases that have the same number of taps."""

    first: int
    number: int
    taps: int


def _kinds_of_phase(slide: Slide) -> list[_Phases]:
    taps, longer = divmod(slide.size, slide.period)
    kinds = _Phases(0, longer, taps + 1), _Phases(longer, slide.period - longer, taps)
    return [kind for kind in kinds if kind.number and kind.taps]


def _phase_sums(
    y: Node, weight: Node, slides: Sequence[Slide], groups: int, lengths: Shape, chosen: Sequence[_Phases]
) -> Node:
    """`(N, turns, phases, turns, phases, ..., C)`, for the chosen phases of each axis."""
    rank = len(slides)
    inputs, outputs = weight.shape[-2], weight.shape[-1] // groups
    for axis, (slide, kind) in reversed(list(enumerate(zip(slides, chosen, strict=True)))):
        used = build.narrow(weight, axis, kind.first, (kind.taps - 1) * slide.period + kind.number)
        weight = build.narrow(
            patches(used, axis, [Slide(kind.number, slide.period)]), axis, kind.taps - 1, kind.taps, -1
        )
    weight = build.reshape(weight, (*weight.shape[:-1], groups, outputs))
    taps, phases = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    weight = build.permute(weight, (*taps, 2 * rank + 2, 2 * rank + 1, *phases, 2 * rank))
    weight = build.reshape(weight, (*weight.shape[: rank + 1], product(weight.shape[rank + 1 :])))

    steps, crops = [], []
    for slide, kind, length, given in zip(slides, chosen, lengths, y.shape[1:-1], strict=True):
        first, turns = slide.turns(length)
        before = (kind.taps - 1) * slide.lag - first
        steps.append(Slide(kind.taps, 1, slide.lag, maximum(before, 0), maximum(first + turns - given, 0)))
        crops.append((maximum(-before, 0), turns))
    sums = convolve(y, weight, steps, groups)
    for axis, crop in enumerate(crops, 1):
        sums = build.narrow(sums, axis, *crop)

    sums = build.reshape(sums, (*sums.shape[:-1], groups, *(kind.number for kind in chosen), inputs))
    pairs = (each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1))
    return merge_axes(build.permute(sums, (0, *pairs, rank + 1, 2 * rank + 2)), 2 * rank + 1)


def _image_gradient(step: Backward) -> Node:
    (x, weight), attributes = step.operands, step.attributes
    return convolve_transposed(step.cotangent, weight, attributes.slides(weight), attributes.groups, x.shape[1:-1])


def _weight_gradient(step: Backward) -> Node:
    (x, weight), g, groups = step.operands, step.cotangent, step.attributes.groups
    slides, row_axes = step.attributes.slides(weight), x.ndim - 1
    if _is_depthwise(groups, weight):
        taps = _taps(_repeat_channels(x, weight.shape[-1] // groups), slides)
        factors = build.reshape(g, (*g.shape[:-1], *(1,) * len(slides), g.shape[-1]))
        return build.reshape(build.reduce(taps * factors, "add", range(row_axes)), weight.shape)
    taps = build.transpose(_by_group(_taps(x, slides), groups, row_axes))
    return _from_groups(matmul(taps, _by_group(g, groups, row_axes)), weight.shape[:-1])


def _samples(draw: Any) -> list[Node]:
    return [
        convolve(draw((2, 5, 6, 3)), draw((3, 2, 3, 19)), [Slide(3, 2, 1, 1, 0), Slide(2, 1, 2, 0, 1)], 1),
        convolve(draw((2, 9, 4)), draw((3, 2, 6)), [Slide(3, 2, 2, 2, 1)], 2),
        convolve(draw((1, 4, 5, 19)), draw((3, 2, 1, 19)), [Slide(3, 1, 1, 1, 1), Slide(2, 2)], 19),
    ]


# Of x (N, *spatial, C) and a weight (*kernel, C / groups, outputs), giving (N, *counts, outputs). Nothing is flipped.
convolution: Primitive = Primitive(
    "convolution",
    Kind.COMPOSITE,
    _convolution_type,
    None,
    Convolution,
    _samples,
    _decompose,
    gradient=each_operand(_image_gradient, _weight_gradient),
)
