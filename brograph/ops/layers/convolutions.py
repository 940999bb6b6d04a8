"""Convolutions. They take and give the channels first, as PyTorch does, and compute with the channels last."""

from collections.abc import Sequence
from typing import Any

from brograph.ir import build, dtypes
from brograph.ir.lengths import Length
from brograph.ir.node import Node, elementwise
from brograph.ir.primitives import composites, views
from brograph.ir.primitives.convolutions.convolution import convolve, convolve_transposed
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most, require_equal
from brograph.ir.sliding import Slide, merge_axes
from brograph.ops.array.quantized import weight_node
from brograph.ops.support.arguments import as_int, require_choice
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
from brograph.ops.support.operands import TensorLike, float_node, rounded
from brograph.tensor.tensor import Tensor

# A shift this large leaves any image, and still fits an integer.
_FARTHEST_SHIFT = 2**40


def _filters(op: str, weight: TensorLike, rank: int) -> tuple[Node, list[int]]:
    """The weight, and the lengths of its kernel."""
    node = float_node(op, "weight", weight)
    if node.ndim != rank + 2:
        raise ValueError(f"{op}: weight must be {rank + 2}-d, but got shape {node.shape}")
    sizes = [size for size in node.shape[2:] if isinstance(size, int) and size >= 1]
    if len(sizes) != rank:
        raise ValueError(f"{op}: the kernel's lengths must be fixed and at least 1, but weight has shape {node.shape}")
    return node, sizes


def _grouped(op: str, groups: Any, filters: Node) -> tuple[int, Node]:
    """The number of groups, and the weight with its first length written as a multiple of that."""
    count = as_int(op, "groups", groups)
    problem = f"{op}: groups must be a positive divisor of the first length of weight {filters.shape}, but got {count}"
    require_at_most(1, count, problem)
    require_equal(filters.shape[0] % count, 0, problem)
    return count, restate(filters, replace_axis(filters.shape, 0, filters.shape[0] // count * count))


def _channels_last(op: str, x: Node, channels: Length, filters: Node, groups: int) -> Node:
    problem = f"{op}: weight {filters.shape} with groups={groups} needs {channels} channels, but x has {x.shape[1]}"
    require_equal(x.shape[1], channels, problem)
    return build.move_axis(build.widen(restate(x, replace_axis(x.shape, 1, channels))), 1, -1)


def _taps_first(filters: Node, like: Node) -> Node:
    return build.convert(build.permute(filters, (*range(2, filters.ndim), 1, 0)), like.dtype)


def _finish(op: str, y: Node, bias: TensorLike, x: Node) -> Tensor:
    """Adds the bias to a result that has its channels last, and gives it the layout and dtype of `x`."""
    if bias is not None:
        offsets = shaped_as(op, "bias", float_node(op, "bias", bias), y.shape[-1:])
        y = y + build.broadcast(build.convert(offsets, y.dtype), y.shape)
    return rounded(batched_as(build.move_axis(y, -1, 1), x, y.ndim - 2), x.dtype)


def conv_slides(
    op: str, sizes: Sequence[int], stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> list[Slide]:
    if not isinstance(padding, str):
        return as_slides(op, sizes, stride, padding, dilation)
    require_choice(op, "padding", padding, ("valid", "same"))
    slides = as_slides(op, sizes, stride, 0, dilation)
    if padding == "valid":
        return slides
    if any(slide.stride != 1 for slide in slides):
        raise ValueError(f"{op}: padding='same' needs a stride of 1, but got {stride!r}")
    return [slide._replace(before=(slide.reach - 1) // 2, after=slide.reach // 2) for slide in slides]


def convolved(op: str, x: Node, filters: Node, bias: TensorLike, slides: Sequence[Slide], groups: Any) -> Tensor:
    """The convolution of any rank, with any zeros before and after each axis."""
    images = batched(op, x, len(slides))
    count, filters = _grouped(op, groups, filters)
    require_windows(op, slides, images.shape[2:])
    last = _channels_last(op, images, filters.shape[1] * count, filters, count)
    return _finish(op, convolve(last, _taps_first(filters, last), slides, count), bias, x)


def _conv(rank: int, x: TensorLike, weight: TensorLike, bias: TensorLike, groups: int, *steps: Any) -> Tensor:
    op = f"conv{rank}d"
    filters, sizes = _filters(op, Tensor(weight_node(op, "weight", weight)), rank)
    return convolved(op, float_node(op, "x", x), filters, bias, conv_slides(op, sizes, *steps), groups)


def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates `(N, C, L)` with a `weight` of `(C_out, C / groups, k)`. `padding` may be "valid" or "same"."""
    return _conv(1, x, weight, bias, groups, stride, padding, dilation)


def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv1d`, for `(N, C, H, W)` and a `weight` of `(C_out, C / groups, kh, kw)`."""
    return _conv(2, x, weight, bias, groups, stride, padding, dilation)


def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv1d`, for `(N, C, D, H, W)` and a `weight` of `(C_out, C / groups, kd, kh, kw)`."""
    return _conv(3, x, weight, bias, groups, stride, padding, dilation)


def convolved_transposed(
    op: str, x: Node, filters: Node, bias: TensorLike, slides: Sequence[Slide], groups: Any
) -> Tensor:
    """The transposed convolution of any rank. `before` and `after` crop the result, or if negative extend it."""
    images = batched(op, x, len(slides))
    count, filters = _grouped(op, groups, filters)
    lengths = []
    for slide, given in zip(slides, images.shape[2:], strict=True):
        require_at_most(1, given, f"{op}: the spatial axes must not be empty, but x has shape {x.shape}")
        lengths.append((given - 1) * slide.stride + slide.reach - slide.before - slide.after)
        require_at_most(
            1, lengths[-1], f"{op}: the padding leaves an axis of {given} an output length of {lengths[-1]}"
        )
    last = _channels_last(op, images, filters.shape[0], filters, count)
    return _finish(op, convolve_transposed(last, _taps_first(filters, last), slides, count, tuple(lengths)), bias, x)


def _conv_transpose(
    rank: int, x: TensorLike, weight: TensorLike, bias: TensorLike, groups: int, output_padding: PerAxis, *steps: Any
) -> Tensor:
    op = f"conv_transpose{rank}d"
    filters, sizes = _filters(op, weight, rank)
    slides = as_slides(op, sizes, *steps)
    for axis, extra in enumerate(ints_per_axis(op, "output_padding", output_padding, rank, least=0)):
        slide = slides[axis]
        if extra >= max(slide.stride, slide.dilation):
            raise ValueError(
                f"{op}: output_padding must be below the stride ({slide.stride}) or the dilation ({slide.dilation}), "
                f"but got {extra}"
            )
        slides[axis] = slide._replace(after=slide.after - extra)
    return convolved_transposed(op, float_node(op, "x", x), filters, bias, slides, groups)


def conv_transpose1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """Input `i` and tap `j` add to output `i * stride - padding + j * dilation`. `weight` is `(C, C_out/groups, k)`."""
    return _conv_transpose(1, x, weight, bias, groups, output_padding, stride, padding, dilation)


def conv_transpose2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `conv_transpose1d`, for `(N, C, H, W)` and a `weight` of `(C, C_out / groups, kh, kw)`."""
    return _conv_transpose(2, x, weight, bias, groups, output_padding, stride, padding, dilation)


def conv_transpose3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `conv_transpose1d`, for `(N, C, D, H, W)` and a `weight` of `(C, C_out / groups, kd, kh, kw)`."""
    return _conv_transpose(3, x, weight, bias, groups, output_padding, stride, padding, dilation)


def causal_conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    state: TensorLike = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """A `conv1d` that never looks ahead, and the `state` for the next chunk: the last `dilation * (k - 1)` samples."""
    op = "causal_conv1d"
    node = float_node(op, "x", x)
    filters, sizes = _filters(op, Tensor(weight_node(op, "weight", weight)), 1)
    (slide,) = as_slides(op, sizes, stride, 0, dilation)
    length, kept = batched(op, node, 1).shape[-1], slide.reach - 1
    require_at_most(1, length, f"{op}: x must have at least one sample, but got shape {node.shape}")
    if state is None:
        line = build.pad(node, -1, kept, 0)
        y = convolved(op, node, filters, bias, [slide._replace(before=kept)], groups)
    else:
        earlier = shaped_as(op, "state", float_node(op, "state", state), (*node.shape[:-1], kept))
        line = build.concat([build.convert(earlier, node.dtype), node], -1)
        y = convolved(op, line, filters, bias, [slide], groups)
    return y, Tensor(build.narrow(line, line.ndim - 1, length, kept))


def _neighbours(shift: Node, slide: Slide, axis: int, length: Length) -> list[tuple[Node, Node, Node]]:
    """For the two pixels around each shifted tap: its index, whether it is inside the image, and its share.

    `shift` is `(N, H_out, W_out, kh, kw, F)`, and `axis` is 0 for rows or 1 for columns.
    """
    shift = composites.clip_below(shift, build.full_like(shift, -_FARTHEST_SHIFT))
    shift = composites.clip_above(shift, build.full_like(shift, _FARTHEST_SHIFT))
    whole = elementwise("floor", shift)
    window, tap = build.positions(shift.shape, 1 + axis), build.positions(shift.shape, 3 + axis)
    lower = window * slide.stride + tap * slide.dilation - slide.before + build.convert(whole, dtypes.int64)
    fraction = shift - whole
    return [(at, (at >= 0) & (at < length), share) for at, share in ((lower, 1 - fraction), (lower + 1, fraction))]


def _sampled(images: Node, shifts: Node, factors: Node | None, slides: Sequence[Slide]) -> Node:
    """What each tap reads of `(N, H, W, C)`, as `(N, H_out * W_out * kh * kw, C)`."""
    samples, height, width, channels = images.shape
    *grid, fields, _ = shifts.shape
    table = build.reshape(images, (samples, height * width, fields, channels // fields))
    shape = (samples, grid[1] * grid[2] * grid[3] * grid[4], fields, channels // fields)

    def spread(value: Node) -> Node:
        return build.broadcast(build.reshape(value, (*shape[:-1], 1)), shape)

    rows, columns = (
        _neighbours(build.reshape(build.narrow(shifts, 6, axis, 1), shifts.shape[:-1]), slides[axis], axis, length)
        for axis, length in enumerate((height, width))
    )
    corners = []
    for row, row_inside, row_share in rows:
        for column, column_inside, column_share in columns:
            pixels = views.gather(table, spread(row * width + column), axis=1)
            share = row_share * column_share if factors is None else row_share * column_share * factors
            corners.append(build.where(spread(row_inside & column_inside), pixels, 0) * spread(share))
    return merge_axes(sum(corners[1:], corners[0]), 2)


def deform_conv2d(
    x: TensorLike,
    offset: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: TensorLike = None,
) -> Tensor:
    """A `conv2d` whose taps read bilinearly at shifted positions, as in torchvision.

    `offset` is `(N, F * kh * kw * 2, H_out, W_out)` for `F` fields, and `mask`, a factor on each sample, has half as
    many channels.
    """
    op = "deform_conv2d"
    node, shifts = float_node(op, "x", x), float_node(op, "offset", offset)
    require_images(op, "x", node)
    require_images(op, "offset", shifts)
    filters, sizes = _filters(op, weight, 2)
    slides = as_slides(op, sizes, stride, padding, dilation)
    require_windows(op, slides, node.shape[2:])
    samples, channels, *lengths = node.shape
    taps = sizes[0] * sizes[1]
    groups = _quotient(op, channels, filters.shape[1], "the channels of x", "the second length of weight")
    fields = _quotient(op, shifts.shape[1], 2 * taps, "the channels of offset", "twice the number of taps")
    _quotient(op, channels, fields, "the channels of x", "the number of offset fields")
    groups, filters = _grouped(op, groups, filters)
    images = build.move_axis(build.widen(node), 1, -1)
    counts = [slide.windows(length) for slide, length in zip(slides, lengths, strict=True)]

    def by_tap(name: str, value: Node, parts: int) -> Node:
        value = shaped_as(op, name, value, (samples, fields * taps * parts, *counts))
        split = build.reshape(build.convert(value, images.dtype), (samples, fields, *sizes, parts, *counts))
        return build.permute(split, (0, 5, 6, 2, 3, 1, 4))

    factors = None if mask is None else merge_axes(by_tap("mask", float_node(op, "mask", mask), 1), 5)
    sampled = _sampled(images, by_tap("offset", shifts, 2), factors, slides)
    # Each output's samples lie in a row, so what is left is a convolution whose windows do not overlap.
    rows = build.reshape(sampled, (samples, counts[0], counts[1] * taps, channels))
    kernel = build.reshape(_taps_first(filters, images), (1, taps, filters.shape[1], filters.shape[0]))
    return _finish(op, convolve(rows, kernel, [Slide(1), Slide(taps, taps)], groups), bias, node)


def _quotient(op: str, whole: Length, part: Length, whole_name: str, part_name: str) -> int:
    if not (isinstance(whole, int) and isinstance(part, int) and 0 < part <= whole and whole % part == 0):
        raise ValueError(
            f"{op}: {whole_name} must be a fixed, positive multiple of {part_name}, {part}, but got {whole}"
        )
    return whole // part
