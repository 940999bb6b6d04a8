"""Arithmetic and elementary functions of `complex64`, on its parts.

The functions compute in `float64`, where no square of a part overflows. Their branch cuts and special values are C99's.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from brograph.ir import build
from brograph.ir.dtypes import DType, bool_, complex64, float32, float64
from brograph.ir.lengths import Shape
from brograph.ir.node import Backward, Gradients, Kind, Node, Operand, Primitive, elementwise, with_leading_axis
from brograph.ir.primitives import functions
from brograph.ir.primitives.complex import by_parts, complex_, parts
from brograph.ir.primitives.elementwise import abs_, add, atan2, cos, exp, expm1, is_zero, log, log1p, sin, sqrt, tan
from brograph.ir.primitives.functions import copysign
from brograph.ir.primitives.rules import expect, expect_dtype

Parts: TypeAlias = tuple[Node, Node]
# It stands for an infinite part in a formula whose limit is finite. Its square is a `float64`.
_VAST = 1e150
# Beyond this `tanh` is 1 in its real part and 0 in the other.
_FLAT = 100


def wide_parts(z: Node) -> Parts:
    re, im = parts(build.convert(z, complex64))
    return build.convert(re, float64), build.convert(im, float64)


def from_wide(re: Node, im: Node) -> Node:
    return complex_(build.convert(re, float32), build.convert(im, float32))


def multiply(first: Node, second: Node) -> Node:
    """Of two numbers, complex or not. A real factor stays real, which saves work."""
    if first.dtype != complex64:
        first, second = second, first
    if second.dtype != complex64:
        return by_parts(lambda part: part * second, first)
    return complex_(*times(parts(first), parts(second)))


def times(first: Parts, second: Parts) -> Parts:
    (a, b), (c, d) = first, second
    return a * c - b * d, a * d + b * c


def divide(first: Node, second: Node) -> Node:
    if second.dtype != complex64:
        return by_parts(lambda part: part / second, first)
    (a, b), (c, d) = wide_parts(first), wide_parts(second)
    norm = c * c + d * d
    return from_wide((a * c + b * d) / norm, (b * c - a * d) / norm)


def conjugate(z: Node) -> Node:
    re, im = parts(z)
    return complex_(re, -im)


def _is_infinite(x: Node) -> Node:
    return abs_(x) >= math.inf


def _has_no_angle(b: Node) -> Node:
    return ~(abs_(b) < math.inf)


def _signed(size: float, sign: Node) -> Node:
    return copysign(build.full_like(sign, size), sign)


def _finite(x: Node) -> Node:
    return build.where(_is_infinite(x), _signed(_VAST, x), x)


def _scaled(x: Node, y: Node) -> Node:
    """`x * y`, in which a zero also wins over an infinity or NaN."""
    product = x * y
    is_lost = elementwise("not_equal", product, product)
    return build.where(is_lost & is_zero(x), x, build.where(is_lost & is_zero(y), y, product))


def _exponential(a: Node, b: Node, real_part: Node, at_minus_infinity: float) -> Parts:
    is_limit = _is_infinite(a) & _has_no_angle(b)
    limit = build.where(a > 0, a, at_minus_infinity)
    imaginary = build.where(is_zero(b), b, build.where(is_limit & (a < 0), 0, exp(a) * sin(b)))
    return build.where(is_limit, limit, real_part), imaginary


def _exp(a: Node, b: Node) -> Parts:
    return _exponential(a, b, exp(a) * cos(b), 0)


def _expm1(a: Node, b: Node) -> Parts:
    half = sin(b * 0.5)
    return _exponential(a, b, expm1(a) * cos(b) - half * half * 2, -1)


def _logarithm(a: Node, b: Node, excess: Node) -> Parts:
    """`excess` is the squared magnitude less 1, computed so that nothing cancels."""
    size = build.where(abs_(excess) < 0.5, log1p(excess), log(a * a + b * b)) * 0.5
    return build.where(_is_infinite(a) | _is_infinite(b), math.inf, size), atan2(b, a)


def _log(a: Node, b: Node) -> Parts:
    return _logarithm(a, b, (a - 1) * (a + 1) + b * b)


def _log1p(a: Node, b: Node) -> Parts:
    return _logarithm(a + 1, b, a * (a + 2) + b * b)


def _log_to(base: float) -> Callable[[Node, Node], Parts]:
    def logarithm(a: Node, b: Node) -> Parts:
        re, im = _log(a, b)
        return re / math.log(base), im / math.log(base)

    return logarithm


def _sqrt(a: Node, b: Node) -> Parts:
    larger = sqrt((abs_(a) + functions.hypot(a, b)) * 0.5)
    smaller = build.where(is_zero(larger), 0, abs_(b) / (larger + larger))
    re, im = build.where(a < 0, smaller, larger), copysign(build.where(a < 0, larger, smaller), b)
    return build.where(_is_infinite(b), math.inf, re), build.where(_is_infinite(b), b, im)


def _hyperbolic(first: Primitive, second: Primitive) -> Callable[[Node, Node], Parts]:
    def function(a: Node, b: Node) -> Parts:
        re = build.where(_is_infinite(a) & _has_no_angle(b), math.inf, _scaled(first(a), cos(b)))
        return re, _scaled(second(a), sin(b))

    return function


_sinh, _cosh = _hyperbolic(functions.sinh, functions.cosh), _hyperbolic(functions.cosh, functions.sinh)


def _tanh(a: Node, b: Node) -> Parts:
    """Kahan's form, in which nothing cancels."""
    clipped = elementwise("minimum", elementwise("maximum", a, -_FLAT), _FLAT)
    slope, rise = tan(b), functions.sinh(clipped)
    steepness = slope * slope + 1
    divisor = steepness * rise * rise + 1
    re = build.where(is_zero(a), a, steepness * functions.cosh(clipped) * rise / divisor)
    im = build.where(is_zero(b), b, slope / divisor)
    return build.where(_is_infinite(a), _signed(1, a), re), build.where(_is_infinite(a), _signed(0, b), im)


def _arcsine_parts(a: Node, b: Node) -> tuple[Parts, Parts, Node]:
    """The roots of `1 - z` and `1 + z`, from which Kahan has the inverse sine and cosine, and the imaginary part."""
    below, above = _sqrt(1 - _finite(a), -_finite(b)), _sqrt(1 + _finite(a), _finite(b))
    im = functions.asinh(below[0] * above[1] - below[1] * above[0])
    return below, above, build.where(_is_infinite(a) | _is_infinite(b), _signed(math.inf, b), im)


def _asin(a: Node, b: Node) -> Parts:
    below, above, im = _arcsine_parts(a, b)
    return build.where(is_zero(a), a, atan2(_finite(a), times(below, above)[0])), im


def _acos(a: Node, b: Node) -> Parts:
    below, above, im = _arcsine_parts(a, b)
    return build.where(is_zero(a), math.pi / 2, atan2(below[0], above[0]) * 2), -im


def _acosh(a: Node, b: Node) -> Parts:
    re, im = _acos(a, b)
    return abs_(im), copysign(re, b)


def _atanh(a: Node, b: Node) -> Parts:
    size, height = abs_(_finite(a)), _finite(b)
    re = log1p(size * 4 / ((1 - size) * (1 - size) + height * height)) * 0.25
    im = atan2(height * 2, (1 - size) * (1 + size) - height * height) * 0.5
    is_on_axis = is_zero(a) | _is_infinite(a) | _is_infinite(b)
    return copysign(build.where(is_on_axis, 0, re), a), build.where(_is_infinite(b), _signed(math.pi / 2, b), im)


def _turned(function: Callable[[Node, Node], Parts]) -> Callable[[Node, Node], Parts]:
    """`-i * function(i * z)`, which makes a circular function of a hyperbolic one, and the reverse."""

    def turned(a: Node, b: Node) -> Parts:
        re, im = function(-b, a)
        return im, -re

    return turned


def _pow(a: Node, b: Node, c: Node, d: Node) -> Parts:
    re, im = _exp(*times(_log(a, b), (c, d)))
    is_one, is_nothing = is_zero(c) & is_zero(d), is_zero(a) & is_zero(b) & (c > 0)
    return build.where(is_one, 1, build.where(is_nothing, 0, re)), build.where(is_one | is_nothing, 0, im)


def _plus(z: Node, x: Operand) -> Node:
    re, im = parts(z)
    return complex_(re + x, im)


def _negated(z: Node) -> Node:
    return by_parts(Node.__neg__, z)


def _inverse(z: Node) -> Node:
    return divide(build.full_like(parts(z)[0], 1), z)


def _roots(first: Node, second: Node) -> Node:
    return multiply(function("sqrt", first), function("sqrt", second))


def _asin_slope(_: Node, z: Node) -> Node:
    return _inverse(_roots(_plus(_negated(z), 1), _plus(z, 1)))


def _asinh_slope(y: Node, z: Node) -> Node:
    re, im = parts(z)
    return _asin_slope(y, complex_(-im, re))


def _log_slope(base: float) -> Callable[[Node, Node], Node]:
    return lambda _, z: by_parts(lambda part: part / math.log(base), _inverse(z))


def _pow_by_base(_: Node, z: Node, w: Node) -> Node:
    return multiply(w, function("pow", z, _plus(w, -1)))


def _pow_by_exponent(y: Node, z: Node, _: Node) -> Node:
    return multiply(y, function("log", build.where(build.convert(z, bool_), z, 1)))


# For each, its formula, and then for each operand its derivative from the result and the operands.
_FUNCTIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "exp": (_exp, lambda y, z: y),
    "expm1": (_expm1, lambda y, z: function("exp", z)),
    "log": (_log, lambda y, z: _inverse(z)),
    "log1p": (_log1p, lambda y, z: _inverse(_plus(z, 1))),
    "log2": (_log_to(2), _log_slope(2)),
    "log10": (_log_to(10), _log_slope(10)),
    "sqrt": (_sqrt, lambda y, z: _inverse(by_parts(add, y, y))),
    "sinh": (_sinh, lambda y, z: function("cosh", z)),
    "cosh": (_cosh, lambda y, z: function("sinh", z)),
    "tanh": (_tanh, lambda y, z: _plus(_negated(multiply(y, y)), 1)),
    "sin": (_turned(_sinh), lambda y, z: function("cos", z)),
    "cos": (lambda a, b: _cosh(-b, a), lambda y, z: _negated(function("sin", z))),
    "tan": (_turned(_tanh), lambda y, z: _plus(multiply(y, y), 1)),
    "asin": (_asin, _asin_slope),
    "acos": (_acos, lambda y, z: _negated(_asin_slope(y, z))),
    "atan": (_turned(_atanh), lambda y, z: _inverse(_plus(multiply(z, z), 1))),
    "asinh": (_turned(_asin), _asinh_slope),
    "acosh": (_acosh, lambda y, z: _inverse(_roots(_plus(z, -1), _plus(z, 1)))),
    "atanh": (_atanh, lambda y, z: _inverse(_plus(_negated(multiply(z, z)), 1))),
    "pow": (_pow, _pow_by_base, _pow_by_exponent),
}
NAMES = tuple(_FUNCTIONS)


class Function(NamedTuple):
    name: str


def function(name: str, *operands: Node) -> Node:
    return complex_function(*(build.convert(operand, complex64) for operand in operands), name=name)


def _type(attributes: Function, z: Node, *others: Node) -> tuple[Shape, DType]:
    expect_dtype("complex_function", [complex64], z, *others)
    shapes = [z.shape] * (len(_FUNCTIONS.get(attributes.name, ())) - 1)
    expect(
        [each.shape for each in (z, *others)] == shapes, "complex_function", f"cannot be {attributes.name}", z, *others
    )
    return z.shape, complex64


def _gradient(step: Backward) -> Gradients:
    _, *slopes = _FUNCTIONS[step.attributes.name]
    return [
        multiply(step.cotangent, conjugate(slope(step.result, *step.operands))) if wanted else None
        for slope, wanted in zip(slopes, step.wanted, strict=True)
    ]


complex_function: Primitive = Primitive(
    "complex_function",
    Kind.COMPOSITE,
    _type,
    None,
    Function,
    lambda draw: [function(name, *(draw((19,), complex64) for _ in _FUNCTIONS[name][1:])) for name in ("acos", "pow")],
    lambda a, *operands: from_wide(*_FUNCTIONS[a.name][0](*(part for z in operands for part in wide_parts(z)))),
    gradient=_gradient,
    batch=with_leading_axis,
)
