"""Resampling, one axis at a time, as weighted gathers.

Positions and weights are computed in float64: by NumPy where the lengths are known, and else in the graph.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

import brograph as bg
from brograph import Tensor, limits
from brograph.onnx.registry import Call, Numbers, Raw, converts
from brograph.onnx.values import checked_axis, is_float, is_int, laid_along, widened

# Positions along a longer axis are left to the graph, which takes no memory until it runs.
_MOST_TABULATED = 2**16
_ROUNDINGS = {
    "round_prefer_floor": lambda xp, position: xp.ceil(position - 0.5),
    "round_prefer_ceil": lambda xp, position: xp.floor(position + 0.5),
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
    rounding: str
    antialias: int = 0
    cubic_a: float = -0.75
    exclude_outside: int = 0

    def positions(self, xp: Any, length: Any, count: Any, scale: float | None, region: tuple[float, float]) -> Any:
        """Where each of `count` outputs lies among `length` inputs."""
        n, m, out = (
            xp.asarray(length, dtype="float64"),
            xp.asarray(count, dtype="float64"),
            xp.arange(count, dtype="float64"),
        )

        def shrunk(position: Any) -> Any:
            return position * n / m if scale is None else position / scale

        match self.coordinates:
            case "asymmetric":
                return shrunk(out)
            case "half_pixel":
                return shrunk(out + 0.5) - 0.5
            case "half_pixel_symmetric":
                return (n - shrunk(m)) / 2 + shrunk(out + 0.5) - 0.5
            case "pytorch_half_pixel":
                return xp.where(m > 1, shrunk(out + 0.5) - 0.5, 0.0)
            case "tf_half_pixel_for_nn":
                return shrunk(out + 0.5)
            case "align_corners":
                return out * (n - 1) / xp.maximum(m - 1, 1)
            case "tf_crop_and_resize":
                first, last = region
                spread = out * (last - first) * (n - 1) / xp.maximum(m - 1, 1)
                return xp.where(m > 1, spread, (last - first) * (n - 1) / 2) + first * (n - 1)
        raise ValueError(f"the coordinate_transformation_mode {self.coordinates!r} is unknown")

    def sampled(self, xp: Any, x: Tensor, axis: int, positions: Any, scale: float | None) -> Tensor:
        length = x.shape[axis]

        def read(index: Any) -> Tensor:
            return bg.take(x, xp.clip(xp.astype(index, np.int64), 0, length - 1), axis=axis)

        if self.mode == "nearest":
            return read(_ROUNDINGS[self.rounding](xp, positions))
        if self.antialias and scale is None and not (isinstance(length, int) and isinstance(positions.size, int)):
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

    def repeats(self, scale: float) -> bool:
        """Whether a whole `scale` only repeats each element."""
        rounds = self.coordinates in ("half_pixel", "half_pixel_symmetric") and self.rounding.startswith("round")
        floors = (self.coordinates, self.rounding) == ("asymmetric", "floor")
        return self.mode == "nearest" and (rounds or floors) and float(scale).is_integer()


def _scaled(length: Any, scale: float) -> Any:
    if not scale > 0:
        raise ValueError(f"a scale must be positive, but got {scale}")
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    # The simple fraction that the exporter rounded to float32.
    ratio = Fraction(scale).limit_denominator(1000)
    ratio = ratio if np.float32(float(ratio)) == np.float32(scale) else Fraction(scale)
    return length * ratio.numerator // ratio.denominator


def _whole_ratio(count: Any, length: Any) -> int | None:
    ratio = None if is_int(length, 0) else count // length
    return ratio if isinstance(ratio, int) and is_int(count - ratio * length, 0) else None


def _resized(x: Tensor, method: _Method, targets: dict[int, tuple[Any, Any, Any]], outside: float = 0.0) -> Tensor:
    """`targets` has for some axes the new length, the scale if one was given, and the region to crop."""
    if method.mode not in ("nearest", "linear", "cubic") or method.rounding not in _ROUNDINGS:
        raise ValueError(f"the mode {method.mode!r} or the nearest_mode {method.rounding!r} is unknown")
    y = x if method.mode == "nearest" else widened(x)
    for axis, (count, scale, region) in targets.items():
        length = x.shape[axis]
        scale = scale or _whole_ratio(count, length) or None
        if scale == 1 and is_int(count - length, 0) and region == (0, 1):
            continue
        if scale and method.repeats(scale) and is_int(count - length * int(scale), 0):
            y = bg.repeat(y, int(scale), axis=axis)
            continue
        xp: Any = np if isinstance(length, int) and isinstance(count, int) and count <= _MOST_TABULATED else bg
        positions = method.positions(xp, length, count, scale, region)
        y = method.sampled(xp, y, axis, positions, scale)
        if method.coordinates == "tf_crop_and_resize":
            beyond = laid_along((positions < 0) | (positions > length - 1), axis, x.ndim)
            y = bg.where(beyond, bg.full((), outside, dtype=y.dtype), y)
    if method.mode != "nearest" and not is_float(x.dtype):
        y = bg.clip(bg.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


@converts("Upsample")
def upsample(x: Tensor, scales: Numbers, *, mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        # These opsets do not say how to round. ONNX Runtime goes up where it shrinks an axis.
        method = _Method(mode.removeprefix("bi"), "asymmetric", "ceil" if scale < 1 else "floor")
        x = _resized(x, method, {axis: (_scaled(x.shape[axis], scale), scale, (0, 1))})
    return x


@converts("Resize")
def resize(
    x: Tensor,
    roi: Raw = None,
    scales: Numbers = None,
    sizes: Numbers = None,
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
        return upsample(x, call.read(roi).tolist(), mode=mode)
    axes = [checked_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in axes]
    if len(sizes or scales or ()) != len(axes):
        raise ValueError(f"needs a scale or a size for each of {len(axes)} axes, but got {scales} and {sizes}")
    if not sizes:
        sizes = list(map(_scaled, lengths, scales))
    elif keep_aspect_ratio_policy == "stretch":
        scales = [None] * len(axes)
    else:
        choose = min if keep_aspect_ratio_policy == "not_larger" else max
        scale = choose(int(size) / int(length) for size, length in zip(sizes, lengths, strict=True))
        sizes, scales = [int(scale * length + 0.5) for length in lengths], [scale] * len(axes)
    ends = call.read(roi).tolist() if roi is not None and coordinate_transformation_mode == "tf_crop_and_resize" else []
    regions = list(zip(ends[: len(axes)], ends[len(axes) :], strict=True)) or [(0, 1)] * len(axes)
    method = _Method(mode, coordinate_transformation_mode, nearest_mode, antialias, cubic_coeff_a, exclude_outside)
    return _resized(
        x, method, dict(zip(axes, zip(sizes, scales, regions, strict=True), strict=True)), extrapolation_value
    )


def _reflected(position: Tensor, low: Any, high: Any) -> Tensor:
    span = bg.asarray(high - low, dtype=position.dtype)
    return bg.where(span > 0, high - abs((position - low) % (2 * span) - span), low)


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode, points = mode.removeprefix("bi"), widened(grid).reshape((grid.shape[0], 1, -1, x.ndim - 2))
    # Each term is the flat index of an input element for each point, and its weight.
    terms: list[tuple[Any, Any]] = [(0, 1.0)]
    for length, normalised in zip(x.shape[2:], reversed(bg.unstack(points, axis=-1)), strict=True):
        taps = _grid_taps(normalised, length, bool(align_corners), mode, padding_mode)
        terms = [(flat * length + index, product * weight) for flat, product in terms for index, weight in taps]
    planes = bg.flatten(x, 2)
    y = functools.reduce(bg.add, (bg.take_along_axis(planes, flat, axis=2) * weight for flat, weight in terms))
    return y.reshape((*x.shape[:2], *grid.shape[1:-1])).astype(x.dtype)


def _grid_taps(normalised: Tensor, length: Any, corners: bool, mode: str, padding: str) -> list[tuple[Tensor, Any]]:
    n = bg.asarray(length, dtype=normalised.dtype)
    position = (normalised + 1) / 2 * (n - 1) if corners else ((normalised + 1) * n - 1) / 2

    def padded(place: Tensor) -> Tensor:
        if padding == "reflection":
            place = _reflected(place, 0, n - 1) if corners else _reflected(place, -0.5, n - 0.5)
        return place if padding == "zeros" else bg.clip(place, 0, n - 1)

    taps: list[tuple[Tensor, Any]]
    if mode == "cubic":
        places = [bg.floor(position) + offset for offset in (-1, 0, 1, 2)]
        taps = [(padded(place), cubic_weight(bg, abs(place - position), -0.75)) for place in places]
    elif mode == "linear":
        position = padded(position)
        first = bg.floor(position)
        taps = [(first, first + 1 - position), (first + 1, position - first)]
    else:
        taps = [(bg.round(padded(position)), bg.ones_like(position))]
    insides = [(place >= 0) & (place < n) for place, _ in taps]
    return [
        (bg.where(inside, place, 0).astype(bg.int64), bg.where(inside, weight, 0))
        for inside, (place, weight) in zip(insides, taps, strict=True)
    ]
