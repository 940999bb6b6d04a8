"""Convolutions."""

import math
from typing import Any

import brograph as bg
from brograph import Tensor
from brograph.onnx.converters.indexing import positions_along
from brograph.onnx.converters.layers.windows import PADDINGS, shared_out, windows
from brograph.onnx.converters.shapes import pad_last_axes
from brograph.onnx.registry import Counts, DeclinedError, Ints, converts
from brograph.onnx.values import laid_along, require_choice


def _kernel(weight: Tensor, declared: Ints) -> tuple[int, ...]:
    kernel = weight.shape[2:]
    if declared and any(isinstance(a, int) and a != b for a, b in zip(kernel, declared, strict=True)):
        raise ValueError(f"kernel_shape is {declared}, but the weight has shape {weight.shape}")
    return kernel


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    found = windows(x.shape[2:], _kernel(weight, kernel_shape), strides, dilations, pads, auto_pad)
    if x.ndim > 5:
        raise DeclinedError(f"{x.ndim - 2} spatial axes")
    convolve = (bg.conv1d, bg.conv2d, bg.conv3d)[x.ndim - 3]
    x, padding = (x, found.before) if found.is_even else (pad_last_axes(x, found.before, found.after), 0)
    return convolve(x, weight, bias, stride=found.strides, padding=padding, dilation=found.dilations, groups=group)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require_choice("auto_pad", auto_pad or "NOTSET", PADDINGS)
    rank, kernel = x.ndim - 2, _kernel(weight, kernel_shape)
    found = windows(x.shape[2:], kernel, strides, dilations, None if auto_pad == "VALID" else pads)
    extra = output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (
            output_shape[-rank:] if output_shape else [n * s for n, s in zip(x.shape[2:], found.strides, strict=True)]
        )
        axes = zip(found.lengths, found.strides, found.spans, extra, wanted, strict=True)
        totals = [(length - 1) * stride + span + more - out for length, stride, span, more, out in axes]
        found = shared_out(found, [bg.maximum(total, 0) for total in totals], auto_pad)
        extra = [more + bg.maximum(-total, 0) for more, total in zip(extra, totals, strict=True)]
    options: dict[str, Any] = {"stride": found.strides, "dilation": found.dilations, "groups": group}
    if rank > 3:
        raise DeclinedError(f"{rank} spatial axes")
    convolve = (bg.conv_transpose1d, bg.conv_transpose2d, bg.conv_transpose3d)[rank - 1]
    if found.is_even and all(isinstance(e, int) and e < s for e, s in zip(extra, found.strides, strict=True)):
        return convolve(x, weight, bias, padding=found.before, output_padding=extra, **options)
    y = pad_last_axes(convolve(x, weight, **options), [0] * rank, extra)
    ends = [length - after for length, after in zip(y.shape[2:], found.after, strict=True)]
    y = y[(..., *map(slice, found.before, ends))]
    return y if bias is None else y + laid_along(bias, 1, y.ndim)


@converts("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if x.ndim != 4:
        raise DeclinedError(f"{x.ndim - 2} spatial axes")
    found = windows(x.shape[2:], _kernel(weight, kernel_shape), strides, dilations, pads)
    padded = pad_last_axes(x, found.before, found.after)
    return bg.deform_conv2d(padded, offset, weight, bias, stride=found.strides, dilation=found.dilations, mask=mask)


@converts("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Counts,
    block_shape: Counts,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    found = windows(image_shape, block_shape, strides, dilations, pads)
    rank, grid = len(image_shape), (*block_shape, *found.counts())
    padded = [length + a + b for length, a, b in zip(image_shape, found.before, found.after, strict=True)]
    flat = bg.zeros(grid, dtype=bg.int64)
    for axis, length in enumerate(padded):
        tap, window = positions_along(grid, axis), positions_along(grid, rank + axis)
        flat = flat * length + (tap * found.dilations[axis] + window * found.strides[axis])
    leading = x.shape[0], x.shape[1] // math.prod(block_shape)
    image = bg.zeros((*leading, math.prod(padded)), dtype=x.dtype)
    image = bg.index_add(image, 2, flat.reshape((flat.size,)), x.reshape((*leading, flat.size)))
    inside = (slice(first, first + length) for first, length in zip(found.before, image_shape, strict=True))
    return image.reshape((*leading, *padded))[(..., *inside)]
