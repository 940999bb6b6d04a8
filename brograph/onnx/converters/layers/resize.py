"""Resampling, one axis at a time, as weighted gathers.

Lengths and positions are computed in float32, step for step as in ONNX Runtime, since a last bit decides which element
is the nearest. NumPy does that where the lengths are known, and else the graph.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.registry import Call, Counts, Raw, Scalars, converts
from brograph.onnx.values import (
    as_count,
    checked_axis,
    is_float,
    is_int,
    laid_along,
    require_at_least,
    require_choice,
    require_true,
    widened,
)

# Positions along a longer axis are left to the graph, which takes no memory until it runs.
_MOST_TABULATED = 2**16
# A position this near to the middle of two elements is a tie.
_TIE = 1e-6
_ROUNDINGS = {
    "round_prefer_floor": lambda xp, position: xp.ceil(position - (0.5 + _TIE)),
    "round_prefer_ceil": lambda xp, position: xp.floor(position + (0.5 + _TIE)),
    "floor": lambda xp, position: xp.floor(position),
    "ceil": lambda xp, position: xp.ceil(position),
}


def cubic_weight(xp: Any, distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0.0))


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    # Before opset 11 there is none. ONNX Runtime then goes up where it shrinks an axis, and else down.
    rounding: str | None
    antialias: int = 0
    cubic_a: float = -0.75
    exclude_outside: int = 0

    def positions(self, xp: Any, length: Any, count: Any, scale: Any, region: tuple[Any, Any]) -> Any:
        """Where each of `count` outputs lies among `length` inputs."""
        n, m = (xp.asarray(each, dtype="float32") for each in (length, count))
        out = xp.astype(xp.arange(count), np.float32)
        ratio = m / xp.maximum(n, 1) if scale is None else xp.asarray(scale, dtype="float32")
        match self.coordinates:
            case "asymmetric":
                return out / ratio
            case "half_pixel":
                return (out + 0.5) / ratio - 0.5
            case "half_pixel_symmetric":
                offset = xp.astype(n / 2 * (1 - m / (ratio * n)), np.float64)
                return xp.astype(offset + xp.astype(out + 0.5, np.float64) / ratio - 0.5, np.float32)
            case "pytorch_half_pixel":
                return xp.where(m > 1, (out + 0.5) / ratio - 0.5, 0.0)
            case "tf_half_pixel_for_nn":
                return (out + 0.5) / ratio
            case "align_corners":
                return out * (n - 1) / xp.maximum(m - 1, 1)
            case "tf_crop_and_resize":
                first, last = (xp.asarray(each, dtype="float32") for each in region)
                spread = first * (n - 1) + out * (last - first) * (n - 1) / xp.maximum(m - 1, 1)
                return xp.where(m > 1, spread, (first + last) / 2 * (n - 1))
        raise ValueError(f"the coordinate_transformation_mode {self.coordinates!r} is unknown")

    def sampled(self, xp: Any, x: Tensor, axis: int, positions: Any, scale: Any) -> Tensor:
        length = x.shape[axis]

        def read(index: Any) -> Tensor:
            return bg.take(x, xp.clip(xp.astype(index, np.int64), 0, length - 1), axis=axis)

        if self.mode == "nearest" and self.rounding is None and isinstance(scale, Tensor):
            return read(bg.where(scale < 1, bg.ceil(positions), bg.floor(positions)))
        if self.mode == "nearest":
            return read(_ROUNDINGS[self.rounding or ("ceil" if _is_shrinking(scale) else "floor")](xp, positions))
        is_fixed = isinstance(length, int) and isinstance(positions.size, int)
        if self.antialias and not isinstance(scale, int | float) and not is_fixed:
            raise ValueError("the width of an antialiasing filter cannot depend on a symbolic length: give it a value")
        stretch = min(scale or positions.size / length, 1.0) if self.antialias else 1.0
        radius = math.ceil((1 if self.mode == "linear" else 2) / stretch)
        limits.require_count(2 * radius, limits.MAX_TAPS, "taps in a filter")
        taps = [xp.floor(positions) + offset for offset in range(1 - radius, radius + 1)]
        distances = [abs(tap - positions) * stretch for tap in taps]
        weights = [
            xp.maximum(1 - d, 0) if self.mode == "linear" else cubic_weight(xp, d, self.cubic_a) for d in distances
        ]
        if self.exclude_outside:
            weights = [xp.where((tap >= 0) & (tap < length), w, 0.0) for tap, w in zip(taps, weights, strict=True)]
        if self.exclude_outside or self.antialias:
            total = sum(weights)
            weights = [weight / xp.where(total == 0, 1.0, total) for weight in weights]
        terms = (
            read(tap) * laid_along(xp.astype(w, x.dtype), axis, x.ndim) for tap, w in zip(taps, weights, strict=True)
        )
        return functools.reduce(bg.add, terms)

    def repeats(self, scale: Any) -> bool:
        """Whether a whole `scale` only repeats each element."""
        rounding = self.rounding or "floor"
        rounds = self.coordinates in ("half_pixel", "half_pixel_symmetric") and rounding.startswith("round")
        floors = (self.coordinates, rounding) == ("asymmetric", "floor")
        return self.mode == "nearest" and (rounds or floors) and isinstance(scale, int | float) and scale % 1 == 0


def _is_shrinking(scale: Any) -> bool:
    return isinstance(scale, float) and scale < 1


def _as_scale(scale: Any) -> Any:
    return bg.asarray(scale, dtype=bg.float32) if isinstance(scale, bg.Dim) else scale


def _scaled(length: Any, scale: Any) -> Any:
    """The product in float32, rounded down."""
    if isinstance(scale, Tensor):
        require_true(scale > 0, "a scale must be positive")
        return as_count((bg.asarray(length, dtype=bg.float32) * scale).astype(bg.int64))
    if not scale > 0:
        raise ValueError(f"a scale must be positive, but got {scale}")
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    exact = Fraction(scale)
    simple = exact.limit_denominator(1000)
    if simple == exact:
        return length * exact.numerator // exact.denominator
    problem = f"Resize: the length {length} is too large to scale by {scale:.7g} while it is symbolic: give it a value"
    # The simple fraction that the exporter meant will do, unless a product can end up below a whole number.
    if 0 < simple.numerator <= 64 and 1 - 2**-25 <= exact / simple <= 1 + 2**-24:
        require_at_least(2**23 - length * simple.numerator, 0, problem)
        return length * simple.numerator // simple.denominator
    product, unit = length * exact.numerator, exact.denominator
    below = product // unit
    require_at_least(2**23 - below, 1, problem)
    # Rounding takes a product up to a whole number in (2**(k - 1), 2**k] from as far as 2**(k - 25) below it.
    reaches = [unit << k >> 25 for k in range(24)]
    further = ((far - near) * bg.minimum(below // 2**k, 1) for k, (near, far) in enumerate(itertools.pairwise(reaches)))
    return (product + reaches[0] + sum(further)) // unit


def _change(x: Tensor, counts: dict[int, Any]) -> Any:
    """A length that is 0 only if each of these axes stays as long as it is."""
    changes = [bg.maximum(count - x.shape[axis], x.shape[axis] - count) for axis, count in counts.items()]
    return 1 if any(isinstance(each, int) and each for each in changes) else sum(changes)


def _whole_ratio(count: Any, length: Any) -> int | None:
    ratio = None if is_int(length, 0) else count // length
    return ratio if isinstance(ratio, int) and is_int(count - ratio * length, 0) else None


def _resized(x: Tensor, method: _Method, targets: dict[int, tuple[Any, Any, Any]], outside: float = 0.0) -> Tensor:
    """`targets` has for some axes the new length, the scale if one was given, and the region to crop."""
    require_choice("the mode", method.mode, ("nearest", "linear", "cubic"))
    y = x if method.mode == "nearest" else widened(x)
    counts = {axis: count for axis, (count, _, _) in targets.items()}
    # A gather along the last axis costs most, so it is done where the image is smallest.
    shrinks = any(_is_shrinking(scale) for _, scale, _ in targets.values()) or any(
        isinstance(gain := count - x.shape[axis], int) and gain < 0 for axis, count in counts.items()
    )
    for axis in sorted(targets, reverse=not shrinks):
        count, scale, region = targets[axis]
        length = x.shape[axis]
        # ONNX Runtime copies a tensor whose shape stays the same, whatever the scales, and some axes by themselves.
        is_measured = any(isinstance(each, Tensor) for each in (scale, *region))
        is_alone = method.antialias or (not is_measured and scale in (None, 1))
        is_whole = not any(isinstance(each, Tensor) for each in region) and region == (0, 1)
        change = _change(x, {axis: count} if is_alone else counts) if is_whole else 1
        if is_int(change, 0):
            continue
        if scale is None:
            scale = _whole_ratio(count, length) or None
        if method.repeats(scale) and is_int(count - length * int(scale), 0):
            y = bg.repeat(y, int(scale), axis=axis)
            continue
        is_known = not is_measured and all(isinstance(each, int) for each in (length, count, change))
        xp: Any = np if is_known and count <= _MOST_TABULATED else bg
        positions = xp.astype(method.positions(xp, length, count, scale, region), np.float64)
        if not isinstance(change, int):
            positions = bg.where(bg.asarray(change) == 0, bg.arange(count, dtype=bg.float64), positions)
        y = method.sampled(xp, y, axis, positions, scale)
        if method.coordinates == "tf_crop_and_resize":
            beyond = laid_along((positions < 0) | (positions > length - 1), axis, x.ndim)
            y = bg.where(beyond, bg.full((), outside, dtype=y.dtype), y)
    if method.mode != "nearest" and not is_float(x.dtype):
        y = bg.clip(bg.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _in_proportion(lengths: list[Any], sizes: list[Any], is_within: bool) -> tuple[Any, list[Any]]:
    """The one scale with which `lengths` just fit within `sizes`, or else just cover them, and what they become."""
    xp: Any = np if all(isinstance(each, int) for each in lengths + sizes) else bg
    old, new = (xp.stack([xp.asarray(each, dtype="float32") for each in side]) for side in (lengths, sizes))
    require_true(bg.asarray(xp.all(old > 0)), "an empty axis has no proportion")
    scale = (xp.min if is_within else xp.max)(new / old)
    counts = xp.astype(xp.astype(old * scale, np.float64) + 0.5, np.int64)
    return (float(scale), counts.tolist()) if xp is np else (scale, list(map(as_count, bg.unstack(counts))))


@converts("Upsample")
def upsample(x: Tensor, scales: Scalars, *, mode: str = "nearest") -> Tensor:
    pairs = enumerate(zip(x.shape, map(_as_scale, scales), strict=True))
    targets = {axis: (_scaled(length, scale), scale, (0, 1)) for axis, (length, scale) in pairs}
    return _resized(x, _Method(mode.removeprefix("bi"), "asymmetric", None), targets)


@converts("Resize")
def resize(
    x: Tensor,
    roi: Raw = None,
    scales: Scalars = None,
    sizes: Counts = None,
    *,
    call: Call,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if call.node.opset < 11:  # Its second input was the scales.
        return upsample(x, call.scalars(roi), mode=mode)
    require_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    axes = [checked_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in axes]
    if len(sizes or scales or ()) != len(axes):
        raise ValueError(f"needs a scale or a size for each of {len(axes)} axes, but got {scales} and {sizes}")
    if not sizes:
        scales = list(map(_as_scale, scales))
        sizes = list(map(_scaled, lengths, scales))
    elif keep_aspect_ratio_policy == "stretch":
        scales = [None] * len(axes)
    else:
        scale, sizes = _in_proportion(lengths, sizes, keep_aspect_ratio_policy == "not_larger")
        scales = [scale] * len(axes)
    ends = call.scalars(roi) if roi is not None and coordinate_transformation_mode == "tf_crop_and_resize" else []
    regions = list(zip(ends[: len(axes)], ends[len(axes) :], strict=True)) or [(0, 1)] * len(axes)
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, antialias, cubic_coeff_a, exclude_outside)
    return _resized(
        x, method, dict(zip(axes, zip(sizes, scales, regions, strict=True), strict=True)), extrapolation_value
    )


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = mode.removeprefix("bi")
    require_choice("the mode", mode, ("nearest", "linear", "cubic"))
    mode = mode if mode == "nearest" else f"bi{mode}"
    return bg.grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners))


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Counts, *, align_corners: int = 0) -> Tensor:
    """ONNX's definition squeezes every axis of length 1, so it cannot take a batch of one."""
    wide, lengths = widened(theta), size[2:]
    if theta.shape[1:] != (len(lengths), len(lengths) + 1):
        raise ValueError(f"matrices of shape {theta.shape} do not fit the size {size}")
    *columns, grid = bg.unstack(wide.reshape((theta.shape[0], *[1] * len(lengths), *theta.shape[1:])), axis=-1)
    for axis, (length, column) in enumerate(zip(lengths, reversed(columns), strict=True)):
        n, steps = bg.asarray(length, dtype=wide.dtype), bg.arange(length, dtype=wide.dtype)
        places = 1 - 2 * (n - 1 - steps) / bg.maximum(n - 1, 1) if align_corners else (2 * steps + 1) / n - 1
        grid = grid + laid_along(places, axis + 1, grid.ndim) * column
    return grid.astype(theta.dtype)
