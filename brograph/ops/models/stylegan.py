"""The layers of StyleGAN. Results have the dtype of `x`."""

import math
from collections.abc import Sequence, Sized
from typing import NamedTuple

from brograph.ir import build
from brograph.ir.lengths import at_most, ceil_div, product
from brograph.ir.node import Node
from brograph.ir.primitives import composites, products
from brograph.ir.primitives.elementwise import sqrt
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide, span
from brograph.ops.layers.convolutions import conv2d, convolved, convolved_transposed
from brograph.ops.support.arguments import as_axis, as_float, as_int, as_sequence, refusing_as, require_choice
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.images import PerAxis, ints_per_axis, require_images
from brograph.ops.support.operands import TensorLike, float_node, require_rank, rounded
from brograph.tensor.tensor import Tensor

# Up to this length, one pass with a 1-d kernel's outer product costs less than a pass along each axis.
_LONGEST_JOINED_KERNEL = 4


def bias_act(
    x: TensorLike,
    bias: TensorLike = None,
    *,
    axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.2,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """Adds `bias` along `axis`, applies `activation`, multiplies by `gain` and limits to `[-clamp, clamp]`.

    `activation` is None or "leaky_relu", with which `gain` defaults to `sqrt(2)`.
    """
    op = "bias_act"
    node = float_node(op, "x", x)
    y = build.widen(node)
    if bias is not None:
        axis = as_axis(op, axis, y.ndim)
        offsets = shaped_as(op, "bias", float_node(op, "bias", bias), (y.shape[axis],))
        y = y + build.reshape(build.convert(offsets, y.dtype), replace_axis((1,) * y.ndim, axis, offsets.size))
    if activation is not None:
        require_choice(op, "activation", activation, ("leaky_relu",))
        y = build.where(y > 0, y, y * as_float(op, "negative_slope", negative_slope))
        gain = math.sqrt(2) if gain is None else gain
    if gain is not None:
        y = y * as_float(op, "gain", gain)
    if clamp is not None:
        limit = as_float(op, "clamp", clamp)
        if not limit >= 0:
            raise ValueError(f"{op}: clamp must not be negative, but got {clamp}")
        y = composites.clip_above(composites.clip_below(y, build.full_like(y, -limit)), build.full_like(y, limit))
    return rounded(y, node.dtype)


class _Resampling(NamedTuple):
    """Along one axis."""

    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0


def _filtered(images: Node, taps: Node, axes: Sequence[_Resampling]) -> Node:
    """Correlates `(N, C, H, W)` with 2-d `taps`. Neither the zeros between the samples nor the padding are stored."""
    op, channels, slides = "upfirdn2d", images.shape[1], []
    sizes = [as_int(op, "a length of kernel", size) for size in taps.shape]
    for length, size, (up, _, before, after) in zip(images.shape[2:], sizes, axes, strict=True):
        total = before + length * up + after
        require_at_most(size, total, f"{op}: a kernel of {size} does not fit an axis that is padded to {total}")
    if any(axis.up > 1 for axis in axes) and 0 not in images.shape[2:]:
        for size, (up, _, before, after) in zip(sizes, axes, strict=True):
            slides.append(Slide(size, up, 1, size - 1 - before, size - up - after))
        filters = build.broadcast(_reversed(taps), (channels, 1, *sizes))
        y = convolved_transposed(op, images, filters, None, slides, channels)._node
        for at, axis in enumerate(axes, 2):
            y = build.narrow(y, at, 0, ceil_div(y.shape[at], axis.down), axis.down)
        return y
    for at, (size, (up, down, before, after)) in enumerate(zip(sizes, axes, strict=True), 2):
        if min(before, after) < 0 or up > 1:  # Here, an image that is upsampled is empty.
            images, before, after = span(images, at, -before, before + images.shape[at] * up + after), 0, 0
        slides.append(Slide(size, down, 1, before, after))
    return convolved(op, images, build.broadcast(taps, (channels, 1, *sizes)), None, slides, channels)._node


def _reversed(taps: Node) -> Node:
    for axis, size in enumerate(taps.shape):
        taps = build.narrow(taps, axis, size - 1, size, -1)
    return taps


def upfirdn2d(
    x: TensorLike,
    kernel: TensorLike,
    *,
    up: PerAxis = 1,
    down: PerAxis = 1,
    padding: PerAxis = 0,
    flip_filter: bool = False,
    gain: float = 1.0,
) -> Tensor:
    """Upsamples each plane of `(..., H, W)` with zeros, pads it, convolves it with `kernel` and downsamples it.

    A 1-d `kernel` stands for its outer product with itself, and `flip_filter` correlates instead. `up` and `down` are
    one int or `(height, width)`. `padding` is one int or `(left, right, top, bottom)`, and crops where negative.
    """
    op = "upfirdn2d"
    node = float_node(op, "x", x)
    require_rank(op, "x", node, 2)
    taps = build.convert(float_node(op, "kernel", kernel), build.widen(node).dtype)
    if taps.ndim not in (1, 2) or not all(isinstance(size, int) and size > 0 for size in taps.shape):
        raise ValueError(f"{op}: kernel must be 1-d or 2-d, with fixed lengths of at least 1, but got {taps.shape}")
    (up_y, up_x), (down_y, down_x) = ints_per_axis(op, "up", up, 2), ints_per_axis(op, "down", down, 2)
    widths = as_sequence(padding) if isinstance(padding, Sized) else [padding] * 4
    if len(widths) != 4:
        raise ValueError(f"{op}: padding must be one int or (left, right, top, bottom), but got {padding!r}")
    left, right, top, bottom = (as_int(op, "padding", width) for width in widths)
    taps = taps if flip_filter else _reversed(taps)
    down_rows, across_rows = _Resampling(up_y, down_y, top, bottom), _Resampling(up_x, down_x, left, right)

    # As the channels of a depthwise convolution, planes share vectors.
    leading = node.shape[:-2]
    has_channels = leading and isinstance(leading[-1], int) and leading[-1] > 0
    planes = (product(leading[:-1]), leading[-1]) if has_channels else (product(leading), 1)
    y = build.reshape(build.widen(node), planes + node.shape[-2:])
    if taps.ndim == 1:
        column, row = build.reshape(taps, (taps.size, 1)), build.reshape(taps, (1, taps.size))
        if at_most(taps.size, _LONGEST_JOINED_KERNEL):
            taps = column * row
        else:
            y, taps, across_rows = _filtered(y, row, [_Resampling(), across_rows]), column, _Resampling()
    y = _filtered(y, taps * as_float(op, "gain", gain), [down_rows, across_rows])
    return rounded(build.reshape(y, leading + y.shape[-2:]), node.dtype)


def modulated_conv2d(
    x: TensorLike,
    weight: TensorLike,
    styles: TensorLike,
    *,
    padding: PerAxis = 0,
    demodulate: bool = True,
    eps: float = 1e-8,
) -> Tensor:
    """`conv2d` with the input channels of `weight` scaled, for each sample, by `styles`, `(N, C_in)`.

    With `demodulate`, each scaled filter is then divided by `sqrt(sum(filter**2) + eps)`.
    """
    op = "modulated_conv2d"
    node, filters = float_node(op, "x", x), float_node(op, "weight", weight)
    require_images(op, "x", node)
    images = build.widen(node)
    filters = build.convert(filters, images.dtype)
    scales = build.convert(shaped_as(op, "styles", float_node(op, "styles", styles), node.shape[:2]), images.dtype)
    # Scaling the images on either side leaves one weight for the whole batch.
    with refusing_as(op):
        y = conv2d(
            Tensor(images * build.reshape(scales, (*scales.shape, 1, 1))), Tensor(filters), padding=padding
        )._node
    if demodulate:
        energy = build.reshape(build.reduce(filters * filters, "add", [2, 3]), (y.shape[1], node.shape[1]))
        squares = products.matmul(scales * scales, build.transpose(energy))
        y = y * build.reshape(1 / sqrt(squares + as_float(op, "eps", eps)), (*squares.shape, 1, 1))
    return rounded(y, node.dtype)
