"""Checks on the arguments that convolution, pooling and the other spatial ops share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from brograph.ir import build
from brograph.ir.lengths import Shape
from brograph.ir.node import Node
from brograph.ir.requirements import require_at_most
from brograph.ir.sliding import Slide
from brograph.ops.support.arguments import as_int, as_sequence

# One value for all the spatial axes, or one for each.
PerAxis: TypeAlias = int | Sequence[int]

_SPATIAL_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


def each_axis(op: str, name: str, value: Any, rank: int) -> Sequence[Any]:
    values = as_sequence(value)
    if len(values) not in (1, rank):
        raise ValueError(f"{op}: {name} must be one value, or one for each of {rank} spatial axes, but got {value!r}")
    return list(values) * (rank // len(values))


def ints_per_axis(op: str, name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    values = [as_int(op, name, each) for each in each_axis(op, name, value, rank)]
    if min(values) < least:
        raise ValueError(f"{op}: {name} must be at least {least}, but got {value!r}")
    return values


def as_slides(op: str, sizes: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Slide]:
    strides = ints_per_axis(op, "stride", stride, len(sizes))
    dilations = ints_per_axis(op, "dilation", dilation, len(sizes))
    pads = ints_per_axis(op, "padding", padding, len(sizes), least=0)
    return [Slide(*axis) for axis in zip(sizes, strides, dilations, pads, pads, strict=True)]


def require_windows(op: str, slides: Sequence[Slide], lengths: Shape) -> None:
    """Requires an output length of at least 1 on each axis."""
    for slide, length in zip(slides, lengths, strict=True):
        padded = slide.before + length + slide.after
        message = f"{op}: a kernel that spans {slide.reach} does not fit an axis of {length}, padded to {padded}"
        require_at_most(slide.reach, padded, message)


def batched(op: str, x: Node, rank: int) -> Node:
    """`x` as `(N, C, ...)` with `rank` spatial axes, whether or not it has the `N` axis."""
    if x.ndim not in (rank + 1, rank + 2):
        names = _SPATIAL_NAMES[rank]
        raise ValueError(f"{op}: x must be (N, C, {names}) or (C, {names}), but got shape {x.shape}")
    return x if x.ndim == rank + 2 else build.reshape(x, (1, *x.shape))


def batched_as(result: Node, x: Node, rank: int) -> Node:
    """`result` without its `N` axis, if `x` came without one."""
    return result if x.ndim == rank + 2 else build.reshape(result, result.shape[1:])


def require_images(op: str, name: str, x: Node) -> None:
    if x.ndim != 4:
        raise ValueError(f"{op}: {name} must be (N, C, H, W), but got shape {x.shape}")
