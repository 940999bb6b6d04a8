"""Convolution whose groups are too narrow for a product, down to single channels. Each lane of a vector is a channel.

Only passes make it, after gradients have been taken.
"""

from typing import Any, NamedTuple

import numpy as np

from brograph.ir import dtypes
from brograph.ir.dtypes import DType
from brograph.ir.lengths import Shape
from brograph.ir.node import Array, Kind, Node, Primitive, WeightUse
from brograph.ir.primitives.rules import expect, expect_dtype
from brograph.ir.sliding import Slide

# The channels of a group, which must lie within one vector.
GROUP_WIDTHS = (1, 2, 4, 8)


class Depthwise(NamedTuple):
    down: Slide
    across: Slide


def _depthwise_type(attributes: Depthwise, x: Node, weight: Node, *fill: Node) -> tuple[Shape, DType]:
    down, across = attributes
    if fill:
        expect_dtype("depthwise", [dtypes.uint8], x, *fill)
        expect_dtype("depthwise", [dtypes.float32], weight)
        expect([each.size for each in fill] == [1], "depthwise", "pads with one value", *fill)
    else:
        expect_dtype("depthwise", dtypes.WIDE_FLOATS, x, weight)
    fits = (
        x.ndim == weight.ndim == 4
        and weight.shape[2] in GROUP_WIDTHS
        and weight.shape == (down.size, across.size, weight.shape[2], x.shape[3])
        and x.shape[3] % weight.shape[2] == 0
        and min(*down[:3], *across[:3]) >= 1
    )
    expect(fits, "depthwise", f"shapes must fit {attributes}", x, weight)
    for slide, length in zip(attributes, x.shape[1:3], strict=True):
        slide.require_fits("depthwise", length)
    return (x.shape[0], down.windows(x.shape[1]), across.windows(x.shape[2]), x.shape[3]), weight.dtype


def _depthwise(attributes: Any, x: Array, weight: Array, *fill: Array) -> Array:
    down, across = attributes
    width, channels = weight.shape[2:]
    pads = [(0, 0), (down.before, down.after), (across.before, across.after), (0, 0)]
    x = np.pad(x, pads, constant_values=fill[0].item() if fill else 0)
    every = np.lib.stride_tricks.sliding_window_view(x, (down.reach, across.reach), (1, 2))
    cells = every[:, :: down.stride, :: across.stride, :, :: down.dilation, :: across.dilation]
    grouped = cells.reshape(*cells.shape[:3], channels // width, width, down.size, across.size)
    factors = weight.reshape(*weight.shape[:3], channels // width, width)
    return np.einsum("nyxgiab,abigo->nyxgo", grouped, factors).reshape(cells.shape[:4])


# Of x (N, H, W, C) and a weight (kh, kw, width of a group, C). An x of `uint8` comes with the byte that pads it.
depthwise: Primitive = Primitive(
    "depthwise",
    Kind.KERNEL,
    _depthwise_type,
    _depthwise,
    Depthwise,
    lambda draw: [
        depthwise(draw((2, 5, 11, 19)), draw((3, 2, 1, 19)), down=Slide(3, 2, 1, 1, 1), across=Slide(2, 1, 2, 0, 1)),
        depthwise(draw((1, 4, 5, 20)), draw((2, 3, 4, 20)), down=Slide(2, 1, 2), across=Slide(3, 2, 1, 1, 1)),
        depthwise(
            draw((1, 4, 5, 19), "uint8", 0, 9),
            draw((3, 3, 1, 19)),
            draw((), "uint8", 1, 9),
            down=Slide(3, 1, 1, 1, 1),
            across=Slide(3, 2, 1, 1, 1),
        ),
    ],
    has_epilogue=True,
    weights=WeightUse.WHOLE,
)
