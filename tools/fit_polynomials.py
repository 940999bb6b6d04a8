"""Fits the coefficients of the vector math and rewrites `brograph/codegen/emit/math/math_coefficients.ll.j2`.

Run it from anywhere with no arguments. It prints each fit's largest error in exact arithmetic, and
`tests/codegen/test_math.py` bounds the error of the generated code, rounding included.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[np.float64]]
Function = Callable[[Array], Array]

OUTPUT = Path(__file__).parent.parent / "brograph/codegen/emit/math/math_coefficients.ll.j2"
HEADER = """\
{# Written by tools/fit_polynomials.py: change that script, not this file. A polynomial lists its constant term first.
   A table has a row for each power, and in it a coefficient for each of 32 intervals. #}
"""
# AVX-512 looks up one of 32 floats in a single instruction.
INTERVALS = 32

erf: Function = np.vectorize(math.erf)
erfc: Function = np.vectorize(math.erfc)


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    value: Any
    error: float


def normal_tail(x: Array) -> Array:
    return erfc(x / math.sqrt(2)) / 2


def nodes(low: float, high: float, count: int = 400) -> Array:
    """Chebyshev points, which crowd at the ends as the extremes of a best fit's error do."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def minimax(basis: Array, wanted: Array) -> Array:
    """The mix of columns with the least largest error, by Lawson's reweighting of least squares."""
    orthogonal, triangle = np.linalg.qr(basis)
    weights = np.ones(len(wanted))
    for _ in range(150):
        root = np.sqrt(weights)
        mix = np.linalg.lstsq(orthogonal * root[:, None], wanted * root)[0]
        weights = weights * (np.abs(orthogonal @ mix - wanted) + 1e-30)
        weights /= weights.max()
    return np.linalg.solve(triangle, mix)


def rounded_minimax(basis: Array, wanted: Array, dtype: type = np.float32) -> list[float]:
    """Rounds one coefficient at a time, last first, so that the others make up for its rounding."""
    found: list[float] = []
    for column in reversed(range(basis.shape[1])):
        found.insert(0, float(dtype(minimax(basis[:, : column + 1], wanted)[column])))
        wanted = wanted - found[0] * basis[:, column]
    return found


def polynomial(
    x: Array, y: Array, weight: Array, degree: int, fixed: Sequence[float] = (), dtype: type = np.float32
) -> tuple[list[float], float]:
    """The polynomial that starts with `fixed` and has the least `weight * |p(x) - y|`, and that error."""
    basis = np.vander(x, degree + 1, increasing=True) * weight[:, None]
    rest = y * weight - basis[:, : len(fixed)] @ np.array(fixed)
    coefficients = [*fixed, *rounded_minimax(basis[:, len(fixed) :], rest, dtype)]
    return coefficients, float(np.abs(basis @ coefficients - y * weight).max())


def exponentials() -> Iterator[Fit]:
    r = nodes(-0.3467, 0.3467)
    yield Fit("exp", "exp(r) for |r| <= ln(2) / 2", *polynomial(r, np.exp(r), np.exp(-r), 5, [1.0]))
    rest, weight = (np.expm1(r) - r) / r**2, np.abs(r**2 / np.expm1(r))
    yield Fit("expm1", "(expm1(r) - r) / r^2 for |r| <= ln(2) / 2", *polynomial(r, rest, weight, 4))
    r = nodes(-0.5, 0.5)
    yield Fit("exp2_double", "2^r for |r| <= 1 / 2", *polynomial(r, 2**r, 2**-r, 7, [1.0], np.float64))


def logarithms() -> Iterator[Fit]:
    r = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    rest, weight = (np.log1p(r) - r) / r**2, np.abs(r**2 / np.log1p(r))
    yield Fit("log", "(log(1 + r) - r) / r^2 for 1 + r within sqrt(2) of 1", *polynomial(r, rest, weight, 7))
    s = nodes(0, 0.1716)
    ratio = 2 * np.arctanh(s) / math.log(2) / s
    meaning = "log2(m) / s in s^2, where s = (m - 1) / (m + 1) and m is within sqrt(2) of 1"
    yield Fit("log2_double", meaning, *polynomial(s**2, ratio, 1 / ratio, 4, dtype=np.float64))


def sinusoids() -> Iterator[Fit]:
    # Past pi / 4, because the count of quarter turns in a large argument comes from a rounded product.
    r = nodes(0, 0.87)
    yield Fit("sin", "(sin(r) - r) / r^3 in r^2", *polynomial(r**2, (np.sin(r) - r) / r**3, r**3 / np.sin(r), 2))
    yield Fit("cos", "cos(r) in r^2", *polynomial(r**2, np.cos(r), 1 / np.cos(r), 4, [1.0, -0.5]))


def error_functions() -> Iterator[Fit]:
    a = nodes(0, 1)
    yield Fit("erf_near", "erf(a) / a - 1 in a^2, for a <= 1", *polynomial(a**2, erf(a) / a - 1, a / erf(a), 6))
    a = nodes(1, 4)
    yield Fit("erf_far", "log(erfc(1 + r)) for r <= 3", *polynomial(a - 1, np.log(erfc(a)), erfc(a), 5))


def gelu_ratio(limit: float = 5.25, above: int = 4, below: int = 6) -> Iterator[Fit]:
    """P(normal > a) as (limit - a) * p(a) / q(a), which is exactly 0 at the limit."""
    a = nodes(0, limit)
    tail, first = normal_tail(a), 0.5 / limit
    numerator = np.vander(a, above + 1, increasing=True) * (limit - a)[:, None]
    denominator = np.vander(a, below + 1, increasing=True)
    # p - tail * q is linear in the coefficients; dividing it by the last round's q makes it the true error.
    basis = np.hstack([numerator[:, 1:], -tail[:, None] * denominator[:, 1:]])
    wanted, q = tail - first * numerator[:, 0], np.ones_like(a)
    # GELU multiplies the error by a.
    weight = np.maximum(a, 1)
    basis, wanted = basis * weight[:, None], wanted * weight
    for _ in range(12):
        q = denominator @ np.r_[1, minimax(basis / q[:, None], wanted / q)[above:]]
    found = rounded_minimax(basis / q[:, None], wanted / q)
    top, bottom = [first, *found[:above]], [1.0, *found[above:]]
    error = float(np.abs((numerator @ top / (denominator @ bottom) - tail) * weight).max())
    meaning = "P(normal > a) = (limit - a) * numerator(a) / denominator(a)"
    yield Fit("gelu_ratio", meaning, {"limit": limit, "numerator": top, "denominator": bottom}, error)


def table(
    function: Function, edges: Sequence[float], degree: int, start: Sequence[float], end: float, relative: bool
) -> tuple[list[list[float]], float]:
    """A polynomial between each two edges, the first beginning with `start`, and the constant `end` after them.

    For a small `relative` error, each is in the distance from its lower edge, so that its terms do not cancel.
    """
    pieces, errors = [], []
    for low, high in itertools.pairwise(edges):
        a = nodes(low, high, 100)
        x, weight = (a - low, 1 / function(a)) if relative else (a, np.ones_like(a))
        piece, error = polynomial(x, function(a), weight, degree, start if low == 0 else ())
        pieces.append(piece)
        errors.append(error)
    pieces.append([end] + [0.0] * degree)
    errors.append(abs(float(function(np.array(edges[-1]))) - end))
    return pieces, max(errors)


def gelu_table(density: float = 5.875) -> Fit:
    edges = [0.0, *((index + 0.5) / density for index in range(INTERVALS - 1))]
    pieces, error = table(normal_tail, edges, 3, [0.5], 0.0, relative=False)
    value = {"density": density, "limit": (INTERVALS - 1) / density, "rows": np.transpose(pieces).tolist()}
    return Fit("gelu_table", "P(normal > a), in interval round(a * density)", value, error)


def saturating_table(name: str, function: Function, slope: float, offset: float, shift: int) -> Fit:
    """For a function that rises from 0 to 1. Intervals widen with a, since float bits number them."""
    first = int(np.float32(offset).view(np.int32)) >> shift
    bits = (first + np.arange(INTERVALS, dtype=np.int32)) << shift
    edges = (bits.view(np.float32) - offset).tolist()
    pieces, error = table(function, edges, 4, [0.0, slope], 1.0, relative=True)
    origins, *rows = np.roll([edges, *np.transpose(pieces)], first % INTERVALS, axis=1).tolist()
    value = {"offset": offset, "shift": shift, "limit": edges[-1], "origins": origins, "rows": rows}
    meaning = f"{name}(a) in a - origin, in interval (bits(a + offset) >> shift) % 32"
    return Fit(f"{name}_table", meaning, value, error)


def spelled(value: Any, double: bool) -> str:
    """`value` as Jinja text, with no more digits than its precision needs."""
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}": {spelled(item, double)}' for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(spelled(item, double) for item in value) + "]"
    return str(value if double or isinstance(value, int) else np.float32(value))


def main() -> None:
    fits = [
        *exponentials(),
        *logarithms(),
        *sinusoids(),
        *error_functions(),
        *gelu_ratio(),
        gelu_table(),
        saturating_table("tanh", np.tanh, 1.0, offset=0.625, shift=20),
        saturating_table("erf", erf, float(np.float32(2 / math.sqrt(math.pi))), offset=0.5, shift=20),
    ]
    text = HEADER
    for fit in fits:
        print(f"{fit.name:12} {fit.error:.1e}")
        assignment = f"{{% set {fit.name} = {spelled(fit.value, fit.name.endswith('_double'))} %}}"
        text += f"\n{{# {fit.meaning}. Error {fit.error:.1e}. #}}\n"
        text += textwrap.fill(assignment, 120, subsequent_indent="  ", break_on_hyphens=False) + "\n"
    OUTPUT.write_text(text)


if __name__ == "__main__":
    main()
