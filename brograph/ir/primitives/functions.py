"""Mathematical functions made of the elementwise primitives, so that they are vectorised wherever those are.

Each is arranged so that nothing cancels near 0 and nothing overflows before the result does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from brograph.ir import build, dtypes
from brograph.ir.node import Node, Primitive, elementwise
from brograph.ir.primitives.composites import composite
from brograph.ir.primitives.elementwise import abs_, atan2, bitcast, exp, expm1, log, log1p, sigmoid, sqrt
from brograph.ir.primitives.rules import partials

_LN_2 = math.log(2)
# The first part is so short that its product with any exponent is exact.
_LOG10_2 = (1233 / 4096, 4.605038981195214e-06)
# From here on `exp` is near overflow, and its square root is computed instead.
_STEEP = 80
# From here on a square is near overflow, and adding 1 to the number itself has long been lost to rounding.
_HUGE = 2.0**60
# (f(x) / x - 1) / x^2 as polynomials in x^2, interpolated at Chebyshev's points: up to 1 for atan, and 1/2 for asin.
_ATAN = (-0.3333333, 0.1999974, -0.14278568, 0.11033764, -0.0865688, 0.06250169, -0.03587154, 0.01350777, -0.002386997)
_ASIN = (0.16666673, 0.07498855, 0.04500138, 0.026554542, 0.038085025)


def bits(x: Node) -> Node:
    """A float's bits, as a signed integer."""
    return bitcast(x, dtype=dtypes.BY_NAME[f"int{8 * x.dtype.itemsize}"])


def copysign(size: Node, sign: Node) -> Node:
    return build.where((bits(size) ^ bits(sign)) < 0, -size, size)


def _equal(x: Node, other: Node | float) -> Node:
    return elementwise("equal", x, other)


def _sinh(x: Node) -> Node:
    size = abs_(x)
    steep = size > _STEEP
    grown = expm1(build.where(steep, size * 0.5, size))
    return copysign(build.where(steep, grown * 0.5 * grown, (grown + grown / (grown + 1)) * 0.5), x)


def _cosh(x: Node) -> Node:
    size = abs_(x)
    steep = size > _STEEP
    grown = exp(build.where(steep, size * 0.5, size))
    return build.where(steep, grown * 0.5 * grown, grown * 0.5 + 0.5 / grown)


def _log1p_or_log_of_twice(usual: Node, x: Node) -> Node:
    huge = x > _HUGE
    logarithm = log1p(build.where(huge, x, usual))
    return build.where(huge, logarithm + _LN_2, logarithm)


def _asinh(x: Node) -> Node:
    size, square = abs_(x), x * x
    return copysign(_log1p_or_log_of_twice(size + square / (sqrt(square + 1) + 1), size), x)


def _acosh(x: Node) -> Node:
    excess = x - 1
    return build.where(x < 1, np.nan, _log1p_or_log_of_twice(excess + sqrt(excess * (x + 1)), x))


def _atanh(x: Node) -> Node:
    size = abs_(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)


def _odd_series(x: Node, square: Node, coefficients: Sequence[float]) -> Node:
    total = square * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = (total + coefficient) * square
    return x + x * total


def _atan(x: Node) -> Node:
    if x.dtype == dtypes.float64:
        return elementwise("atan2", x, 1)
    size = abs_(x)
    inverted = size > 1
    tangent = build.where(inverted, 1 / size, size)
    angle = _odd_series(tangent, tangent * tangent, _ATAN)
    return copysign(build.where(inverted, math.pi / 2 - angle, angle), x)


def _arcsine_parts(x: Node) -> tuple[Node, Node]:
    """Where `|x|` is above 1/2, and there `acos(|x|)` but elsewhere `asin(x)`."""
    size = abs_(x)
    outer = size > 0.5
    square = build.where(outer, (1 - size) * 0.5, x * x)
    angle = _odd_series(build.where(outer, sqrt(square), x), square, _ASIN)
    return outer, build.where(outer, angle + angle, angle)


def _other_leg(x: Node) -> Node:
    return sqrt((1 - x) * (1 + x))


def _asin(x: Node) -> Node:
    if x.dtype == dtypes.float64:
        return atan2(x, _other_leg(x))
    outer, angle = _arcsine_parts(x)
    return build.where(outer, copysign(math.pi / 2 - angle, x), angle)


def _acos(x: Node) -> Node:
    if x.dtype == dtypes.float64:
        return atan2(_other_leg(x), x)
    outer, angle = _arcsine_parts(x)
    return build.where(outer, build.where(x < 0, math.pi - angle, angle), math.pi / 2 - angle)


def _octave_and_rest(x: Node) -> tuple[Node, Node]:
    """A whole `n` and `log(x / 2^n)`, which is small. Keeping them apart makes the logarithm of a power exact."""
    limits = np.finfo(x.dtype)
    subnormal = x < float(limits.smallest_normal)
    pattern = bits(build.where(subnormal, x * 2.0**limits.nmant, x))
    shift = (pattern - dtypes.bits_of(math.sqrt(0.5), x.dtype)) >> limits.nmant
    rest = bitcast(pattern - (shift << limits.nmant), dtype=x.dtype)
    octave = build.convert(build.where(subnormal, shift - limits.nmant, shift), x.dtype)
    # Any other `x` has a logarithm that is not finite, to which the octave makes no difference.
    return octave, log(build.where((x > 0) & (x < np.inf), rest, x))


def _log2(x: Node) -> Node:
    octave, rest = _octave_and_rest(x)
    return octave + rest * math.log2(math.e)


def _log10(x: Node) -> Node:
    octave, rest = _octave_and_rest(x)
    return octave * _LOG10_2[0] + (octave * _LOG10_2[1] + rest * math.log10(math.e))


def _logaddexp(x: Node, y: Node) -> Node:
    high, low = elementwise("maximum", x, y), elementwise("minimum", x, y)
    gap = build.where(_equal(x, y), 0, low - high)
    # The exponential magnifies what rounding took from the gap.
    lost = build.where(abs_(gap) + abs_(high) < np.inf, low - gap - high, 0)
    share = exp(gap)
    return high + log1p(share + share * lost)


def _hypot(x: Node, y: Node) -> Node:
    limit, factor = (2.0**50, 2.0**90) if x.dtype == dtypes.float32 else (2.0**400, 2.0**700)
    width, height = abs_(x), abs_(y)
    longer = elementwise("maximum", width, height)
    scale = build.where(longer > limit, 1 / factor, build.where(longer < 1 / limit, factor, build.full_like(x, 1)))
    across, up = x * scale, y * scale
    return build.where(_equal(width, np.inf) | _equal(height, np.inf), np.inf, sqrt(across * across + up * up) / scale)


def _share_of_sum(x: Node, other: Node) -> Node:
    """`exp(x) / (exp(x) + exp(other))`, which is a half for equal infinities too."""
    return sigmoid(build.where(_equal(x, other) & _equal(abs_(x), np.inf), 0, x - other))


def _direction(x: Node, distance: Node) -> Node:
    return x / build.where(_equal(distance, 0), 1, distance)


def _define(
    name: str, function: Callable[..., Node], *rules: Callable[..., Node], low: float = -2, high: float = 2
) -> Primitive:
    """It takes an operand for each gradient rule, and its samples lie between `low` and `high`."""

    def samples(draw: Any) -> list[Node]:
        return [primitive(*(draw((37,), dtype, low, high) for _ in rules)) for dtype in ("float32", "float64")]

    primitive = composite(name, lambda _, *operands: function(*operands), samples, gradient=partials(*rules))
    return primitive


sinh: Primitive = _define("sinh", _sinh, lambda g, y, x: g * cosh(x))
cosh: Primitive = _define("cosh", _cosh, lambda g, y, x: g * sinh(x))
asinh = _define("asinh", _asinh, lambda g, y, x: g / hypot(x, build.full_like(x, 1)))
acosh = _define("acosh", _acosh, lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), low=1.1, high=9)
atanh = _define("atanh", _atanh, lambda g, y, x: g / ((1 - x) * (1 + x)), low=-0.9, high=0.9)
asin = _define("asin", _asin, lambda g, y, x: g / _other_leg(x), low=-0.9, high=0.9)
acos = _define("acos", _acos, lambda g, y, x: -g / _other_leg(x), low=-0.9, high=0.9)
atan = _define("atan", _atan, lambda g, y, x: g / (x * x + 1))
log2 = _define("log2", _log2, lambda g, y, x: g * math.log2(math.e) / x, low=0.1, high=9)
log10 = _define("log10", _log10, lambda g, y, x: g * math.log10(math.e) / x, low=0.1, high=9)
logaddexp = _define(
    "logaddexp", _logaddexp, lambda g, y, a, b: g * _share_of_sum(a, b), lambda g, y, a, b: g * _share_of_sum(b, a)
)
hypot: Primitive = _define(
    "hypot", _hypot, lambda g, y, a, b: g * _direction(a, y), lambda g, y, a, b: g * _direction(b, y)
)
