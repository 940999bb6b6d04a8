"""Ops that move the pixels of images: padding, patches and shuffles."""

import math
from collections.abc import Callable, Sequence

from brograph.ir import build, lengths
from brograph.ir.lengths import Length, product
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites
from brograph.ir.primitives.convolutions.windows import patches
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ir.sliding import Slide
from brograph.ops.support.arguments import LengthLike, as_int, as_length, as_scalar, as_sequence, require_choice
from brograph.ops.support.broadcasting import restate, shaped_as
from brograph.ops.support.images import (
    PerAxis,
    as_slides,
    batched,
    batched_as,
    ints_per_axis,
    require_images,
    require_windows,
)
from brograph.ops.support.operands import TensorLike, as_node, float_node, parameter, require_rank, rounded
from brograph.ops.support.positions import select
from brograph.tensor.tensor import Tensor


def _reflected(index: Node, length: Length) -> Node:
    period = lengths.maximum(2 * (length - 1), 1)
    turned = index % period
    return elementwise("minimum", turned, -turned + period)


# For each mode of padding, the element of an axis that stands at an index outside it.
_SOURCES: dict[str, Callable[[Node, Length], Node]] = {
    "replicate": lambda index, length: elementwise("minimum", elementwise("maximum", index, 0), length - 1),
    "reflect": _reflected,
    "circular": lambda index, length: index % length,
}


def _pad_with(x: Node, axis: int, before: Length, after: Length, value: Node) -> Node:
    length = x.shape[axis]
    first, last = lengths.maximum(-before, 0), lengths.maximum(-after, 0)
    require_at_most(
        first + last, length, f"pad: widths of {before} and {after} crop more than an axis of {length} holds"
    )

    def margin(width: Length) -> list[Node]:
        width = lengths.maximum(width, 0)
        return [] if width == 0 else [build.broadcast(value, replace_axis(x.shape, axis, width))]

    kept = build.narrow(x, axis, first, length - first - last)
    joined = build.concat([*margin(before), kept, *margin(after)], axis)
    return restate(joined, replace_axis(x.shape, axis, before + length + after))


def _pad_from(x: Node, axis: int, before: Length, after: Length, mode: str) -> Node:
    length = x.shape[axis]
    for width in (before, after):
        require_at_most(0, width, f"pad: only mode 'constant' takes a negative width, but got {width} with {mode!r}")
    require_at_most(lengths.minimum(before + after, 1), length, f"pad: mode {mode!r} cannot pad an empty axis")
    return select(x, _SOURCES[mode](build.positions((before + length + after,), 0) - before, length), axis)


def pad(x: TensorLike, pad: Sequence[LengthLike], *, mode: str = "constant", value: TensorLike = 0) -> Tensor:
    """Widens trailing axes by `(left, right, top, bottom, ...)`, the last axis first. A negative width crops.

    `mode` is "constant", "replicate", "reflect" or "circular".
    """
    node = as_node("pad", x)
    require_choice("pad", "mode", mode, ("constant", *_SOURCES))
    widths = [as_length("pad", "a width", width) for width in as_sequence(pad)]
    if len(widths) % 2 or len(widths) > 2 * node.ndim:
        raise ValueError(f"pad: needs a pair of widths for each of up to {node.ndim} axes, but got {pad!r}")
    if mode != "constant" and as_scalar(value) != 0:
        raise ValueError(f"pad: only mode 'constant' takes a value, but got {value!r} with {mode!r}")
    fill = parameter("pad", "value", value, node.dtype)
    for axis, before, after in zip(reversed(range(node.ndim)), widths[::2], widths[1::2], strict=False):
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            node = _pad_with(node, axis, before, after, fill)
        else:
            node = _pad_from(node, axis, before, after, mode)
    return Tensor(node)


def unfold(
    x: TensorLike, kernel_size: PerAxis, *, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    """The patches of `(N, C, H, W)` as the columns of `(N, C * kh * kw, H_out * W_out)`."""
    node = as_node("unfold", x)
    images = batched("unfold", node, 2)
    slides = as_slides("unfold", ints_per_axis("unfold", "kernel_size", kernel_size, 2), stride, padding, dilation)
    require_windows("unfold", slides, images.shape[2:])
    cells = build.permute(patches(images, 2, slides), (0, 1, 3, 5, 2, 4))
    columns = build.reshape(cells, (cells.shape[0], product(cells.shape[1:4]), product(cells.shape[4:])))
    return Tensor(batched_as(columns, node, 2))


def _shuffle_arguments(op: str, x: TensorLike, name: str, factor: int, order: str) -> tuple[Node, int]:
    node = as_node(op, x)
    require_rank(op, "x", node, 3)
    require_choice(op, "order", order, ("chw", "hwc"))
    factor = as_int(op, name, factor)
    require_at_most(1, factor, f"{op}: {name} must be at least 1, but got {factor}")
    for length in node.shape[-2:]:
        require_at_most(1, length, f"{op}: the spatial axes must not be empty, but x has shape {node.shape}")
    return node, factor


def _permute_last(x: Node, *axes: int) -> Node:
    first = x.ndim - len(axes)
    return build.permute(x, (*range(first), *(first + axis for axis in axes)))


def pixel_shuffle(x: TensorLike, upscale_factor: int, *, order: str = "chw") -> Tensor:
    """`(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`. With `order="hwc"` the channels read as `(r, r, C)`."""
    node, r = _shuffle_arguments("pixel_shuffle", x, "upscale_factor", upscale_factor, order)
    *leading, given, height, width = node.shape
    require_equal(given % (r * r), 0, f"pixel_shuffle: {r} * {r} must divide the channels, but got shape {node.shape}")
    channels = given // (r * r)
    if order == "chw":
        fine = _permute_last(build.reshape(node, (*leading, channels, r, r, height, width)), 0, 3, 1, 4, 2)
    else:
        fine = _permute_last(build.reshape(node, (*leading, r, r, channels, height, width)), 2, 3, 0, 4, 1)
    return Tensor(build.reshape(fine, (*leading, channels, height * r, width * r)))


def pixel_unshuffle(x: TensorLike, downscale_factor: int, *, order: str = "chw") -> Tensor:
    """The inverse of `pixel_shuffle`."""
    node, r = _shuffle_arguments("pixel_unshuffle", x, "downscale_factor", downscale_factor, order)
    *leading, channels, height, width = node.shape
    for length in (height, width):
        require_equal(
            length % r, 0, f"pixel_unshuffle: {r} must divide the height and width, but got shape {node.shape}"
        )
    fine = build.reshape(node, (*leading, channels, height // r, r, width // r, r))
    coarse = _permute_last(fine, 0, 2, 4, 1, 3) if order == "chw" else _permute_last(fine, 2, 4, 0, 1, 3)
    return Tensor(build.reshape(coarse, (*leading, channels * r * r, height // r, width // r)))


def convex_upsample(x: TensorLike, logits: TensorLike, *, pad_mode: str = "replicate") -> Tensor:
    """RAFT's upsampling by `r`: each fine pixel is a mean of 3 x 3 coarse ones, weighted by the softmax of `logits`.

    `logits` is `(N, 9 * r * r, H, W)`. Outside the image, `pad_mode` is "replicate", or "constant" for zeros.
    """
    op = "convex_upsample"
    node, scores = float_node(op, "x", x), float_node(op, "logits", logits)
    require_images(op, "x", node)
    require_images(op, "logits", scores)
    require_choice(op, "pad_mode", pad_mode, ("replicate", "constant"))
    samples, channels, height, width = node.shape
    for length in (height, width):
        require_at_most(1, length, f"{op}: the spatial axes must not be empty, but x has shape {node.shape}")
    given = scores.shape[1]
    r = math.isqrt(given // 9) if isinstance(given, int) else 0
    if r == 0 or given != 9 * r * r:
        raise ValueError(f"{op}: logits must have 9 * r * r channels for a whole r, but got shape {scores.shape}")
    wide = build.widen(node)
    scores = build.convert(shaped_as(op, "logits", scores, (samples, given, height, width)), wide.dtype)
    weights = composites.softmax(build.reshape(scores, (samples, 9, r, r, height, width)), axis=1)
    cells = patches(as_node(op, pad(Tensor(wide), (1, 1, 1, 1), mode=pad_mode)), 2, [Slide(3), Slide(3)])
    around = build.reshape(build.permute(cells, (0, 1, 3, 5, 2, 4)), (samples, channels, 3, 3, 1, height, width))
    blend = around * build.reshape(weights, (samples, 1, 3, 3, r * r, height, width))
    coarse = build.reshape(build.reduce(blend, "add", [2, 3]), (samples, channels * r * r, height, width))
    return pixel_shuffle(rounded(coarse, node.dtype), r)
