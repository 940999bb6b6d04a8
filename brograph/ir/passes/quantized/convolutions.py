"""Convolves the codes of an image with those of a weight, and applies the zero points and scales to each result."""

from collections.abc import Sequence
from typing import Any

from brograph.ir import build
from brograph.ir.dtypes import extremes, float32, int8, int32, uint8
from brograph.ir.indexing import strided_view
from brograph.ir.lengths import Shape, at_most, estimate, product
from brograph.ir.node import Node, elementwise, full, stretch
from brograph.ir.passes.quantized.codes import (
    Dequantized,
    constant_of,
    dequantized,
    is_weight,
    source_of,
    with_other_sign,
)
from brograph.ir.primitives.bytes import byte_product
from brograph.ir.primitives.convolutions.convolution import as_product, by_depthwise_kernel, slides_of
from brograph.ir.primitives.convolutions.phases import by_phases
from brograph.ir.primitives.convolutions.pools import pooling
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.views import replace_axis
from brograph.ir.sliding import Slide, merge_axes

# A sum of this many products of differences of bytes fits `int32`.
_MAX_DEPTH = 2**31 // 255**2
# And of this many, `float32`.
_MAX_FLOAT_DEPTH = 2**24 // 255**2
_LEAST_PHASE_DEPTH = 64
# Adding up the codes of one pixel takes as long as so many products, if it has few channels.
_PRODUCTS_FOR_A_TOTAL = 768


def integer_convolution(node: Node) -> Node | None:
    """None unless the image has one scale and zero point, and the weight at most one for each output channel."""
    x, weight = map(dequantized, node.operands)
    if x is None or weight is None or not is_weight(node.operands[1]):
        return None
    if node.name != "convolution":
        if not _has_long_phases(node):
            return None
        weight = Dequantized(*map(build.transpose, weight))
    x, weight = _shared(x, kept_axes=0), _shared(weight, kept_axes=1)
    if x is None or weight is None or not at_most(product(weight.codes.shape[:-1]), _MAX_DEPTH):
        return None
    slides, groups = slides_of(node.attributes, weight.codes), node.attributes.groups
    x = _with_sign(x, uint8)
    if node.name == "convolution":
        sums = _narrow_sums(x, weight, slides, groups) or _wide_sums(x, weight, slides, groups)
    else:
        sums = _transposed_sums(x, weight, slides, node.attributes.lengths)
    result = sums if sums.dtype == node.dtype else build.convert(build.convert(sums, int32), node.dtype)
    if constant_of(x.scale) == constant_of(weight.scale) == 1:
        return result
    return result * stretch(x.scale * weight.scale, result.shape)


def _has_long_phases(transposed: Node) -> bool:
    """Its sums go through memory to be interleaved, which a short product does not make up for."""
    weight = transposed.operands[1]
    phases = product(slide.period for slide in slides_of(transposed.attributes, weight))
    return transposed.attributes.groups == 1 and at_most(_LEAST_PHASE_DEPTH * phases, weight.size // weight.shape[-2])


def _shared(side: Dequantized, kept_axes: int) -> Dequantized | None:
    """With a scale and an `int32` zero point of length 1 on all but the last `kept_axes`, if they repeat there."""
    zero, scale = (_once(each, kept_axes) for each in (side.zero, side.scale))
    if zero is None or scale is None:
        return None
    source, value = source_of(zero), constant_of(zero)
    if value is not None:
        lowest, highest = extremes(side.codes.dtype)
        is_code = lowest <= value <= highest and value == int(value)
        return Dequantized(side.codes, full(value, zero.shape, int32), scale) if is_code else None
    is_code = source.name == "convert" and source.operands[0].dtype == side.codes.dtype
    return Dequantized(side.codes, build.convert(zero, int32), scale) if is_code else None


def _once(parameter: Node, kept_axes: int) -> Node | None:
    shared = parameter.ndim - kept_axes
    shape = (1,) * shared + parameter.shape[shared:]
    if (value := constant_of(parameter)) is not None:
        return full(value, shape, parameter.dtype)
    base, layout = strided_view(parameter)
    if base.size == 1:
        return stretch(build.reshape(base, ()), shape)
    for axis in range(shared):
        if parameter.shape[axis] != 1 and layout.strides[axis] != 0:
            return None
        parameter = build.narrow(parameter, axis, 0, 1)
    return _as_line(parameter)


def _as_line(line: Node) -> Node:
    """The same values. `layout` would otherwise move the weight's permutation through them, and on to the image."""
    return build.reshape(build.reshape(line, (line.size,)), line.shape)


def _totals(weight: Node) -> Node:
    return _as_line(build.reduce(weight, "add", range(weight.ndim - 1)))


def _with_sign(side: Dequantized, dtype: Any) -> Dequantized:
    if side.codes.dtype == dtype:
        return side
    shift, value = 128 if dtype == uint8 else -128, constant_of(side.zero)
    zero = side.zero + shift if value is None else build.full_like(side.zero, value + shift)
    return Dequantized(with_other_sign(side.codes), zero, side.scale)


def _narrow_sums(x: Dequantized, weight: Dequantized, slides: Sequence[Slide], groups: int) -> Node | None:
    """For groups too narrow for a dot instruction. Their sums are so short that `float32` holds them exactly."""
    if not at_most(product(weight.codes.shape[:-1]), _MAX_FLOAT_DEPTH):
        return None
    centred = build.convert(build.convert(weight.codes, int32) - weight.zero, float32)
    sums = by_depthwise_kernel(x.codes, centred, slides, groups, build.convert(x.zero, uint8))
    if sums is None or constant_of(x.zero) == 0:
        return sums
    return sums - build.convert(x.zero, float32) * _totals(centred)


def _transposed_sums(x: Dequantized, weight: Dequantized, slides: Sequence[Slide], lengths: Shape) -> Node:
    def convolve(_image: Node, phases: Node, steps: Sequence[Slide], groups: int) -> Node:
        *ones, outputs = weight.zero.shape
        zeros = stretch(build.reshape(weight.zero, (1, outputs)), (phases.shape[-1] // outputs, outputs))
        zero = build.reshape(zeros, (*ones, phases.shape[-1]))
        return _wide_sums(x, weight._replace(codes=phases, zero=zero), steps, groups)

    return by_phases(x.codes, build.transpose(weight.codes), slides, 1, lengths, convolve)


def _centred(weight: Dequantized) -> Dequantized:
    """With signed codes as near to their values as 8 bits allow, since small ones are multiplied soonest.

    The zero point of a column is then 0, unless the column reaches far to one side of it.
    """
    if weight.codes.dtype == int8 and constant_of(weight.zero) == 0:
        return weight
    if weight.codes.dtype == uint8 and constant_of(weight.zero) == 128:
        return _with_sign(weight, int8)
    wide = build.convert(weight.codes, int32)
    lowest, highest = (_as_line(build.reduce(wide, each, range(wide.ndim - 1))) for each in ("minimum", "maximum"))
    shift = elementwise("minimum", elementwise("maximum", weight.zero, highest - 127), lowest + 128)
    return weight._replace(codes=build.convert(wide - shift, int8), zero=weight.zero - shift)


def _wide_sums(x: Dequantized, weight: Dequantized, slides: Sequence[Slide], groups: int) -> Node:
    weight = _centred(weight)
    *others, last = slides
    channels, taps = _filling_quads(last, estimate(weight.codes.shape[-2]), groups)
    image = _padded(x.codes, [*others, last._replace(after=last.after + taps)], build.convert(x.zero, uint8))
    by_group = build.reshape(image, (*image.shape[:-1], groups, weight.codes.shape[-2]))
    if channels and groups > 1:
        image = merge_axes(build.pad(by_group, -1, 0, channels), image.ndim - 1)
    else:
        image = build.pad(image, -1, 0, channels)
    slides = [slide._replace(before=0, after=0) for slide in slides]

    def convolved(codes: Node) -> Node:
        filled = build.pad(build.pad(codes, -2, 0, channels), -3, 0, taps)
        longer = [*slides[:-1], slides[-1]._replace(size=last.size + taps)]
        return as_product(image, filled, longer, groups, byte_product)

    sums = convolved(weight.codes)
    if constant_of(x.zero) != 0:
        centred = build.convert(weight.codes, int32) - weight.zero
        sums = sums - stretch(x.zero * _totals(centred), sums.shape)
    if constant_of(weight.zero) == 0:
        return sums
    if at_most(weight.codes.size, _PRODUCTS_FOR_A_TOTAL * product(slide.stride for slide in slides)):
        return sums - convolved(stretch(build.convert(weight.zero, int8), weight.codes.shape))
    by_group = build.narrow(by_group, -3, 0, by_group.shape[-3] - taps)
    return sums - _window_totals(by_group, slides, sums) * weight.zero


def _filling_quads(last: Slide, width: int, groups: int) -> tuple[int, int]:
    """The channels of each group, or else the taps along the last axis, to add so that each run is of whole quads."""
    channels = -width % 4
    if groups > 1 or last.dilation > 1:
        return channels, 0
    taps = next(count for count in range(4) if (last.size + count) * width % 4 == 0)
    return (0, taps) if taps * width < channels * last.size else (channels, 0)


def _padded(image: Node, slides: Sequence[Slide], fill: Node) -> Node:
    for axis, slide in enumerate(slides, 1):
        before, after = (
            [] if length == 0 else [stretch(fill, replace_axis(image.shape, axis, length))]
            for length in (slide.before, slide.after)
        )
        image = build.concat([*before, image, *after], axis)
    return image


def _window_totals(by_group: Node, slides: Sequence[Slide], like: Node) -> Node:
    """For each result, the sum of the codes that it was made from."""
    groups = by_group.shape[-2]
    pixels = build.reshape(build.reduce(build.convert(by_group, int32), "add", [-1]), by_group.shape[:-1])
    planes = build.move_axis(pixels, -1, 1)
    if len(slides) == 1:
        planes, slides = build.reshape(planes, (*planes.shape[:2], 1, planes.shape[2])), [Slide(1), *slides]
    if len(slides) == 2:
        totals = pooling(planes, combine="add", down=slides[0], across=slides[1])
    else:
        cells = patches(planes, 2, slides)
        totals = build.reduce(cells, "add", range(3, cells.ndim, 2))
    by_pixel = build.transpose(build.reshape(totals, (like.shape[0], groups, product(like.shape[1:-1]))))
    totals = build.reshape(by_pixel, (*like.shape[:-1], groups, 1))
    return build.reshape(stretch(totals, (*totals.shape[:-1], like.shape[-1] // groups)), like.shape)
