"""Convolution and its transpose, with the channels last.

It is a product whose left side is a view of the padded image, unless its groups are too narrow for one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from brograph.ir import batching, build, dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Length, Shape, at_most, estimate, product
from brograph.ir.node import Backward, Batch, Gradients, Kind, Node, Primitive
from brograph.ir.primitives.convolutions.depthwise import GROUP_WIDTHS, depthwise
from brograph.ir.primitives.convolutions.phases import by_phases
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.products import matmul
from brograph.ir.primitives.rules import as_more_rows, each_operand, expect, expect_dtype
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ir.sliding import Slide, merge_axes, span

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
        return slides_of(self, weight)


class Transposed(NamedTuple):
    """Those of the convolution whose adjoint it is, except that a pad may be negative, and the result's lengths."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Length, Length], ...]
    groups: int
    lengths: Shape


def _attributes(slides: Sequence[Slide], groups: int) -> Convolution:
    strides, dilations = tuple(slide.stride for slide in slides), tuple(slide.dilation for slide in slides)
    return Convolution(strides, dilations, tuple((slide.before, slide.after) for slide in slides), groups)


def slides_of(attributes: Convolution | Transposed, weight: Node) -> list[Slide]:
    axes: Any = zip(weight.shape[:-2], attributes.strides, attributes.dilations, attributes.pads, strict=True)
    return [Slide(size, stride, dilation, *pads) for size, stride, dilation, pads in axes]


def _expect_fit(name: str, attributes: Convolution | Transposed, x: Node, weight: Node) -> None:
    strides, dilations, pads, groups = attributes[:4]
    expect_dtype(name, dtypes.WIDE_FLOATS, x, weight)
    fits = (
        x.ndim - 2 == weight.ndim - 2 == len(strides) == len(dilations) == len(pads) >= 1
        and all(isinstance(each, int) and each >= 1 for each in (*weight.shape[:-2], *strides, *dilations, groups))
        and x.shape[-1] == (weight.shape[-1] if isinstance(attributes, Transposed) else weight.shape[-2] * groups)
        and weight.shape[-1] % groups == 0
    )
    expect(fits, name, f"shapes must fit {attributes}", x, weight)


def _convolution_type(attributes: Convolution, x: Node, weight: Node) -> tuple[Shape, DType]:
    _expect_fit("convolution", attributes, x, weight)
    counts = []
    for slide, length in zip(attributes.slides(weight), x.shape[1:-1], strict=True):
        slide.require_fits("convolution", length)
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


def by_depthwise_kernel(x: Node, weight: Node, slides: Sequence[Slide], groups: int, *fill: Node) -> Node | None:
    """None unless the groups are narrow enough for that kernel. An image of bytes is padded with `fill`."""
    width, outputs = weight.shape[-2:]
    is_narrow = _is_depthwise(groups, weight) or (groups > 1 and width in GROUP_WIDTHS and outputs == x.shape[-1])
    if not is_narrow or len(slides) > 2 or slides[-1].size * estimate(width) > _MAX_UNROLLED:
        return None
    x = _repeat_channels(x, outputs // groups if width == 1 else 1)
    if len(slides) == 2:
        return depthwise(x, weight, *fill, down=slides[0], across=slides[1])
    line, weight = build.reshape(x, (x.shape[0], 1, *x.shape[1:])), build.reshape(weight, (1, *weight.shape))
    return merge_axes(depthwise(line, weight, *fill, down=Slide(1), across=slides[0]), 0)


def _decompose(attributes: Convolution, x: Node, weight: Node) -> Node:
    groups, slides = attributes.groups, attributes.slides(weight)
    row_axes = x.ndim - 1
    if (result := by_depthwise_kernel(x, weight, slides, groups)) is not None:
        return result
    if _is_depthwise(groups, weight):
        taps = _taps(_repeat_channels(x, weight.shape[-1] // groups), slides)
        factors = build.broadcast(merge_axes(weight, weight.ndim - 2), taps.shape)
        sums = build.reduce(taps * factors, "add", range(row_axes, taps.ndim - 1))
        return build.reshape(sums, (*taps.shape[:row_axes], taps.shape[-1]))
    return as_product(x, weight, slides, groups, matmul)


def as_product(x: Node, weight: Node, slides: Sequence[Slide], groups: int, multiply: Callable[..., Node]) -> Node:
    """The convolution, by `multiply` on a matrix of patches and one of weights for each group."""
    taps, row_axes = _taps(x, slides), x.ndim - 1
    result = multiply(_by_group(taps, groups, row_axes), _by_group(weight, groups, row_axes))
    return _from_groups(result, taps.shape[:row_axes])


def convolve(x: Node, weight: Node, slides: Sequence[Slide], groups: int) -> Node:
    return convolution.make((x, weight), _attributes(slides, groups))


def convolve_transposed(y: Node, weight: Node, slides: Sequence[Slide], groups: int, lengths: Shape) -> Node:
    """The adjoint of `convolve` by the same `weight`, for an image whose spatial axes have `lengths`."""
    if all(slide.stride == 1 for slide in slides):
        # It is a plain convolution, which the passes that look for those should see.
        return by_phases(y, weight, slides, groups, lengths, convolve)
    return transposed_convolution.make((y, weight), Transposed(*_attributes(slides, groups), lengths))


def _transposed_type(attributes: Transposed, y: Node, weight: Node) -> tuple[Shape, DType]:
    _expect_fit("transposed_convolution", attributes, y, weight)
    expect(len(attributes.lengths) == y.ndim - 2, "transposed_convolution", "needs a length for each spatial axis", y)
    for slide, length, given in zip(slides_of(attributes, weight), attributes.lengths, y.shape[1:-1], strict=True):
        message = f"transposed_convolution: {slide} does not take an axis of {length} to one of {given}"
        require_at_most(0, length, message)
        require_equal(slide.windows(length), given, message)
    return (y.shape[0], *attributes.lengths, weight.shape[-2] * attributes.groups), y.dtype


def _decompose_transposed(attributes: Transposed, y: Node, weight: Node) -> Node:
    return by_phases(y, weight, slides_of(attributes, weight), attributes.groups, attributes.lengths, convolve)


def _transposed_gradient(step: Backward) -> Gradients:
    (y, weight), g, groups = step.operands, step.cotangent, step.attributes.groups
    slides = slides_of(step.attributes, weight)
    for axis, slide in enumerate(slides, 1):
        if not (at_most(0, slide.before) and at_most(0, slide.after)):  # A convolution pads, but does not crop.
            g = span(g, axis, -slide.before, slide.before + g.shape[axis] + slide.after)
            slides[axis - 1] = slide._replace(before=0, after=0)
    by_image = build.reshape(convolve(g, weight, slides, groups), y.shape) if step.wanted[0] else None
    return by_image, _weight_sums(g, weight, y, slides, groups) if step.wanted[1] else None


def _image_gradient(step: Backward) -> Node:
    (x, weight), attributes = step.operands, step.attributes
    return convolve_transposed(step.cotangent, weight, attributes.slides(weight), attributes.groups, x.shape[1:-1])


def _weight_gradient(step: Backward) -> Node:
    x, weight = step.operands
    return _weight_sums(x, weight, step.cotangent, step.attributes.slides(weight), step.attributes.groups)


def _weight_sums(x: Node, weight: Node, g: Node, slides: Sequence[Slide], groups: int) -> Node:
    """For each element of `weight`, the sum of the products of the image `x` and the result `g` that it joins."""
    row_axes = x.ndim - 1
    if _is_depthwise(groups, weight):
        taps = _taps(_repeat_channels(x, weight.shape[-1] // groups), slides)
        factors = build.reshape(g, (*g.shape[:-1], *(1,) * len(slides), g.shape[-1]))
        return build.reshape(build.reduce(taps * factors, "add", range(row_axes)), weight.shape)
    taps = build.transpose(_by_group(_taps(x, slides), groups, row_axes))
    return _from_groups(matmul(taps, _by_group(g, groups, row_axes)), weight.shape[:-1])


def _batch(step: Batch) -> Node:
    if not step.is_batched[1]:
        return as_more_rows(1)(step)
    # Each example has groups of channels of its own.
    x, weight = (merge_axes(build.move_axis(each, 0, -2), each.ndim - 2) for each in step.all_batched())
    groups = step.attributes.groups * step.size
    if not isinstance(groups, int) or not groups:
        return batching.through(_as_plain_product, step)
    result = step.node.primitive.make((x, weight), step.attributes._replace(groups=groups))
    return build.move_axis(build.reshape(result, (*result.shape[:-1], step.size, step.node.shape[-1])), -2, 0)


def _as_plain_product(attributes: Convolution | Transposed, x: Node, weight: Node) -> Node:
    slides = slides_of(attributes, weight)
    if isinstance(attributes, Transposed):
        convolved = functools.partial(as_product, multiply=matmul)
        return by_phases(x, weight, slides, attributes.groups, attributes.lengths, convolved)
    return as_product(x, weight, slides, attributes.groups, matmul)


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
    batch=_batch,
)
# Of y (N, *counts, outputs) and the same weight, giving (N, *spatial, C).
transposed_convolution: Primitive = Primitive(
    "transposed_convolution",
    Kind.COMPOSITE,
    _transposed_type,
    None,
    Transposed,
    lambda draw: [
        convolve_transposed(draw((2, 3, 4, 5)), draw((3, 2, 7, 5)), [Slide(3, 2, 1, 1, 0), Slide(2, 3)], 1, (6, 12)),
        convolve_transposed(draw((1, 5, 19)), draw((4, 1, 19)), [Slide(4, 2, 1, -1, 2)], 19, (11,)),
    ],
    _decompose_transposed,
    gradient=_transposed_gradient,
    batch=_batch,
)
