"""Sampling images at the points of a grid, as spatial transformers and optical flow do."""

import functools
import math
from typing import Any

from brograph.ir import build, dtypes
from brograph.ir.requirements import require_at_most
from brograph.ops.array import elementwise
from brograph.ops.array.elementwise import clip, floor, where
from brograph.ops.array.gather import take_along_axis
from brograph.ops.support.arguments import require_choice
from brograph.ops.support.broadcasting import shaped_as
from brograph.ops.support.operands import TensorLike, as_node, float_node, require_rank
from brograph.tensor.tensor import Tensor, asarray

_CUBIC = -0.75


def _reflected(position: Tensor, low: Any, high: Any) -> Tensor:
    span = asarray(high - low, dtype=position.dtype)
    return where(span > 0, high - abs((position - low) % where(span > 0, 2 * span, 1) - span), low)


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return _CUBIC * (distance - 1) * (distance - 2) * (distance - 2)


def _taps(normalised: Tensor, length: Any, corners: bool, mode: str, padding: str) -> list[tuple[Tensor, ...]]:
    """Along one axis, for each tap: its index, whether that is inside the image, and its weight."""
    n = asarray(length, dtype=normalised.dtype)
    position = (normalised + 1) / 2 * (n - 1) if corners else ((normalised + 1) * n - 1) / 2

    def padded(place: Tensor) -> Tensor:
        if padding == "reflection":
            place = _reflected(place, 0, n - 1) if corners else _reflected(place, -0.5, n - 0.5)
        return place if padding == "zeros" else clip(place, 0, n - 1)

    taps: list[tuple[Tensor, Any]]
    if mode == "bicubic":
        first = floor(position)
        t = position - first
        taps = [(padded(first + k), _cubic(k - t if k > 0 else t - k, k in (0, 1))) for k in (-1, 0, 1, 2)]
    elif mode == "bilinear":
        position = padded(position)
        first = floor(position)
        taps = [(first, first + 1 - position), (first + 1, position - first)]
    else:
        taps = [(padded(elementwise.round(position)), asarray(1, dtype=position.dtype))]
    insides = [(place >= 0) & (place < n) for place, _ in taps]
    return [
        (where(inside, place, 0).astype(dtypes.int64), inside, where(inside, weight, 0))
        for inside, (place, weight) in zip(insides, taps, strict=True)
    ]


def grid_sample(
    x: TensorLike, grid: TensorLike, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Samples `(N, C, *spatial)` at the points of `grid`, `(N, *out, len(spatial))`, giving `(N, C, *out)`.

    A point's coordinates go from -1 to 1, that of the last axis first. `mode` is "nearest", "bilinear" or "bicubic",
    in any rank, and `padding_mode` is "zeros", "border" or "reflection".
    """
    op = "grid_sample"
    require_choice(op, "mode", mode, ("nearest", "bilinear", "bicubic"))
    require_choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    node, places = as_node(op, x), float_node(op, "grid", grid)
    require_rank(op, "x", node, 3)
    require_rank(op, "grid", places, 2)
    for length in node.shape[2:]:
        require_at_most(1, length, f"{op}: the image must not be empty, but x has the shape {node.shape}")
    image = Tensor(node)
    samples, channels, *lengths = image.shape
    points = Tensor(build.widen(shaped_as(op, "grid", places, (node.shape[0], *places.shape[1:-1], len(lengths)))))
    out = points.shape[1:-1]
    points = points.reshape((samples, 1, math.prod(out), len(lengths)))
    # Each term has, for each point, the flat index of an element, whether there is one, and its weight.
    terms: list[tuple[Any, Any, Any]] = [(0, True, 1.0)]
    for axis, length in enumerate(lengths):
        taps = _taps(points[..., -1 - axis], length, bool(align_corners), mode, padding_mode)
        terms = [
            (flat * length + index, inside & exists, product * weight)
            for flat, exists, product in terms
            for index, inside, weight in taps
        ]
    planes = image.reshape((samples, channels, math.prod(lengths)))
    # A weight of 0 would not cancel a NaN or an infinity.
    parts = (where(exists, take_along_axis(planes, flat, axis=2), 0) * weight for flat, exists, weight in terms)
    return functools.reduce(elementwise.add, parts).reshape((samples, channels, *out)).astype(node.dtype)
