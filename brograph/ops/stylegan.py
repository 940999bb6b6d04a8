"""The layers of StyleGAN. Results have the dtype of `x`."""

import math
from collections.abc import Sized

from brograph.frontend.tensor import Tensor
from brograph.ir import build
from brograph.ir.lengths import Length, product
from brograph.ir.node import Node
from brograph.ir.primitives import composites, products
from brograph.ir.primitives.elementwise import sqrt
from brograph.ir.primitives.views import replace_axis
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide
from brograph.ops.arguments import as_axis, as_float, as_int, as_sequence, refusing_as, require_choice
from brograph.ops.broadcasting import shaped_as
from brograph.ops.convolutions import conv2d, convolved
from brograph.ops.images import PerAxis, ints_per_axis, require_images
from brograph.ops.operands import TensorLike, float_node, require_rank, rounded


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


def _spread(x: Node, axis: int, up: int, before: int, after: int, taps: Length) -> Node:
    """Puts `up - 1` zeros after each sample of `axis`, then pads or crops it."""
    length = x.shape[axis] * up
    total = before + length + after
    require_at_most(taps, total, f"upfirdn2d: a kernel of {taps} does not fit an axis that is padded to {total}")
    apart = build.pad(build.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])), axis + 1, 0, up - 1)
    padded = build.pad(build.reshape(apart, replace_axis(x.shape, axis, length)), axis, max(before, 0), max(after, 0))
    return build.narrow(padded, axis, max(-before, 0), total)


def _filtered(images: Node, taps: Node, strides: tuple[int, int]) -> Node:
    channels, sizes = images.shape[1], [as_int("upfirdn2d", "a length of kernel", size) for size in taps.shape]
    slides = [Slide(size, stride, 1, 0, 0) for size, stride in zip(sizes, strides, strict=True)]
    return convolved("upfirdn2d", images, build.broadcast(taps, (channels, 1, *sizes)), None, slides, channels)._node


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
    for axis in range(0 if flip_filter else taps.ndim):
        taps = build.narrow(taps, axis, taps.shape[axis] - 1, taps.shape[axis], -1)

    # As the channels of a depthwise convolution, planes share vectors.
    leading = node.shape[:-2]
    has_channels = leading and isinstance(leading[-1], int) and leading[-1] > 0
    planes = (product(leading[:-1]), leading[-1]) if has_channels else (product(leading), 1)
    y = _spread(build.reshape(build.widen(node), planes + node.shape[-2:]), 3, up_x, left, right, taps.shape[-1])
    if taps.ndim == 1:
        y = _filtered(y, build.reshape(taps, (1, taps.size)), (1, down_x))
        taps, down_x = build.reshape(taps, (taps.size, 1)), 1
    y = _filtered(_spread(y, 2, up_y, top, bottom, taps.shape[0]), taps, (down_y, down_x))
    return rounded(build.reshape(y * as_float(op, "gain", gain), leading + y.shape[-2:]), node.dtype)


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
